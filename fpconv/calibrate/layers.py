"""Calibrating a model a layer at a time: gather each matrix's inputs, round it, stage its codes.

Every layer is given what the source's layers before it compute. So a matrix's codes depend on no
other's, and a size budget can choose among them afterwards.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpconv.calibrate import gptq
from fpconv.calibrate.codes import Codes, PlainRounder, count_matrices
from fpconv.calibrate.folding import Names, ProducerFinder, choose_exponents
from fpconv.calibrate.sensitivity import Sensitivities
from fpconv.calibrate.staging import Calibration, Fold, LayerRecord, Outcome, Store, fold_tensor
from fpconv.calibrate.text import Samples
from fpconv.inference.torch.arithmetic import lazy_matrix_of
from fpconv.inference.torch.evaluator import TorchEvaluator, tensors_in
from fpconv.inference.torch.layerwise import LayerwiseModel, Matrix, PausedLayer
from fpconv.kernels.conversion import Words
from fpconv.quant.encode import WeightEncoder
from fpconv.report.progress import Progress

UNREACHED = "the text never reaches it"
BARELY_REACHED = "the text barely reaches it"
NO_BETTER = "calibration does no better"
NOT_FINITE = "its inputs are all zero, or not finite"

_FEWEST_TOKENS = 32
_TRIAL_TOKENS = 8  # on which a fold is tried
_SAMPLED_ROWS = 64  # of a weight, on which two roundings are compared
_ROWS_AT_ONCE = 2048


@dataclass(eq=False)
class Inputs:
    """The rows, as [tokens, inputs], that one or more matrices multiplied."""

    matrices: list[Matrix]
    calibration: list[Tensor] = field(default_factory=list)
    probes: list[Tensor] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.calibration))


class _Task(NamedTuple):
    """A matrix to round. If it is transposed, as GPT-2's are, its blocks run along the outputs."""

    encoder: WeightEncoder
    matrix: Matrix
    is_transposed: bool
    group: int  # the inputs whose scale is chosen together


class _Gatherer:
    """An observer of products. Those that take the very same rows, as q, k and v do, share them."""

    def __init__(self) -> None:
        self.inputs: list[Inputs] = []
        self.is_probe = False
        self._own: dict[tuple[Matrix, ...], Inputs | None] = {}  # None if another keeps the rows
        self._last: tuple[Tensor, Inputs] | None = None

    def __call__(self, matrices: tuple[Matrix, ...], rows: Tensor) -> None:
        if matrices not in self._own:
            last, inputs = self._last or (None, None)
            is_same = last is not None and last.data_ptr() == rows.data_ptr() and last.equal(rows)
            if inputs and is_same:
                inputs.matrices += matrices
            else:
                self.inputs.append(Inputs(list(matrices)))
            self._own[matrices] = None if is_same else self.inputs[-1]
        if (inputs := self._own[matrices]) and len(rows):
            # Llama 4 gives each expert the others' tokens too, as zeros.
            own = rows if self.is_probe or rows[:, 0].all() else rows[rows.any(1)]
            if len(own):
                kept = inputs.probes if self.is_probe else inputs.calibration
                kept.append(own.to(torch.bfloat16, copy=True))  # they are most of what memory holds
            self._last = rows, inputs


