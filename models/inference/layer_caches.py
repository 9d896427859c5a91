"""The part of a cache that each layer declares, and the library's care of recurrent states."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ...functional.core.dispatch import say_once
from ...functional.ops.cache_place import CachePlace
from ...functional.ops.linear import Params
from ..config import CacheSizes, Config, Layer, Logged, Paged, State, check_functions
from ..transformer import checked_output


@F.tree.record("snapshots")
@dataclass(frozen=True, eq=False)
class History:
    """A `State` after each token of the last step. A slot's current one is number `unapplied[slot]`."""

    snapshots: Tensor  # [slots, drafts + 1, ...]
    initial: float


def check_decodes(layer: Layer) -> None:
    if layer.step is None:
        raise F.InputError(f"the layer {layer.name!r} cannot decode. Give its models.Layer a `step` function.")
    check_functions(layer, "step", "cache")


def allocate(config: Config, layer: Layer, params: Params, sizes: CacheSizes, run: F.Run) -> Params:
    """A layer's empty cache."""
    check_decodes(layer)
    if layer.cache is None:
        return {}
    declared, like = layer.cache(config.for_layer(layer), params, sizes, run), params["input_norm"]
    kinds = {type(leaf) for leaf in F.tree.leaves(declared)}
    if State in kinds and Logged in kinds:
        raise F.InputError(
            f"the layer {layer.name!r} declares a models.State beside the cache of models.DELTA_NET, and the two "
            "cannot be rolled back together. Declare all of its state as models.State, or make it two layers."
        )

    def empty(path: str, leaf: Any) -> Any:
        is_declaration = isinstance(leaf, Paged | Logged | State) and isinstance(leaf.shape, tuple | list)
        if not is_declaration and not isinstance(leaf, Tensor):
            raise F.InputError(
                f"the `cache` of the layer {layer.name!r} must return a dict of models.State and models.Paged, whose "
                f"shapes are tuples, but it holds {leaf!r}"
            )
        if isinstance(leaf, Paged):
            return like.new_zeros(sizes.pages, sizes.page_size, *leaf.shape, dtype=leaf.dtype or sizes.dtype)
        if isinstance(leaf, Logged):
            return like.new_zeros(sizes.slots, *leaf.shape, dtype=leaf.dtype or sizes.dtype)
        if isinstance(leaf, State):
            if not isinstance(declared, dict) or path not in declared:
                raise F.InputError(
                    f"the `cache` of the layer {layer.name!r} must return a dict with each models.State directly in it"
                )
            shape = (sizes.slots, sizes.drafts + 1, *leaf.shape)
            return History(like.new_full(shape, leaf.initial, dtype=leaf.dtype or sizes.dtype), leaf.initial)
        say_once(
            f"The layer {layer.name!r} allocates its own cache, so it must itself forget a slot's last sequence and "
            "rejected drafts. Declare the leaves as models.State or models.Paged, and deltafold does both."
        )
        return leaf

    return F.tree.map_with_path(empty, declared)


def leaf_kinds(config: Config, layer: Layer, params: Params, sizes: CacheSizes, run: F.Run) -> list[type]:
    """For each leaf that `allocate` gives: `Paged`, `State` or `Logged`, or `Tensor` where the layer made it itself."""
    declared = layer.cache(config.for_layer(layer), params, sizes, run) if layer.cache else {}
    return [type(leaf) for leaf in F.tree.leaves(declared)]


def step_layer(
    config: Config, layer: Layer, params: Params, x: Tensor, cache: Params, place: CachePlace, run: F.Run
) -> Tensor:
    """A layer's output for the new tokens `x` [B, T, D], which it writes into its `cache`."""

    def step(x: Tensor, cache: Params, place: CachePlace, tokens: slice | None = None) -> Tensor:
        assert layer.step is not None
        its_run = run
        if tokens is not None and run.adapters is not None:
            its_run = dataclasses.replace(run, adapters=run.adapters[:, tokens].contiguous())
        result = layer.step(config.for_layer(layer), params, x, cache, place, its_run)
        return checked_output(layer, "step", result[0] if isinstance(result, tuple) else result, x)

    if isinstance(cache, dict) and any(isinstance(leaf, History) for leaf in cache.values()):
        return _step_with_states(step, layer.name, x, cache, place)
    return step(x, cache, place)


def _step_with_states(step: Callable[..., Tensor], layer: str, x: Tensor, cache: Params, place: CachePlace) -> Tensor:
    """Hand `step` the states of just its sequences, one row each, and keep what a rollback could return to."""
    histories = {name: leaf for name, leaf in cache.items() if isinstance(leaf, History)}
    states = {name: _current(history, place) for name, history in histories.items()}

    def advance(sequences: slice, tokens: slice, states: Params, snapshot: int) -> tuple[Tensor, Params]:
        given, part, inputs = cache | states, _part(place, sequences, tokens), x[:, tokens]
        y = step(inputs, given, part, tokens)  # which may overwrite a state, or replace it in the dict
        if y.shape != inputs.shape:
            raise F.InputError(
                f"the `step` of the layer {layer!r} must return every token's output, {tuple(inputs.shape)}, "
                f"not the shape {tuple(y.shape)}"
            )
        for name, history in histories.items():
            if given[name].shape != states[name].shape:
                raise F.InputError(
                    f"the layer {layer!r} changed the shape of its state {name!r} from {tuple(states[name].shape)} "
                    f"to {tuple(given[name].shape)}"
                )
            states = states | {name: given[name].to(history.snapshots.dtype)}
            history.snapshots[part.slots, snapshot] = states[name]
        return y, states

    outputs = []
    if place.context is None:
        for t in range(x.shape[1]):
            y, states = advance(slice(None), slice(t, t + 1), states, t)
            outputs.append(y)
    else:
        for row, (start, end) in enumerate(pairwise(place.context.boundaries)):
            sequence, tokens = slice(row, row + 1), slice(start, end)
            its_states = {name: state[sequence] for name, state in states.items()}
            outputs.append(advance(sequence, tokens, its_states, 0)[0])
    return torch.cat(outputs, 1)


def _current(history: History, place: CachePlace) -> Tensor:
    """[n, ...]: each sequence's state, or the initial one where it starts."""
    state = history.snapshots[place.slots, place.unapplied[place.slots]]
    return state.masked_fill_((place.starts == 0).view(-1, *(1,) * (state.ndim - 1)), history.initial)


def _part(place: CachePlace, sequences: slice, tokens: slice) -> CachePlace:
    """The place of some `tokens` of some `sequences`, which then have a row each."""
    positions = place.positions[:, tokens].contiguous()
    bounds = torch.arange(0, positions.numel() + 1, positions.shape[1], dtype=torch.int32, device=positions.device)
    return dataclasses.replace(
        place,
        slots=place.slots[sequences],
        starts=positions[:, 0].contiguous(),
        bounds=bounds,
        token_slots=place.token_slots[:, tokens].contiguous(),
        positions=positions,
        rotary_positions=place.rotary_positions[..., tokens],
        context=None,
    )
