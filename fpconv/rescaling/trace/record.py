"""Run a model and write down each operator.

The run is in bfloat16. That cannot overflow, and it shows which values the model's code keeps in
float32, where float16's limit does not apply.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fpconv.inference.torch.arithmetic import MASKED
from fpconv.inference.torch.evaluator import follow_modules, in_format, is_no_output
from fpconv.inference.torch.lazy import LazyWeight, is_wide_float, read_all
from fpconv.inference.torch.samples.sample import Sample
from fpconv.rescaling.trace.experts import Routing
from fpconv.rescaling.trace.tape import MAX_EPSILON, Buffer, Magnitudes, TracedOp, TracedTensor
from fpconv.rescaling.trace.weights import named_tensors
from fpconv.shifts.constraints import Site

TRACED = torch.bfloat16
OUTPUT = "the output"
# These hand values to Python, or to other libraries, without passing through an operator.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"}
# A pipeline calls these halves of an autoencoder itself, so the latents between are outputs too.
_ENTRY_POINTS = ("encode", "decode")


def record(
    module: nn.Module, sample: Sample, weights: Mapping[str, str], routing: Routing
) -> list[TracedOp]:
    """Record one forward pass. `weights` maps each name of a weight to its first name."""
    recorder = _Recorder(routing)
    originals = named_tensors(module)
    places = follow_modules(module, recorder.enter, recorder.leave, always_call=True)
    with in_format(module, TRACED), places:
        swapped = named_tensors(module)
        for name, weight in weights.items():
            recorder.add_weight(weight, swapped[name], originals[name])
        for name in _ENTRY_POINTS:
            if ismethod(method := getattr(module, name, None)):
                vars(module)[name] = recorder.pin_calls(name, method)
        args, kwargs = sample.in_format(TRACED)
        with _Exports(recorder), recorder:
            recorder.pin(OUTPUT, sample.forward(module, *args, **kwargs))
    return recorder.steps


class _Recorder(TorchDispatchMode):
    def __init__(self, routing: Routing) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[TracedOp] = []
        self._routing = routing
        self._nodes: Any = WeakIdKeyDictionary()  # by storage
        self._originals: dict[int, Buffer] = {}
        self._places = [""]

    def add_weight(self, name: str, swapped: Tensor, original: Tensor) -> None:
        node = self._nodes[_storage(swapped)] = Buffer(swapped.numel(), True, name)
        self._originals[id(original)] = node  # the model may hold it in a list of its own too

    def enter(self, name: str, *_: Any) -> None:
        self._places.append(name)

    def leave(self, *_: Any) -> None:
        self._places.pop()

    def pin(self, reason: str, tree: Any) -> None:
        """Record a step that no rule knows."""
        views = [self._view(tensor) for tensor in _reachable(tree, set())]
        self.steps.append(TracedOp(Site(reason, self._places[-1]), {}, views))

    def pin_calls(self, reason: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method so that what it takes and returns keeps its scale."""

        def pinned(*args: Any, **kwargs: Any) -> Any:
            self.pin(reason, (args, kwargs))
            result = method(*args, **kwargs)
            self.pin(reason, result)
            return result

        return pinned

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.view.dtype:
            self.pin("a view of the bits", args[0])
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return self._note_alias(args[0], func(*args, **kwargs))
        schema = func._schema
        operator = schema.name.removeprefix("aten::").removesuffix("_")
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        named = {a.name: given.get(a.name, a.default_value) for a in schema.arguments}
        written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        seen = {name: tree_map_only(Tensor, self._view, value) for name, value in named.items()}
        seen = {name: value for name, value in seen.items() if name != "out"}
        operands = [leaf for leaf in tree_leaves(seen) if isinstance(leaf, TracedTensor)]
        step = TracedOp(Site(operator, self._places[-1]), seen, operands)
        _measure_added_epsilon(step, named)

        result = self._routing.steer(step.site, named, func(*args, **kwargs))

        if operator == "_to_copy" and isinstance(result, LazyWeight):
            return self._note_alias(args[0], result)
        if "empty" in operator:  # or what was left in memory would be measured
            result.zero_()
        if not written and _aliases(result, args):  # such as _unsafe_view
            return result
        _measure_fused_epsilon(step, named, result)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        targets = [t for a in written for t in tree_leaves(named[a.name]) if t is not None]
        for tensor in outputs + [t for t in targets if not any(t is o for o in outputs)]:
            if any(tensor is target for target in targets):
                self._overwrite(step, tensor)
            step.results.append(self._produce(tensor))
        self.steps.append(step)
        return result

    def _note_alias(self, source: Tensor, result: Any) -> Any:
        """Note that a lazy weight's cast or view is still it, though it has storage of its own."""
        if isinstance(source, LazyWeight) or id(source) in self._originals:
            for tensor in tree_leaves(result):
                self._nodes[_storage(tensor)] = self._view(source).node
        return result

    def _overwrite(self, step: TracedOp, tensor: Tensor) -> None:
        old = self._view(tensor)
        if old.node.weight or (step.results and not old.is_whole):
            self.pin(f"{step.operator} in place", tensor)
        if not old.is_whole:
            step.patched = old.node

    def _produce(self, tensor: Tensor) -> TracedTensor:
        node = self._nodes[_storage(tensor)] = _node(tensor)
        node.magnitudes = _measure(tensor)
        return TracedTensor(node, *_geometry(tensor))

    def _view(self, tensor: Tensor) -> TracedTensor:
        storage = _storage(tensor)
        node = self._originals.get(id(tensor)) or self._nodes.get(storage)
        view = TracedTensor(
            node or self._nodes.setdefault(storage, _node(tensor)), *_geometry(tensor)
        )
        if view.is_whole or not view.node.magnitudes:
            return view
        return replace(view, magnitudes=_measure(tensor))


