"""The model families. Each is one file, with its sizes and its checkpoints' conventions, and a place in `FAMILIES`."""

from dataclasses import fields
from typing import Any

from ...functional import InputError
from ..config import Config
from . import composed, llama, qwen3, qwen3_5

# A model is saved as the first family that describes all of it. The last describes any model of registered layers.
FAMILIES = (qwen3_5.FAMILY, qwen3.FAMILY, llama.FAMILY, composed.FAMILY)

PRESETS = {name: build for family in FAMILIES for name, build in family.presets.items()}
PRESET_ENCODERS = qwen3_5.PRESET_ENCODERS


def preset(name: str, *, encoders: bool = False, **changes: Any) -> Config:
    """A named model. `changes` replace its sizes; `layers=` and `mtp_heads=` count its blocks and MTP heads.

    With `encoders`, it also has the vision tower of its released model, and any time-series encoder.
    """
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
    known = ["layers", "mtp_heads", *(size.name for size in fields(Config) if not size.name.endswith("blocks"))]
    if unknown := [key for key in changes if key not in known]:
        raise InputError(f"a preset has no setting {unknown[0]!r}. Choose from: {', '.join(known)}.")
    return PRESETS[name](**(PRESET_ENCODERS[name] if encoders else {}) | changes)
