"""Loading a saved model with its own library, which is never allowed to run the folder's code."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from importlib import import_module
from io import StringIO
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fpconv.activations.lazy import LazyWeight, aten, is_wide_float, lazy
from fpconv.activations.saved import PYTHON_CALL, SavedModel
from fpconv.errors import Error, InputError, first_line, needs_extra, some_of

LOCAL = {"local_files_only": True, "trust_remote_code": False}
_WEIGHT_FILES = ("model", "pytorch_model", "diffusion_pytorch_model")


def load(saved: SavedModel, dtype: torch.dtype | None = torch.float32) -> nn.Module:
    """The model as its loader gives it for `dtype`, or for the saved type if that is None.

    Weights stay mapped from their files, and a cast that the loader asks for is put off until
    they are used. Raises InputError if it does not load, or needs code of its own.
    """
    with needs_extra("check", f"{saved.label}: running it"):
        library = import_module(saved.library)
    try:
        with quietly(library), _casts_put_off(saved):
            loader = _from_transformers if saved.library == "transformers" else _from_diffusers
            module, found = loader(library, saved, dtype)
    except (Error, MemoryError):
        raise
    except Exception as error:  # a loader raises whatever its model's code does
        raise InputError(
            f"{saved.label}: {saved.library} cannot load it ({first_line(error)}); "
            f"mend that, or {PYTHON_CALL}"
        ) from error
    module._fpconv_missing = sorted(found["missing_keys"])
    loaded: nn.Module = module
    return loaded


def missing_weights(module: nn.Module) -> list[str]:
    """The parameters that the files lacked, and that the loader made up."""
    return list(vars(module).get("_fpconv_missing", ()))


def tensor_names(module: nn.Module, stored: Iterable[str]) -> dict[str, list[str]]:
    """For each parameter and buffer of a loaded model, those of `stored` that it was made from.

    `stored` are the names in its files. Tied parameters get the same list, and fused experts
    several names. What the files do not hold gets an empty one.
    """
    state = module.state_dict(keep_vars=True)
    sources: dict[int, list[str]] = {id(value): [] for value in state.values()}
    for name, source in _renamed(module, stored, state):
        if name in state:
            sources[id(state[name])].append(source)
    return {name: sources[id(value)] for name, value in state.items()}


def _renamed(module: Any, stored: Iterable[str], state: dict[str, Any]) -> list[tuple[str, str]]:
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
        targets = next((c.target_patterns for c in converters if pattern in c.source_patterns), [])
        pairs += [(name.replace(targets[0], other), source) for other in targets[1:]]
        pairs.append((name if name in state else source, source))
    return pairs


@contextmanager
def quietly(library: Any) -> Iterator[None]:
    """The report says what matters of a loader's logs and progress bars."""
    with ExitStack() as stack:
        stack.callback(library.logging.set_verbosity, library.logging.get_verbosity())
        library.logging.set_verbosity(library.logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(StringIO()))
        yield


def _from_transformers(library: Any, saved: SavedModel, dtype: torch.dtype | None) -> Any:
    known = saved.config.get("model_type") in library.CONFIG_MAPPING
    model_class = _class_in(library, saved.class_name, library.PreTrainedModel)
    if not known or (model_class is None and saved.class_name and "auto_map" in saved.config):
        raise _needs_own_code(saved)
    if model_class is None and saved.class_name:
        renamed = saved.class_name.endswith(("LMHeadModel", "WithLMHeadModel"))
        if not renamed:
            raise _needs_own_code(saved)
        seq2seq = saved.config.get("is_encoder_decoder")
        model_class = library.AutoModelForSeq2SeqLM if seq2seq else library.AutoModelForCausalLM
    config = library.AutoConfig.from_pretrained(saved.folder, **LOCAL)
    return (model_class or library.AutoModel).from_pretrained(
        saved.folder,
        config=config,
        dtype=dtype or "auto",
        variant=_variant(saved),
        weights_only=True,
        output_loading_info=True,
        **LOCAL,
    )


def _from_diffusers(library: Any, saved: SavedModel, dtype: torch.dtype | None) -> Any:
    model_class = _class_in(library, saved.class_name, library.ModelMixin)
    if model_class is None:
        raise _needs_own_code(saved)
    return model_class.from_pretrained(
        saved.folder,
        torch_dtype=dtype,
        variant=_variant(saved),
        output_loading_info=True,
        local_files_only=True,
    )


def _class_in(library: Any, name: str, base: type) -> Any:
    found = getattr(library, name, None) if name else None
    return found if isinstance(found, type) and issubclass(found, base) else None


def _needs_own_code(saved: SavedModel) -> InputError:
    name = saved.class_name or saved.config.get("model_type")
    if "auto_map" in saved.config:
        cause = "needs code of its own, which fpconv never runs;"
    else:
        cause = f"is not in this version of {saved.library}; upgrade that, or"
    return InputError(f"{saved.label}: {name} {cause} {PYTHON_CALL}")


def _variant(saved: SavedModel) -> str | None:
    """'fp16' if the only weights are named as in model.fp16.safetensors."""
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
            value = args[0]
            plain = value.is_cpu and not isinstance(value, LazyWeight)
            # Only storage that is mapped from a file cannot be resized.
            if plain and is_wide_float(value.dtype) and not value.untyped_storage().resizable():
                return lazy(value, kwargs["dtype"])
        return func(*args, **kwargs)


@contextmanager
def _casts_put_off(saved: SavedModel) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)  # for weights that the files lack
        if not saved.is_quantised:
            # A dispatch mode holds for one thread, so the loader must use no others.
            stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
            stack.enter_context(_LazyCasts())
        yield
