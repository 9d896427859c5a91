"""Loading a model, with an adapter if there is one."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ... import functional as F
from ... import models, parallel
from ...functional.ops.linear import Params
from ...models.fp8 import DTYPE as FP8
from ..text import Tokenizer
from .dtypes import parse_dtype
from .leaf_reader import FP8_MODES, LeafReader, open_reader
from .peft_reading import read_adapter
from .source import Source, describe

log = logging.getLogger("deltafold")

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """A model and its tokenizer. `source` remembers how they were stored, so that `save` can write them back alike."""

    config: models.Config
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None = None
    source: Source | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Unread:
    """Stands for a leaf that is read only when it is written out again."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


def load(
    source: Location,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    adapter: Location | None = None,
    plan: parallel.Plan | None = None,
    seed: int = 0,
    *,
    fp8: str | None = None,
) -> Checkpoint:
    """Load a model folder or a hub id; or draw a preset's random weights from `seed`. An `adapter` stays unmerged.

    `dtype` is what the model computes in; None takes the weights as they are stored. `fp8` says what becomes of the
    large projections: `keep` leaves those that are stored in FP8 so (the default without a `dtype`), `expand`
    multiplies them out (the default with one), and `quantize` also makes FP8 of a 16-bit model. `dtype="float8"` is
    short for bfloat16 with `quantize`. With a `plan`, each rank reads only its shards, onto the mesh's device.
    """
    device = plan.mesh.device if plan else device
    compute = parse_dtype(dtype)
    if fp8 not in (None, *FP8_MODES) or (compute == FP8 and fp8 == "expand"):
        raise F.InputError(f"fp8={fp8!r} does not go with dtype={dtype!r}. Its values are: {', '.join(FP8_MODES)}.")
    if compute == FP8:
        compute, fp8 = torch.bfloat16, "quantize"
    found, reader, pairs = _open(source, adapter, compute, device, fp8 or ("expand" if compute else "keep"), seed)

    def place(path: str, param: F.Param) -> Tensor:
        if torch.device(device).type == "meta":
            return torch.empty(param.shape, dtype=reader.dtype(path), device=device)
        return read_shard(reader, path, plan) if plan else reader.read(path).to(device)

    if plan:
        plan.include(F.tree.merge(reader.spec, models.lora.spec_of(found.config, pairs)))
        pairs = parallel.shard(plan, pairs)
    params = F.tree.map_with_path(place, reader.spec)
    params = models.lora.attach(params, F.tree.map(lambda leaf: leaf.to(device), pairs))
    return Checkpoint(found.config, params, found.tokenizer, found)


def read_shard(reader: LeafReader, path: str, plan: parallel.Plan) -> Tensor:
    """This rank's shard of a stored leaf, on its device. Nothing else of the leaf is read."""
    place = plan.placement(path)
    assert place is not None
    ranges = [[(run.start, run.stop) for run in runs] or [(0, 0)] for runs in place.ranges]
    return reader.read(path, *ranges).to(plan.mesh.device)


def load_unread(source: Location, device: torch.device | str, adapter: Location | None, seed: int) -> Checkpoint:
    """A checkpoint that only `save` can use, whose weights stay in their files."""
    found, reader, pairs = _open(source, adapter, None, device, "keep", seed)

    def place(path: str, param: F.Param) -> Unread:
        return Unread(param.shape, reader.dtype(path), lambda: reader.read(path).to(device))

    params = models.lora.attach(F.tree.map_with_path(place, reader.spec), F.tree.map(lambda x: x.to(device), pairs))
    return Checkpoint(found.config, params, found.tokenizer, found)


def fp8_serves(device: torch.device | str) -> bool:
    """Whether weights may stay in FP8 on `device`. If not, it says so."""
    if on_npu := str(device).startswith("npu"):
        log.warning("NPUs have no FP8 arithmetic: the weights are expanded")
    return not on_npu


def _open(
    source: Location,
    adapter: Location | None,
    dtype: torch.dtype | None,
    device: torch.device | str,
    fp8: str,
    seed: int,
) -> tuple[Source, LeafReader, Params]:
    found = describe(source, True, adapter).with_seed(seed)
    if found.is_preset:
        log.info("%s is a preset: its weights are random (seed %d)", found.name, found.seed)
    if fp8 != "expand" and (found.fp8 or fp8 == "quantize") and not fp8_serves(device):
        fp8 = "expand"
    reader, adapter = open_reader(found, dtype, fp8, seed), adapter or found.adapter_folder
    return found, reader, read_adapter(adapter, found.config)[1] if adapter else {}
