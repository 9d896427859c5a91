"""From parameter leaves to the tensors of a Hugging Face checkpoint.

Names are spelled as in a text-only export (`model.layers.0...`); `canonical` brings the other spellings to that one.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from .. import functional as F
from ..functional.ops.weight_formats import FP8

TEXT_PREFIX = "model."
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ENCODER_PREFIXES = {"vision": "model.visual.", "time_series": "model.time_series."}

_TOP = {"embed.weight": EMBEDDING, "norm": "model.norm.weight", "head.weight": HEAD}
_MTP = {
    "embed_norm": "pre_fc_norm_embedding.weight",
    "hidden_norm": "pre_fc_norm_hidden.weight",
    "join.weight": "fc.weight",
    "norm": "norm.weight",
}
_IN_BLOCK = {
    "delta_net.input_norm": "input_layernorm.weight",
    "delta_net.conv": "linear_attn.conv1d.weight",
    "delta_net.a_log": "linear_attn.A_log",
    "delta_net.dt_bias": "linear_attn.dt_bias",
    "delta_net.norm": "linear_attn.norm.weight",
    "attention.input_norm": "input_layernorm.weight",
    "attention.q_norm": "self_attn.q_norm.weight",
    "attention.k_norm": "self_attn.k_norm.weight",
    "mlp.input_norm": "post_attention_layernorm.weight",
    "moe.input_norm": "post_attention_layernorm.weight",
}
# The modules that hold projections. Each projection takes its own name from its `F.Part`.
_MODULES = {
    "delta_net": "linear_attn",
    "attention": "self_attn",
    "moe": "mlp",
    "moe.shared": "mlp.shared_expert",
    "moe.experts": "mlp.experts",
}
_FUSED = {"moe.experts.gate_up.weight": "gate_up_proj", "moe.experts.down.weight": "down_proj"}
_MTP_OUTSIDE_BLOCK = "|".join(map(re.escape, _MTP.values()))


@dataclass(frozen=True)
class Piece:
    """One stored tensor, and the part of a leaf that it fills."""

    name: str
    shape: tuple[int, ...]  # on disk
    box: tuple[range, ...]  # one range for each axis of the leaf
    parts: tuple[F.Part, ...] = ()

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop) for span in self.box)


def usual_leaf_name(path: str) -> str:
    return _IN_BLOCK.get(path, path)


def usual_module_name(path: str) -> str:
    owner = path.rsplit(".", 1)[0]
    return _MODULES.get(owner, owner)


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints name what is inside a block. LoRA always goes by the defaults, as PEFT does.

    Attributes:
        leaf: From the path of a leaf without parts, such as `attention.q_norm`, to its stored name.
        module: From the path of a projection, such as `attention.qkv`, to the module that holds its parts.
        fused_experts: Whether a new checkpoint has one tensor for all routed experts, rather than one for each.
    """

    leaf: Callable[[str], str] = usual_leaf_name
    module: Callable[[str], str] = usual_module_name
    fused_experts: bool = True


def pieces(path: str, param: F.Param, fused: bool = True, naming: Naming = Naming()) -> list[Piece]:
    """The tensors that store the leaf at `path`.

    Args:
        path: The leaf's path in the model's parameters.
        param: Its abstract form.
        fused: Whether routed experts are one tensor, or one for each expert.
        naming: The family's names.
    """
    whole = tuple(map(range, param.shape))
    encoder, _, inner = path.partition(".")
    if encoder in ENCODER_PREFIXES:
        return [Piece(ENCODER_PREFIXES[encoder] + inner, _with_kernel(inner, param.shape), whole, param.parts)]
    prefix, inner = _locate(path)
    if not prefix:
        return [Piece(inner, param.shape, whole, param.parts)]
    if inner == "delta_net.conv":
        return [Piece(prefix + naming.leaf(inner), (param.shape[0], 1, param.shape[1]), whole)]
    if not param.parts or len(param.shape) < 2 or not inner.endswith(".weight"):
        return [Piece(prefix + naming.leaf(inner), param.shape, whole)]
    module = prefix + naming.module(inner.removesuffix(".weight"))
    if inner in _FUSED and fused:
        return [Piece(f"{module}.{_FUSED[inner]}", param.shape, whole, param.parts)]
    found = []
    rows = range(0)
    for name, group in groupby(param.parts, lambda part: part.name):
        parts = tuple(group)
        rows = range(rows.stop, rows.stop + sum(part.size for part in parts))
        shape = (len(rows), param.shape[-1])
        box = (rows, whole[-1])
        if inner in _FUSED:
            found += [Piece(f"{module}.{e}.{name}.weight", shape, (range(e, e + 1), *box), parts) for e in whole[0]]
        else:
            found.append(Piece(f"{module}.{name}.weight", (*param.shape[:-2], *shape), (*whole[:-2], *box), parts))
    return found


