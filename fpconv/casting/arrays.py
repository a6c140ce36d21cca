"""`fpconv.cast` and `fpconv.cast_with_stats`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fpconv.arrays.casting import cast_data
from fpconv.core.rounding import draw_seed
from fpconv.core.schemes import ALL_SCHEMES, get_target
from fpconv.core.stats import Stats

if TYPE_CHECKING:
    from fpconv.options import Rules, Strings


def cast(
    x: Any,
    to: object,
    out: Any = None,
    *,
    rule: Rules = (),
    keep: Strings = (),
    keep_on: Strings = (),
    fail_on: Strings = (),
    rounding: str = "nearest-even",
    seed: int | None = None,
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> Any:
    """Round `x` to the format `to`, once and correctly. The result is of the same kind.

    Args:
        x: A NumPy array, a torch tensor, a number or a list of numbers, or dicts, lists and tuples
            that hold arrays and tensors. Integer, bool and complex arrays are returned as they are.
        to: A format, or a scheme such as "nvfp4", in which each matrix becomes a `ScaledArray`.
        out: Receives the result of a single array or tensor, as by `out.copy_()`.
        rule, keep, keep_on, fail_on: As for files. Nested arrays go by their dotted names, and one
            that is kept is returned itself.
        rounding: The mode. The stochastic one draws fresh noise each call, unless given a `seed`.
        saturate: Clamp overflow. It is on by default where `to` has no infinity.
        flush_subnormals: Make subnormal results zero.
        backend: "auto", "numpy" or "numba". Like `threads`, it never changes the result.

    Raises:
        UsageError: An argument is wrong.
        InputError: There is a NaN, which `to` cannot hold.
        GateError: A gate of `fail_on` failed. Its `report` holds the evidence.
        MissingExtraError: "numba" is asked for and not installed.
    """
    if rule or keep or keep_on or fail_on or (type(to) is str and to in ALL_SCHEMES):
        return _with_rules(locals())[0]
    settings = (to, rounding, saturate, flush_subnormals, backend, False)
    return cast_data(x, out, _choose_seed(seed, rounding), threads, settings)[0]


def cast_with_stats(
    x: Any,
    to: object,
    out: Any = None,
    *,
    rule: Rules = (),
    keep: Strings = (),
    keep_on: Strings = (),
    fail_on: Strings = (),
    rounding: str = "nearest-even",
    seed: int | None = None,
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    backend: str = "auto",
    threads: int | None = None,
) -> tuple[Any, Stats]:
    """As `cast`, with its arguments and errors, and also what it cost, summed over all of `x`."""
    if rule or keep or keep_on or fail_on or (type(to) is str and to in ALL_SCHEMES):
        return _with_rules(locals())
    settings = (to, rounding, saturate, flush_subnormals, backend, True)
    result, stats = cast_data(x, out, _choose_seed(seed, rounding), threads, settings)
    return result, stats or Stats()


def _choose_seed(seed: int | None, rounding: str) -> int:
    if seed is None:
        return 0 if rounding == "nearest-even" else draw_seed()
    return seed


def _with_rules(given: dict[str, Any]) -> tuple[Any, Stats]:
    from fpconv.casting.memory import cast_in_memory
    from fpconv.options import Options, Use

    flags = {name: given[name] for name in given.keys() - {"x", "to", "out"}}
    options = Options.parse(Use.CAST, flags, to=get_target(given["to"]), all=True).seeded()
    return cast_in_memory(given["x"], given["out"], options)