class _Exports(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _EXPORTS:
            self._recorder.pin(name, args[0])
        return func(*args, **kwargs or {})


def _reachable(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """List the tensors in a value, even inside objects such as a distribution."""
    if isinstance(value, Tensor):
        yield value
    elif not (is_no_output(value) or id(value) in seen):
        seen.add(id(value))
        items: Iterable[Any] = value.values() if isinstance(value, Mapping) else ()
        items = value if isinstance(value, list | tuple | set) else items
        names = (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
        for item in (*items, *(getattr(value, name, None) for name in names)):
            yield from _reachable(item, seen)


def _measure(tensor: Tensor) -> Magnitudes | None:
    if tensor.dtype != TRACED or tensor.layout != torch.strided:
        return None
    with _disable_current_modes():
        return Magnitudes.of(tensor)


def _storage(tensor: Tensor) -> object:
    if isinstance(tensor, LazyWeight):
        return tensor.stored
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _node(tensor: Tensor) -> Buffer:
    storage = _storage(tensor)
    is_plain = isinstance(storage, torch.UntypedStorage)
    count = tensor.untyped_storage().nbytes() // tensor.itemsize if is_plain else tensor.numel()
    return Buffer(count, is_wide_float(tensor.dtype) or tensor.is_complex())


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    if tensor.layout != torch.strided:
        return (tensor.numel(),), (1,), 0
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _aliases(result: Any, args: tuple[Any, ...]) -> bool:
    first = next(iter(tree_leaves(result)), None)
    if not (args and isinstance(first, Tensor) and isinstance(args[0], Tensor)):
        return False
    return _storage(first) is _storage(args[0])


def _measure_added_epsilon(step: TracedOp, args: dict[str, Any]) -> None:
    name = {"add": "other", "clamp_min": "min", "clamp": "min"}.get(step.operator, "")
    epsilon = args.get(name)
    if not (isinstance(epsilon, float) and 0 < epsilon < MASKED and args.get("max") is None):
        return
    variance = torch.as_tensor(args["self"])
    if epsilon <= MAX_EPSILON or variance.shape[-1:] == (1,):
        shares = epsilon / (read_all(variance).abs().float() + epsilon)
        step.epsilon, step.share = epsilon, _typical_share(shares)


def _measure_fused_epsilon(step: TracedOp, args: dict[str, Any], result: Any) -> None:
    if "norm" in step.operator and (epsilon := args.get("eps")) and isinstance(result, tuple):
        if args.get("running_var") is not None and not args.get("training"):
            shares = epsilon / (read_all(args["running_var"]).float() + epsilon)
        else:
            shares = epsilon * result[-1].float().square()  # that is 1 / sqrt(variance + epsilon)
        step.epsilon, step.share = epsilon, _typical_share(shares)


def _typical_share(shares: Tensor) -> float:
    """Take the root mean square, each row counting as much as it adds to the norm's output."""
    shares = shares.nan_to_num(0).clamp(max=1).double()
    counts = (1 - shares).where(shares < 0.99, 0)  # a row of zeros, give or take bfloat16
    if not counts.any():  # the epsilon outweighs every row, if there are any
        return float(shares.numel() > 0)
    return float(((counts * shares.square()).sum() / counts.sum()).sqrt())
