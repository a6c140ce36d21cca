"""The passes of a cast to GGUF: a type that llama.cpp runs for each tensor, then the file's layout.

Steps keep their source's tensors and order of rows. Only the writer knows llama.cpp's.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary

from gguf import Keys

from fpconv.casting.passes.select import UNSCALED, Selector
from fpconv.casting.plan import Convert, Keep, Measurements, Plan, Quantize, Step, TensorFile
from fpconv.containers.base import Checkpoint, DType, Entry, Tensor
from fpconv.containers.gguf import find_value
from fpconv.containers.registry import GGUF
from fpconv.core.errors import InputError, UsageError, counted, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32
from fpconv.core.reasons import Kind, Notice, Reason
from fpconv.core.schemes import NVFP4, Q8_0, Scheme, Target
from fpconv.kernels.scaled_write import ScalingKernel
from fpconv.llamacpp import architectures, tensors
from fpconv.llamacpp.architectures import EMBEDDING, HEAD
from fpconv.options import Options
from fpconv.quant.encode import Amax, Packer, StackEncoder, WeightEncoder
from fpconv.quant.experts import find_stacks
from fpconv.quant.layouts.gguf import BLOCKS, LAYOUT, WITHOUT_GLOBAL_SCALE, scale_name
from fpconv.source.loaders import is_plain
from fpconv.source.model import Model

RUNTIME = "llama.cpp, as tested with build 9222"

# The weights that llama.cpp multiplies by or looks up, which it can do in any type.
_MATRIX = re.compile(
    r"(token_embd|output|blk\.\d+\.(attn_([qkv]|qkv|output)|ffn_(gate|up|down)(_exps|_shexp)?))\.weight"
)
_FLOATS = (BFLOAT16, FLOAT16, FLOAT32)
_FLOAT32_ONLY = Reason(Kind.RUNTIME, "llama.cpp computes with it in float32")
_UNKNOWN = Reason(Kind.RUNTIME, "fpconv does not know in which types llama.cpp takes it")
_NOT_WRITTEN = Reason(Kind.RUNTIME, "not written, as llama.cpp does without it")
_ALREADY = Reason(Kind.FIXED, "it is in that scheme already")

_described: WeakKeyDictionary[Model, Checkpoint] = WeakKeyDictionary()  # as a cast may replan


class Roles:
    """What each of a plan's tensors is to llama.cpp. Raises InputError if it cannot run them."""

    def __init__(self, plan: Plan) -> None:
        own, source = (
            [step.tensor for step in plan.steps if not step.tensor.marker],
            plan.model.shards[0],
        )
        self.hyperparameters = self.architecture = None
        if source.container.holds_model:
            self.placements = {tensor: tensors.place_as_is(tensor) for tensor in own}
            stated = find_value(source.origin, Keys.General.ARCHITECTURE)
            self.architecture = architectures.architecture_named(stated)
        else:
            self.hyperparameters = tensors.read_hyperparameters(plan.model)
            self.architecture = self.hyperparameters.architecture
            self.placements = tensors.place_tensors(own, self.hyperparameters)
        self.names = {t: each.slots[0].name for t, each in self.placements.items() if each.slots}
        # The tensors of each group become one, and so must have one type.
        self.matrices: dict[str, list[Tensor]] = defaultdict(list)
        self._taken = set(self.names.values())
        for tensor, name in self.names.items():
            is_matrix = _MATRIX.fullmatch(name) and tensor.shape[1:] and tensor.count
            # A factor that lies beside a dense weight could not stay beside a global scale.
            if is_matrix and tensor.dtype.format and scale_name(name) not in self._taken:
                self.matrices[name].append(tensor)

    def aborts_on(self, name: str, scheme: object) -> bool:
        """Whether llama.cpp fails an assertion, as it does for nvfp4 in a head that is tied."""
        return scheme == NVFP4 and name == EMBEDDING and HEAD not in self._taken

    def takes_global_scale(self, tensor: Tensor) -> bool:
        name = self.names[tensor]
        has_bias = name.removesuffix("weight") + "bias" in self._taken
        return architectures.applies_global_scale(self.architecture, name, has_bias)


def list_choices(plan: Plan) -> Iterator[tuple[list[Tensor], list[Scheme]]]:
    """Yield each group of weights that must share a type, and its schemes from the smallest."""
    roles = Roles(plan)
    for name, members in roles.matrices.items():
        allowed = (scheme for scheme in BLOCKS if not roles.aborts_on(name, scheme))
        fitting = (scheme for scheme in allowed if not LAYOUT.obstacle(members[0].shape, scheme))
        yield members, sorted(fitting, key=lambda scheme: scheme.bits)


