"""One optimizer step, which is skipped on the device when a gradient is not finite."""

import torch
from torch import Tensor

from ..core import tree
from ..core.compat import transforming
from ..core.errors import InputError
from ..core.run import Run
from ..core.tree import Tree
from .buffers import Buffers, Norm, apply_updates
from .clipping import custom_norm
from .protocol import Optimizer, check_new_state, checked_updates, unpack_optimizer
from .shards import find_shards, mark
from .step_info import StepInfo


def step(
    optimizer: Optimizer,
    params: Tree,
    grads: Tree,
    state: Tree,
    donate: bool = False,
    *,
    norm: Norm | None = None,
    run: Run = Run(),
    skip: Tensor | bool = False,
    spec: Tree = None,
) -> tuple[Tree, Tree, dict[str, Tensor]]:
    """Update the parameters. On a mesh, all ranks call it together, with their shards.

    Args:
        optimizer: a pair `(init, update)`, such as `F.adamw(1e-3)`.
        params: the tree to update.
        grads: its gradients. If their norm is not finite, the step is skipped.
        state: what `optimizer.init(params)` or the last step returned.
        donate: lets the step overwrite `params` and `state`, which the caller must not read again.
        norm: gives `grad_norm`. By default it is the one that the optimizer clips by, or else the L2 norm.
        run: chooses the back end.
        skip: a further reason to skip the step, as a boolean scalar such as `~loss.isfinite()`.
        spec: the leaves' `F.Param`, for an optimizer that needs their parts, as Muon does.

    Returns:
        The parameters, the state, and the device scalars `grad_norm`, `skipped` and, if the optimizer reports one,
        `lr`. A skipped step leaves parameters and state as they were.
    """
    _, update = unpack_optimizer(optimizer)
    leaves, structure = tree.flatten(params)
    by_path = tree.paths(params)
    if len(by_path) < len(leaves):
        raise InputError("two leaves of `params` have the same dotted path. Rename the keys that hold a dot.")
    grads_by_path = dict(zip(by_path, tree.leaves_like(structure, grads), strict=True))
    _check_leaves(by_path, grads_by_path, donate)
    info = StepInfo(find_shards(by_path, grads_by_path), spec, run)
    norm = custom_norm(norm or update._norm)
    grad_norm = info.measure(norm, grads if norm else grads_by_path)  # a flat tree is quicker to walk
    live = _unless(skip, grad_norm.isfinite(), info)

    if transforming() or not (donate or update._fused):
        updates, new_state = update._checked(grads, state, params, info)
        checked_updates(by_path, structure, updates)
        check_new_state(state, new_state)
        params, state = tree.map(
            lambda new, old: torch.where(live, new, old) if isinstance(new, Tensor) else new,
            (apply_updates(params, updates), new_state),
            (params, state),
        )
    else:
        if not donate:
            by_path, state = tree.map(lambda leaf: leaf.detach().clone(), (by_path, state))
            params = tree.unflatten(structure, by_path.values())
        buffers = Buffers(structure, by_path, grads_by_path, live, grad_norm.dtype, known_norm=(norm, grad_norm))
        commit = update._in_place(buffers, state, info)
        with torch.no_grad():
            state = commit()
        if donate:  # a kernel's writes do not count by themselves, and an engine's cached prefixes depend on them
            torch.autograd.graph.increment_version(list(by_path.values()))

    if info.plan and not donate:
        for path, leaf in tree.paths(params).items():
            if shard := info.shard(path):
                mark(leaf, shard)
    stats = {"grad_norm": grad_norm, "skipped": ~live}
    if info.rate is not None:
        stats["lr"] = torch.ones_like(grad_norm) * info.rate
    return params, state, stats


def _unless(skip: Tensor | bool, live: Tensor, info: StepInfo) -> Tensor:
    """`live and not skip`, where one rank's `skip` counts for all that share the leaves."""
    is_flag = skip.dtype == torch.bool and not skip.ndim if isinstance(skip, Tensor) else isinstance(skip, bool)
    if not is_flag:
        raise InputError("`skip` must be True, False or a boolean scalar tensor, such as ~loss.isfinite()")
    if skip is False and info.plan is None:
        return live
    skipped = ~live | skip
    return ~(info.plan.on_any_rank(skipped) if info.plan else skipped)


def _check_leaves(params: dict[str, Tensor], grads: dict[str, Tensor], donate: bool) -> None:
    first_paths: dict[int, str] = {}
    for (path, param), grad in zip(params.items(), grads.values(), strict=True):
        if getattr(grad, "shape", None) != param.shape:
            given = tuple(grad.shape) if isinstance(grad, Tensor) else grad
            raise InputError(f"the gradient of {path!r} is {given}, but the leaf is {tuple(param.shape)}")
        if donate and (first := first_paths.setdefault(id(param), path)) != path:
            raise InputError(
                f"{first!r} and {path!r} are one tensor, which a donating step would update twice. "
                "Keep a tied weight as one leaf, or clone it."
            )
