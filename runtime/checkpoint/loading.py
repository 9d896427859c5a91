"""Loading a model, with an adapter if there is one."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ... import functional as F
from ... import models, parallel
from ...functional.ops.linear import Params
from ...models.encoder_configs import ENCODERS
from ...models.fp8 import DTYPE as FP8
from ..media import Processor
from ..text import Tokenizer
from .dtypes import parse_dtype
from .leaf_reader import FP8_MODES, LeafReader, open_reader
from .peft_reading import read_adapter, with_adapted_encoders
from .source import Location, Source, describe

log = logging.getLogger("deltafold")


@dataclass(frozen=True)
class Checkpoint:
    """A model and its tokenizer. `source` remembers how they were stored, so that `save` can write them back alike."""

    config: models.Config
    params: Params = field(repr=False)
    tokenizer: Tokenizer | None = None
    source: Source | None = field(default=None, repr=False)

    @property
    def processor(self) -> Processor:
        """What turns files into the sizes and tokens that this model's encoders take."""
        return processor_of(self.config, self.source)


def processor_of(config: models.Config, source: Source | None) -> Processor:
    stored = source.processor if source else Processor()
    return dataclasses.replace(stored, encoders={**stored.encoders, **config.encoders})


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
    revision: str | None = None,
    encoders: bool | Collection[str] = False,
) -> Checkpoint:
    """Load a model and its tokenizer.

    Args:
        source: A model folder, a hub id, a run's `checkpoints/step-N`, or a preset.
        dtype: What the model computes in. None takes the weights as they are stored, and `"float8"` is short for
            bfloat16 with `fp8="quantize"`.
        device: Where the weights go.
        adapter: A PEFT folder or hub id, or a LoRA run's `checkpoints/step-N`. It is attached, not merged.
        plan: With one, each rank reads only its shards, onto the mesh's device.
        seed: The seed of a preset's random weights.
        fp8: What becomes of the large projections. `keep` leaves those that are stored in FP8 so (the default without
            a `dtype`), `expand` multiplies them out (the default with one), and `quantize` also makes FP8 of a 16-bit
            model.
        revision: A branch, tag or commit of a hub model. `source.revision` of the result is the commit.
        encoders: True also loads every encoder of media that the model has, and `["vision"]` or `["time_series"]` that
            one. One that the adapter or the run's checkpoint has changed is always loaded.
    """
    device = plan.mesh.device if plan else device
    compute = parse_dtype(dtype)
    if fp8 not in (None, *FP8_MODES) or (compute == FP8 and fp8 == "expand"):
        raise F.InputError(f"fp8={fp8!r} does not go with dtype={dtype!r}. Its values are: {', '.join(FP8_MODES)}.")
    if compute == FP8:
        compute, fp8 = torch.bfloat16, "quantize"
    found = with_adapted_encoders(describe(source, True, adapter, revision).with_seed(seed), adapter)
    found = found.with_encoders({*found.config.encoders, *_encoder_names(encoders, found)})
    reader, adapter_params = _open(found, adapter, compute, device, fp8 or ("expand" if compute else "keep"))

    def place(path: str, param: F.Param) -> Tensor:
        if torch.device(device).type == "meta":
            return torch.empty(param.shape, dtype=reader.dtype(path), device=device)
        return read_shard(reader, path, plan) if plan else reader.read(path).to(device)

    if plan:
        plan.include(F.tree.merge(reader.spec, models.lora.spec_of(found.config, adapter_params)))
        adapter_params = parallel.shard(plan, adapter_params)
    return _assembled(found, F.tree.map_with_path(place, reader.spec), adapter_params, device)


def _assembled(source: Source, base: Params, adapter: Params, device: torch.device | str) -> Checkpoint:
    params = models.lora.attach(base, F.tree.map(lambda leaf: leaf.to(device), adapter))
    return Checkpoint(source.config, params, source.tokenizer, source)


def _encoder_names(encoders: bool | Collection[str], source: Source) -> Collection[str]:
    if isinstance(encoders, bool):
        return (source.processor.encoders or ["vision"]) if encoders else ()  # with none, the reason is raised
    if not isinstance(encoders, list | tuple | set | frozenset) or not all(name in [*ENCODERS] for name in encoders):
        raise F.InputError(f"encoders={encoders!r} must be True, False, or a list of these: {', '.join(ENCODERS)}.")
    return encoders


def with_encoders(ckpt: Checkpoint, names: Collection[str]) -> Checkpoint:
    """`ckpt` with these encoders and no others. Those that it lacks are read from its source, whole."""
    source = ckpt.source or Source.in_memory(ckpt.config)
    source = dataclasses.replace(source, processor=ckpt.processor).with_encoders(names)
    params = {key: value for key, value in ckpt.params.items() if key in names or key not in ENCODERS}
    if missing := [name for name in names if name not in params]:
        like = params["embed"]["weight"]
        reader = open_reader(source, like.dtype, "expand", source.seed or 0)
        spec = {name: reader.spec[name] for name in missing}
        params |= F.tree.map_with_path(lambda path, _: reader.read(path).to(like.device), spec)
    return Checkpoint(ckpt.config.with_encoders(source.config.encoders), params, ckpt.tokenizer, source)


def read_shard(reader: LeafReader, path: str, plan: parallel.Plan) -> Tensor:
    """This rank's shard of a stored leaf, on its device. Nothing else of the leaf is read."""
    place = plan.placement(path)
    assert place is not None
    ranges = [[(run.start, run.stop) for run in runs] or [(0, 0)] for runs in place.ranges]
    return reader.read(path, *ranges).to(plan.mesh.device)


def load_unread(found: Source, device: torch.device | str, adapter: Location | None) -> Checkpoint:
    """A checkpoint that only `save` can use, whose weights stay in their files."""
    reader, adapter_params = _open(found, adapter, None, device, "keep")

    def place(path: str, param: F.Param) -> Unread:
        return Unread(param.shape, reader.dtype(path), lambda: reader.read(path).to(device))

    return _assembled(found, F.tree.map_with_path(place, reader.spec), adapter_params, device)


def fp8_serves(device: torch.device | str) -> bool:
    """Whether weights may stay in FP8 on `device`. If not, it says so."""
    if on_npu := str(device).startswith("npu"):
        log.warning("NPUs have no FP8 arithmetic: the weights are expanded")
    return not on_npu


def _open(
    found: Source, adapter: Location | None, dtype: torch.dtype | None, device: torch.device | str, fp8: str
) -> tuple[LeafReader, Params]:
    if found.is_preset:
        log.info("%s is a preset: its weights are random (seed %d)", found.name, found.seed)
    if fp8 != "expand" and (found.fp8 or fp8 == "quantize") and not fp8_serves(device):
        fp8 = "expand"
    reader = open_reader(found, dtype, fp8, found.seed or 0)
    adapter = adapter or found.adapter_folder
    return reader, read_adapter(adapter, found.config)[1] if adapter else {}
