"""Trees of tensors on disk. A folder appears whole or not at all, and what is read from it is checked."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import parallel
from ...functional import InputError, tree
from ...functional.core.tree import Tree
from ..settings import user_path
from ..system import files
from ..system.checksums import (
    BLOCK_BYTES,
    Block,
    block_checksums,
    on_all_ranks,
    require_blocks,
    require_version_and_checksum,
    with_checksum,
)
from .weight_files import MAX_INDEX_BYTES

MANIFEST = "state.json"
TENSOR_SUFFIX = ".distcp"
_FORMAT = "deltafold-state"
_VERSION = 1
_KEYS_WITHOUT_CHECKSUMS = ("format", "version", "bytes", "outline", "values")  # as the first release wrote it
_PLAIN = (bool, int, float, str, type(None))


def save_state(
    folder: str | os.PathLike[str],
    state: Tree,
    plan: parallel.Plan | None = None,
    *,
    beside: Callable[[Path], None] | None = None,
) -> None:
    """Save a tree with checksums. An earlier state in `folder` stays until the new one is whole.

    Args:
        folder: A new or empty folder, or one that holds a saved state.
        state: Dicts, lists and tuples of tensors, numbers and strings.
        plan: If given, all ranks call this and write their own shards, to a file system that they share. A tensor
            that the plan does not place must be the same on every rank. Numbers and strings are rank 0's.
        beside: Called with the unfinished folder, to which it may add files.
    """
    from . import torch_checkpointer

    folder = Path(os.path.abspath(user_path(folder, "the folder")))
    staging = files.staging_for(folder)
    mesh = plan.mesh if plan else None
    tensors, values = _tensors_and_values(state)
    outline = _outline(state)
    if plan is not None:
        _require_whole(tensors, plan)

    def on_first(action: Callable[[], Any]) -> Any:
        guarded = files.writing(folder)(action)
        return mesh.on_first(guarded) if mesh else guarded()

    def publish(sizes: dict[str, int], checksums: dict[str, list[str]]) -> None:
        manifest = {"format": _FORMAT, "version": _VERSION, "bytes": sizes, "checksums": checksums}
        files.write_json(staging / MANIFEST, with_checksum(manifest | {"outline": outline, "values": values}))
        files.publish(folder)

    try:
        on_first(lambda: _stage(folder))
        with files.writing(folder):
            torch_checkpointer.save(staging, tensors, plan)
            sizes, *seen_elsewhere = on_all_ranks(mesh, lambda: _sizes(staging))
            if any(seen.keys() - sizes.keys() for seen in seen_elsewhere):
                raise InputError(
                    f"rank 0 cannot see the other ranks' files in {folder.parent}. Save to a shared file system."
                )
            if beside is not None:
                beside(staging)
        on_all_ranks(mesh, lambda: None)  # waits for the files of every rank's `beside`
        names = on_first(lambda: list(_sizes(staging)))
        checksums = dict(zip(names, block_checksums([staging / name for name in names], mesh), strict=True))
        on_first(lambda: publish(sizes, checksums))
    finally:
        if mesh is None or mesh.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def load_state(folder: str | os.PathLike[str], into: Tree = None, plan: parallel.Plan | None = None) -> Tree:
    """What `save_state` saved, on the CPU. A damaged file is refused by name.

    With `into`, a tree of the same structure, its tensors are overwritten wherever they are, so nothing is held twice.
    They are checked while they are read, so after an error their values are not to be used.
    It may leave out top-level keys. A state with attached LoRA leaves or other custom nodes needs it.
    With a `plan`, all ranks call this, and each gets its own shards, whichever mesh saved them.
    """
    stored = StoredState(Path(user_path(folder, "the folder")), plan.mesh if plan else None, checks_beside=False)
    if into is None:
        into = _from_outline(stored.outline, stored.folder)
        into = tree.map_with_path(lambda path, _: stored.empty(path, plan) if path in stored.tensors else None, into)
    leaves = tree.paths(into)
    wanted = tuple(f"{key}." for key in into) if isinstance(into, dict) else ("",)
    held = {path for path in (*stored.tensors, *stored.values) if f"{path}.".startswith(wanted)}
    if odd := sorted(held ^ leaves.keys()):
        has, lacks = (folder, "the tree to fill") if odd[0] in held else ("the tree to fill", folder)
        raise InputError(f"{odd[0]!r} is in {has} but not in {lacks}")
    stored.fill({path: leaf for path, leaf in leaves.items() if path in stored.tensors}, plan)
    return tree.map_with_path(lambda path, leaf: stored.values.get(path, leaf), into)


class StoredState:
    """An opened folder. `tensors` has the `size` and `properties.dtype` of each, and `values` the other leaves.

    Opening checks all but the tensors' bytes. `fill` checks those that it reads, and `check_tensors` all of them.
    With a `mesh`, all ranks make it together and share the checking. `checks_beside` includes the files that
    `save_state`'s `beside` added, which a run's checkpoint needs and `load_state` does not.
    """

    def __init__(self, folder: Path, mesh: parallel.Mesh | None = None, checks_beside: bool = True) -> None:
        from . import torch_checkpointer

        self.folder = folder = files.published(folder)
        manifest = on_all_ranks(mesh, lambda: _read_manifest(folder, checks_beside))[0]
        self._mesh = mesh
        self._unchecked = {
            Block(folder / name, number * BLOCK_BYTES): checksum
            for name, checksums in manifest["checksums"].items()
            for number, checksum in enumerate(checksums)
        }
        self._check([block for block in self._unchecked if block.path.suffix != TENSOR_SUFFIX])
        self._index = torch_checkpointer.read_index(folder, manifest["bytes"])
        self._ranges = torch_checkpointer.byte_ranges(self._index)
        self.tensors: dict[str, Any] = self._index.state_dict_metadata
        self.outline: dict[str, Any] = manifest["outline"]
        self.values: dict[str, Any] = manifest["values"]

    def check_tensors(self) -> None:
        self._check(list(self._unchecked))

    def _check(self, blocks: Iterable[Block], reading: Callable[[], None] | None = None) -> None:
        recorded = {block: self._unchecked[block] for block in blocks if block in self._unchecked}
        require_blocks(self.folder, recorded, self._mesh, reading)
        for block in recorded:
            del self._unchecked[block]

    def empty(self, path: str, plan: parallel.Plan | None = None) -> Tensor:
        entry = self.tensors[path]
        dtype = entry.properties.dtype
        if plan is None:
            return torch.empty(entry.size, dtype=dtype, device="cpu")
        place = plan.placement(path, entry.size, whole=True)
        return torch.empty(place.shape if place else entry.size, dtype=dtype, device=plan.mesh.device)

    def fill(self, tensors: Mapping[str, Any], plan: parallel.Plan | None = None) -> None:
        from . import torch_checkpointer

        for path, tensor in tensors.items():
            stored = f"{self.tensors[path].properties.dtype} {list(self.tensors[path].size)}"
            if isinstance(tensor, Tensor):
                given = f"{tensor.dtype} {list(plan.whole_shape(path, tensor) if plan else tensor.shape)}"
            else:
                given = repr(tensor)
            if given != stored:
                raise InputError(f"{path!r} is {stored} in {self.folder}, but {given} in the tree to fill")
        wanted_by_any_rank = set().union(*on_all_ranks(self._mesh, lambda: set(tensors)))
        blocks = {
            Block(self.folder / name, block_start)
            for path in wanted_by_any_rank
            for name, start, end in self._ranges.get(path, ())
            for block_start in range(start - start % BLOCK_BYTES, end, BLOCK_BYTES)
        }
        self._check(sorted(blocks), lambda: torch_checkpointer.load(self.folder, self._index, tensors, plan))


def check_if_saved_state(folder: Path) -> None:
    """Refuse an adapter's folder that is also a checkpoint, and a damaged one."""
    if os.path.exists(folder / MANIFEST) and any(folder.glob(f"*{TENSOR_SUFFIX}")):
        StoredState(folder).check_tensors()


