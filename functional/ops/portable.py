"""Layer norm and GELU, written to be accurate on every device. torch's own versions are not."""

import torch
from torch import Tensor

from ..core.numerics import widen


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    # On a CPU, torch sums the weight's gradient in the input's type. In bfloat16 that is 40% off after 2,000 rows.
    wide = widen(x) if x.device.type == "cpu" else x
    normed = torch.nn.functional.layer_norm(wide, weight.shape, weight.to(wide.dtype), bias.to(wide.dtype), eps)
    return normed.to(x.dtype)


def exact_gelu(x: Tensor) -> Tensor:
    if x.device.type in ("cpu", "cuda"):
        return torch.nn.functional.gelu(x)
    wide = widen(x)  # Ascend documents only the tanh form
    return (wide * (0.5 + 0.5 * torch.erf(wide * 0.5**0.5))).to(x.dtype)
