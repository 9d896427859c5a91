"""Time whole training steps on a GPU, through the code that `deltafold train` runs. Prints a JSON line a figure.

python benchmarks/training.py [PART...] [--chats FILE] [--profile]
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from decoding import random_model, random_weights
from torch.profiler import ProfilerActivity, profile
from workloads import (
    DEFAULT_LENGTH,
    DEFAULT_LORA_RANKS,
    MIXER_DOCUMENTS,
    MIXER_TOKENS,
    TIMED_STEPS,
    WARM_STEPS,
    WORKLOADS,
    busy_and_idle,
    chat_batches,
    image_batches,
    mixer_inputs,
    random_batches,
    random_documents,
    report,
    report_steps,
    run_each,
    time_both_ways,
)

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.backends.cuda import attention, delta_net
from deltafold.functional.ops.experts import Dispatch, routed_experts
from deltafold.runtime.training.train_step import Stepper

PROFILED_STEPS = 6


def settings_with(**changes: Any) -> runtime.Settings:
    """What the peer can do too: lean precision, and no multi-token prediction."""
    return runtime.Settings(**{"steps": 1000, "lr": 1e-5, "precision": "lean", "mtp_depth": 0, **changes})


def stepper_for(workload: str, **changes: Any) -> Stepper:
    gc.collect()
    chosen = WORKLOADS[workload]
    settings = settings_with(**{"batch": chosen.rows, "lora_rank": chosen.lora_rank, **changes})
    return Stepper(random_weights(chosen.config, False, torch.device("cuda")), settings)


def as_in_training(stepper: Stepper, batches: Iterable[F.Batch], count: int) -> list[dict[str, Any]]:
    """The readings of some steps. Each is waited for once the next one is queued, as `deltafold train` does."""
    queued: list[Any] = []
    for batch in islice(batches, count):
        queued.append(stepper.step(batch))
        if queued[:-1]:
            queued[-2].wait()
    return [reading.wait() for reading in queued]


def kernel_times(stepper: Stepper, batches: Iterable[F.Batch], listed: int) -> float:
    """The share of a step in which the GPU runs nothing. Lists the longest kernels on standard error."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        as_in_training(stepper, batches, PROFILED_STEPS)
    busy, idle = busy_and_idle(profiler, skipped=1 / PROFILED_STEPS)  # the first step starts with an empty queue
    for kernel in sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:listed]:
        ms, count = kernel.device_time_total / 1e3 / PROFILED_STEPS, kernel.count // PROFILED_STEPS
        print(f"{ms:7.2f} ms {count:4d}x {kernel.key[:130]}", file=sys.stderr)
    return idle / (busy + idle)


