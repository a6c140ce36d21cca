"""Sums that grow with a free length stay float32, as no sample says how long it will be.

- Such a sum is a reduction or a running sum over a free axis, a product of two activations over
  one (attention's own aside), a total that a loop of free length carries, or a mean times its
  length.
- What is made of it grows too, until something bounds it or divides it by the like.
- In bfloat16 it cannot overflow. Only those that are rounded at each term are kept.
"""

from collections.abc import Mapping, Sequence

from fpconv.containers.onnx import Weight
from fpconv.graph import reasons
from fpconv.graph.edit import int_attribute
from fpconv.graph.flow import LINK, Findings, Flow, Unit, outputs_of
from fpconv.graph.store import WeightStore
from fpconv.onnx.rules.operators import MOVING, is_moving, is_unbounded
from fpconv.onnx.rules.ranges import Limits

_REDUCTIONS = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceProd")
_RUNNING = ("CumSum", "CumProd")
_KEEPING_SIZE = MOVING | {"Add", "Sub", "Mul", "Max", "Clip", "ReduceProd"}
_SCORING = MOVING | {"Add", "Sub", "Mul", "Div", "Dropout", "Tanh", "Max"}


def find(
    flow: Flow,
    weights: Mapping[str, Weight],
    data: set[str],
    store: WeightStore,
    limits: Limits,
    small: set[str],
) -> Findings:
    """Keep the sums that grow. `small` names results that are known not to."""
    finder = _SumFinder(flow, weights, store)
    sums = [unit for unit in finder.find_sums() if small.isdisjoint(unit.outputs)]
    if not limits.is_narrow:
        yield (unit for unit in sums if unit.op in (*_RUNNING, LINK, "Add")), reasons.GROWING
        return
    values = outputs_of(sums)
    reached = flow.after(values, is_unbounded)
    grown = {*values, *outputs_of(filter(is_unbounded, reached))}

    def grows(unit: Unit) -> bool:
        divisor = unit.operand(1) if unit.op == "Div" else None
        is_count = divisor and divisor not in data and finder.is_length(divisor)
        return is_unbounded(unit) and not (divisor in grown or is_count)

    yield sums + flow.after(values, grows), reasons.GROWING


