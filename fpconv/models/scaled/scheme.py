"""The old home of these names, until their importers have moved."""

from fpconv.models.scaled.cleanup import metadata_after, update_config
from fpconv.models.scaled.config import MODELOPT_FILE

__all__ = ["MODELOPT_FILE", "metadata_after", "update_config"]
