"""How `generate`, `chat` and `serve` get their model: described and checked first, and only then read."""

import logging
from collections.abc import Collection
from dataclasses import replace

import torch

from ... import functional as F
from ... import parallel
from .. import checkpoint
from ..checkpoint import Checkpoint, Source
from ..checkpoint.source import Location
from ..system.devices import choose_dtype
from .engine import check_drafts

log = logging.getLogger("deltafold")


def describe_model(
    model: str | None, adapter: str | None, revision: str | None, drafts: int, max_pixels: int | None
) -> tuple[str, Source]:
    """The base model's name and what it holds, which includes a tokenizer. No weights are read."""
    if model is None:
        if adapter is None:
            raise F.InputError("Give --model, or an --adapter that names its base model.")
        model = checkpoint.base_of(adapter)
    source = checkpoint.describe(model, adapter=adapter, revision=revision)
    if source.tokenizer is None:
        raise F.InputError(f"--model {model} has no tokenizer.json, so it cannot read text. Add one to its folder.")
    check_drafts(drafts, len(source.config.mtp_blocks))
    if max_pixels is not None and "vision" not in source.processor.encoders:
        raise F.InputError(f"--max-pixels has no effect, as {source.processor.refusal('vision')}. Leave it out.")
    return model, source


def load_model(
    model: Location,
    adapter: Location | None,
    revision: str | None,
    dtype: str | None,
    device: torch.device,
    plan: parallel.Plan | None,
    run: F.Run,
    encoders: Collection[str] = (),
) -> Checkpoint:
    """Without a `dtype`, an FP8 checkpoint stays in FP8 on CUDA, which has kernels for it.

    With FP8 matmuls in `run`, 16-bit weights are quantised as they are read.
    """
    fp8 = "quantize" if run.matmul else "keep" if not dtype and device.type == "cuda" else None
    return checkpoint.load(
        model, choose_dtype(dtype, device), device, adapter, plan, fp8=fp8, revision=revision, encoders=encoders
    )


def on_this_rank(ckpt: Checkpoint, plan: parallel.Plan | None, run: F.Run) -> tuple[Checkpoint, F.Run]:
    """The weights that this rank decodes with, and the run that joins it to the others. Every rank calls it."""
    if plan is None:
        return ckpt, run
    plan.mesh.host_barrier()
    if plan.mesh.layout.tp * plan.mesh.layout.ep == 1:
        log.warning("every rank will repeat the same work. --mesh tp=N splits the model over N ranks.")
    params, run = plan.local(ckpt.params, run)
    return replace(ckpt, params=params), run
