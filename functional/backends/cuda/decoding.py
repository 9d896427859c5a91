"""The Triton back end's decoding operators. None has a gradient, and none makes the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch import REFERENCES
from ...core.run import Run
from ...ops.experts import Dispatch, grouped_matmul
from ...ops.linear import Params
from ...ops.lora import low_rank_updates
from ...ops.weight_formats import dense_weight
from .kernels.choose_experts import MOST_TOKENS, choose_experts
from .kernels.paged_attention import paged_attention
from .kernels.recurrent_inputs import recurrent_inputs
from .kernels.recurrent_step import recurrent_step
from .kernels.sampling import draw, position_keys
from .kernels.store_heads import store_heads
from .kernels.streamed_matmul import streamed_matmul

# Beyond these numbers of rows, cuBLAS is faster, for FP8 even though the weight must be dequantised for it.
MAX_PLAIN_ROWS = 16
MAX_FP8_ROWS = 128
MAX_EXPERT_ROWS = 2048


def fp8_matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """`x @ dequantize(weight, scale).T` for up to about `MAX_FP8_ROWS` rows, reading each FP8 byte once."""
    return streamed_matmul(x, weight, scale)


def _decoding_matmul(x: Tensor, params: Params, *, run: Run = Run()) -> Tensor:
    rows = x.shape[:-1].numel()
    if rows <= (MAX_FP8_ROWS if "scale" in params else MAX_PLAIN_ROWS):
        y = streamed_matmul(x, params["weight"], params.get("scale"))
    else:
        y = torch.nn.functional.linear(x, dense_weight(params, x.dtype, run))
    for pair in low_rank_updates(params):
        spec, b = pair["spec"], pair["b"].to(x.dtype)
        thin = _decoding_matmul(x, {"weight": pair["a"].to(x.dtype)}, run=run)
        y.view(rows, -1).narrow(1, spec.start, len(b)).addmm_(thin.view(rows, -1), b.T, alpha=spec.scale)
    return y


def _decoding_grouped_matmul(rows: Tensor, params: Params, counts: Tensor, *, run: Run = Run()) -> Tensor:
    if len(rows) > MAX_EXPERT_ROWS:
        return grouped_matmul(rows, dense_weight(params, rows.dtype, run), counts, run=run)
    return streamed_matmul(rows, params["weight"], params.get("scale"), counts)


def _decoding_dispatch(logits: Tensor, count: int, *, run: Run = Run()) -> tuple[Tensor, Dispatch]:
    return (choose_experts if len(logits) <= MOST_TOKENS else REFERENCES["decoding_dispatch"])(logits, count)


def _served(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, run=Run(), **kwargs: kernel(*args, **kwargs)


OPERATORS: dict[str, Callable[..., Any]] = {
    "decoding_matmul": _decoding_matmul,
    "decoding_grouped_matmul": _decoding_grouped_matmul,
    "decoding_dispatch": _decoding_dispatch,
    "draw": _served(draw),
    "position_keys": _served(position_keys),
    "paged_attention": _served(paged_attention),
    "prefill_inputs": _served(recurrent_inputs),
    "recurrent_step": _served(recurrent_step),
    "store_heads": _served(store_heads),
}
