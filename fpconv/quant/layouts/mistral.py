"""Mistral's own format: `consolidated*.safetensors`, described by `params.json`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fpconv.containers.base import Tensor
from fpconv.core.errors import UsageError
from fpconv.core.schemes import FP8_BLOCK, FP8_TENSOR, MXFP8, PER_TENSOR
from fpconv.quant import CONFIG_KEYS, LAYOUTS
from fpconv.quant.layouts import (
    Json,
    Layout,
    Naming,
    Settings,
    StoredModel,
    find_stated,
    parse_block,
    read_settings,
    unsupported,
)
from fpconv.quant.matching import match_all
from fpconv.storage.jsonfile import objects_in, read_json_object

_FILE = str(LAYOUTS["mistral"].config_file)
_NAMING = Naming((FP8_BLOCK, FP8_TENSOR, MXFP8), "weight", "qscale_weight")


class Mistral(Layout):
    scale_endings = (_NAMING.scale,)
    companions = ("qscale_act",)

    def recognises(self, stated: Json) -> bool:
        return "qformat_weight" in stated

    def parse_settings(self, path: Path, stated: Json) -> Settings:
        if stated["qformat_weight"] != "fp8_e4m3":
            raise unsupported(path, f"Mistral's {stated['qformat_weight']}")
        block = PER_TENSOR
        if stated.get("qscheme_weight") == "BLOCK":
            block = parse_block((stated["block_size_out"], stated["block_size_in"]))
        return Settings("fp8", {"fp8": [block]})

    def find_settings(self, model: StoredModel) -> Settings | None:
        # The same model may lie beside it in transformers' format, which config.json describes.
        by_file = model.has_scale_names and model.first_file.name.startswith("consolidated")
        path = model.folder / _FILE
        if not (
            path.is_file() and (by_file or any(n.endswith(_NAMING.scale) for n in model.tensors))
        ):
            return None
        document = read_json_object(path)
        stated = document.get("quantization") or next(find_stated(document), None)
        return read_settings(path, stated, document) if stated else None

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        return (match.claim() for match in match_all(model, _NAMING))

    def clean_file(self, document: Json, decoded: Sequence[str], kept: Sequence[str]) -> bool:
        for node in objects_in(document):
            for key in (*CONFIG_KEYS, "quantization"):
                if not kept:
                    node.pop(key, None)
                elif node.get(key):
                    raise UsageError(
                        f"{kept[0]} would stay quantised and {decoded[0]} would not, "
                        f"which {_FILE} cannot say; keep all the scaled weights or none"
                    )
        return True


LAYOUT = Mistral()