class Calibrator:
    """Rounds each of `encoders`' tensors. A tensor may have one for each scheme that it could take.

    `changeable` has the local names of the tensors that may be folded, and `search` says whether
    scales are chosen anew.
    """

    def __init__(
        self,
        model: LayerwiseModel,
        encoders: Sequence[WeightEncoder],
        store: Store,
        changeable: Collection[str],
        search: bool,
        sensitivities: Sensitivities,
    ) -> None:
        self.model, self.store, self.search = model, store, search
        self._dtype = TorchEvaluator(model.module).main_dtype
        self.resumed = 0  # layers that an earlier run had done
        # With no global scale, the block scales of small weights underflow.
        bare = [e for e in encoders if e.scheme.has_global_scale and not e.packer.has_global_scale]
        self._finder = ProducerFinder(model, changeable, {e.tensor.local_name for e in bare})
        self._sensitivities = sensitivities
        self._wants_ranges = any(encoder.packer.input_scale for encoder in encoders)
        self._waiting: dict[str, list[WeightEncoder]] = defaultdict(list)  # by local name
        for encoder in encoders:
            self._waiting[encoder.tensor.local_name].append(encoder)
        self._local_names = {e.tensor.name: e.tensor.local_name for e in encoders}

    def run(self, samples: Samples, progress: Progress) -> Calibration:
        model, records, hidden = self.model, list[LayerRecord](), list[Tensor]()

        def finish(calibrate: Callable[[], LayerRecord]) -> None:
            if record := self.store.recall(len(records)):
                self.resumed += len(records) < len(model.blocks)
            else:
                self.store.record(len(records), record := calibrate())
            records.append(record)
            for outcome in record.outcomes:  # of layers that share a weight, the first rounds it
                self._waiting.pop(self._local_names[outcome.name], None)
            progress.advance()

        def keep(body: Any, args: Any, output: Any) -> None:
            hidden.append(next(tensors_in(output))[1].flatten(0, 1))

        progress.stage("calibrating", len(model.blocks) + 1)
        trial = samples.calibration[0][:1, :_TRIAL_TOKENS]
        with model.body.register_forward_hook(keep):
            for layer in model.layers([*samples.calibration, *samples.probes, trial]):
                finish(partial(self._calibrate_layer, layer, samples))
        finish(partial(self._calibrate_ends, hidden[:-1], samples))
        outcomes = {(o.name, o.scheme): o for record in records for o in record.outcomes}
        folds = {name: fold for record in records for name, fold in record.folds.items()}
        amaxes = {name: amax for record in records for name, amax in record.input_amaxes.items()}
        return Calibration(self.store.folder, outcomes, folds, amaxes)

    def _calibrate_layer(self, layer: PausedLayer, samples: Samples) -> LayerRecord:
        gatherer, count = _Gatherer(), len(samples.calibration)
        outputs = replace(layer, calls=layer.calls[:count]).run(gatherer)
        gatherer.is_probe = True
        outputs += replace(layer, calls=layer.calls[count:-1]).run(gatherer)
        trial = replace(layer, calls=layer.calls[-1:])
        layer.outputs = outputs + trial.run()
        tokens = sum(ids.numel() for ids in samples.calibration)
        # Only what every token passes through can be tried on a few of them.
        products = [
            _names_of(inputs)
            for inputs in gatherer.inputs
            if inputs.tokens == tokens and any(task.group > 1 for task in self._tasks_of(inputs))
        ]
        rounder = _Rounder(self.store, self._sensitivities)
        self._round_all(rounder, gatherer.inputs, self._finder.find(trial, products))
        return rounder.finish()

    def _calibrate_ends(self, hidden: list[Tensor], samples: Samples) -> LayerRecord:
        """Calibrate the head, if it is scaled, and add what an embedding's look-ups cost."""
        model, gatherer, read = self.model, _Gatherer(), self.model.weights.matrices_read

        def watch(func: Any, args: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
            if (weight := lazy_matrix_of(func, args)) is None:
                return compute()
            read.clear()
            if weight.shape[1] >= model.vocabulary:  # the logits are not needed
                weight.read(lambda values: values[:, :1])  # which shows its name
                result = args[-2].new_zeros(len(args[-2]), 1).expand(-1, weight.shape[1])
            else:
                result = compute()
            gatherer(tuple(read), args[-2])
            return result

        waiting = [encoder for own in self._waiting.values() for encoder in own]
        if any(encoder.tensor.shape[0] >= model.vocabulary for encoder in waiting):
            for number, rows in enumerate(hidden):
                gatherer.is_probe = number >= len(samples.calibration)
                for part in rows.split(256):
                    sample = model.head_sample(part)
                    TorchEvaluator(model.module, hook=watch).run([sample])
        rounder = _Rounder(self.store, self._sensitivities)
        self._round_all(rounder, gatherer.inputs, {})
        for name, lookups in self._sensitivities.lookups.items():
            for encoder in self._waiting.get(name, ()):
                rounder.add_lookups(encoder, lookups)
        return rounder.finish()

    def _tasks_of(self, inputs: Inputs) -> Iterator[_Task]:
        width = (inputs.calibration or inputs.probes or [torch.empty(0, 0)])[0].shape[1]
        weights = self.model.weights
        for matrix in inputs.matrices:
            for encoder in self._waiting.get(matrix.name, ()):
                # An encoder stands stacked experts upright by itself.
                flips = weights.is_transposed.get(matrix.name, False) and not encoder.stack
                is_same = encoder.tensor.shape == weights.tensors[matrix.name].shape
                if is_same and encoder.packer.shape[-2 if flips else -1] == width:
                    group = gptq.group_of(encoder.scheme, self.search and not flips)
                    yield _Task(encoder, matrix, flips, group)

    def _round_all(
        self, rounder: "_Rounder", all_inputs: list[Inputs], producers: dict[Names, Names]
    ) -> None:
        # Backwards, as a fold changes a weight that came earlier.
        while all_inputs:
            inputs = all_inputs.pop()
            tasks = list(self._tasks_of(inputs))
            is_reached = tasks and inputs.tokens >= _FEWEST_TOKENS
            hessian = gptq.make_hessian(inputs.calibration, self._dtype) if is_reached else None
            names, factors = _names_of(inputs), torch.ones(())
            if hessian is not None and names in producers:
                exponents = choose_exponents(hessian, [self.model.weights.read(n) for n in names])
                rounder.fold(names, producers[names], exponents)
                factors = exponents.exp2()
                hessian.div_(factors).div_(factors[:, None])
            if self._wants_ranges:
                rounder.note_range(inputs, factors)
            if tasks:
                rounder.round(tasks, inputs, hessian, factors, self._dtype)


def _names_of(inputs: Inputs) -> Names:
    return tuple(matrix.name for matrix in inputs.matrices)


class _Rounder:
    """Rounds the matrices of one layer, and stages their codes."""

    def __init__(self, store: Store, sensitivities: Sensitivities) -> None:
        self._store, self._sensitivities = store, sensitivities.matrices
        self._folds = folds = dict[str, Fold]()
        self._plain = PlainRounder(lambda tensor: fold_tensor(tensor, folds.get(tensor.local_name)))
        self._amaxes: dict[str, float] = {}
        self._outcomes: dict[WeightEncoder, Outcome] = {}
        self._done: set[tuple[WeightEncoder, int]] = set()  # with an expert's number

    def fold(self, consumers: Names, producers: Names, exponents: Tensor) -> None:
        for name in (*consumers, *producers) if exponents.any() else ():
            fold = self._folds.get(name, Fold())
            if name in consumers:
                self._folds[name] = fold._replace(inputs=exponents.tolist())
            else:
                self._folds[name] = fold._replace(outputs=exponents.neg().tolist())

    def note_range(self, inputs: Inputs, factors: Tensor) -> None:
        for rows in inputs.calibration:
            amax = float((rows.abs().amax(0) / factors).max())
            for name in _names_of(inputs):
                self._amaxes[name] = max(self._amaxes.get(name, 0.0), amax)

    def round(
        self,
        tasks: Sequence[_Task],
        inputs: Inputs,
        hessian: Tensor | None,
        factors: Tensor,
        dtype: torch.dtype,
    ) -> None:
        """Round the matrices that share some inputs. Those are to be divided by `factors`."""
        probes = torch.cat(inputs.probes).to(dtype) if inputs.probes else None
        # Smaller groups lie within the largest, so one order serves every scheme.
        largest = max(task.group for task in tasks)
        factor = None if hessian is None else gptq.factorize(hessian, inputs.tokens, largest)
        why_not = BARELY_REACHED if hessian is None else NOT_FINITE
        for encoder, matrix, is_transposed, group in tasks:
            expert, top = sum(matrix.expert), 0
            if (encoder, expert) in self._done:
                continue
            for number, weights, plain in self._round_plainly(encoder, expert):
                if is_transposed:
                    weights, plain = np.ascontiguousarray(weights.T), plain.transposed()
                better = factor and _improve(weights, plain, factor, group)
                codes, why = better or plain, None if better else NO_BETTER if factor else why_not
                self._save(encoder, number, codes.transposed() if is_transposed else codes, why)
                if probes is not None and matrix in self._sensitivities:
                    rows, shares = self._sensitivities[matrix].weigh(probes)
                    if outputs := self._folds.get(matrix.name, Fold()).outputs:
                        shares = shares / torch.tensor(outputs).exp2()
                    rows = rows / factors.to(rows.dtype)
                    cost = _estimate_kl(weights, codes, rows, shares[top:])
                    self._outcomes[encoder].kl += cost
                top += len(weights)

    def _round_plainly(
        self, encoder: WeightEncoder, expert: int
    ) -> Iterator[tuple[int, Words, Codes]]:
        self._done.add((encoder, expert))
        return self._plain.round(encoder, expert)

    def _save(self, encoder: WeightEncoder, number: int, codes: Codes, why: str | None) -> None:
        self._store.save(encoder, number, codes)
        if encoder not in self._outcomes:
            name, scheme, count = encoder.tensor.name, encoder.scheme.name, count_matrices(encoder)
            self._outcomes[encoder] = Outcome(name, scheme, [None] * count)
        self._outcomes[encoder].why_plain[number] = why

    def add_lookups(self, encoder: WeightEncoder, lookups: list[tuple[Tensor, Tensor]]) -> None:
        """Add what an embedding's errors cost as it is looked up. It may be a head too."""
        ((number, weights, codes),) = self._round_plainly(encoder, 0)
        if encoder in self._outcomes:
            codes = self._store.load(encoder, number)
        else:
            self._save(encoder, number, codes, "an embedding, which multiplies nothing")
        for ids, gradients in lookups:
            errors = torch.from_numpy(codes.values(ids.numpy()) - weights[ids.numpy()])
            self._outcomes[encoder].kl += float((errors * gradients).sum(1).square().sum())

    def finish(self) -> LayerRecord:
        """Stage the experts that no token reached, so that each tensor is whole."""
        for encoder in self._outcomes:
            for expert in range(prod(encoder.tensor.shape[:-2])):
                if (encoder, expert) not in self._done:
                    for number, _, plain in self._round_plainly(encoder, expert):
                        self._save(encoder, number, plain, UNREACHED)
        return LayerRecord(list(self._outcomes.values()), self._folds, self._amaxes)


def _improve(weights: Words, plain: Codes, factor: gptq.Factor, group: int) -> Codes | None:
    codes = gptq.round_matrix(weights, plain, factor, group)
    rows = slice(None, None, -(-len(weights) // _SAMPLED_ROWS))
    after, before = (factor.loss(each.values(rows) - weights[rows]) for each in (codes, plain))
    return codes if after < before else None


def _estimate_kl(weights: Words, codes: Codes, inputs: Tensor, shares: Tensor) -> float:
    total = 0.0
    for top in range(0, len(weights), _ROWS_AT_ONCE):
        rows = slice(top, min(top + _ROWS_AT_ONCE, len(weights)))
        errors = torch.from_numpy(codes.values(rows) - weights[rows]) * shares[rows, None]
        missed = inputs @ errors.to(inputs.dtype).T
        total += float(torch.linalg.vector_norm(missed, dtype=torch.float32)) ** 2
    return total
