"""Teach torch's checkpointer where a rank's shards lie in their whole leaves, so that any mesh can read them back.

A shard of a joined projection is several boxes of its leaf, which a DTensor cannot describe. Hence these planners.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    DefaultSavePlanner,
    LoadPlan,
    SavePlan,
    WriteItem,
)
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ... import parallel


class _Boxes:
    """`views[path][offsets]` is the part of this rank's tensor that starts at `offsets` in the whole one."""

    def __init__(self, tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
        self.shapes = {path: torch.Size(plan.whole_shape(path, tensor)) for path, tensor in tensors.items()}
        self.views: dict[str, dict[torch.Size, Tensor]] = {}
        for path, tensor in tensors.items():
            if place := plan.placement(path) if tensor.ndim else None:
                boxes = {torch.Size(run.start for run in whole): tensor[own] for whole, own in place.boxes()}
            else:
                boxes = {torch.Size([0] * tensor.ndim): tensor}
            self.views[path] = boxes

    def chunks(self, path: str) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, view.shape) for offsets, view in self.views[path].items()]

    def find(self, index: MetadataIndex) -> Tensor:
        return self.views[index.fqn][torch.Size(index.offset or ())]


class ShardSaver(DefaultSavePlanner):
    """Every rank offers its boxes, and the checkpointer lets one holder write each."""

    def __init__(self, tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _Boxes(tensors, plan)

    def create_local_plan(self) -> SavePlan:
        items = []
        for path, shape in self._boxes.shapes.items():
            for chunk in self._boxes.chunks(path):
                data = TensorWriteData(chunk, TensorProperties(self.state_dict[path].dtype), shape)
                items.append(WriteItem(MetadataIndex(path, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._boxes.find(index)


class ShardLoader(DefaultLoadPlanner):
    """Reads only the stored boxes that meet this rank's."""

    def __init__(self, tensors: Mapping[str, Tensor], plan: parallel.Plan) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _Boxes(tensors, plan)

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        stored, items = self.metadata.state_dict_metadata, []
        for path in self._boxes.shapes:
            items += create_read_items_for_chunk_list(path, stored[path], self._boxes.chunks(path))  # type: ignore[arg-type]
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes.find(index)
