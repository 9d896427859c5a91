"""Training and decoding as users run them, on meta tensors. Each workload returns its `Recording`."""

import dataclasses
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.functional.optim.shards import ElementwiseCheck
from deltafold.models.inference import cache as decoding
from deltafold.parallel.comm.collectives import Group
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime.decisions.batches import Packed
from deltafold.runtime.training.train_step import Stepper
from deltafold.runtime.training.worker import MeshWorker, Worker

from .recording import dtype_name, recording

META = torch.device("meta")


def two_blocks(name, **changes):
    """A preset with one block of each kind."""
    config = models.preset(name, layers=4, **changes)
    return dataclasses.replace(config, blocks=config.blocks[-2:])


def checkpoint(config, dtype=torch.bfloat16):
    return runtime.Checkpoint(config, models.init(config, dtype=dtype, device=META))


def packed(*lengths, row=2048):
    return F.pack([[0] * length for length in lengths], row)


def training_step(config, batch, dtype="bfloat16", worker=lambda record: Worker(META), reads=0, **settings):
    """The trainer's third step, from the batch on the host to the copy of its metrics.

    The types of the first two steps are kept too. On a mesh those also compare the replicas, which waits.
    """
    settings = runtime.Settings(steps=10, dtype=dtype, peak_tflops=1.0, **settings)
    with recording(reads) as record:
        stepper = Stepper(checkpoint(config), settings, worker=worker(record))
        for _ in range(3):
            record.restart_counts()
            stepper.step(batch)
    return record


