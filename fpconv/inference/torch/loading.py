"""Loading a saved model with its own library, which is never allowed to run the folder's code."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from importlib import import_module
from inspect import signature
from io import StringIO
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fpconv.core.errors import Error, InputError, counted, first_line, needs_extra, some_of
from fpconv.inference.saved import PYTHON_CALL, OwnCodeError, SavedModel
from fpconv.inference.torch.deferred import aten
from fpconv.inference.torch.lazy import LazyWeight, is_wide_float, lazy, stored_type
from fpconv.inference.torch.wrappers import add_adapter, add_sentence_modules

LOCAL = {"local_files_only": True, "trust_remote_code": False}
_WEIGHT_FILES = ("model", "pytorch_model", "diffusion_pytorch_model")
# What makes transformers decode each kind of scaled weights, in place of running a GPU's kernels.
DECODING = {
    "compressed-tensors": {},
    "fp8": {"dequantize": True},
    "mxfp4": {"dequantize": True},
}


class Loaded(NamedTuple):
    module: nn.Module
    missing: list[str]  # the parameters that the files lacked, and that the loader made up
    unloaded: list[str]  # the tensors in the files that the loader had no place for


def load(
    saved: SavedModel,
    dtype: torch.dtype | None = torch.float32,
    state: dict[str, torch.Tensor] | None = None,
    *,
    plainly: bool = False,
) -> Loaded:
    """Load the model as its loader gives it for `dtype`, or for the saved type if that is None.

    Weights stay mapped from their files, and a cast that the loader asks for is put off until
    they are used. For transformers, `state` may stand in for the files, with no weight scaled.
    `plainly` leaves the loader to itself, as a user does.
    Raises InputError if it does not load, or needs code of its own.
    """
    decodes = saved.quantisation in DECODING and saved.library == "transformers"
    if saved.quantisation and not (decodes or state):
        raise InputError(
            f"{saved.label}: {saved.library} needs other kernels than torch's to run weights "
            f"quantised by {saved.quantisation}; compare the weights with `fpconv diff`"
        )
    library = library_of(saved)
    try:
        with quietly(library), _prepare_loader(lazily=not (plainly or saved.quantisation)):
            if saved.library == "transformers":
                module, found = _from_transformers(library, saved, dtype, state, plainly)
            elif saved.library == "timm":
                module, found = _from_timm(library, saved, dtype)
            else:
                module, found = _from_diffusers(library, saved, dtype)
    except (Error, MemoryError):
        raise
    except Exception as error:  # a loader raises whatever its model's code does
        raise InputError(
            f"{saved.label}: {saved.library} cannot load it ({first_line(error)}); "
            f"mend that, or {PYTHON_CALL}"
        ) from error
    return Loaded(module, sorted(found["missing_keys"]), sorted(found["unexpected_keys"]))


def library_of(saved: SavedModel) -> Any:
    with needs_extra("timm" if saved.library == "timm" else "check", f"{saved.label}: running it"):
        return import_module(saved.library)


def stored_format(module: nn.Module) -> torch.dtype:
    """Find the type of most of a model's weights, as they were before any loader cast them."""
    sizes: Counter[torch.dtype] = Counter()
    for value in module.parameters():
        sizes[stored_type(value)] += value.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def narrow_as_stored(module: nn.Module, dtype: torch.dtype) -> None:
    """Undo the loader's widening of 16-bit weights, which other runtimes do not make."""
    for part in module.modules():
        for name, value in part._parameters.items():
            if value is not None and stored_type(value) == dtype != value.dtype:
                part._parameters[name] = nn.Parameter(lazy(value, dtype))


def require_loaded(saved: SavedModel, loaded: Loaded, excused: Sequence[str] | None = None) -> None:
    """Refuse a model if its loader made up most of its tensors, or any beyond those `excused`."""
    module, missing, _ = loaded
    if excused is None and 2 * len(missing) > len(module.state_dict()):
        cause = f"its files lack most of {type(module).__name__}'s tensors, such as {missing[0]}"
    elif excused is not None and (lost := [name for name in missing if name not in excused]):
        cause = (
            f"its loader finds no values for {counted(len(lost), 'tensor')} ({some_of(lost, 2)})"
        )
    else:
        return
    raise InputError(f"{saved.label}: {cause}; see that its config belongs to its weights")


