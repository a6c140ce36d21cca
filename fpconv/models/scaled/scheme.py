"""The old home of these names, until their importers have moved."""

from typing import Any

from fpconv.models.scaled.cleanup import config_after, metadata_after
from fpconv.models.scaled.config import MODELOPT_FILE

__all__ = ["MODELOPT_FILE", "metadata_after", "update_config"]


def update_config(config: dict[str, Any], decoded: list[str], any_kept: bool) -> None:
    after = config_after("config.json", config, decoded, ["?"] * any_kept)
    config.clear()
    config.update(after or {})
