"""Writing the cache's pages and drawing tokens, each in one kernel. Nothing here has a gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch import Declined
from ...core.run import Run
from ...ops.cache_place import CachePlace
from .kernels import sampling
from .kernels.addressing import token_rows
from .kernels.store_pages import store
from .vendor import require_dtype


def store_pages(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, place: CachePlace, *, run: Run = Run()) -> None:
    require_dtype(k, v, keys, values)
    alike = k.shape == v.shape == (*place.positions.shape, *keys.shape[2:]) and keys.shape == values.shape
    if not (alike and keys.is_contiguous() and values.is_contiguous()):
        raise Declined("it needs keys and values of one shape, in contiguous pages")
    store(token_rows(k), token_rows(v), keys, values, place)


def position_keys(seeds: Tensor, positions: Tensor, uses: int, *, run: Run = Run()) -> Tensor:
    require_dtype(seeds, among=(torch.int32,))
    return sampling.position_keys(seeds, positions, uses)


def draw(weights: Tensor, keys: Tensor, *, run: Run = Run()) -> Tensor:
    require_dtype(weights)
    return sampling.draw(weights, keys)


OPERATORS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (store_pages, position_keys, draw)}
