"""Write fpconv/quant/write_limits.json from the installed transformers. It takes minutes.

Each architecture is built without weights. fpconv's choice of layers, made from the names that a
checkpoint would have, is then compared with the modules that its config selects in the model.
"""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch
import transformers
from compressed_tensors.utils import match_named_modules
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import configuration_auto, modeling_auto
from transformers.quantizers import AutoHfQuantizer

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import BFLOAT16
from fpconv.core.schemes import FP8_CHANNEL
from fpconv.quant.layers import EXPERT
from fpconv.quant.layouts import get_layout
from fpconv.quant.runtimes import LIMITS_FILE
from fpconv.quant.select import Selection, module_of

TASKS = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")
SIZES = {"num_hidden_layers", "num_experts", "num_local_experts", "n_routed_experts"}
LIMITS = ("unloadable", "regrouped", "renamed", "needs_weight")


def architectures() -> dict[str, str]:
    """The usual class of each model type, but for those whose configs download something."""
    mappings = (*(f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS), "MODEL_MAPPING_NAMES")
    classes = {}
    for mapping in mappings:
        for kind, names in getattr(modeling_auto, mapping).items():
            classes.setdefault(kind, names if isinstance(names, str) else names[0])
    return {kind: name for kind, name in classes.items() if not re.match("timm|edgetam", kind)}


def build(kind: str, class_name: str) -> torch.nn.Module:
    """With few layers and experts, unless its other settings rule that out."""
    model_class, config_class = (
        getattr(transformers, class_name),
        configuration_auto.CONFIG_MAPPING[kind],
    )
    with torch.device("meta"):
        with suppress(Exception):
            small = config_class()
            text = small.get_text_config()
            for key in SIZES & vars(text).keys():
                setattr(text, key, min(getattr(text, key), 6))
            return model_class(small)
        return model_class(config_class())


def limits_of(model: torch.nn.Module) -> Iterator[str]:
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    loaded_as = {id(values): name.removesuffix(".weight") for name, values in state.items()}
    saved = revert_weight_conversion(model, dict(state))
    tensors = [Tensor(k, tuple(v.shape), DType.of(BFLOAT16), None) for k, v in saved.items()]
    chosen = Selection(
        tensors, model.config.to_dict(), FP8_CHANNEL, "compressed-tensors", lambda tensor: None
    )
    if not chosen.scaled:
        return
    scaled = {module_of(tensor): scheme for tensor, scheme in chosen.scaled.items()}
    settings = get_layout("compressed-tensors").config(chosen.modules())["quantization_config"]
    targeted = dict(match_named_modules(model, ["Linear"], settings["ignore"]))
    for module in targeted.values():
        module.weight_scale = torch.nn.Parameter(torch.empty(0))
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantizer.validate_environment()
    try:
        get_model_conversion_mapping(model, None, quantizer)
    except ValueError:
        yield "unloadable"
        return

    moves = {name: loaded_as.get(id(saved[f"{name}.weight"])) for name in scaled}
    moves = {name: to for name, to in moves.items() if to or not EXPERT.match(name)}
    if set(moves.values()) != set(targeted):
        yield "regrouped"
    elif any(name.split(".")[-1] != to.split(".")[-1] for name, to in moves.items()):
        yield "renamed"
    for module in targeted.values():
        del module.weight
    try:
        for module in model.modules():
            module._is_hf_initialized = False
        model.initialize_weights()
    except AttributeError:
        yield "needs_weight"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    found = {limit: [] for limit in LIMITS}
    for kind, class_name in sorted(architectures().items()):
        try:
            model = build(kind, class_name)
        except Exception as error:
            print(f"{kind}: not built from its default config ({type(error).__name__})")
            continue
        try:
            limits = list(limits_of(model))
        except InputError:
            print(f"{kind}: refused")
        except Exception as error:
            print(f"{kind}: not judged ({error!r:.80})")
        else:
            print(f"{kind}: {', '.join(limits) or 'fine'}", flush=True)
            for limit in limits:
                found[limit].append(kind)
    if not all(found.values()):
        raise SystemExit("a list came out empty, so transformers has changed; mend this script")
    version = ".".join(transformers.__version__.split(".")[:2])
    LIMITS_FILE.write_text(json.dumps({"transformers": version, **found}, indent=1) + "\n")


if __name__ == "__main__":
    main()
