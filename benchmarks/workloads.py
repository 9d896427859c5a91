"""The training workloads that both sides of the comparison run, and how they report."""

import gc
import json
import statistics
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.media import Processor

LENGTH = 4096
DEFAULT_LENGTH = 2048
DEFAULT_LORA_RANKS = {"qwen3.5-0.8b": 0, "qwen3.5-4b": 16}  # the models whose default step is timed
MIXER_TOKENS, MIXER_DOCUMENTS = 16384, (1, 4, 32)
WARM_STEPS, TIMED_STEPS = 3, 8
IMAGE_SIDE, IMAGE_CHATS = 1024, 72


@dataclass(frozen=True)
class Workload:
    config: models.Config
    rows: int
    lora_rank: int = 0


WORKLOADS = {
    "train-0.8b": Workload(models.preset("qwen3.5-0.8b"), 4),
    "lora-4b": Workload(models.preset("qwen3.5-4b"), 2, lora_rank=16),
    "moe-4-layers": Workload(models.preset("qwen3.5-35b-a3b", layers=4), 4),
}


def random_batches(rows: int, length: int = LENGTH, filled: float = 1.0, steps: int = 0) -> list[F.Batch]:
    """New tokens for every step, one document a row, all supervised."""
    ids = np.random.default_rng(0).integers(
        248000, size=(steps or WARM_STEPS + TIMED_STEPS, rows, int(length * filled))
    )
    return [F.pack(list(step), length) for step in ids]


def random_documents(rows: int, length: int, mean: int, steps: int = WARM_STEPS + TIMED_STEPS) -> list[F.Batch]:
    """Rows that are full of documents of exponentially distributed lengths. Each row's last is cut at its end."""
    generator = np.random.default_rng(0)

    def row() -> list[np.ndarray]:
        ends = np.ceil(generator.exponential(mean, length)).astype(int).cumsum()
        return np.split(generator.integers(248000, size=length), ends[ends < length])

    return [F.pack_rows([row() for _ in range(rows)], length) for _ in range(steps)]


def chat_batches(chats: Path, rows: int, length: int = LENGTH, steps: int = WARM_STEPS + TIMED_STEPS) -> list[F.Batch]:
    """Packed steps from the output of `deltafold data FILE --json`."""
    records = [json.loads(line) for line in chats.read_text().splitlines()]
    records = [record for record in records if len(record["tokens"]) <= length]
    lines = [json.dumps({"input_ids": record["tokens"], "labels": record["labels"]}) for record in records]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "chats.jsonl")
        file.write_text("\n".join(lines))
        batches = runtime.batches([file], None, rows=rows, length=length, seed=0)
        return [batch for batch, _ in zip(batches, range(steps), strict=False)]


@contextmanager
def image_batches(config: models.Config, rows: int) -> Iterator[Iterator[F.Batch]]:
    """Endless steps of chats with one JPEG file each, through the trainer's own reading, decoding and prefetching."""
    from PIL import Image

    generator = np.random.default_rng(0)

    def text(least: int, most: int) -> str:
        return bytes(generator.integers(97, 123, generator.integers(least, most), np.uint8)).decode()

    with tempfile.TemporaryDirectory() as folder:
        records = []
        for number in range(IMAGE_CHATS):
            # Noise at a quarter of the size compresses about as well as a detailed photograph.
            coarse = Image.fromarray(generator.integers(256, size=(IMAGE_SIDE // 4,) * 2 + (3,), dtype=np.uint8))
            coarse.resize((IMAGE_SIDE, IMAGE_SIDE)).save(Path(folder, f"{number}.jpg"), quality=85)
            turns = {"user": "<image>" + text(30, 60), "assistant": text(180, 250)}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            records.append(json.dumps({"messages": messages, "images": [f"{number}.jpg"]}))
        file = Path(folder, "chats.jsonl")
        file.write_text("\n".join(records))
        tokenizer, processor = runtime.Tokenizer.byte_level(media=True), Processor(config.encoders)
        batches = runtime.batches([file], tokenizer, rows=rows, length=LENGTH, epochs=None, processor=processor)
        with closing(batches):  # type: ignore[type-var]
            yield batches


def report(name: str, **figures: Any) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(json.dumps({"name": name, **rounded}), flush=True)


def report_steps(name: str, seconds: list[float], tokens: list[int], **more: Any) -> None:
    report(
        name,
        ms=1e3 * statistics.median(seconds[WARM_STEPS:]),
        tokens_per_s=round(sum(tokens[WARM_STEPS:]) / sum(seconds[WARM_STEPS:])),
        peak_gib=torch.cuda.max_memory_allocated() / 2**30,
        **more,
    )


def busy_and_idle(profiler: profile, skipped: float = 0.0) -> tuple[float, float]:
    """Milliseconds in which the GPU ran something, and between those, after the first `skipped` of the kernels."""
    spans = sorted(
        (e.time_range.start, e.time_range.end) for e in profiler.events() if e.device_type == DeviceType.CUDA
    )
    spans = spans[int(len(spans) * skipped) :]
    idle, busy_until = 0.0, spans[0][0]
    for start, end in spans:
        idle, busy_until = idle + max(0.0, start - busy_until), max(busy_until, end)
    return (busy_until - spans[0][0] - idle) / 1e3, idle / 1e3


def time_both_ways(function: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> dict[str, float]:
    """A forward and its backward: the median `ms`, and `busy_ms`, which leaves out the GPU's waits for the host."""
    from triton.testing import do_bench

    def both() -> None:
        torch.autograd.grad(function(), inputs, cotangent)

    cotangent = torch.randn_like(function())
    ms = float(do_bench(both, rep=300, return_mode="median"))
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(5):
            both()
        torch.cuda.synchronize()
    return {"ms": ms, "busy_ms": busy_and_idle(profiler)[0] / 5}


def mixer_inputs(tokens: int, value_heads: int = 32) -> dict[str, torch.Tensor]:
    """What GatedDeltaNet reads between its projections, at the 4B model's sizes."""
    channels, values = (32 + value_heads) * 128, value_heads * 128
    shapes = {"qkvz": (1, tokens, channels + values), "gates": (1, tokens, 2 * value_heads), "conv": (channels, 4)}
    tensors = {name: torch.randn(shape, device="cuda", dtype=torch.bfloat16) for name, shape in shapes.items()}
    tensors |= {"a_log": torch.full((value_heads,), -3.0), "dt_bias": torch.ones(value_heads), "norm": torch.ones(128)}
    return {name: tensor.cuda().requires_grad_() for name, tensor in tensors.items()}


def run_each(parts: dict[str, Callable[[], None]], names: Iterable[str]) -> int:
    """Run the named parts, going on after a failure. Returns the exit status."""
    failed = False
    for name in names:
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed = True
        gc.collect()
        torch.cuda.empty_cache()
    return int(failed)
