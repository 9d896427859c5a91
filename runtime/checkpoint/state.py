"""Trees of tensors on disk, through torch.distributed.checkpoint. A folder appears whole or not at all."""

import os
import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import parallel
from ...functional import InputError, tree
from ...functional.core.tree import Tree
from ..system.files import check_version, make_empty, publish, published, read_json, staging_for, write_json, writing
from .weight_files import MAX_INDEX_BYTES

MANIFEST = "state.json"
_FORMAT, _VERSION = "deltafold-state", 1
_PLAIN = (bool, int, float, str, type(None))


def save_state(
    folder: str | os.PathLike[str],
    state: Tree,
    plan: parallel.Plan | None = None,
    *,
    beside: Callable[[Path], None] | None = None,
) -> None:
    """Save dicts and lists of tensors, numbers and strings. An earlier state there stays until the new one is whole.

    `beside(path)` may add files to the folder before it appears. With a `plan`, all ranks call this and write their own
    shards, to a file system that they share; numbers and strings are rank 0's.
    """
    import torch.distributed.checkpoint as dcp

    from .state_planners import ShardSaver

    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    leaves = tree.paths(state)
    tensors = {path: leaf.detach() for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    values = {path: leaf for path, leaf in leaves.items() if path not in tensors}
    if len(leaves) < len(tree.leaves(state)):
        raise InputError("two leaves of this state have the same dotted path. Rename the keys that hold a dot.")
    for path, value in values.items():
        if not isinstance(value, _PLAIN):
            raise InputError(f"cannot save {path!r}, a {type(value).__name__}: use tensors, numbers and strings")
    staging = staging_for(folder)
    how: dict[str, Any] = {"no_dist": True}
    if plan is not None:
        how = {"planner": ShardSaver(tensors, plan), "process_group": plan.mesh.host_group}

    def once(action: Callable[..., None], *args: Any) -> None:
        guarded = partial(writing(folder)(action), staging, folder, *args)
        return plan.mesh.on_first(guarded) if plan else guarded()

    try:
        once(_stage)
        with writing(folder):
            with _checkpointer(OSError):
                dcp.save(tensors, storage_writer=dcp.FileSystemWriter(staging), **how)
            if beside is not None:
                beside(staging)
        once(_publish, {"outline": _outline(state), "values": values})
    finally:
        if plan is None or plan.mesh.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def load_state(folder: str | os.PathLike[str], into: Tree = None, plan: parallel.Plan | None = None) -> Tree:
    """What `save_state` saved, on the CPU; or with a `plan`, this rank's shards of it, whichever mesh saved it.

    With `into`, a tree of the same structure, its tensors are overwritten wherever they are, so nothing is held twice.
    It may leave out top-level keys. A state with attached LoRA pairs or other custom nodes needs it.
    """
    stored = StoredState(Path(folder).expanduser())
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
    return tree.map_with_path(stored.values.get, into)


class StoredState:
    """A checked folder. `tensors` has the `size` and `properties.dtype` of each, and `values` the other leaves."""

    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint import TensorStorageMetadata

        folder = published(folder)
        if problem := damage(folder):
            raise InputError(f"{folder} is not a whole saved state: {problem}.")
        manifest = read_json(folder / MANIFEST, MAX_INDEX_BYTES)
        self.folder, self.outline, self.values = folder, manifest["outline"], manifest["values"]
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
            self.tensors: dict[str, Any] = dict(self._metadata.state_dict_metadata)
            files = {place.relative_path for place in self._metadata.storage_data.values()}
        except Exception as error:  # unpickling damaged bytes may raise anything
            raise InputError(f"{folder / '.metadata'} is damaged: {error}") from None
        only_tensors = all(isinstance(entry, TensorStorageMetadata) for entry in self.tensors.values())
        if not only_tensors or not files <= manifest["bytes"].keys():
            raise InputError(f"{folder / '.metadata'} lists something other than tensors in its own folder")

    def empty(self, path: str, plan: parallel.Plan | None = None) -> Tensor:
        size, dtype = self.tensors[path].size, self.tensors[path].properties.dtype
        place = plan.placement(path) if plan and size else None
        return torch.empty(place.shape if place else size, dtype=dtype, device=plan.mesh.device if plan else "cpu")

    def fill(self, tensors: Mapping[str, Any], plan: parallel.Plan | None = None) -> None:
        import torch.distributed.checkpoint as dcp

        from .state_planners import ShardLoader

        for path, tensor in tensors.items():
            size, dtype = self.tensors[path].size, self.tensors[path].properties.dtype
            if isinstance(tensor, Tensor):
                given = f"{tensor.dtype} {list(plan.whole_shape(path, tensor) if plan else tensor.shape)}"
            else:
                given = repr(tensor)
            if given != f"{dtype} {list(size)}":
                raise InputError(f"{path!r} is {dtype} {list(size)} in {self.folder}, but {given} in the tree to fill")
        reader = dcp.FileSystemReader(self.folder)
        reader.read_metadata = lambda *_, **__: self._metadata  # type: ignore[method-assign]
        with _checkpointer(lambda why: InputError(f"{self.folder} is damaged: {why}")):
            planner = ShardLoader(tensors, plan) if plan else None
            dcp.load(dict(tensors), storage_reader=reader, planner=planner, no_dist=True)


def damage(folder: Path) -> str | None:
    """Why `folder` is not whole, if it is not. A newer format raises instead: that is no reason to pass it over."""
    try:
        manifest = read_json(folder / MANIFEST, MAX_INDEX_BYTES)
    except InputError as error:
        return str(error)
    check_version(manifest, folder / MANIFEST, _VERSION, _FORMAT)
    if not all(isinstance(manifest.get(key), dict) for key in ("bytes", "values", "outline")):
        return f"{MANIFEST} is incomplete"
    present = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    wrong = (name for name, size in manifest["bytes"].items() if present.get(name) != size)
    return next((f"{name} {'has changed in size' if name in present else 'is missing'}" for name in wrong), None)


def _stage(staging: Path, folder: Path) -> None:
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and holds no saved state, so it is not replaced. Name a new folder.")
    make_empty(staging)


def _publish(staging: Path, folder: Path, manifest: dict[str, Any]) -> None:
    sizes = {path.name: path.stat().st_size for path in staging.iterdir() if path.suffix == ".distcp"}
    # Read back, because in some versions of torch what `dcp.save` returns does not say where the tensors went.
    with (staging / ".metadata").open("rb") as file:
        written = _MetadataUnpickler(file).load()
    if not {place.relative_path for place in written.storage_data.values()} <= sizes.keys():
        raise InputError(f"rank 0 cannot see the other ranks' files in {folder.parent}. Save to a shared file system.")
    sizes[".metadata"] = (staging / ".metadata").stat().st_size
    write_json(staging / MANIFEST, {"format": _FORMAT, "version": _VERSION, "bytes": sizes, **manifest})
    publish(folder)


@contextmanager
def _checkpointer(failure: Callable[[str], Exception]) -> Iterator[None]:
    """The checkpointer wraps each rank's error in a BaseException, and torch.save wraps a full disk once more."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that it runs in a single process
            yield
    except CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        if not isinstance(error, Exception):
            raise error from None
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise failure(getattr(cause, "strerror", None) or str(cause).partition("\n")[0]) from None


def _outline(node: Tree) -> dict[str, Any]:
    """The structure as JSON, kept flat so that its depth is not the tree's: each container's keys, by its path."""
    found: dict[str, Any] = {}

    def visit(node: Tree, path: str) -> None:
        if type(node) is dict and all(isinstance(key, str | int) for key in node):
            found[path], children = {"dict": list(node)}, node.items()
        elif type(node) in (list, tuple):
            found[path], children = {type(node).__name__: len(node)}, enumerate(node)  # type: ignore[assignment]
        else:
            if not isinstance(node, (Tensor, *_PLAIN)):
                found[path] = {"custom": type(node).__name__}
            return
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


class _MetadataUnpickler(pickle.Unpickler):
    """The checkpointer's index is a pickle. This one builds its plain records and nothing else, so no code runs."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _RECORDS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib":  # where it was saved, in a class that moves between Pythons
            return lambda *parts: ""
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not part of a checkpoint's index")


_INDEX_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
    *("TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
)
_RECORDS = {
    *(("torch.distributed.checkpoint.metadata", name) for name in _INDEX_CLASSES),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
}
