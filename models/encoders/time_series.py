"""Intern-S2-Preview's time-series encoder: a small transformer sums up each window, and a causal Whisper reads them.

Series are packed, so none sees another's end or any padding.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad, relu

from ... import functional as F
from ...functional.core.context import send, shift_left
from ...functional.core.numerics import widen
from ...functional.ops.linear import Params
from ...functional.ops.portable import exact_gelu
from ..config import Config
from ..encoder_configs import TimeSeries
from . import common
from .common import (
    dense,
    dense_spec,
    dense_specs,
    from_row,
    matrix,
    norm_spec,
    segments,
    table_spec,
    vector,
)

layer_norm = partial(common.layer_norm, eps=1e-5)

# The released code fixes the sizes of the windows' transformer.
WINDOW_SIZE, WINDOW_HEADS, WINDOW_MLP_SIZE, WINDOW_KERNEL = 128, 8, 2048, 5
STEPS_AT_ONCE = 1 << 16  # of all windows. Each has WINDOW_MLP_SIZE activations


def spec(config: Config, sizes: TimeSeries) -> Params:
    width, output = sizes.hidden_size, sizes.output_size
    window_layer = {
        "self_attn": {
            "in_proj_weight": matrix(config, WINDOW_SIZE, 3 * WINDOW_SIZE),
            "in_proj_bias": vector(3 * WINDOW_SIZE),
            "out_proj": dense_spec(config, WINDOW_SIZE, WINDOW_SIZE),
        },
        "norm1": norm_spec(WINDOW_SIZE),
        "linear1": dense_spec(config, WINDOW_SIZE, WINDOW_MLP_SIZE),
        "linear2": dense_spec(config, WINDOW_MLP_SIZE, WINDOW_SIZE),
        "norm2": norm_spec(WINDOW_SIZE),
    }
    layer = {
        "self_attn_layer_norm": norm_spec(width),
        "self_attn": {
            "k_proj": {"weight": matrix(config, width, width, "k_proj")},
            **dense_specs(config, q_proj=(width, width), v_proj=(width, width), out_proj=(width, width)),
        },
        "final_layer_norm": norm_spec(width),
        **dense_specs(config, fc1=(width, sizes.mlp_size), fc2=(sizes.mlp_size, width)),
    }
    hidden = config.hidden_size
    return {
        "encoder_embed": {
            "conv": _by_inputs(dense_spec(config, WINDOW_KERNEL, WINDOW_SIZE)),
            "transformer_encoder": {"layers": [window_layer]},
        },
        "encoder": {
            "adapt_in": _by_inputs(dense_spec(config, 2 * WINDOW_SIZE, sizes.input_size, "adapt_in")),
            "conv1": _by_inputs(dense_spec(config, 3 * sizes.input_size, width)),
            "conv2": _by_inputs(dense_spec(config, 3 * width, width)),
            "embed_positions": table_spec(config, sizes.max_positions, width),
            "layers": [layer] * sizes.layers,
            "layer_norm": norm_spec(width),
            **dense_specs(config, adapt_out=(width, output)),
        },
        "projector": {
            "layer_norm": norm_spec(output),
            **dense_specs(config, linear_1=(output, hidden), linear_2=(hidden, hidden)),
        },
    }


def _by_inputs(projection: Params) -> Params:
    """With initial weights that keep its input's scale. Small ones would lose the signal under the positions."""
    weight = projection["weight"]
    return projection | {"weight": dataclasses.replace(weight, init=F.normal(weight.shape[1] ** -0.5))}


def independent_parts(item: F.Media) -> list[F.Media]:
    return [item]