def time_steps(name: str, stepper: Stepper, batches: list[F.Batch], listed: int | None = None) -> None:
    began = time.perf_counter()
    stepper.pause()
    torch.cuda.reset_peak_memory_stats()  # before any graph is captured, since its replays allocate nothing
    readings = [stepper.step(batches[0]).wait()]
    first = time.perf_counter() - began
    readings += [stepper.step(batch).wait() for batch in batches[1 : WARM_STEPS - 1]]
    torch.cuda.set_sync_debug_mode("error")  # a step that makes the host wait fails the benchmark
    try:
        queued = [stepper.step(batch) for batch in batches[WARM_STEPS - 1 :]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    readings += [reading.wait() for reading in queued]
    more = {"first_step_s": first, "loss": readings[-1]["loss"], "reserved_gib": torch.cuda.memory_reserved() / 2**30}
    if listed is not None:
        more["idle_percent"] = 100 * kernel_times(stepper, batches, listed)
    report_steps(name, [r["seconds"] for r in readings], [r["tokens"] for r in readings], **more)


def host_time(stepper: Stepper) -> float:
    """Seconds to queue a step of so few tokens that the GPU keeps up."""
    seconds = []
    for batch in random_batches(1, 64):
        began = time.perf_counter()
        reading = stepper.step(batch)
        seconds.append(time.perf_counter() - began)
        reading.wait()
    return statistics.median(seconds[WARM_STEPS:])


def workload(name: str, listed: int, chats: Path | None) -> None:
    stepper, rows = stepper_for(name), WORKLOADS[name].rows
    time_steps(name, stepper, random_batches(rows), listed)
    if name == "lora-4b" and chats:
        time_steps("lora-4b chats", stepper, chat_batches(chats, rows), listed)
    if name == "lora-4b":
        report("lora-4b host", ms=1e3 * host_time(stepper))


def images(listed: int) -> None:
    """The 4B's LoRA step behind its frozen vision tower, while the next steps' files are read and decoded."""
    config, chosen = models.preset("qwen3.5-4b", encoders=True), WORKLOADS["lora-4b"]
    settings = settings_with(batch=chosen.rows, lora_rank=chosen.lora_rank)
    stepper = Stepper(random_weights(config, False, torch.device("cuda")), settings)
    with image_batches(config, chosen.rows) as batches:
        readings = as_in_training(stepper, batches, WARM_STEPS)
        torch.cuda.reset_peak_memory_stats()
        readings += as_in_training(stepper, batches, 2 * TIMED_STEPS)
        more = {"idle_percent": 100 * kernel_times(stepper, batches, listed), "loss": readings[-1]["loss"]}
    report_steps("lora-4b image chats", [r["seconds"] for r in readings], [r["tokens"] for r in readings], **more)


def default_step(preset: str, lora_rank: int, chats: Path | None) -> None:
    """One row of 2,048 tokens, with graphs and without. A replay allocates nothing, so memory is what is reserved."""
    loads = {"": random_batches(1, DEFAULT_LENGTH, steps=20)}
    if chats:
        loads[" chats"] = chat_batches(chats, 1, DEFAULT_LENGTH, steps=40)
    for jit in True, False:
        settings = settings_with(lora_rank=lora_rank, jit=jit)
        stepper = Stepper(random_model(preset, False, torch.device("cuda")), settings)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for load, batches in loads.items():
            stepper.pause()
            readings = [reading.wait() for reading in [stepper.step(batch) for batch in batches[: None if jit else 10]]]
            report(
                f"default {preset}{load} jit={jit}",
                ms=1e3 * statistics.median(reading["seconds"] for reading in readings[WARM_STEPS:]),
                reserved_gib=torch.cuda.max_memory_reserved() / 2**30,
                **({"idle_percent": 100 * kernel_times(stepper, batches[-PROFILED_STEPS:], 0)} if jit else {}),
            )
        del stepper


def options(name: str, *variants: dict[str, Any]) -> None:
    for changes in variants:
        label = " ".join(f"{key}={value}" for key, value in changes.items())
        time_steps(f"{name} {label}", stepper_for(name, **changes), random_batches(WORKLOADS[name].rows, steps=7))


def fp8_matmuls(listed: int) -> None:
    """The workloads, the 9B and the 2B, without and with FP8 matmuls."""
    loads = {name: (each.config, each.lora_rank, random_batches(each.rows)) for name, each in WORKLOADS.items()}
    loads["lora-9b"] = models.preset("qwen3.5-9b"), 16, random_batches(2)
    loads["train-2b"] = models.preset("qwen3.5-2b"), 0, random_documents(2, 8192, 2500)
    for name, (config, rank, batches) in loads.items():
        for matmul in None, "float8":
            settings = settings_with(lora_rank=rank, batch=batches[0].context.rows, matmul=matmul)
            stepper = Stepper(random_weights(config, False, torch.device("cuda")), settings)
            for batch in batches if name == "train-2b" else ():  # cuDNN plans for each new length
                stepper.step(batch).wait()
            time_steps(f"{name} matmul={matmul}", stepper, batches, listed if matmul and listed else None)
            del stepper
            gc.collect()
            torch.cuda.empty_cache()


def recomputed_lora() -> None:
    stepper = stepper_for("lora-4b", remat=True)
    time_steps("lora-4b remat=True", stepper, random_batches(2, steps=6))
    time_steps("lora-4b remat=True 1x4096", stepper, random_batches(1, steps=6))
    torch.cuda.reset_peak_memory_stats()
    stepper.pause()
    reading = stepper.step(random_batches(1, 131072, steps=1)[0]).wait()
    peak = torch.cuda.max_memory_allocated() / 2**30
    report("lora-4b remat=True 1x131072", ms=1e3 * reading["seconds"], peak_gib=peak, loss=reading["loss"])


def mixer() -> None:
    """GatedDeltaNet between its projections: several documents, then one of growing length."""
    for tokens, documents in *((MIXER_TOKENS, count) for count in MIXER_DOCUMENTS), (4096, 1), (131072, 1):
        context, inputs = F.pack([[0] * (tokens // documents)] * documents, device="cuda").context, mixer_inputs(tokens)
        function = partial(delta_net.mixer, inputs["qkvz"], inputs["gates"], inputs, context, 128)
        times = time_both_ways(function, list(inputs.values()))
        report(f"mixer {documents}x{tokens // documents}", **times, busy_ns_a_token=1e6 * times["busy_ms"] / tokens)


def packed_attention() -> None:
    """The 4B's heads over documents of random lengths, forward and backward, beside flash attention alone."""

    def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, context: F.Context) -> torch.Tensor:
        return attention._packed(q, k, v, context, None)

    def seconds(function: Any, contexts: list[F.Context], qkv: list[torch.Tensor]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for context in contexts:
            torch.autograd.grad(function(*qkv, context), qkv, qkv[0])
        torch.cuda.synchronize()
        return time.perf_counter() - began

    for length, mean in (4096, 512), (8192, 1024), (8192, 2048), (16384, 4096), (32768, 4096), (32768, 8192):
        contexts = [batch.context.to("cuda") for batch in random_documents(32768 // length, length, mean, steps=8)]
        shapes = [(32768 // length, length, heads, 256) for heads in (16, 4, 4)]
        qkv = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        first, _, ours, alone = (seconds(function, contexts, qkv) for function in (F.attention, flash) * 2)
        times = {"ms": 1e3 * ours / len(contexts), "flash_ms": 1e3 * alone / len(contexts)}
        report(f"attention rows of {length}, mean {mean}", **times, ratio=alone / ours, planning_s=first - ours)


def padded_experts() -> None:
    """The routed experts of one 35B-A3B layer, on the real tokens of full rows and of rows that are half padding."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    params = {"gate_up": {"weight": random(256, 1024, 2048)}, "down": {"weight": random(256, 2048, 512)}}
    for filled in 1.0, 0.5:
        real = len(random_batches(4, filled=filled, steps=1)[0].context.real)
        x, (weights, picks) = random(real, 2048), torch.rand(real, 256, device="cuda").topk(8)
        function = partial(routed_experts, x, params, weights, Dispatch.of(picks, 256))
        report(f"experts filled={filled}", **time_both_ways(function, [x, *F.tree.leaves(params)]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "a workload, images, mixer, experts, options, mixed, remat, dropout, default, fp8, attention"
    parser.add_argument("parts", nargs="*", help=names)
    parser.add_argument("--chats", type=Path, help="the output of `deltafold data FILE --json`")
    parser.add_argument("--profile", action="store_true", help="list each workload's longest kernels")
    args = parser.parse_args()
    mtp = ({"mtp_depth": 1}, {"mtp_depth": 1, "mtp_loss": "tv"})
    parts = {name: partial(workload, name, 45 * args.profile, args.chats) for name in WORKLOADS} | {
        "images": partial(images, 45 * args.profile),
        "mixer": mixer,
        "experts": padded_experts,
        "options": partial(options, "train-0.8b", {"precision": "mixed"}, {"remat": True}, *mtp),
        "mixed": lambda: [options(name, {"precision": "mixed"}) for name in ("moe-4-layers", "lora-4b")],
        "remat": recomputed_lora,
        "dropout": partial(options, "lora-4b", {"lora_rank": 64, "lora_dropout": 0.05}),
        "default": lambda: [default_step(*model, args.chats) for model in DEFAULT_LORA_RANKS.items()],
        "fp8": partial(fp8_matmuls, 45 * args.profile),
        "attention": packed_attention,
    }
    return run_each(parts, args.parts or parts)  # type: ignore[arg-type]


if __name__ == "__main__":
    sys.exit(main())
