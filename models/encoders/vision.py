"""Qwen3.5's vision tower: patches attend both ways inside their image or slice, and are then merged into tokens."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import gelu

from ... import functional as F
from ...functional.core.numerics import widen
from ...functional.ops.linear import Params
from ...functional.ops.portable import exact_gelu
from ..config import Config
from ..encoder_configs import Vision
from .common import dense, dense_spec, dense_specs, from_row, layer_norm, norm_spec, segments, table_spec

EPS = 1e-6
ROPE_THETA = 1e4


def spec(config: Config, sizes: Vision) -> Params:
    width, merged = sizes.hidden_size, sizes.hidden_size * sizes.merge_size**2
    block = {
        "norm1": norm_spec(width),
        "attn": dense_specs(config, qkv=(width, 3 * width), proj=(width, width)),
        "norm2": norm_spec(width),
        "mlp": dense_specs(config, linear_fc1=(width, sizes.mlp_size), linear_fc2=(sizes.mlp_size, width)),
    }
    return {
        "patch_embed": {"proj": dense_spec(config, 3 * sizes.temporal_patch_size * sizes.patch_size**2, width)},
        "pos_embed": table_spec(config, sizes.table_side**2, width),
        "blocks": [block] * sizes.layers,
        "merger": {
            "norm": norm_spec(width),
            **dense_specs(config, linear_fc1=(merged, merged), linear_fc2=(merged, config.hidden_size)),
        },
    }


def independent_parts(item: F.Media) -> list[F.Media]:
    """An item for each slice, since none sees another."""
    _, rows, columns = item.grid
    return [
        dataclasses.replace(
            item, values=frames, grid=(1, rows, columns), first_token=item.first_token + n * rows * columns
        )
        for n, frames in enumerate(item.values.split(Vision.temporal_patch_size))
    ]


def encode(sizes: Vision, params: Params, slices: Sequence[F.Media], run: F.Run) -> Tensor:
    """The vectors [tokens, D] of single slices, in their order."""
    table, per_token = params["pos_embed"]["weight"], sizes.merge_size**2
    embedded, coordinates = [], []
    for (height, width, _), alike in groupby(slices, lambda item: (*item.values.shape[1:3], item.values.dtype)):
        patches = _patches(sizes, [item.values for item in alike], table.dtype)
        grid = height // sizes.patch_size, width // sizes.patch_size
        x = dense(params["patch_embed"]["proj"], patches, run) + _by_token(sizes, _resized(sizes, table, *grid))
        places = torch.meshgrid(*(torch.arange(side, device=table.device) for side in grid), indexing="ij")
        embedded.append(x.flatten(0, 1))
        coordinates += [_by_token(sizes, torch.stack(places, -1))] * len(patches)

    context = segments([item.token_count * per_token for item in slices], table.device, bidirectional=True)
    shape = (context.rows, context.length, -1)
    # Half of a head's channel pairs rotate with the patch's row, and half with its column.
    angles = F.rotary_angles(
        torch.cat(coordinates), sizes.hidden_size // sizes.heads // 2, ROPE_THETA, dtype=table.dtype
    )
    shared = (context, *(values.view(shape) for values in angles))
    block = partial(_block, sizes, from_row(run, slices[0].first_token * per_token))
    x = F.scan(block, torch.cat(embedded).view(shape), params["blocks"], shared, run=run)

    merger, run = params["merger"], from_row(run, slices[0].first_token)
    x = layer_norm(merger["norm"], x, EPS).view(-1, per_token * sizes.hidden_size)
    return dense(merger["linear_fc2"], exact_gelu(dense(merger["linear_fc1"], x, run)), run)


def _block(sizes: Vision, run: F.Run, params: Params, x: Tensor, shared: tuple[F.Context, Tensor, Tensor]) -> Tensor:
    context, cos, sin = shared
    heads = dense(params["attn"]["qkv"], layer_norm(params["norm1"], x, EPS), run).unflatten(-1, (3 * sizes.heads, -1))
    qk, v = heads.split(2 * sizes.heads, -2)
    q, k = F.norm_rope(qk, None, cos, sin, run=run).chunk(2, -2)
    x = x + dense(params["attn"]["proj"], F.attention(q, k, v, context, run=run).flatten(2), run)
    inner = dense(params["mlp"]["linear_fc1"], layer_norm(params["norm2"], x, EPS), run)
    return x + dense(params["mlp"]["linear_fc2"], gelu(inner, approximate="tanh"), run)


def _patches(sizes: Vision, slices: list[Tensor], dtype: torch.dtype) -> Tensor:
    """[slices, patches, values] from slices [frames, H, W, 3] of one size. A single frame stands for both.

    The patches of one token are neighbours, and a patch's values run over (channel, frame, y, x).
    """
    side, merge, frames = sizes.patch_size, sizes.merge_size, sizes.temporal_patch_size
    pixels = torch.stack([values.expand(frames, -1, -1, -1).movedim(0, -1) for values in slices])
    x = pixels.view(-1, merge, side, pixels.shape[2] // sizes.stride, merge, side, 3 * frames)
    x = x.permute(0, 3, 1, 4, 6, 2, 5).reshape(len(slices), -1, 3 * frames * side**2)
    if not x.is_floating_point():
        x = x.to(torch.promote_types(dtype, torch.float32)) / 127.5 - 1
    return x.to(dtype)


def _by_token(sizes: Vision, x: Tensor) -> Tensor:
    """[rows, columns, C] -> [rows x columns, C], in the order of `_patches`."""
    merge = sizes.merge_size
    return x.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def _resized(sizes: Vision, table: Tensor, rows: int, columns: int) -> Tensor:
    """The square table stretched to [rows, columns, E], bilinearly and corner on corner.

    It is two matmuls because the backward of torch's interpolation adds in no fixed order on some devices.
    """
    side, wide = sizes.table_side, widen(table)

    def weights(count: int) -> Tensor:
        wanted = torch.linspace(0, side - 1, count, dtype=wide.dtype, device=wide.device)
        return (1 - (wanted[:, None] - torch.arange(side, device=wide.device)).abs()).clamp(min=0)

    return (weights(columns) @ (weights(rows) @ wide.view(side, -1)).view(rows, side, -1)).to(table.dtype)