def choose_types(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Give each matrix the type that was asked for, if it can have it, and the rest float32."""
    GGUF.check_targets(options.schemes)
    plan = _take_one_set(plan)
    roles, selector = Roles(plan), Selector(options, measured.held)
    actions: dict[Tensor, Keep | Convert | Quantize] = {}
    encode, misfits = _Encoders(plan, options, roles), []
    for name, members in roles.matrices.items():
        default = Q8_0 if options.scheme and name in (EMBEDDING, HEAD) else options.to
        asked = (measured.choice_for(t.name) or selector.asked(t) for t in members)
        wish = max(filter(None, asked), key=_bits, default=default)
        if roles.aborts_on(name, wish):
            raise UsageError(
                f"{plan.model.label}: llama.cpp does not load {wish} in {members[0].name}, which "
                "is the head too; give it mxfp4 or q8_0 in the --rule"
            )
        if isinstance(wish, Scheme) and LAYOUT.obstacle(members[0].shape, wish):
            misfits += members
            wish = LAYOUT.obstacle(members[0].shape, Q8_0) or Q8_0
        target = _kept_type(members) if isinstance(wish, Reason) else wish
        for tensor in members:
            if roles.hyperparameters is None and _scheme_of(tensor) == target:
                actions[tensor] = Keep(wish if isinstance(wish, Reason) else _ALREADY)
            elif isinstance(target, Scheme):
                actions[tensor] = Quantize(encode(tensor, target))
            elif isinstance(wish, Reason) and tensor.dtype.format == target:
                actions[tensor] = Keep(wish)
            else:
                actions[tensor] = Convert(target, DType.of(target))

    def choose(step: Step) -> Step:
        held = measured.held.get(step.tensor.name)
        if (
            held
            and held.kind is Kind.RANGE
            and step.tensor.dtype.bits > 32
            and not step.tensor.parts
        ):
            raise InputError(
                f"{plan.model.label}: {step.tensor.name} cannot be kept, as llama.cpp has no "
                f"float64, and its {held}; mend it, or add --all to cast regardless"
            )
        if step.tensor in actions or step.tensor.marker:
            return step._replace(action=actions.get(step.tensor, step.action))
        if step.tensor not in roles.names:
            return step._replace(action=Keep(_NOT_WRITTEN), written=False)
        return step._replace(action=_choose_for_other(step, roles))

    plan = plan._replace(steps=tuple(map(choose, plan.steps)))
    notices = (*_note_misfits(plan, roles, misfits), *_note_unit_scales(plan))
    return plan._replace(notices=(*plan.notices, *notices))


def _take_one_set(plan: Plan) -> Plan:
    """Leave out all but the weights that transformers would load."""
    at_root = [weights for weights in plan.sets if not weights.name.parent.name]
    loaded = [weights for weights in at_root if is_plain(weights.name)] or at_root
    if len(loaded) != 1:
        return plan  # the tensors will not be those of one model
    others = {weights.name: "transformers loads other weights" for weights in plan.sets}
    del others[loaded[0].name]
    steps = tuple(step for step in plan.steps if step.weights is loaded[0])
    return plan._replace(sets=tuple(loaded), steps=steps, left_out={**plan.left_out, **others})


def _bits(wish: Target | Reason) -> float:
    return float("inf") if isinstance(wish, Reason) else wish.bits


def _scheme_of(tensor: Tensor) -> Scheme | None:
    """Name the scheme of a weight that was read from GGUF's blocks."""
    return next(
        (s for s, dtype in BLOCKS.items() if dtype in (p.dtype for p in tensor.parts[:1])), None
    )


def _kept_type(members: Sequence[Tensor]) -> Target:
    """Choose the type in which tensors change least: their own, if llama.cpp has it."""
    own = {_scheme_of(tensor) or tensor.dtype.format for tensor in members}
    if len(own) == 1 and (only := own.pop()) and only in (*_FLOATS, *BLOCKS):
        return only
    return BFLOAT16 if all(t.parts or t.dtype.bits <= 8 for t in members) else FLOAT32


def _choose_for_other(step: Step, roles: Roles) -> Keep | Convert | Quantize:
    """Decide what becomes of a tensor that is none of the matrices."""
    tensor = step.tensor
    if tensor.dtype.format == FLOAT32:
        return Keep(_FLOAT32_ONLY)
    if roles.hyperparameters:
        return Convert(FLOAT32, DType.of(FLOAT32))
    # Whoever wrote the file narrowed it, so it may have any 16-bit type.
    if isinstance(step.action, Keep) and step.action.reason != UNSCALED:
        return step.action
    is_plain_cast = isinstance(step.action, Convert) and (tensor.parts or tensor.dtype.bits == 16)
    return step.action if is_plain_cast else Keep(_UNKNOWN)


class _Encoders:
    """Makes the encoders of one plan, which share their kernels."""

    def __init__(self, plan: Plan, options: Options, roles: Roles) -> None:
        self._where, self._search, self._roles = plan.model.label, options.scale_search, roles
        values = sum(tensor.count for tensor in roles.names)
        self._kernel = cache(partial(ScalingKernel, backend=options.backend, elements=values))
        model_type = roles.hyperparameters.model_type if roles.hyperparameters else ""
        self._stacks = find_stacks(list(roles.names), model_type, whole=False)

    def __call__(self, tensor: Tensor, scheme: Scheme) -> WeightEncoder:
        roles, stack, source = self._roles, self._stacks.get(tensor), tensor.dtype.format
        assert source
        is_scaled = roles.takes_global_scale(tensor)
        layout = LAYOUT if is_scaled else WITHOUT_GLOBAL_SCALE
        shape = stack.shape(tensor.shape) if stack else tensor.shape
        scale = FLOAT16 if scheme == Q8_0 else FLOAT32
        packer = Packer(layout, scheme, shape, scale, is_scaled, multiplies=True)
        kernel = partial(self._kernel, source, scheme.element, FLOAT32)
        search = self._search and scheme != Q8_0  # its steps are even, so the least scale is best
        if stack:
            return StackEncoder(self._where, tensor, packer, kernel, search, stack)
        amaxes = [Amax(self._where, tensor)] if scheme.has_global_scale and is_scaled else []
        return WeightEncoder(self._where, tensor, packer, kernel, search, amaxes)


def _note_unit_scales(plan: Plan) -> Iterator[Notice]:
    packers = (s.action.encoder.packer for s in plan.steps if isinstance(s.action, Quantize))
    if count := sum(p.scheme.has_global_scale and not p.has_global_scale for p in packers):
        weights = counted(count, "weight")
        yield Notice(f"no global one in {weights}, as llama.cpp would not apply it", "Scales")


def _note_misfits(plan: Plan, roles: Roles, misfits: Sequence[Tensor]) -> Iterator[Notice]:
    if not misfits:
        return
    widths = some_of(dict.fromkeys(str(tensor.shape[-1]) for tensor in misfits))
    cause = f"as rows of {widths} values are no whole blocks"
    layers = (t.count for t, name in roles.names.items() if name not in (EMBEDDING, HEAD))
    if 2 * sum(t.count for t in misfits if roles.names[t] not in (EMBEDDING, HEAD)) > sum(layers):
        fits = (s for s in BLOCKS if not any(LAYOUT.obstacle(t.shape, s) for t in misfits))
        raise InputError(
            f"{plan.model.label}: most of its weights cannot take their scheme, {cause}; "
            f"use --to {next(fits, BFLOAT16).short_name}"
        )
    yield Notice(f"{counted(len(misfits), 'weight')}, {cause}", "Wider")


def lay_out(plan: Plan, options: Options, measured: Measurements) -> Plan:
    """Make the one file, with its metadata, and say where it runs."""
    model, notices = plan.model, [Notice(RUNTIME, "Runs in")]
    GGUF.check_targets(options.targets)
    if model.shards[0].container.holds_model:
        placements = {step.tensor: tensors.place_as_is(step.tensor) for step in plan.steps}
        described, notices = replace(model.shards[0], tensors=[]), []
        if dropped := described.dropped:
            notices = [Notice(f"llama.cpp may not load it without {some_of(dropped)}")]
    else:
        roles = Roles(plan)
        placements, hyperparameters = roles.placements, roles.hyperparameters
        assert hyperparameters
        if model not in _described:
            _described[model] = tensors.describe_model(model, hyperparameters)
        described = _described[model]
        if (window := hyperparameters.window) < hyperparameters.context:
            notices.append(
                Notice(f"{window:,} tokens, as llama.cpp has no sliding window", "Context")
            )
    outputs = [
        output
        for step in plan.steps
        if (entries := [Entry(tensor, dtype, True) for tensor, dtype in step.outputs])
        for output in tensors.place_outputs(entries, placements[step.tensor])
    ]
    writer = tensors.PlacingWriter(outputs, described)
    file = TensorFile(PurePosixPath(), GGUF, list(plan.steps), writer)
    return plan._replace(files=(file,), notices=(*plan.notices, *notices))
