"""Settings, presets and their validation. Nothing here imports torch."""

from derpll.config.presets import PRESETS
from derpll.config.settings import (
    SAMPLE_DATASET,
    TIMM,
    Recipe,
    Selection,
    Settings,
    Update,
    split_commas,
)

__all__ = [
    "PRESETS",
    "SAMPLE_DATASET",
    "TIMM",
    "Recipe",
    "Selection",
    "Settings",
    "Update",
    "split_commas",
]
