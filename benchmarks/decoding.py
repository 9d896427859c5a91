"""Decoding speed at the released shapes, with random weights.

    python benchmarks/decoding.py [--parts bf16 fp8 27b moe] [--profile]

Times are the wall clock around `Engine.step`, so they include the host. Random heads accept almost no drafts: a row
with drafts shows what a round costs, and decoding_drafts.py shows what it gains.
"""

import argparse
import random
import statistics
import time
import traceback
from collections import Counter

import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.models.projections import projections
from deltafold.runtime.system.devices import choose_device, device_name

LENGTHS = (63, 127, 1023)
ROUNDS = 32
PROFILED_ROUNDS = 8  # in one of which the recurrent states are written


def random_model(preset: str, fp8: bool, device: torch.device) -> runtime.Checkpoint:
    return random_weights(models.preset(preset), fp8, device)


def random_weights(config: models.Config, fp8: bool, device: torch.device) -> runtime.Checkpoint:
    """Drawn on the device, because `models.init` draws on the CPU."""
    quantized = [path for path in projections(models.spec(config)) if fp8 and models.fp8.quantizable(path)]

    def leaf(path: str, param: F.Param) -> torch.Tensor:
        dtype = param.dtype or torch.bfloat16
        if len(param.shape) == 1:
            return param.draw(0, path, 0, param.shape[0], dtype).to(device)
        if path.endswith(".scale"):
            return torch.empty(param.shape, device=device).uniform_(1e-4, 3e-4)
        spread = 80 if dtype.itemsize == 1 else config.init_std
        return (
            torch.empty(param.shape, dtype=torch.bfloat16, device=device).normal_(0, spread).clamp_(-448, 448).to(dtype)
        )

    return runtime.Checkpoint(config, F.tree.map_with_path(leaf, models.fp8.spec(config, quantized)))


def prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(200), k=length)


def start(engine: runtime.Engine, lengths: list[int], **options: float) -> tuple[list, float]:
    """Submit prompts, and step until the last has its first token. Returns them and the seconds that it took."""
    began = time.perf_counter()
    requests = [engine.submit(prompt(n, seed), 256, stop_tokens=[], **options) for seed, n in enumerate(lengths)]
    while not requests[-1].tokens:
        engine.step()
    return requests, time.perf_counter() - began


def measure(engine: runtime.Engine, lengths: list[int], profile: bool = False, **options: float) -> tuple[float, float]:
    """Seconds to the first token, and the mean round's. Two untimed passes compile and capture."""
    for rounds in 1, 1, ROUNDS:
        requests, first = start(engine, lengths, **options)
        seconds = []
        for _ in range(rounds):
            began = time.perf_counter()
            advanced = engine.step()
            seconds.append(time.perf_counter() - began)
            assert len(advanced) == len(lengths)
        if profile and rounds > 1:
            show_kernels(engine)
        for request in requests:
            engine.cancel(request)
    return first, statistics.mean(seconds)


def show_kernels(engine: runtime.Engine) -> None:
    """Kernels overlap, so each is charged the time from the end of the one before to its own end."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_ROUNDS):
            engine.step()
        torch.cuda.synchronize()
    spans = sorted((e.time_range.end, e.name) for e in profiler.events() if e.device_type.name == "CUDA")
    calls, times = Counter(), Counter()
    for (before, _), (end, name) in zip(spans, spans[1:], strict=False):  # noqa: RUF007
        calls[name[:70]] += 1
        times[name[:70]] += end - before
    print(f"    a round: {len(spans) // PROFILED_ROUNDS} kernels, {times.total() / PROFILED_ROUNDS:.0f} us")
    for name, total in times.most_common(16):
        count = calls[name] // PROFILED_ROUNDS
        print(f"    {total / PROFILED_ROUNDS:7.0f} us {count:4} x {total / calls[name]:6.1f}  {name}")


def table(name: str, ckpt: runtime.Checkpoint, profile: bool, batches: tuple[int, ...] = (1, 32)) -> None:
    print(f"\n{name}\nrequests drafts  prompts  first token ms  round ms  tokens/s  plain steps a round", flush=True)
    for batch in batches:
        loads = {str(n): [n] for n in LENGTHS} if batch == 1 else {"mixed": [LENGTHS[i % 3] for i in range(batch)]}
        if batch > 1:
            loads["1023"] = [1023] * batch
        plain = {}
        for drafts in 0, 2:
            with runtime.Engine(ckpt, drafts=drafts, max_batch=batch, prefix_cache=False) as engine:
                for label, lengths in loads.items():
                    first, seconds = measure(engine, lengths, profile and label == "1023")
                    plain.setdefault(label, seconds)
                    speed = "" if drafts else f"{batch / seconds:.0f}"
                    print(
                        f"{batch:8} {drafts:6} {label:>8} {first * 1e3:15.1f} {seconds * 1e3:9.3f} {speed:>9} "
                        f"{seconds / plain[label]:8.2f}",
                        flush=True,
                    )
                if batch == 1:
                    for options in {"temperature": 1.0}, {"temperature": 1.0, "top_k": 20, "top_p": 0.95}:
                        print(f"{'':8} {drafts:6} {measure(engine, [127], **options)[1] * 1e3:34.3f}  with {options}")


def cancelling(ckpt: runtime.Checkpoint) -> None:
    """Packed prompts with drafts, cancelled one by one; then the same again, in other slots and pages.

    Other kernels round differently, which can change a token. So the prefix cache is off, and the first pass is not
    compared, because its prefill runs eagerly and the later ones run as graphs.
    """
    with runtime.Engine(ckpt, drafts=2, max_batch=3, prefix_cache=False) as engine:
        pages, texts = engine.free_pages, []
        for _ in range(3):
            requests, _ = start(engine, list(LENGTHS))
            for request in requests:
                for _ in range(4):
                    engine.step()
                engine.cancel(request)
            texts.append([request.tokens for request in requests])
        assert texts[1] == texts[2] and engine.free_pages == pages
        print("cancelled and admitted again: the same tokens, and every page is free")


def main(args: list[str] | None = None) -> None:
    parts = {
        "bf16": ("qwen3.5-4b", False, (1, 32)),
        "fp8": ("qwen3.5-4b", True, (1, 32)),
        "27b": ("qwen3.5-27b", True, (1,)),
        "moe": ("qwen3.5-35b-a3b", True, (1,)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--profile", action="store_true", help="list the kernels of one round; it slows later launches")
    options, device, failed = parser.parse_args(args), choose_device(), False
    print(f"{device_name(device)}, torch {torch.__version__}")
    for part in options.parts:
        preset, fp8, batches = parts[part]
        try:
            ckpt = random_model(preset, fp8, device)
            table(f"{preset} in {'FP8' if fp8 else 'bfloat16'}", ckpt, options.profile, batches)
            cancelling(ckpt)
        except Exception:
            traceback.print_exc(limit=-4)
            failed = True
        ckpt = None
    if failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
