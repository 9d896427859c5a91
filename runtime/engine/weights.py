"""The tree that an engine computes with: its caller's weights, and all adapters stacked into one."""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import functional as F
from ... import models
from ...functional.core.compat import foreach_copy, version_of
from ...functional.ops.linear import Params
from ...functional.ops.lora import low_rank_updates
from ...functional.ops.weight_formats import format_of
from ...models.projections import map_projections, projections

RANK_MULTIPLE = 16  # which keeps the rows of B aligned
WATCHED_BYTES = 2048  # of each leaf


class Weights:
    """Adapter number 0 is the one that is attached to the parameters, if any. The named ones follow.

    A CUDA graph holds addresses. With `fixed`, new values are therefore copied into tensors that the engine owns.
    """

    def __init__(self, params: Params, adapters: Mapping[str, Params], fixed: bool) -> None:
        self.numbers: dict[str | None, int] = {name: number for number, name in enumerate([None, *adapters])}
        self.params: Params = {}
        self._fixed = fixed
        self._owned: set[str] = set()
        self._adapters: dict[str, Params] = {}
        self.replace(params, adapters)

    def replace(self, params: Params | None = None, adapters: Mapping[str, Params] | None = None) -> bool:
        """Take new parameters, or new values of named adapters, or look again. Says whether any address has changed."""
        given, adapters = self.given if params is None else params, {**self._adapters, **(adapters or {})}
        with torch.inference_mode(False), torch.no_grad():
            stacked, made = _with_stacked_adapters(given, list(adapters.values()))
            moved = self._adopt(stacked, made)
        self.given: Params = given
        self._adapters = adapters
        self._leaves = F.tree.leaves([given, list(adapters.values())])
        self._seen = self._fingerprint()
        return moved

    def has_changed(self, run: F.Run) -> bool:
        """Whether the caller's tensors were changed in place, on any rank.

        torch counts most changes. The first bytes of each leaf show those that it does not, such as a graph's.
        """
        (versions, starts), (old_versions, old_starts) = self._fingerprint(), self._seen
        if starts.is_meta:
            return versions != old_versions
        differs = (starts != old_starts).any() | (versions != old_versions)
        return bool(run.exchange.sum_features(differs.float()[None]))

    def _fingerprint(self) -> tuple[list[int], Tensor]:
        device = self.params["norm"].device
        leaves = [leaf.detach() for leaf in self._leaves if leaf.is_contiguous() and leaf.device == device]
        starts = [leaf.view(-1).view(torch.uint8)[:WATCHED_BYTES] for leaf in leaves]
        return list(map(version_of, self._leaves)), torch.cat(starts)

    def _adopt(self, params: Params, made: set[str]) -> bool:
        """Make `params` current, and say whether any address has changed. The leaves in `made` are no caller's."""
        old, new = F.tree.paths(self.params), F.tree.paths(params)
        copies, settled, moved = {}, {}, old.keys() != new.keys()
        for path, leaf in new.items():
            before = old.get(path)
            is_alike = before is not None and (before.shape, before.dtype) == (leaf.shape, leaf.dtype)
            if not self._fixed or before is None:
                settled[path] = leaf
                (self._owned.add if path in made else self._owned.discard)(path)
            elif is_alike and (before.data_ptr(), before.stride()) == (leaf.data_ptr(), leaf.stride()):
                settled[path] = before
            elif is_alike and path in self._owned:
                settled[path] = copies[path] = before
            else:  # the caller's earlier tensor is not ours to overwrite
                settled[path], moved = leaf if path in made else leaf.clone(), True
                self._owned.add(path)
        if copies:
            foreach_copy(list(copies.values()), [new[path] for path in copies])
        self.params = F.tree.map_with_path(lambda path, _: settled[path], params)
        return moved


def _with_stacked_adapters(params: Params, named: list[Params]) -> tuple[Params, set[str]]:
    """The tree to decode with, and the paths of its leaves that were made here.

    Adapters are stored in float32, with a pair of matrices for each part of a projection. One pair in the model's dtype
    takes two kernels, whatever the number of parts and adapters.
    """
    attached, base = models.lora.split(F.tree.map(Tensor.detach, params))
    like, held = base["embed"]["weight"], projections(base)
    updates: dict[str, list[tuple[int, Params]]] = {}
    for number, adapter in enumerate([attached, *named]):
        for path, projection in projections(adapter).items():
            if path not in held or projection.keys() != {"lora"}:
                raise F.InputError(f"an adapter holds {path}, which is no LoRA of a projection of this model")
            updates.setdefault(path, []).extend((number, pair) for pair in low_rank_updates(held[path] | projection))
        if len(F.tree.leaves(adapter)) != len(F.tree.leaves(projections(adapter))):
            raise F.InputError(
                f"an adapter with the keys {reprlib.repr(list(adapter))} is not a tree such as models.lora.init makes. "
                "For one in PEFT's files, give its folder."
            )

    def equip(path: str, projection: Params) -> Params:
        if path not in updates:
            return projection
        *experts, outputs, _ = format_of(projection).shape(projection["weight"])
        if not experts:
            return projection | {"stacked": _stacked(updates[path], outputs, like, bool(named))}
        if named:
            raise F.InputError("an engine with several adapters cannot have one on routed experts. Export it merged.")
        pairs = projections(attached)[path]["lora"]
        return projection | {"lora": F.tree.map(lambda leaf: leaf.to(like.dtype, copy=True), pairs)}

    equipped = map_projections(equip, base)
    return equipped, F.tree.paths(equipped).keys() - F.tree.paths(base).keys()


def _stacked(updates: list[tuple[int, Params]], outputs: int, like: Tensor, with_owners: bool) -> Params:
    """One `a` [R, inputs] and one `b` [outputs, R] for all pairs. `owners` [R] has each rank's adapter, or -1."""
    owners = [number for number, pair in updates for _ in range(len(pair["a"]))]
    owners += [-1] * (-len(owners) % RANK_MULTIPLE)
    a, b = like.new_zeros(len(owners), updates[0][1]["a"].shape[1]), like.new_zeros(outputs, len(owners))
    first = 0
    for _, pair in updates:
        (rows, rank), spec = pair["b"].shape, pair["spec"]
        a[first : first + rank] = pair["a"]
        b[spec.start : spec.start + rows, first : first + rank] = pair["b"] * spec.scale
        first += rank
    stacked: dict[str, Any] = {"a": a, "b": b}
    return stacked | {"owners": torch.tensor(owners, device=like.device)} if with_owners else stacked
