"""What a model is: its sizes, and the layers of each block."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch

from ..functional import InputError, RopeScaling
from ..functional.core.tree import Tree, leaves, static
from .encoder_configs import ENCODERS, Encoder, TimeSeries, Vision


@static
@dataclass(frozen=True)
class CacheSizes:
    """What a layer needs to know to allocate its part of a decoding cache."""

    slots: int
    pages: int
    page_size: int
    drafts: int
    dtype: torch.dtype
    keeps_routes: bool = False  # whether layers of experts keep each token's choice of them

    @property
    def log_entries(self) -> int:
        """The tokens that a recurrent layer logs before it writes its state, which costs as much as reading it."""
        return max(8, self.drafts + 1)


@dataclass(frozen=True)
class Paged:
    """A leaf of a layer's cache with a value of this shape for each token, such as attention's keys.

    It is allocated as [pages, page size, *shape], by default in the model's dtype.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None


@dataclass(frozen=True)
class State:
    """A leaf of a layer's cache with one value of this shape for each sequence, such as a recurrent state.

    A layer that declares one always gets `x` as [n, T, D], with a row for each sequence, and this leaf as [n, *shape].
    It leaves the state after the last token there. deltafold fills the state with `initial` where a sequence starts,
    and takes rejected drafts back.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    initial: float = 0.0


@dataclass(frozen=True)
class Logged:
    """A leaf [slots, *shape] whose operators reset it and roll it back themselves, from a log instead of copies."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None


def takes(function: Any, count: int, *keywords: str) -> bool:
    """Whether it can be called with that many positional arguments, and these keywords."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    except ValueError:  # a built-in that does not say
        return True
    return True


_ARGUMENTS = {
    "spec": ("config",),
    "apply": ("config", "params", "x", "context", "run"),
    "step": ("config", "params", "x", "cache", "place", "run"),
    "cache": ("config", "params", "sizes", "run"),
}

Setting = bool | int | float | str | None

# What the layers of a model must agree on.
_MODEL_WIDE = (
    *("vocab_size", "hidden_size", "blocks", "mtp_blocks", "tied_head", "max_positions", "norm_eps", "norm_offset"),
    *("bidirectional_prompt", "experts", "experts_per_token", "balance_weight", "rope_scaling", *ENCODERS),
)


@dataclass(frozen=True)
class Layer:
    """One residual branch of a block. The model norms its input, and adds its output to the stream.

    Args:
        name: The key of its parameters in a block.
        spec: `spec(config)` gives a dict of `F.Param`.
        apply: `apply(config, params, x, context, run)` maps [B, T, D] to [B, T, D]. It may return `(y, values)`, with a
            dict of one value [B, T] for each token. Their means become metrics, and that of `loss` joins the loss.
        step: To decode, `step(config, params, x, cache, place, run)` is the same map for tokens that follow those in
            `cache`, which it overwrites.
        cache: If it remembers anything, `cache(config, params, sizes, run)` gives a dict of `State` and `Paged`.
        per_token: Promises that no token's output depends on another token, so that `sp` may split them.
        settings: Numbers, strings or booleans by name, which its functions see as attributes of `config`. A name is
            new, or is a field of `Config` whose value it replaces for this layer.
    """

    name: str
    spec: Callable[["Config"], Tree] = field(repr=False)
    apply: Callable[..., Any] = field(repr=False)
    step: Callable[..., Any] | None = field(default=None, repr=False)
    cache: Callable[..., Tree] | None = field(default=None, repr=False)
    per_token: bool = field(default=False, repr=False, kw_only=True)
    settings: Any = field(default=(), kw_only=True)  # given as a dict, and kept as sorted pairs so that it hashes

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and callable(self.spec)):
            raise InputError(
                "models.Layer takes a name, then the functions spec(config) and apply(config, params, ...)"
            )
        check_functions(self, "spec", "apply")
        try:
            settings = dict(self.settings)
        except (TypeError, ValueError):
            raise InputError(f"the settings of the layer {self.name!r} must be a dict, not {self.settings!r}") from None
        for name, value in settings.items():
            is_field = name in Config.__dataclass_fields__
            if name in _MODEL_WIDE or not str(name).isidentifier() or (hasattr(Config, name) and not is_field):
                raise InputError(f"{name!r} cannot be a setting of the layer {self.name!r} alone")
            if not isinstance(value, Setting):
                raise InputError(f"the setting {name} must be a number, a string, a boolean or None, not {value!r}")
        object.__setattr__(self, "settings", tuple(sorted(settings.items())))

    def with_settings(self, **values: Setting) -> "Layer":
        """This layer with other values for its own settings, or for fields of `Config` such as `attention_window`."""
        settings = dict(self.settings)
        known = [*settings, *(name for name in Config.__dataclass_fields__ if name not in _MODEL_WIDE)]
        if unknown := [name for name in values if name not in known]:
            raise InputError(f"the layer {self.name!r} has no setting {unknown[0]!r}. Choose from: {', '.join(known)}.")
        return replace(self, settings=settings | values)


def check_functions(layer: Layer, *names: str) -> None:
    """Refuse those of a layer's functions that the model could not call."""
    for name in names:
        if (function := getattr(layer, name)) is not None and not takes(function, len(_ARGUMENTS[name])):
            raise InputError(
                f"the `{name}` of the layer {layer.name!r} must be a function of ({', '.join(_ARGUMENTS[name])})"
            )


