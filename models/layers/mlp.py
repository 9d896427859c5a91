"""The feed-forward network, with a SwiGLU activation."""

from torch import Tensor

from ... import functional as F
from ...functional.core.dispatch import Fusable
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params
from ..config import Config, Layer
from .specs import projection


def mlp(config: Config, params: Params, x: Tensor, context: F.Context | None, run: F.Run) -> Tensor:
    """`down(silu(gate(x)) * up(x))`: [..., D] -> [..., D]."""
    return F.linear(params["down"], F.swiglu(F.linear(params["gate_up"], x, run=run), run=run), run=run)


def mlp_spec(config: Config, size: int | None = None) -> Params:
    hidden = config.hidden_size
    size = config.mlp_size if size is None else size
    return {
        "gate_up": projection(config, hidden, ("mlp", "embed"), F.Part("gate_proj", size), F.Part("up_proj", size)),
        "down": projection(config, size, ("embed", "mlp"), F.Part("down_proj", hidden)),
    }


def _step(config: Config, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run) -> Tensor:
    return mlp(config, params, x, None, run)


MLP = Layer("mlp", mlp_spec, Fusable("feed_forward", mlp), _step, per_token=True)