def encode(sizes: TimeSeries, params: Params, series: Sequence[F.Media], run: F.Run) -> Tensor:
    """The vectors [tokens, D] of some series, in their order."""
    encoder, table = params["encoder"], params["encoder"]["embed_positions"]["weight"]
    counts, first = [item.token_count for item in series], series[0].first_token

    # Each series gets two rows for each token. Where its pairs of windows are odd, the last row stays zero.
    pairs = [summary.view(-1, 2 * WINDOW_SIZE) for summary in _summaries(params["encoder_embed"], series, run)]
    rows = segments([2 * count for count in counts], table.device)
    x = torch.cat([pad(own, (0, 0, 0, len(own) % 2)) for own in pairs]).view(rows.rows, rows.length, -1)
    is_real = torch.cat([torch.arange(2 * count) < len(own) for count, own in zip(counts, pairs, strict=True)])
    is_real = send(is_real, table.device).view(rows.rows, rows.length, 1)
    x = dense(encoder["adapt_in"], x, from_row(run, 2 * first)) * is_real
    x = exact_gelu(dense(encoder["conv1"], _with_neighbours(x, rows), run)) * is_real
    x = exact_gelu(dense(encoder["conv2"], _with_neighbours(x, rows)[:, ::2], run))

    context, run = segments(counts, table.device), from_row(run, first)
    positions = context.positions.clamp(max=sizes.max_positions)
    x = x + torch.nn.functional.embedding(positions, pad(table, (0, 0, 0, 1)))
    x = F.scan(partial(_layer, sizes, run), x, encoder["layers"], context, run=run)
    x = dense(encoder["adapt_out"], layer_norm(encoder["layer_norm"], x), run)
    projector = params["projector"]
    x = exact_gelu(dense(projector["linear_1"], layer_norm(projector["layer_norm"], x), run))
    return dense(projector["linear_2"], x, run).flatten(0, 1)


def _with_neighbours(x: Tensor, context: F.Context) -> Tensor:
    """[B, T, C] -> [B, T, 3 C]: what a convolution of width 3 reads, with zeros beyond each series' ends."""
    return torch.stack([shift_left(x, -1, context), x, shift_left(x, 1, context)], -1).flatten(2)


def _layer(sizes: TimeSeries, run: F.Run, params: Params, x: Tensor, context: F.Context) -> Tensor:
    normed, attention = layer_norm(params["self_attn_layer_norm"], x), params["self_attn"]
    q, k, v = (dense(attention[f"{name}_proj"], normed, run).unflatten(-1, (sizes.heads, -1)) for name in "qkv")
    # A series' tokens have much in common. Softmax ignores what all keys share, but in 16 bits the rounding errors of
    # fused attention's backward grow with it.
    k = torch.cat([keys - keys.mean(0) for keys in k.flatten(0, 1).split(context.lengths)]).view(k.shape)
    x = x + dense(attention["out_proj"], F.attention(q, k, v, context, run=run).flatten(2), run)
    return x + dense(
        params["fc2"], exact_gelu(dense(params["fc1"], layer_norm(params["final_layer_norm"], x), run)), run
    )


def _summaries(params: Params, series: Sequence[F.Media], run: F.Run) -> list[Tensor]:
    """For each series, a vector for each of its windows: [windows, WINDOW_SIZE]."""
    summarize, summaries = partial(_summarize, run), []
    summarize_part = F.remat(summarize) if run.remat else summarize
    for steps, group in groupby(series, lambda item: item.values.shape[1]):
        windows = [item.values for item in group]
        # The released model reshapes [windows, steps, channels] with no transpose, so a row mixes the channels.
        x = torch.cat([own.reshape(-1, steps) for own in windows]).to(params["conv"]["weight"].dtype)
        rows = torch.cat([summarize_part(params, part) for part in x.split(STEPS_AT_ONCE // steps)])
        by_series = zip(windows, rows.split([own.numel() // steps for own in windows]), strict=True)
        summaries += [own_rows.view(len(own), -1, WINDOW_SIZE).mean(1) for own, own_rows in by_series]
    return summaries


def _summarize(run: F.Run, params: Params, windows: Tensor) -> Tensor:
    """[rows, steps] -> [rows, WINDOW_SIZE], by one bidirectional layer with its norms after the residuals."""
    (count, steps), (layer,) = windows.shape, params["transformer_encoder"]["layers"]
    margin = WINDOW_KERNEL // 2
    x = relu(dense(params["conv"], pad(windows, (margin, margin)).unfold(1, WINDOW_KERNEL, 1), run))
    cos, sin = F.rotary_angles(torch.arange(steps, device=x.device), WINDOW_SIZE, 1e4, dtype=x.dtype)
    x = (widen(x) + torch.stack([sin, cos], -1).flatten(1)).to(x.dtype)

    attention, context = layer["self_attn"], segments([steps] * count, x.device, bidirectional=True)
    heads = dense({"weight": attention["in_proj_weight"], "bias": attention["in_proj_bias"]}, x, run)
    q, k, v = heads.unflatten(-1, (3, WINDOW_HEADS, -1)).unbind(2)
    x = layer_norm(
        layer["norm1"], x + dense(attention["out_proj"], F.attention(q, k, v, context, run=run).flatten(2), run)
    )
    x = layer_norm(layer["norm2"], x + dense(layer["linear2"], relu(dense(layer["linear1"], x, run)), run))
    return x.mean(1)