def step_on_a_mesh(config, axes, ranks, tokens=2048, **settings):
    """The first rank's step. Its collectives are recorded as `hccl::NAME`, and every expert gets an equal share."""
    layout = Layout.parse(axes, ranks)

    def worker(record):
        def start(group, collective, out, *inputs, **options):
            name = f"hccl::{collective.__name__.removesuffix('_single').removesuffix('_tensor').removesuffix('_into')}"
            record.launches[name] += 1
            record.dtypes[name].add(dtype_name(out.dtype))
            return lambda: out

        started.side_effect = start
        mesh = parallel.Mesh(layout, META, timedelta(minutes=1))
        mesh.host_group = dist.group.WORLD
        return MeshWorker(mesh, config, parallel.Schedule())

    batch, rows = packed(*[tokens] * layout.data.size, row=tokens), tokens * config.experts_per_token
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.object(Group, "_start", autospec=True) as started,
            mock.patch.object(ElementwiseCheck, "finish"),  # it looks for the calls that the line above replaces
        ):
            return training_step(config, batch, worker=worker, reads=rows // (layout.sp * layout.ep), **settings)
    finally:
        dist.destroy_process_group()


def decision_gradients(config):
    """What `--objective decision` differentiates."""
    params, adapter = checkpoint(config).params, models.lora.init(config, dropout=0.05, device=META)
    questions = Packed(F.pack([np.zeros(300, np.int32)] * 2), torch.arange(26), torch.zeros(2, 26), torch.ones(2))

    def loss(adapter, batch):
        arguments = batch.batch, batch.letters, batch.targets, batch.weights
        return models.candidate_loss(config, models.lora.attach(params, adapter), *arguments, run=F.Run(key=1))

    with recording() as record:
        F.value_and_grad(loss, has_aux=True)(adapter, questions.to(META))
    return record


def scoring(config):
    """The log-probability of each token with its gradient, and then the logits without one."""
    params, batch = checkpoint(config).params, packed(700, 1, 900).to(META)
    with recording() as record:
        F.value_and_grad(lambda params: models.token_logprobs(config, params, batch).sum())(params)
        with torch.no_grad():
            models.logits(config, params, batch)
    return record


def generation(config, adapter=False, drafts=0, dtype=torch.bfloat16, **request):
    """The engine reads two prompts, one of them in pieces, and makes a few rounds."""
    model = checkpoint(config, dtype)
    if adapter:
        model = runtime.Checkpoint(config, models.lora.attach(model.params, models.lora.init(config, device=META)))
    with recording() as record:
        engine = runtime.Engine(model, drafts=drafts, prefill_tokens=256)
        for length in (100, 400):
            engine.submit([0] * length, 9, stop_tokens=(), **request)
        while engine.busy:
            engine.step()
    return record


def token(config):
    """One round of the engine for one request, from its slot's number to its token on the host."""
    with recording() as record:
        engine = runtime.Engine(checkpoint(config))
        engine.submit([0] * 100, 9, stop_tokens=())
        engine.step()
        engine.step()
        record.restart_counts()
        engine.step()
    return record


def train_and_decode(name, dtype):
    """Everything that training, scoring and decoding do to one block of each kind, at large sizes."""
    config = two_blocks(name)
    params, adapter = checkpoint(config, dtype).params, models.lora.init(config, dropout=0.1, device=META)
    batch = F.pack([[0] * length for length in (30000, 2700, 1, 32000)], 32768, device="meta")

    def adapted_logprobs(adapter):
        return models.token_logprobs(config, models.lora.attach(params, adapter), batch, run=F.Run(key=1)).sum()

    loss = partial(models.loss, config, options=models.LossOptions(mtp_loss="tv"))
    _, grads = F.value_and_grad(loss, has_aux=True)(params, batch)
    F.value_and_grad(adapted_logprobs)(adapter)
    for precision in (F.master_weights, F.stochastic_rounding):
        optimizer = precision(F.adamw(1e-4))
        F.step(optimizer, params, grads, optimizer.init(params), donate=True)

    with torch.no_grad():
        run = decoding.for_decoding(F.Run())
        cache = decoding.init_cache(config, params, 256, 4096, drafts=3, page_size=128)
        for start in (0, 100):
            pieces = decoding.Pieces.of([[0] * 100, [0] * 900], [0, 1], [start] * 2).to("meta")
            decoding.extend(config, params, cache, pieces.tokens, decoding.place_prefill(config, cache, pieces), run)
        for sequences, count in ((1, 1), (256, 4)):
            slots = torch.arange(sequences, device="meta")
            place = decoding.place_step(config, cache, slots, slots, count)
            decoding.extend(config, params, cache, place.positions, place, run)


def lora_step(config):
    """One row of two documents at rank 16, without multi-token prediction."""
    return training_step(config, packed(1200, 700), lora_rank=16, mtp_depth=0)


def media_prompt(config):
    """The ids and items of two images, a clip and two series, all of different sizes."""
    vision, series = config.vision, config.time_series
    items = [vision.image(np.zeros((*size, 3), np.uint8)) for size in ((256, 320), (64, 96))]
    items += [vision.video(np.zeros((3, 64, 64, 3), np.uint8))]
    items += [series.series(np.zeros((steps, 2)), rate) for steps, rate in ((900, 100), (45, 10))]
    return [token for item in items for token in (0, *[item.token] * item.token_count)] + [0, 0], items


def media_step(**settings):
    ids, items = media_prompt(MULTIMODAL)
    return training_step(MULTIMODAL, F.pack([ids, [0] * 700], 2048, media=[items, []]), **settings)


def media_generation():
    ids, items = media_prompt(MULTIMODAL)
    with recording() as record:
        engine = runtime.Engine(checkpoint(MULTIMODAL), drafts=1, prefill_tokens=64)
        engine.submit(ids, 4, stop_tokens=(), media=items)
        while engine.busy:
            engine.step()
    return record


RELEASED_ENCODERS = models.preset("intern-s2-preview", encoders=True).encoders
MULTIMODAL = two_blocks(
    "qwen3.5-4b", **{name: dataclasses.replace(sizes, layers=1) for name, sizes in RELEASED_ENCODERS.items()}
)
DENSE, EXPERTS, BATCH = two_blocks("qwen3.5-4b"), two_blocks("qwen3.5-35b-a3b"), packed(1200, 1, 700, 1500)

# All that the table of native operators is held against. A feature that runs on the device belongs here.
TRAINING = {
    "LoRA": partial(training_step, DENSE, BATCH, lora_rank=16),
    "LoRA with dropout, remat": partial(training_step, DENSE, BATCH, lora_rank=8, lora_dropout=0.1, remat=True),
    "full, MTP, accumulation": partial(training_step, DENSE, BATCH, mtp_depth=2, accumulate=2),
    "lean, TV loss": partial(training_step, DENSE, BATCH, precision="lean", mtp_loss="tv"),
    "float32": partial(training_step, two_blocks("qwen3.5-0.8b"), BATCH, "float32"),
    "Muon": partial(training_step, EXPERTS, BATCH, optimizer="muon"),
    "lean Muon": partial(training_step, DENSE, BATCH, optimizer="muon", precision="lean"),
    "experts": partial(training_step, EXPERTS, BATCH, router_z_weight=1e-3),
    "LoRA on experts": partial(training_step, EXPERTS, BATCH, lora_rank=8, lora_targets="all-linear,experts"),
    "sliding window": partial(training_step, two_blocks("qwen3.5-4b", attention_window=64), BATCH),
    "frozen encoders": partial(media_step, lora_rank=8),
    "trained encoders": partial(media_step, train_encoders=True, remat=True),
    "decisions": partial(decision_gradients, DENSE),
    "scoring": partial(scoring, DENSE),
    "fsdp, sp, tp": partial(step_on_a_mesh, DENSE, "dp=2,fsdp=2,sp=2,tp=4", 32),
}
# These read from the device: the counts that an all-to-all sends, or the new tokens.
WAITING = {
    "ep": partial(step_on_a_mesh, EXPERTS, "fsdp=4,sp=2,ep=8", 8),
    "greedy": partial(generation, DENSE),
    "float16, adapter": partial(generation, DENSE, adapter=True, dtype=torch.float16),
    "top-k": partial(generation, DENSE, temperature=0.7, top_k=20),
    "top-p, drafts, experts": partial(generation, EXPERTS, drafts=3, temperature=0.7, top_p=0.9),
    "media": media_generation,
    "greedy drafts": partial(generation, DENSE, drafts=1),
}