def _with_kernel(path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The stored shape of an encoder's leaf. A convolution's weight is a matrix in the parameters."""
    if path == "patch_embed.proj.weight":
        side = math.isqrt(shape[1] // 6)
        return shape[0], 3, 2, side, side
    if path == "encoder_embed.conv.weight":
        return shape[0], 1, shape[1]
    return (shape[0], shape[1] // 3, 3) if path in ("encoder.conv1.weight", "encoder.conv2.weight") else shape


def _locate(path: str) -> tuple[str, str]:
    """The stored prefix of a leaf's block, and its path inside that block. Outside a block: "", and its full name."""
    if found := re.fullmatch(r"layers\.(\d+)\.(.+)", path):
        return f"model.layers.{found[1]}.", found[2]
    if found := re.fullmatch(r"mtp\.(\d+)\.block\.(.+)", path):
        return f"mtp.layers.{found[1]}.", found[2]
    if found := re.fullmatch(r"mtp\.(\d+)\.(.+)", path):
        return "", ("mtp." if found[1] == "0" else f"mtp.layers.{found[1]}.") + _MTP[found[2]]
    return "", _TOP[path]


def canonical(name: str) -> str:
    """A stored name, as a text-only export spells it."""
    name = re.sub(r"^(model\.language_model\.|language_model\.model\.)", TEXT_PREFIX, name)
    name = re.sub(r"^language_model\.(?=lm_head\.|mtp\.)", "", name)
    name = re.sub(r"^(?=visual\.|time_series\.)", TEXT_PREFIX, name)
    name = re.sub(r"^mtp\.normal\.", "mtp.", name)
    return re.sub(rf"^mtp\.layers\.0\.(?=({_MTP_OUTSIDE_BLOCK})(_scale_inv)?$)", "mtp.", name)


@lru_cache(maxsize=4096)
def spellings(name: str) -> tuple[str, str]:
    """A module's name in a text-only model, and in a multimodal one."""
    name = canonical(name)
    return name, re.sub(r"^model\.(?=layers\.|embed_tokens|norm\.)", "model.language_model.", name)


def shared_with_first_head(name: str) -> str:
    """The first MTP head's tensor, where later heads may have none of their own; otherwise `name`."""
    return re.sub(rf"^mtp\.layers\.\d+\.(?=({_MTP_OUTSIDE_BLOCK})$)", "mtp.", name)


def scale_name(name: str) -> str:
    """The block scales of an FP8 tensor."""
    return FP8.stored_names(name)["scale"]


def in_backbone(name: str) -> bool:
    return name.startswith(("model.layers.", "model.embed_tokens.", "model.norm.", "lm_head."))


def encoder_of(name: str) -> str | None:
    """The encoder that a stored tensor or module belongs to, if any."""
    return next((encoder for encoder, prefix in ENCODER_PREFIXES.items() if name.startswith(prefix)), None)


def in_mtp(name: str) -> bool:
    return bool(re.match(rf"mtp\.(layers\.|{_MTP_OUTSIDE_BLOCK})", name))


def mtp_heads(names: list[str]) -> int:
    """How many MTP heads these names hold."""
    blocks = {name.split(".")[2] for name in names if name.startswith("mtp.layers.")}
    return len(blocks) or int(any(map(in_mtp, names)))