Block = tuple[Layer, ...]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder, and any encoders of media before it. Sizes that none of its layers reads may stay 0."""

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
    rope_scaling: RopeScaling | None = None

    vision: Vision | None = None
    time_series: TimeSeries | None = None

    def __post_init__(self) -> None:
        for size in fields(self):
            value = getattr(self, size.name)
            if size.type is int and (not isinstance(value, int) or isinstance(value, bool) or value < 0):
                raise InputError(f"{size.name} must be a whole number, not {value!r}")
        for name, kind in {"rope_scaling": RopeScaling, **ENCODERS}.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise InputError(f"{name} must be a {kind.__name__} or None, not {value!r}")
        if outside := [token for token in self.placeholder_tokens if token >= self.vocab_size]:
            raise InputError(f"the placeholder token {outside[0]} is outside the vocabulary of {self.vocab_size}")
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
            if not isinstance(block, tuple | list) or not all(isinstance(layer, Layer) for layer in block):
                raise InputError(f"each of a Config's blocks must be a tuple of models.Layer, not {block!r}")
        for block in (*self.blocks, *self.mtp_blocks):
            names = [layer.name for layer in block]
            if len(set(names)) < len(names) or _without_settings(self.block_with(names)) != _without_settings(block):
                raise InputError(f"the layer names {names} are ambiguous: give different layers different names")
        views = {layer.settings: self._with(dict(layer.settings)) for layer in self._layers if layer.settings}
        object.__setattr__(self, "_views", views)

    @property
    def encoders(self) -> dict[str, Encoder]:
        """The encoders that this model has, by their keys in its parameters."""
        return {name: getattr(self, name) for name in ENCODERS if getattr(self, name) is not None}

    def with_encoders(self, encoders: Mapping[str, Any]) -> "Config":
        """The same decoder with these encoders, by their keys, and no others."""
        return replace(self, vision=encoders.get("vision"), time_series=encoders.get("time_series"))

    @property
    def placeholder_tokens(self) -> tuple[int, ...]:
        """The ids that stand for media in a prompt, and so must never be sampled."""
        return tuple(token for encoder in self.encoders.values() for token in encoder.placeholder_tokens)

    @property
    def _layers(self) -> set[Layer]:
        return {layer for block in (*self.blocks, *self.mtp_blocks) for layer in block}

    def _with(self, settings: dict[str, Any]) -> "Config":
        changed = {name: value for name, value in settings.items() if name in self.__dataclass_fields__}
        view = replace(self, blocks=(), mtp_blocks=(), **changed)  # checks them, with no layers to make views for
        vars(view).update(settings, blocks=self.blocks, mtp_blocks=self.mtp_blocks)
        return view

    def for_layer(self, layer: Layer) -> "Config":
        """The config that a layer's functions get: this one, with the layer's settings as attributes."""
        if not layer.settings:
            return self
        return self._views.get(layer.settings) or self._with(dict(layer.settings))  # type: ignore[attr-defined]

    def with_mtp_heads(self, count: int) -> "Config":
        """This model with `count` MTP heads. New ones are shaped like its last block that has attention."""
        blocks = (*self.blocks, *self.mtp_blocks)
        like = [block for block in blocks if any(layer.name == "attention" for layer in block)][-1:]
        if count > len(self.mtp_blocks) and not like:
            raise InputError("an MTP head needs attention, and no block of this model has any")
        return replace(self, mtp_blocks=(*self.mtp_blocks, *like * count)[:count])

    @cached_property
    def whole_batch_layers(self) -> frozenset[Layer]:
        """The layers that `sp` can split neither by tokens nor by heads."""
        mixers = (layer for layer in self._layers if not layer.per_token)
        axes = {layer: [param.axes for param in leaves(layer.spec(self.for_layer(layer)))] for layer in mixers}
        return frozenset(layer for layer in axes if not any("heads" in names for names in axes[layer]))

    @cached_property
    def _blocks_by_names(self) -> dict[frozenset[str], Block]:
        return {frozenset(layer.name for layer in block): block for block in (*self.blocks, *self.mtp_blocks)}

    def block_with(self, names: Collection[str]) -> Block:
        """The last block whose parameters have these keys."""
        if (block := self._blocks_by_names.get(frozenset(names))) is None:
            raise InputError(f"the parameters hold a block of {sorted(names)}, which this config does not have")
        return block


def _without_settings(block: Block) -> list[Layer]:
    return [replace(layer, settings=()) if layer.settings else layer for layer in block]
