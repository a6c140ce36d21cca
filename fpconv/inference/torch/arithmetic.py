"""16-bit arithmetic as a GPU does it, at the speed of a CPU's float32.

A GPU sums 16-bit products in float32 and rounds each operator's result. torch's CPU kernels do the
same, but can take a hundred times as long as in float32. So the products are run in float32 here,
from rounded operands, and rounded after.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fpconv.inference.torch.deferred import aten
from fpconv.inference.torch.lazy import LazyWeight, read_all

HALVES = (torch.float16, torch.bfloat16)
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution}
PRODUCTS |= {aten._grouped_mm}
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_RANDOM = {aten.rand, aten.randn, aten.rand_like, aten.randn_like}
_BLOCK = 1 << 21  # values of a weight that are cast at once
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"
_MANY_ROWS, _LARGE = 128, 1 << 16  # below these, compiling a kernel for the shape does not pay
MASKED = 1e30  # models mark what is ruled out with their type's lowest value

# It is given an operator, its arguments and a function that computes it, and returns the result.
OperatorHook = Callable[[Any, tuple[Any, ...], Callable[[], Any]], Any]


class Arithmetic(TorchDispatchMode):
    """Computes each operator as a GPU would, through `hook` if there is one.

    If `module` has a `round_inputs(rows, weight)`, each product by a lazy weight takes its result.
    """

    def __init__(self, hook: OperatorHook | None = None, module: object = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hook, self._round_inputs = hook, getattr(module, "round_inputs", None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        kind = func.overloadpacket
        if kind is aten._grouped_mm and len(args) == 3 and (args[0].ndim, args[1].ndim) == (2, 3):
            return self._multiply_by_expert(*args)
        if func is aten.bmm.default and isinstance(args[1], LazyWeight) and args[0].numel():
            return self._multiply_batches(*args)
        return self._apply(func, args, kwargs or {})

    def _apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._round_inputs and lazy_matrix_of(func, args) is not None:
            args = (*args[:-2], self._round_inputs(*args[-2:]), args[-1])
        compute = partial(_compute, func, args, kwargs)
        return self._hook(func, args, compute) if self._hook else compute()

    def _multiply_batches(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Multiply by one expert at a time, or just once by a matrix that was only repeated."""
        if weights.stride(0):
            pairs = ((own, weights[expert]) for expert, own in enumerate(rows))
            return torch.stack([self._apply(aten.mm.default, pair, {}) for pair in pairs])
        product: Tensor = self._apply(aten.mm.default, (rows.flatten(0, 1), weights[0]), {})
        return product.view(*rows.shape[:2], -1)

    def _multiply_by_expert(self, tokens: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        result = tokens.new_zeros(tokens.shape[0], weights.shape[2])
        for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            if start < end:
                operands = (tokens[start:end], weights[expert])
                result[start:end] = self._apply(aten.mm.default, operands, {})
        return result


def lazy_matrix_of(func: Any, args: tuple[Any, ...]) -> LazyWeight | None:
    """Return the weight by which an operator multiplies the rows in `args[-2]`, if it does."""
    is_product = func in (aten.mm.default, aten.addmm.default)
    return args[-1] if is_product and isinstance(args[-1], LazyWeight) else None


def _compute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = func.overloadpacket
    types = {x.dtype for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_floating_point()}
    if kind in _RANDOM:  # the same seed must give the same noise in every format
        dtype = kwargs.get("dtype") or next(iter(types), None)
        if dtype in HALVES:
            return func(*args, **kwargs | {"dtype": torch.float32}).to(dtype)
    if len(types) != 1 or func._schema.is_mutable:  # torch refuses mixed products, as on a GPU
        return func(*args, **kwargs)
    (dtype,) = types
    if lazy_matrix_of(func, args) is not None:
        return _multiply_in_blocks(func, args, kwargs)
    if dtype not in HALVES:
        return func(*args, **kwargs)
    if kind is ATTENTION:
        result, log_sums = func(*_widen(args), **_widen(kwargs))
        return result.to(dtype), log_sums
    if kind not in PRODUCTS and not (kind is aten.silu and dtype == torch.float16):  # a slow one
        try:
            return func(*args, **kwargs)
        except NotImplementedError:  # some 16-bit kernels exist only for GPUs
            pass
    result = func(*_widen(args), **_widen(kwargs))
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, result)


def _widen(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype in HALVES else x, read_all(tree))


def _multiply_in_blocks(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Multiply by a few columns at a time: a vocabulary's matrix alone can take gigabytes."""
    weight = args[-1]
    ready = read_all if is_native(weight.dtype) else _widen
    *bias, left = ready(args[:-1])
    step = max(_BLOCK // max(weight.shape[0], 1), 1)
    if weight.shape[1] <= step or weight.stride(0) != 1:  # then no column lies in one piece
        return _multiply(func, bias, left, ready(weight), kwargs).to(weight.dtype)
    result = torch.empty(left.shape[0], weight.shape[1], dtype=weight.dtype)
    for start in range(0, weight.shape[1], step):
        columns = slice(start, start + step)
        added = [term.expand(result.shape)[:, columns] for term in bias]
        result[:, columns] = _multiply(func, added, left, ready(weight[:, columns]), kwargs)
    return result


def _multiply(
    func: Any, bias: list[Tensor], left: Tensor, right: Tensor, kwargs: dict[str, Any]
) -> Tensor:
    """Give a large float32 product to oneDNN, as torch's MKL uses no AVX-512 on AMD's CPUs."""
    is_large = left.dtype == torch.float32 and len(left) >= _MANY_ROWS and right.t().is_contiguous()
    if _HAS_ONEDNN and is_large and right.numel() >= _LARGE and not kwargs:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
        return product.add_(bias[0]) if bias else product
    plain: Tensor = func(*bias, left, right, **kwargs)
    return plain


def is_native(dtype: torch.dtype) -> bool:
    """Say whether the CPU multiplies in this type with sums in float32, and so at full speed."""
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