def require_values(module: nn.Module) -> None:
    if any(p.is_meta or isinstance(p, nn.UninitializedParameter) for p in module.parameters()):
        raise InputError(
            f"{type(module).__name__}: some of its weights have no values yet; load them first"
        )


def tensor_names(module: nn.Module, stored: Iterable[str]) -> dict[str, list[str]]:
    """List, for each parameter and buffer of a loaded model, the tensors that it was made from.

    `stored` are the names in its files. Tied parameters get the same list, and fused experts
    several names. What the files do not hold gets an empty one.
    """
    state = module.state_dict(keep_vars=True)
    sources: dict[int, list[str]] = {id(value): [] for value in state.values()}
    for name, source in _rename(module, stored, state):
        if name in state:
            sources[id(state[name])].append(source)
    return {name: sources[id(value)] for name, value in state.items()}


def _rename(module: Any, stored: Iterable[str], state: dict[str, Any]) -> list[tuple[str, str]]:
    if hasattr(module, "_fix_state_dict_keys_on_load"):  # diffusers
        names = {name: name for name in stored}
        module._fix_state_dict_keys_on_load(names)
        return list(names.items())
    from transformers.core_model_loading import WeightConverter, rename_source_key

    steps = module._weight_conversions or []
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    renamings = [step for step in steps if not isinstance(step, WeightConverter)]
    prefix, pairs = module.base_model_prefix, []
    for source in stored:
        name, pattern = rename_source_key(source, renamings, converters, prefix, state)
        # One stored tensor may be split among several parameters.
        splits = (step.target_patterns for step in converters if pattern in step.source_patterns)
        targets: list[str] = next(splits, [])
        pairs += [(name.replace(targets[0], other), source) for other in targets[1:]]
        pairs.append((name if name in state else source, source))
    return pairs


@contextmanager
def quietly(library: Any, *, bars: bool = True) -> Iterator[None]:
    """Silence a library's logs, of which the report says what matters, and perhaps all bars."""
    with ExitStack() as stack:
        logger = logging.getLogger(library.__name__)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if bars:  # ours too
            stack.enter_context(redirect_stderr(StringIO()))
        yield


def is_language_model(saved: SavedModel) -> bool:
    """Say whether a model predicts each token of a text from those before it."""
    is_other = saved.sentence_modules or saved.config.get("is_encoder_decoder")
    if saved.library != "transformers" or is_other:
        return False
    found = _transformers_class(library_of(saved), saved)
    if not hasattr(found, "can_generate"):  # the choice is left to the model's type
        return found is library_of(saved).AutoModelForCausalLM
    return bool(found.can_generate()) and "input_ids" in signature(found.forward).parameters


def _transformers_class(library: Any, saved: SavedModel) -> Any:
    model_class = _model_class(library, saved, library.PreTrainedModel)
    if model_class is None:
        # A class that has been renamed since, or none, leaves the choice to the model's type.
        is_older = saved.class_name.endswith("LMHeadModel")
        is_custom = "auto_map" in saved.config or saved.listed_in not in ("", saved.library)
        if saved.class_name and (is_custom or not is_older):
            raise _needs_own_code(saved)
        seq2seq = saved.config.get("is_encoder_decoder")
        with_head = library.AutoModelForSeq2SeqLM if seq2seq else library.AutoModelForCausalLM
        model_class = with_head if is_older else library.AutoModel
    if saved.config.get("model_type") not in library.CONFIG_MAPPING:
        raise _needs_own_code(saved)
    if saved.sentence_modules and not model_class.__name__.endswith("EncoderModel"):
        return library.AutoModel  # whatever head its config names, the embedding has none
    return getattr(library, saved.auto_class) if saved.auto_class else model_class


