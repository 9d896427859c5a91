"""Every use of torch.distributed.checkpoint. Import this module where it is needed, since that one is slow to import.

Saving uses only its public names. Loading also rests on these, which it does not promise to keep:

- The index, `.metadata`, is a pickle of its records, private ones among them, and its own reader would run whatever
  that pickle asks for. `read_index` therefore reads the records' fields without their classes. It relies on the names
  of the fields, such as `relative_path`, which torch must keep in order to open its older checkpoints.
- `planner_helpers.create_read_items_for_chunk_list` finds the stored boxes that meet a shard. It has no underscore,
  but the package does not export it.

Tried with torch 2.11 and 2.13.
"""

import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ... import parallel
from ...functional import InputError

INDEX = ".metadata"


def save(folder: Path, tensors: dict[str, Tensor], plan: parallel.Plan | None) -> None:
    """Write tensors by their paths, or raise `OSError`. With a `plan`, all ranks call this."""
    writer = dcp.FileSystemWriter(folder)
    with _unwrapping(OSError):
        if plan is None:
            dcp.save(tensors, storage_writer=writer, no_dist=True)
        else:
            planner = _ShardSaver(tensors, plan)
            dcp.save(tensors, storage_writer=writer, planner=planner, process_group=plan.mesh.host_group)


def load(folder: Path, index: dcp.Metadata, tensors: Mapping[str, Tensor], plan: parallel.Plan | None) -> None:
    """Overwrite `tensors` with what is stored at their paths, or with this rank's shards of it."""
    planner = _ShardLoader(tensors, plan) if plan else None
    with _unwrapping(lambda reason: InputError(f"{folder} is damaged: {reason}")):
        dcp.load(dict(tensors), storage_reader=_Reader(folder, index), planner=planner, no_dist=True)


@contextmanager
def _unwrapping(failure: Callable[[str], Exception]) -> Iterator[None]:
    """The checkpointer wraps each rank's error in a BaseException, and torch.save wraps a full disk once more."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that it runs in a single process
            yield
    except dcp.CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        if not isinstance(error, Exception):
            raise error from None
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise failure(getattr(cause, "strerror", None) or str(cause).partition("\n")[0]) from None


def read_index(folder: Path, files: Collection[str]) -> dcp.Metadata:
    """The index of `folder`, which may list only tensors, and only in `files`. No code that it names is run."""
    try:
        with (folder / INDEX).open("rb") as file:
            stored = _IndexUnpickler(file).load()
        tensors: dict[str, Any] = {path: _tensor_entry(entry) for path, entry in stored.state_dict_metadata.items()}
        places = {MetadataIndex(key.fqn, key.offset): place for key, place in stored.storage_data.items()}
        if unknown := {place.relative_path for place in places.values()} - set(files):
            raise ValueError(f"it names {unknown.pop()!r}, which is not one of the saved files")
    except Exception as error:  # unpickling damaged bytes may raise anything
        raise InputError(f"{folder / INDEX} is damaged: {error}") from None
    return dcp.Metadata(tensors, storage_data=places)


def byte_ranges(index: dcp.Metadata) -> dict[str, list[tuple[str, int, int]]]:
    """For each tensor, the file, start and end of each of its stored boxes."""
    ranges: dict[str, list[tuple[str, int, int]]] = {}
    for key, place in index.storage_data.items():
        ranges.setdefault(key.fqn, []).append((place.relative_path, place.offset, place.offset + place.length))
    return ranges


def _tensor_entry(entry: "_Fields") -> dcp.TensorStorageMetadata:
    if entry.chunks is None:
        raise ValueError("it lists something other than tensors")
    chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in entry.chunks]
    if not isinstance(dtype := entry.properties.dtype, torch.dtype):
        raise ValueError("it lists a tensor without a dtype")
    return dcp.TensorStorageMetadata(TensorProperties(dtype), torch.Size(entry.size), chunks)


class _Fields:
    """Stands in for every class and function that an index names. It keeps a record's fields and does nothing else."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # A tensor's properties are pickled as a tuple, which begins with the dtype.
        vars(self).update({"dtype": state[0]} if isinstance(state, tuple) else state)

    def __getattr__(self, name: str) -> Any:
        return None  # torch leaves out the fields that are None


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        # The index also holds the path that it was saved to, and some Pythons pickle an enum's member as a getattr.
        if module.partition(".")[0] in ("torch", "pathlib") or (module, name) == ("builtins", "getattr"):
            return _Fields
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not part of a checkpoint's index")


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: dcp.Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index


class _Boxes:
    """Where a rank's shards lie in their whole leaves, so that any mesh can read them back.

    A shard of a joined projection is several boxes of its leaf, which a DTensor cannot describe. Hence the planners.
    `views[path][offsets]` is the part of this rank's tensor that starts at `offsets` in the whole one.
    """

    def __init__(self, tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
        self.shapes = {path: torch.Size(plan.whole_shape(path, tensor)) for path, tensor in tensors.items()}
        self.views: dict[str, dict[torch.Size, Tensor]] = {}
        for path, tensor in tensors.items():
            place = plan.placement(path, tensor.shape)
            if place is None:
                self.views[path] = {torch.Size([0] * tensor.ndim): tensor}
            else:
                self.views[path] = {
                    torch.Size(run.start for run in in_leaf): tensor[in_shard] for in_leaf, in_shard in place.boxes()
                }

    def chunks(self, path: str) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(offsets, view.shape) for offsets, view in self.views[path].items()]

    def find(self, index: MetadataIndex) -> Tensor:
        return self.views[index.fqn][torch.Size(index.offset or ())]


class _ShardSaver(dcp.DefaultSavePlanner):
    """Every rank offers its boxes, and the checkpointer lets one holder write each."""

    def __init__(self, tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _Boxes(tensors, plan)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for path, shape in self._boxes.shapes.items():
            for chunk in self._boxes.chunks(path):
                data = TensorWriteData(chunk, TensorProperties(self.state_dict[path].dtype), shape)
                items.append(dcp.WriteItem(MetadataIndex(path, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._boxes.find(index)


class _ShardLoader(dcp.DefaultLoadPlanner):
    """Reads only the stored boxes that meet this rank's."""

    def __init__(self, tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _Boxes(tensors, plan)

    def create_local_plan(self) -> dcp.LoadPlan:
        # Imported here, so that no save depends on it.
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        assert self.metadata is not None
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        items = []
        for path in self._boxes.shapes:
            items += create_read_items_for_chunk_list(path, stored[path], self._boxes.chunks(path))
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes.find(index)
