"""What a model is: its sizes, and the layers of each block."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch

from ..functional import InputError
from ..functional.core.tree import Tree, leaves, static


@static
@dataclass(frozen=True)
class CacheSizes:
    """What a layer needs to know to allocate its part of a decoding cache."""

    slots: int
    pages: int
    page_size: int
    drafts: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Layer:
    """One residual branch of a block. The model norms its input, and adds its output to the stream.

    `spec(config)` gives a dict of `F.Param`, stored under `name`. `apply(config, params, x, context, run)` maps
    [B, T, D] to [B, T, D].

    To decode, it needs `step(config, params, x, cache, place, run)`, the same map for tokens that follow those in
    `cache`, which it overwrites. If it remembers anything, `cache(config, params, sizes, run)` gives the empty dict.

    `per_token` promises that no token's output depends on another token, so that `sp` may split them.
    """

    name: str
    spec: Callable[["Config"], Tree] = field(repr=False)
    apply: Callable[..., Any] = field(repr=False)
    step: Callable[..., torch.Tensor] | None = field(default=None, repr=False)
    cache: Callable[..., Tree] | None = field(default=None, repr=False)
    per_token: bool = field(default=False, repr=False, kw_only=True)


Block = tuple[Layer, ...]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder. Sizes that none of its layers reads may stay 0."""

    vocab_size: int
    hidden_size: int
    blocks: tuple[Block, ...]
    tied_head: bool = False
    max_positions: int = 262144
    norm_eps: float = 1e-6
    norm_offset: float = 1.0  # norms multiply by this plus their weight
    init_std: float = 0.02

    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    rotary_dim: int = 0
    rope_theta: float = 1e7
    qk_norm: bool = True
    attention_gate: bool = True
    bidirectional_prompt: bool = False  # the checkpoint was trained to attend both ways over a whole prompt

    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0
    conv_width: int = 4

    mlp_size: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    shared_expert_size: int = 0  # 0 is none
    balance_weight: float = 0.001

    mtp_blocks: tuple[Block, ...] = ()  # one for each multi-token prediction head that has weights of its own
    normalize_top_k: bool = True  # a token's routing weights sum to 1
    attention_window: int = 0  # a token sees this many, itself included; 0 is all

    def __post_init__(self) -> None:
        for size in fields(self):
            value = getattr(self, size.name)
            if size.type is int and (not isinstance(value, int) or isinstance(value, bool) or value < 0):
                raise InputError(f"{size.name} must be a whole number, not {value!r}")
        for many, few in ("heads", "kv_heads"), ("delta_value_heads", "delta_key_heads"):
            count, group = getattr(self, many), getattr(self, few)
            if count and (not group or count % group):
                raise InputError(f"{many}={count} must be a multiple of {few}={group}")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise InputError(f"rotary_dim={self.rotary_dim} must be even and at most head_dim={self.head_dim}")
        if self.experts_per_token > self.experts:
            raise InputError(f"experts_per_token={self.experts_per_token} exceeds experts={self.experts}")
        if self.experts and not self.experts_per_token:
            raise InputError(f"no token would reach the {self.experts} experts. Set experts_per_token.")
        for block in (*self.blocks, *self.mtp_blocks):
            names = [layer.name for layer in block]
            if len(set(names)) < len(names) or self.block_with(names) != block:
                raise InputError(f"the layer names {names} are ambiguous: give different layers different names")

    def with_mtp_heads(self, count: int) -> "Config":
        """This model with `count` prediction heads. New ones are shaped like its last block that has attention."""
        blocks = (*self.blocks, *self.mtp_blocks)
        like = [block for block in blocks if any(layer.name == "attention" for layer in block)][-1:]
        if count > len(self.mtp_blocks) and not like:
            raise InputError("a prediction head needs attention, and no block of this model has any")
        return replace(self, mtp_blocks=(*self.mtp_blocks, *like * count)[:count])

    @cached_property
    def whole_batch_layers(self) -> frozenset[Layer]:
        """The layers that `sp` can split neither by tokens nor by heads."""
        layers = {layer for block in (*self.blocks, *self.mtp_blocks) for layer in block if not layer.per_token}
        return frozenset(own for own in layers if not any("heads" in param.axes for param in leaves(own.spec(self))))

    @cached_property
    def _blocks_by_names(self) -> dict[frozenset[str], Block]:
        return {frozenset(layer.name for layer in block): block for block in (*self.blocks, *self.mtp_blocks)}

    def block_with(self, names: Collection[str]) -> Block:
        """The block whose parameters have these keys."""
        if (block := self._blocks_by_names.get(frozenset(names))) is None:
            raise InputError(f"the parameters hold a block of {sorted(names)}, which this config does not have")
        return block