def _from_transformers(
    library: Any, saved: SavedModel, dtype: torch.dtype | None, state: Any, plainly: bool
) -> Any:
    model_class = _transformers_class(library, saved)
    config = library.AutoConfig.from_pretrained(saved.folder, **LOCAL)
    # A config may ask for a GPU's kernels, or for ones to be fetched from the hub and run.
    config._attn_implementation = config._experts_implementation = None
    if state:
        if model_class is library.AutoModelForCausalLM:  # which would want a folder
            model_class = library.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
    elif saved.quantisation and not plainly:
        config.quantization_config |= DECODING[saved.quantisation]
    module, found = model_class.from_pretrained(
        None if state else saved.folder,
        state_dict=state,
        config=config,
        dtype=dtype or "auto",
        variant=_variant(saved),
        weights_only=True,
        use_kernels=False,
        output_loading_info=True,
        **LOCAL,
    )
    if saved.quantisation and not (state or plainly):
        # compressed-tensors decodes in a hook, which must not be undone after the first pass.
        for hook in list(module._forward_pre_hooks.values()):
            hook(module, ())
    module.name_or_path = module.config.name_or_path = str(saved.folder)  # `state` leaves None
    if saved.sentence_modules:
        add_sentence_modules(module, saved)
    missing = add_adapter(module, saved) if saved.adapter else []
    held = module.state_dict().keys()  # a wrapper may have replaced what the loader made up
    return module, found | {"missing_keys": held & {*found["missing_keys"], *missing}}


def _from_timm(library: Any, saved: SavedModel, dtype: torch.dtype | None) -> Any:
    """timm loads strictly, and in float32 whatever its files hold."""
    module = library.create_model(f"local-dir:{saved.folder}", pretrained=True)
    return module.to(dtype or torch.float32).eval(), {"missing_keys": [], "unexpected_keys": []}


def _from_diffusers(library: Any, saved: SavedModel, dtype: torch.dtype | None) -> Any:
    model_class = _model_class(library, saved, library.ModelMixin)
    if model_class is None:
        raise _needs_own_code(saved)
    module, found = model_class.from_pretrained(
        saved.folder,
        torch_dtype=dtype or torch.float32,
        variant=_variant(saved),
        output_loading_info=True,
        local_files_only=True,
    )
    # Its config names no type, so users pass that of the files.
    if dtype is None and stored_format(module) != torch.float32:
        return _from_diffusers(library, saved, stored_format(module))
    return module, found


def _model_class(library: Any, saved: SavedModel, base: type) -> Any:
    home = library
    if saved.listed_in not in ("", saved.library):  # such as Stable Diffusion's safety checker
        home = getattr(import_module("diffusers.pipelines"), saved.listed_in, None)
    found = getattr(home, saved.class_name, None) if saved.class_name else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _needs_own_code(saved: SavedModel) -> OwnCodeError:
    name = saved.class_name or saved.config.get("model_type")
    if "auto_map" in saved.config or any(saved.folder.glob("*.py")):
        cause = "needs code of its own, which fpconv never runs;"
    else:
        cause = f"is not in this version of {saved.library}; upgrade that, or"
    return OwnCodeError(f"{saved.label}: {name} {cause} {PYTHON_CALL}")


def _variant(saved: SavedModel) -> str | None:
    """Return 'fp16' if the only weights are named as in model.fp16.safetensors."""
    variants = set()
    for file in saved.folder.iterdir():
        stem, *middle = file.stem.split(".")
        if file.suffix in (".safetensors", ".bin") and stem.partition("-")[0] in _WEIGHT_FILES:
            variants.add(middle[0].partition("-")[0] if middle else "")
    if "" in variants or not variants:
        return None
    if len(variants) > 1:
        raise InputError(
            f"{saved.label}: it holds only variants ({some_of(sorted(variants))}); "
            "put the one to check in a folder of its own"
        )
    return variants.pop()


class _LazyCasts(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten._to_copy.default and is_wide_float(kwargs.get("dtype")):
            if _is_mapped(args[0]):
                return lazy(args[0], kwargs["dtype"])
        elif func is aten.stack.default and all(map(_is_mapped, args[0])):
            return func([lazy(part, part.dtype) for part in args[0]], *args[1:])
        return func(*args, **kwargs)


def _is_mapped(value: torch.Tensor) -> bool:
    """Say whether a tensor is mapped from a file, as storage that cannot be resized is."""
    plain = value.is_cpu and is_wide_float(value.dtype) and not isinstance(value, LazyWeight)
    return plain and not value.untyped_storage().resizable()


@contextmanager
def _prepare_loader(*, lazily: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)  # for weights that the files lack
        if lazily:
            # A dispatch mode holds for one thread, so the loader must use no others.
            stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
            stack.enter_context(_LazyCasts())  # type: ignore[no-untyped-call]
        yield