class _SumFinder:
    def __init__(self, flow: Flow, weights: Mapping[str, Weight], store: WeightStore) -> None:
        self.flow, self.weights, self.store = flow, weights, store
        inputs = [v.name for v in flow.typed.model.graph.input if v.name not in weights]
        self.has_free_inputs = any(map(self._sets_a_length, inputs))
        self.free_lengths = {length for name in inputs for length in self._symbols(name)} - {""}
        self._summed: set[str] = set()  # the free lengths that something is summed over

    def _sets_a_length(self, name: str) -> bool:
        """Whether an input is of free shape, or may itself be a count or a shape."""
        shape = self.flow.typed.shape(name)
        if shape is None or None in shape:
            return True
        return len(shape) < 2 and self.flow.types.get(name) in ("tensor(int32)", "tensor(int64)")

    def _symbols(self, name: str) -> list[str]:
        """Give the name of each of a value's lengths, or ""."""
        label = self.flow.typed.labels.get(name)
        return [dim.dim_param for dim in label.type.tensor_type.shape.dim] if label else []

    def find_sums(self) -> list[Unit]:
        found: list[Unit] = []
        means: list[Unit] = []
        for unit in self.flow.units:
            if unit.op == LINK:
                found += self._carried_total(unit)
            elif self.has_free_inputs and (lengths := self._find_summed_lengths(unit)):
                self._summed |= lengths
                (means if unit.op == "ReduceMean" else found).append(unit)
        scaled = self.flow.after(outputs_of(means), is_moving)
        return found + [u for u in scaled if u.op == "Mul" and any(map(self.is_length, u.inputs))]

    def is_length(self, name: str) -> bool:
        """Whether a float may grow as a free length does: not as its root, nor as a width."""

        def counts(unit: Unit) -> bool:
            if unit.op != "Cast":
                return unit.op == "Range"
            value = self.flow.cast_from.get(unit.outputs[0], "")
            return value not in self.weights and not self._is_width(value)

        return any(map(counts, self.flow.before([name], lambda unit: unit.op in _KEEPING_SIZE)))

    def _is_width(self, name: str) -> bool:
        """Whether an integer is picked from a shape, where that is fixed or not summed over."""
        pick = self.flow.maker.get(name)
        if not (pick and pick.op_type == "Gather" and pick.input[1] in self.weights):
            return False
        shape = self.flow.maker.get(pick.input[0])
        if not shape or shape.op_type != "Shape" or shape.attribute:
            return False
        axes = self.store.array(self.weights[pick.input[1]]).tolist()
        lengths = self._find_free(shape.input[0], axes)
        are_named = lengths | self._summed <= self.free_lengths
        return not lengths or (are_named and lengths.isdisjoint(self._summed))

    def _find_free(self, name: str, axes: Sequence[int] | None) -> set[str]:
        """Name the lengths of these axes, or of all, that are not known to be fixed."""
        shape = self.flow.typed.shape(name)
        if name in self.weights or shape is None:
            return set() if name in self.weights else {""}
        picked = (at for at in range(len(shape)) if not axes or {at, at - len(shape)} & {*axes})
        return {self._symbols(name)[at] for at in picked if shape[at] is None}

    def _find_summed_lengths(self, unit: Unit) -> set[str]:
        node = unit.node
        if node is None or not node.input:
            return set()
        if unit.op in (*_REDUCTIONS, *_RUNNING, "ReduceMean"):
            axes = [axis for a in node.attribute if a.name == "axes" for axis in a.ints]
            if given := self.weights.get("".join(node.input[1:2])):
                axes = self.store.array(given).tolist()
            is_idle = not (axes or node.input[1:]) and int_attribute(node, "noop_with_empty_axes")
            return set() if is_idle else self._find_free(node.input[0], axes)
        if unit.op == "DFT":
            axes = [int_attribute(node, "axis", 1 if self.flow.typed.opsets[""] < 20 else -2)]
            if axis := "".join(node.input[2:]):
                axes = self.store.array(self.weights[axis]).tolist() if axis in self.weights else []
            return self._find_free(node.input[0], axes)
        if unit.op == "GlobalLpPool":
            return self._find_free(node.input[0], range(2, 8))
        if unit.op in ("ScatterND", "ScatterElements"):
            adds = any(attribute.s in (b"add", b"mul") for attribute in node.attribute)
            return self._find_free(node.input[-1], None) if adds else set()
        summed = self._summed_axes(unit)
        each = ([self._find_free(name, [axis]) for name, axis in places] for places in summed)
        free = {length for found in each if all(found) for lengths in found for length in lengths}
        return set() if free and self._is_attention(unit, summed) else free

    def _summed_axes(self, unit: Unit) -> list[list[tuple[str, int]]]:
        """For each length that a product sums over, find where its operands have it."""
        assert unit.node
        names = unit.node.input
        if unit.op in ("MatMul", "Gemm") and len(names) > 1:
            is_vector = len(self.flow.typed.shape(names[1]) or ()) == 1
            left = -1 - int_attribute(unit.node, "transA")
            right = -1 if is_vector else -2 + int_attribute(unit.node, "transB")
            return [[(names[0], left), (names[1], right)]]
        if unit.op != "Einsum" or not unit.node.attribute:
            return []
        terms, _, result = unit.node.attribute[0].s.decode(errors="replace").partition("->")
        places: dict[str, list[tuple[str, int]]] = {}
        for name, term in zip(names, terms.replace(" ", "").split(","), strict=False):
            head, _, tail = term.partition("...")
            for axis, letter in (*enumerate(head), *enumerate(tail, -len(tail))):
                places.setdefault(letter, []).append((name, axis))
        return [found for letter, found in places.items() if letter not in result]

    def _is_attention(self, unit: Unit, summed: list[list[tuple[str, int]]]) -> bool:
        """Whether a product is attention's own, which does not grow.

        Its weights sum to one. Its scores sum over a head, whose size is often lost to inference,
        unless they are seen to sum over an input's length, as those between channels do.
        """

        near = self.flow.before(unit.inputs, lambda u: is_moving(u) or u.op == "Mul")
        lengths = (n for each in summed for name, at in each for n in self._symbols(name)[at:][:1])
        if self.free_lengths.isdisjoint(lengths):
            near += self.flow.after(unit.outputs, lambda other: other.op in _SCORING)
        return any(other.op == "Softmax" for other in near)

    def _carried_total(self, link: Unit) -> list[Unit]:
        node = link.node
        assert node
        has_fixed_count = node.op_type == "Loop" and node.input[0] in self.weights
        is_free = self.has_free_inputs if node.op_type == "Scan" else node.op_type == "Loop"
        if has_fixed_count or not is_free:
            return []

        def adds(unit: Unit) -> bool:
            return unit.op in ("Add", "Sub", "Sum", "Identity")

        returned = [name for port, name in link.reads.items() if port.body]
        chain = set(filter(adds, self.flow.before(returned, adds)))
        total = [u for u in self.flow.after(link.outputs, chain.__contains__) if u in chain]
        return [link, *total] if any(unit.op != "Identity" for unit in total) else []
