"""The encoders' sections of `config.json`, which lie beside the text model's in every family."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ...functional import InputError
from ..config import Config
from ..encoder_configs import Encoder, TimeSeries, Vision
from ..encoders.time_series import WINDOW_SIZE
from ..encoders.vision import ROPE_THETA
from .family import Json, choice, rope_parameters, whole

SECTIONS = {"vision": "vision_config", "time_series": "ts_config"}
TITLES = {"vision": "vision tower", "time_series": "time-series encoder"}

# From fields of each encoder's config to their keys: in its section, and beside it.
_SIZES = {
    "vision": {
        "layers": "depth", "hidden_size": "hidden_size", "heads": "num_heads", "mlp_size": "intermediate_size",
        "patch_size": "patch_size", "merge_size": "spatial_merge_size",
    },
    "time_series": {
        "layers": "encoder_layers", "hidden_size": "d_model", "heads": "encoder_attention_heads",
        "mlp_size": "encoder_ffn_dim", "max_positions": "max_source_positions", "input_size": "num_mel_bins",
        "output_size": "ts_adapt_out_dim",
    },
}  # fmt: skip
_TOKENS = {
    "vision": {
        "image_token": "image_token_id", "video_token": "video_token_id",
        "start_token": "vision_start_token_id", "end_token": "vision_end_token_id",
    },
    "time_series": {"token": "ts_token_id", "start_token": "ts_start_id", "end_token": "ts_end_id"},
}  # fmt: skip
# Settings that would change the maths, and the one value of each that we compute.
_FIXED: dict[str, Json] = {
    "vision": {
        "hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "temporal_patch_size": 2, "deepstack_visual_indexes": [],
    },
    "time_series": {"activation_function": "gelu", "ts_adapt_in_dim": 2 * WINDOW_SIZE},
}  # fmt: skip
# The values of the released code for what a file leaves out.
_DEFAULTS: dict[str, Json] = {
    "vision": {
        "layers": 27, "hidden_size": 1152, "heads": 16, "mlp_size": 4304, "patch_size": 16, "merge_size": 2,
        "image_token": 248056, "video_token": 248057, "start_token": 248053, "end_token": 248054,
    },
    "time_series": {size.name: size.default for size in fields(TimeSeries) if size.name in _SIZES["time_series"]},
}  # fmt: skip


def read(name: str, settings: Mapping[str, Any], text: Json, decoder: Config) -> Encoder:
    """One encoder of a `config.json`, whose section `text` describes `decoder`."""
    section, defaults = settings.get(SECTIONS[name]), _DEFAULTS[name]
    if name == "time_series" and settings.get("ts_forecaster_config") is not None:
        raise InputError(
            "its time-series encoder is of the kind that comes with a forecaster (ts_forecaster_config), which is not "
            "supported. Text, images and video work with this model."
        )
    if section is None:
        raise InputError(f"it has no {TITLES[name]} ({SECTIONS[name]})")
    if not isinstance(section, dict):
        raise InputError(f"{SECTIONS[name]} must be an object, not {reprlib.repr(section)}")
    for key, value in (_FIXED[name] | {"out_hidden_size": decoder.hidden_size}).items():
        choice(section, key, (value,))
    sizes = {size: whole(section, key, defaults.get(size)) for size, key in _SIZES[name].items()}
    sizes |= {token: whole(settings, key, defaults.get(token), least=0) for token, key in _TOKENS[name].items()}
    if name == "time_series":
        choice(section, "ts_hidden_dim", (sizes["output_size"],))
        return TimeSeries(**sizes)
    side = math.isqrt(whole(section, "num_position_embeddings", 48**2))
    choice(section, "num_position_embeddings", (side**2,))
    choice(section, "rope_parameters", ({"rope_type": "axial", "rope_theta": ROPE_THETA},))
    _check_axes(rope_parameters(text), decoder.rotary_dim // 2)
    return Vision(**sizes, table_side=side)


def _check_axes(rope: Json, frequencies: int) -> None:
    """Refuse any M-RoPE but the interleaved one, in which frequency j follows axis j % 3. Only media can tell."""
    choice(rope, "mrope_interleaved", (True,))
    counts = rope.get("mrope_section")
    match counts:
        case None:
            return
        case [int(), int(rows), int(columns)] if rows >= (frequencies + 1) // 3 and columns >= frequencies // 3:
            return
    raise InputError(
        f"mrope_section is {reprlib.repr(counts)}, but rows and columns must each get a third of the {frequencies} "
        "frequencies"
    )


def write(config: Config) -> Json:
    """The reverse of `read`, for all of a config's encoders."""
    settings: Json = {}
    for name, encoder in config.encoders.items():
        section = {key: getattr(encoder, size) for size, key in _SIZES[name].items()}
        if isinstance(encoder, Vision):
            section["num_position_embeddings"] = encoder.table_side**2
        else:
            section["ts_hidden_dim"] = encoder.output_size
        settings[SECTIONS[name]] = {**section, **_FIXED[name], "out_hidden_size": config.hidden_size}
        settings |= {key: getattr(encoder, token) for token, key in _TOKENS[name].items()}
    return settings
