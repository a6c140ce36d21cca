"""Shifting a file's tensors, and the record of that in its metadata.

The record lists each tensor's shifts since the original, oldest first, under the name that the
tensor has in that file:

    {"version": 1, "shifts": {"wo.weight": [{"exponents": [-5]}]}}
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import isfinite
from typing import Any

from fpconv.containers.base import Checkpoint
from fpconv.core.errors import InputError
from fpconv.shifts.tensors import Shift, shifted_all

KEY = "fpconv.shifts"
VERSION = 1

History = dict[str, list[Shift]]  # by `Tensor.name`


def apply_shifts(checkpoint: Checkpoint, shifts: Mapping[str, Shift]) -> Checkpoint:
    """The file as it reads once shifted, with these shifts added to its record."""
    own = {t.name: [shifts[t.name]] for t in checkpoint.tensors if t.name in shifts}
    if not own:
        return checkpoint
    history = recorded([checkpoint])
    for name, added in own.items():
        history[name] = history.get(name, []) + added
    result = replace(checkpoint, tensors=shifted_all(checkpoint.tensors, own))
    return with_record(result, history)


def merge_records(merged: Checkpoint, shards: Iterable[Checkpoint]) -> Checkpoint:
    """Give a file that holds tensors of these shards the record of just those tensors."""
    metadata = {key: value for key, value in merged.metadata.items() if key != KEY}
    return with_record(replace(merged, metadata=metadata), recorded(shards))


def with_record(checkpoint: Checkpoint, history: History) -> Checkpoint:
    """The file with this record in place of its own, as after a merge or a renaming."""
    listed = {
        tensor.local_name: [shift.to_dict() for shift in history[tensor.name]]
        for tensor in checkpoint.tensors
        if tensor.name in history
    }
    if not listed:
        return checkpoint
    text = json.dumps({"version": VERSION, "shifts": listed}, separators=(",", ":"))
    return replace(checkpoint, metadata={**checkpoint.metadata, KEY: text})


def recorded(checkpoints: Iterable[Checkpoint]) -> History:
    """The shifts that these files' tensors have had."""
    history = {}
    for checkpoint in checkpoints:
        if KEY in checkpoint.metadata:
            listed = _parse(checkpoint)
            for tensor in checkpoint.tensors:
                if tensor.local_name in listed:
                    history[tensor.name] = listed[tensor.local_name]
    return history


def between(start: History, end: History) -> History:
    """The shifts that take tensors from one scale to the other."""
    steps = {}
    for name in start.keys() | end.keys():
        undo, redo = start.get(name, []), end.get(name, [])
        while undo and redo and undo[0] == redo[0]:
            undo, redo = undo[1:], redo[1:]
        if undo or redo:
            steps[name] = [shift.inverse() for shift in reversed(undo)] + redo
    return steps


def _parse(checkpoint: Checkpoint) -> dict[str, list[Shift]]:
    try:
        record = json.loads(checkpoint.metadata[KEY])
        if record["version"] > VERSION:
            raise InputError(
                f"{checkpoint.path}: a newer fpconv rescaled it; run pip install --upgrade fpconv"
            )
        return {name: list(map(_shift, shifts)) for name, shifts in record["shifts"].items()}
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{checkpoint.path}: its {KEY} metadata is damaged; rescale the original again"
        ) from error


def _shift(fields: dict[str, Any]) -> Shift:
    exponents, edges = tuple(fields["exponents"]), tuple(fields.get("edges", ()))
    shift = Shift(exponents, edges, fields.get("axis", 0), float(fields.get("offset", 0)))
    if not (
        all(type(number) is int for number in (*exponents, *edges, shift.axis))
        and len(exponents) == len(edges) + 1
        and max(map(abs, exponents)) < 127
        and all(left < right for left, right in zip((0, *edges), edges, strict=False))
        and shift.axis >= 0
        and isfinite(shift.offset)
    ):
        raise ValueError(fields)
    return shift
