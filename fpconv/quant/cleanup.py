"""What configs and metadata should say once scaled weights are decoded.

`decoded` and `kept` are the local names of a model's scaled weights, by what the cast does to them.
"""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path

from fpconv.quant import CONFIG_FILES as CONFIG_FILES
from fpconv.quant import CONFIG_KEYS, LAYOUTS
from fpconv.quant.layouts import (
    Json,
    all_layouts,
    find_stated,
    get_layout,
    layout_of,
    read_settings,
)
from fpconv.quant.runtimes import LAZY_BFLOAT16
from fpconv.storage.jsonfile import CONFIG, objects_in


def config_after(
    file_name: str, document: Json, decoded: Sequence[str], kept: Sequence[str]
) -> Json | None:
    """Copy one of CONFIG_FILES to suit the output, or return None if it is to be dropped.

    Raise UsageError if no config can describe that mixture of decoded and kept weights.
    """
    document = copy.deepcopy(document)
    if not decoded:
        return document
    for name, producer in LAYOUTS.items():
        if producer.config_file == file_name:
            return document if get_layout(name).clean_file(document, decoded, kept) else None
    for stated in list(find_stated(document)):
        if not (layout := isinstance(stated, dict) and layout_of(stated)):
            continue
        if kept:
            layout.check_mixture(document, decoded, kept)
            layout.exempt(stated, decoded, kept)
        for key in () if kept else layout.config_keys:
            document.pop(key, None)
    for node in () if kept else objects_in(document):
        for key in CONFIG_KEYS:
            node.pop(key, None)
    return document


def metadata_after(
    metadata: dict[str, str], decoded: Iterable[str], kept: Iterable[str] = ()
) -> dict[str, str]:
    """Copy a safetensors header's metadata, without what it says of the decoded weights."""
    decoded, kept, metadata = list(decoded), list(kept), dict(metadata)
    for layout in all_layouts() if decoded else ():
        layout.clean_metadata(metadata, decoded, kept)
    return metadata


def runs_in_bfloat16_only(config: Json) -> bool:
    """Whether the loader of this config decodes weights to bfloat16, whatever the model is."""
    for stated in find_stated(config):
        settings = read_settings(Path(CONFIG), stated, config)
        if (layout := layout_of(settings.stated)) and layout.lazy_schemes(settings) & LAZY_BFLOAT16:
            return True
    return False
