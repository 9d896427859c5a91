"""Sample calls of the layers that a back end may replace whole. `doctor --check` runs them beside the operators'."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ...functional.ops.lora import LowRank
from ...functional.testing import operator_calls
from ...functional.testing.operator_calls import Sample
from ..config import Config, Layer
from ..layers import ATTENTION, DELTA_NET, MLP


def samples(
    device: torch.device | str, dtype: torch.dtype, lengths: tuple[int, ...] = (1, 63, 64, 65, 200), head_dim: int = 128
) -> dict[str, Sample]:
    """The operators' samples, and one for each such layer, with LoRA on its projections."""
    config = Config(
        vocab_size=8, hidden_size=3 * head_dim, blocks=(), mlp_size=8 * head_dim, rope_theta=1e7,
        heads=4, kv_heads=2, head_dim=2 * head_dim, rotary_dim=head_dim // 2,
        delta_key_heads=2, delta_value_heads=4, delta_key_dim=head_dim, delta_value_dim=head_dim,
    )  # fmt: skip
    context = F.pack([[0] * length for length in lengths], max(lengths) + 3, device=device).context
    generator = torch.Generator().manual_seed(0)

    def random(shape: tuple[int, ...], scale: float, kind: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, kind or dtype)

    def leaf(path: str, param: F.Param) -> Tensor:
        values = random(param.shape, param.shape[-1] ** -0.5 if len(param.shape) > 1 else 0.3, param.dtype)
        return values - 2 if path == "a_log" else values  # or the state would decay at once

    def adapted(projection: dict[str, Any]) -> dict[str, Any]:
        """With an update of each half of the outputs, or of all of them where there are as many as the model's."""
        outputs, inputs = projection["weight"].shape
        rows = outputs if outputs == config.hidden_size else outputs // 2
        updates = {
            str(start): {
                "a": random((8, inputs), inputs**-0.5),
                "b": random((rows, 8), 0.1),
                "spec": LowRank(start, 2.0),
            }
            for start in range(0, outputs, rows)
        }
        return {**projection, "lora": updates}

    def sample(layer: Layer) -> Sample:
        params = F.tree.map_with_path(leaf, layer.spec(config))
        params = {name: adapted(node) if isinstance(node, dict) else node for name, node in params.items()}
        x = random((context.rows, context.length, config.hidden_size), 1.0)
        return partial(layer.apply, config), (params, x, context)

    layers = {"gated_delta_net": DELTA_NET, "gated_attention": ATTENTION, "feed_forward": MLP}
    return operator_calls.samples(device, dtype, lengths, head_dim) | {
        name: sample(layer) for name, layer in layers.items()
    }