def _read_manifest(folder: Path, checks_beside: bool) -> dict[str, Any]:
    """The manifest, once its files are there in their sizes. Its `checksums` are those still to be checked."""
    path = folder / MANIFEST
    if not os.path.exists(path):
        raise InputError(f"{folder} is not a whole saved state: {MANIFEST} is missing")
    manifest = files.read_json(path, MAX_INDEX_BYTES)
    require_version_and_checksum(manifest, path, _VERSION, _FORMAT, _KEYS_WITHOUT_CHECKSUMS)
    manifest.setdefault("checksums", {})
    if not all(isinstance(manifest.get(key), dict) for key in ("bytes", "checksums", "values", "outline")):
        raise InputError(f"{path} is damaged: it is incomplete")
    sizes, checksums = manifest["bytes"], manifest["checksums"]
    if not checks_beside:
        checksums = {name: checksum for name, checksum in checksums.items() if name in sizes}
    present = _sizes(folder)
    for name in sizes | checksums:
        if name not in present:
            raise InputError(f"{folder} is not a whole saved state: {name} is missing")
        has_other_blocks = name in checksums and len(checksums[name]) != -(-present[name] // BLOCK_BYTES)
        if has_other_blocks or present[name] != sizes.get(name, present[name]):
            raise InputError(f"{folder} is not a whole saved state: {name} has changed in size")
    return manifest | {"checksums": checksums}


def _sizes(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files.files_under(folder)}


def _stage(folder: Path) -> None:
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and holds no saved state, so it is not replaced. Name a new folder.")
    files.make_empty(files.staging_for(folder))


def _tensors_and_values(state: Tree) -> tuple[dict[str, Tensor], dict[str, Any]]:
    leaves = tree.paths(state)
    if len(leaves) < len(tree.leaves(state)):
        raise InputError("two leaves of this state have the same dotted path. Rename the keys that hold a dot.")
    tensors = {path: leaf.detach() for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    values = {path: leaf for path, leaf in leaves.items() if path not in tensors}
    for path, value in values.items():
        if not isinstance(value, _PLAIN):
            raise InputError(f"cannot save {path!r}, a {type(value).__name__}: use tensors, numbers and strings")
    return tensors, values


def _require_whole(tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
    """Refuse, on every rank, a state of which only one rank's part would be saved."""
    plan.check_copies(tensors)
    shard_shapes = {place.shape for place in plan.placements.values() if place.shape != place.param.shape}

    def refuse_shards_of_zeros() -> None:
        """Fresh moments are the same on every rank, so comparing the ranks takes their shards for whole tensors."""
        for path, tensor in tensors.items():
            has_shard_shape = tensor.ndim > 1 and tuple(tensor.shape) in shard_shapes
            if has_shard_shape and plan.placement(path, tensor.shape) is None and not tensor.float().any():
                raise InputError(
                    f"cannot save {path!r}: it has the shape of a shard, but its path names no parameter. Keep each "
                    "shard under its parameter's path, as F.tree.map over the parameters does."
                )

    on_all_ranks(plan.mesh, refuse_shards_of_zeros)


def _outline(node: Tree) -> dict[str, Any]:
    """The structure as JSON, kept flat so that its depth is not the tree's: each container's keys, by its path."""
    found: dict[str, Any] = {}

    def visit(node: Tree, path: str) -> None:
        children: Iterable[tuple[str | int, Tree]] = ()
        if path in found:
            raise InputError(f"two parts of this state have the path {path!r}. Rename the keys that hold a slash.")
        if type(node) is dict and all(isinstance(key, str | int) for key in node):
            found[path] = {"dict": list(node)}
            children = node.items()
        elif type(node) in (list, tuple):
            found[path] = {type(node).__name__: len(node)}
            children = enumerate(node)
        elif not isinstance(node, (Tensor, *_PLAIN)):
            found[path] = {"custom": type(node).__name__}
        for key, child in children:
            visit(child, f"{path}/{key}")

    visit(node, "")
    return found


def _from_outline(outline: Mapping[str, Any], folder: Path, path: str = "") -> Tree:
    if path not in outline:
        return None
    ((kind, content),) = outline[path].items()
    if kind == "custom":
        raise InputError(f"{folder} holds a {content} at {path}. Give load_state a tree to fill, as `into`.")
    if kind == "dict":
        return {key: _from_outline(outline, folder, f"{path}/{key}") for key in content}
    children = [_from_outline(outline, folder, f"{path}/{index}") for index in range(content)]
    return children if kind == "list" else tuple(children)
