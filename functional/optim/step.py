"""One optimizer step: fused where the optimizer is a clipped AdamW, and skipped when a gradient is not finite."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..core import tree
from ..core.autodiff import transforming
from ..core.errors import InputError
from ..core.numerics import fold, scramble
from ..core.run import Run
from ..core.tree import Tree
from ..ops.adamw import AdamLeaf, AdamStep, adamw_update_all
from .optimizers import (
    SGD,
    AdamW,
    Chain,
    Clip,
    MasterWeights,
    Optimizer,
    StochasticRounding,
    apply_updates,
    global_norm,
    rate_at,
    refuse_rounding_away,
)

_salt = lru_cache(1 << 16)(fold)  # of a leaf's path, which every step would hash again


@dataclass
class _Recipe:
    """An optimizer's stages in the order in which they act, each with its state, and the wrappers round them."""

    stages: list[tuple[Any, Tree]] = field(default_factory=list)
    master: dict[str, Tensor] = field(default_factory=dict)
    rounding_counts: list[Tensor] = field(default_factory=list)

    def add(self, update: Any, state: Tree) -> "_Recipe":
        if isinstance(update, Chain):
            for stage, own in zip(update.stages, state, strict=True):
                self.add(stage, own)
        elif isinstance(update, MasterWeights):
            self.master = state["master"]
            self.add(update.inner, state["inner"])
        elif isinstance(update, StochasticRounding):
            self.rounding_counts.append(state["count"])
            self.add(update.inner, state["inner"])
        else:
            self.stages.append((update, state))
        return self

    @property
    def fusable(self) -> bool:
        return [type(stage) for stage, _ in self.stages] in ([AdamW], [Clip, AdamW])


def step(
    optimizer: Optimizer,
    params: Tree,
    grads: Tree,
    state: Tree,
    donate: bool = False,
    *,
    norm: Callable[[Tree], Tensor] | None = None,
    run: Run = Run(),
) -> tuple[Tree, Tree, dict[str, Tensor]]:
    """Update the parameters. Returns them, the new state, and `grad_norm`, `lr` and `skipped` as device scalars.

    If the gradient's norm is not finite, parameters and state stay as they were and `skipped` is true. `donate=True`
    lets the step overwrite `params` and `state`, which the caller must not read again. `norm` defaults to the one
    that the optimizer clips by.
    """
    _, update = optimizer
    leaves, structure = tree.flatten(params)
    grad_leaves = tree.leaves_like(structure, grads)
    _check_leaves(params, leaves, grad_leaves, donate)
    recipe = _Recipe().add(update, state)
    first = recipe.stages[0][0]
    clip = first if isinstance(first, Clip) else None
    grad_norm = (norm or (clip.norm if clip else global_norm))(grads)
    live = grad_norm.isfinite()
    stats = {"grad_norm": grad_norm, "skipped": ~live}
    for stage, own in recipe.stages:
        if isinstance(stage, AdamW | SGD):
            stats["lr"] = torch.ones_like(grad_norm) * rate_at(stage.rate, own["count"])

    if transforming() or not recipe.fusable:
        updates, new_state = update(grads, state, params)
        new = apply_updates(params, updates), new_state
        params, state = tree.map(
            lambda a, b: torch.where(live, a, b) if isinstance(a, Tensor) else a, new, (params, state)
        )
        return params, state, stats

    if not donate:
        params, state = tree.map(lambda leaf: leaf.detach().clone(), (params, state))
        recipe = _Recipe().add(update, state)
    scale = torch.ones_like(grad_norm)
    if clip:
        scale = clip.factor(grad_norm if norm in (None, clip.norm) else clip.norm(grads))
    with torch.no_grad():
        _fused_adamw(recipe, params, structure, grad_leaves, scale, stats["lr"], live, run)
    return params, state, stats


def _check_leaves(params: Tree, leaves: list[Tensor], grads: list[Tensor], donate: bool) -> None:
    firsts: dict[int, int] = {}
    for index, (param, grad) in enumerate(zip(leaves, grads, strict=True)):
        if grad.shape != param.shape:
            path = list(tree.paths(params))[index]
            raise InputError(f"the gradient of {path!r} is {tuple(grad.shape)}, but the leaf is {tuple(param.shape)}")
        if donate and (first := firsts.setdefault(id(param), index)) != index:
            paths = list(tree.paths(params))
            raise InputError(
                f"{paths[first]!r} and {paths[index]!r} are one tensor, which a donating step would update twice. "
                "Keep a tied weight as one leaf, or clone it."
            )


def _fused_adamw(
    recipe: _Recipe,
    params: Tree,
    structure: tree.Structure,
    grads: list[Tensor],
    scale: Tensor,
    rate: Tensor,
    live: Tensor,
    run: Run,
) -> None:
    adam, state = recipe.stages[-1]
    by_path = tree.paths(params)
    columns = [tree.leaves_like(structure, other) for other in (state["mu"], state["nu"], adam.decayed(params))]
    for path, param in by_path.items():  # before anything is overwritten
        if path not in recipe.master and not (recipe.rounding_counts and param.dtype == torch.bfloat16):
            refuse_rounding_away(path, param)
    scalars = torch.stack([scale, rate, *adam.corrections(state["count"], scale.dtype), live.to(scale.dtype)])
    shared = AdamStep(scalars, scramble(state["count"]), adam.b1, adam.b2, adam.eps)
    leaves = [
        AdamLeaf(param, grad, mu, nu, recipe.master.get(path), adam.weight_decay if decays else 0.0, _salt(path))
        for (path, param), grad, mu, nu, decays in zip(by_path.items(), grads, *columns, strict=True)
    ]
    adamw_update_all(scalars, leaves, shared, run=run)
    for count in (state["count"], *recipe.rounding_counts):
        count.add_(live)
