"""Time whole training steps on a GPU, through the code that `deltafold train` runs. Prints a JSON line a figure.

python benchmarks/training.py [PART...] [--chats FILE] [--profile]
"""

import argparse
import gc
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from decoding import random_model
from torch.profiler import ProfilerActivity, profile
from workloads import (
    MIXER_DOCUMENTS,
    MIXER_TOKENS,
    WARM_STEPS,
    WORKLOADS,
    busy_and_idle,
    chat_batches,
    mixer_inputs,
    random_batches,
    report,
    report_steps,
    run_each,
    time_both_ways,
)

from deltafold import functional as F
from deltafold import runtime
from deltafold.functional.backends.cuda import delta_net
from deltafold.functional.ops.experts import Dispatch, routed_experts
from deltafold.runtime.training.train_step import Stepper

PROFILED_STEPS = 6


def stepper_for(workload: str, **changes: Any) -> Stepper:
    gc.collect()
    chosen = WORKLOADS[workload]
    options = {"steps": 1000, "lr": 1e-5, "precision": "lean", "mtp_depth": 0, "lora_rank": chosen.lora_rank, **changes}
    return Stepper(chosen.config, runtime.Settings(batch=chosen.rows, **options))


def kernel_times(stepper: Stepper, batches: list[F.Batch], listed: int) -> float:
    """The share of a step in which the GPU runs nothing. Lists the longest kernels on standard error."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        readings = [stepper.step(batch) for batch in batches[:PROFILED_STEPS]]
        readings[-1].wait()
    busy, idle = busy_and_idle(profiler, skipped=1 / PROFILED_STEPS)  # the first step starts with an empty queue
    for kernel in sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:listed]:
        ms, count = kernel.device_time_total / 1e3 / PROFILED_STEPS, kernel.count // PROFILED_STEPS
        print(f"{ms:7.2f} ms {count:4d}x {kernel.key[:130]}", file=sys.stderr)
    return idle / (busy + idle)


def time_steps(name: str, stepper: Stepper, batches: list[F.Batch], listed: int | None = None) -> None:
    began = time.perf_counter()
    stepper.pause()
    readings = [stepper.step(batches[0]).wait()]
    first = time.perf_counter() - began
    readings += [stepper.step(batch).wait() for batch in batches[1 : WARM_STEPS - 1]]
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")  # a step that makes the host wait fails the benchmark
    try:
        queued = [stepper.step(batch) for batch in batches[WARM_STEPS - 1 :]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    readings += [reading.wait() for reading in queued]
    more = {"first_step_s": first, "loss": readings[-1]["loss"]}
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


def default_step(preset: str, lora_rank: int, chats: Path | None) -> None:
    """One row of 2,048 tokens, with graphs and without. A replay allocates nothing, so memory is what is reserved."""
    loads = {"": random_batches(1, 2048, steps=20)}
    if chats:
        loads[" chats"] = chat_batches(chats, 1, 2048, steps=40)
    for jit in True, False:
        settings = runtime.Settings(steps=1000, lr=1e-5, precision="lean", mtp_depth=0, lora_rank=lora_rank, jit=jit)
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
    parser.add_argument(
        "parts", nargs="*", help="workloads, mixer, experts, options, mixed, remat, dropout or default; all if none"
    )
    parser.add_argument("--chats", type=Path, help="the output of `deltafold data FILE --json`")
    parser.add_argument("--profile", action="store_true", help="list each workload's longest kernels")
    args = parser.parse_args()
    mtp = ({"mtp_depth": 1}, {"mtp_depth": 1, "mtp_loss": "tv"})
    parts = {name: partial(workload, name, 45 * args.profile, args.chats) for name in WORKLOADS} | {
        "mixer": mixer,
        "experts": padded_experts,
        "options": partial(options, "train-0.8b", {"precision": "mixed"}, {"remat": True}, *mtp),
        "mixed": lambda: [options(name, {"precision": "mixed"}) for name in ("moe-4-layers", "lora-4b")],
        "remat": recomputed_lora,
        "dropout": partial(options, "lora-4b", {"lora_rank": 64, "lora_dropout": 0.05}),
        "default": lambda: [default_step(*model, args.chats) for model in (("qwen3.5-0.8b", 0), ("qwen3.5-4b", 16))],
    }
    return run_each(parts, args.parts or parts)  # type: ignore[arg-type]


if __name__ == "__main__":
    sys.exit(main())
