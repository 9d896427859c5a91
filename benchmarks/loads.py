"""The engine under load, beside vLLM, on the 4B's shapes with random weights. Prints a JSON line a figure.

    python benchmarks/loads.py [rounds mixed long turn fp8 moe] [--profile]
    python benchmarks/loads.py --vllm FOLDER

FOLDER holds the 4B's config.json, preprocessor configs and any tokenizer. vLLM runs with its defaults, but without a
prefix cache. Ours stays on, so no prompt is used twice. Both sides are timed by the wall clock, after a warm-up.
"""

import argparse
import itertools
import os
import random
import time
from collections.abc import Callable
from functools import partial

import torch
from workloads import report

_lengths = random.Random(0)
MIXED = [(_lengths.randint(100, 1024), _lengths.randint(100, 1024)) for _ in range(256)]  # tokens in, tokens out
LONG = [(8192, 1024)] * 96
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
BATCHES = (1, 32, 64, 128, 256)
GIB = 1 << 30

Work = list[tuple[int, int]]
Seconds = Callable[..., float]  # of (work, **sampling)
_seeds = itertools.count()


def prompts_for(work: Work) -> list[list[int]]:
    return [random.Random(next(_seeds)).choices(range(200), k=length) for length, _ in work]


def rounds(seconds: Seconds, batches: tuple[int, ...] = BATCHES, label: str = "") -> None:
    """A round is the difference that 128 more tokens make. Each of the two times is the better of two."""
    for batch in batches:
        short, longer = (min(seconds([(127, new)] * batch) for _ in range(2)) for new in (8, 136))
        step = (longer - short) / 128
        report(f"{label}{batch} at once", ms=step * 1e3, tokens_per_s=round(batch / step))


def mixed(seconds: Seconds) -> None:
    for sampling in {}, SAMPLED:
        seconds([(100, 8)] * 256, **sampling)
        rate = sum(new for _, new in MIXED) / seconds(MIXED, **sampling)
        report(f"mixed, {'sampled' if sampling else 'greedy'}", tokens_per_s=round(rate))


def long(seconds: Seconds) -> None:
    seconds([(8192, 1)])
    report("first token after 8,192", ms=seconds([(8192, 1)]) * 1e3)
    report("long", tokens_per_s=round(sum(map(sum, LONG)) / seconds(LONG)))  # prompts included


def local_vllm() -> Callable:
    """vLLM's `LLM` for a text model with random weights. It stays on this host, and needs no FlashInfer."""
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")
    from vllm import LLM

    return partial(
        LLM, load_format="dummy", language_model_only=True, gdn_prefill_backend="triton", disable_log_stats=True
    )


def vllm_seconds(folder: str, **options: object) -> Seconds:
    llm = local_vllm()(folder, max_model_len=10240, max_num_seqs=256, enable_prefix_caching=False, **options)
    from vllm import SamplingParams

    def seconds(work: Work, temperature: float = 0, **cuts: float) -> float:
        prompts = [{"prompt_token_ids": ids} for ids in prompts_for(work)]
        common = {"ignore_eos": True, "detokenize": False, "temperature": temperature, **cuts}
        settings = [SamplingParams(max_tokens=new, **common) for _, new in work]
        began = time.perf_counter()
        done = llm.generate(prompts, settings, use_tqdm=False)
        assert [len(request.outputs[0].token_ids) for request in done] == [new for _, new in work]
        return time.perf_counter() - began

    return seconds


def engine_seconds(engine) -> Seconds:
    def seconds(work: Work, prompts: list[list[int]] | None = None, **sampling: float) -> float:
        pairs = list(zip(prompts or prompts_for(work), work, strict=True))
        began = time.perf_counter()
        requests = [engine.submit(ids, new, stop_tokens=[], **sampling) for ids, (_, new) in pairs]
        while engine.busy:
            engine.step()
        assert [len(request.tokens) for request in requests] == [new for _, new in work]
        return time.perf_counter() - began

    return seconds


def turn(seconds: Seconds) -> None:
    """A chat's next prompt leaves the last one 5 tokens before its end, and adds an answer and a question."""
    for _ in range(3):
        first, rest = prompts_for([(8192, 1), (300, 1)])
        following = first[:-5] + rest
        cold = seconds([(len(following), 1)])
        seconds([(8192, 1)], [first])
        warm, short = seconds([(len(following), 1)], [following]), seconds([(50, 1)])
    report("first token of a turn", ms=warm * 1e3, cold_ms=cold * 1e3, short_prompt_ms=short * 1e3)


def warm_engine(ckpt, **options):
    """An engine, and the bytes of its weights and cache."""
    from deltafold import runtime

    engine = runtime.Engine(ckpt, **options)
    torch.cuda.empty_cache()
    held, began = torch.cuda.memory_reserved(), time.perf_counter()
    engine.warm_up()
    print(f"warmed up in {time.perf_counter() - began:.0f} s", flush=True)
    return engine, held


def in_fp8(preset: str, batches: tuple[int, ...], matmuls: tuple[str | None, ...]) -> None:
    from decoding import random_model

    from deltafold import functional as F

    ckpt = random_model(preset, True, torch.device("cuda"))
    for matmul in matmuls:
        engine, _ = warm_engine(ckpt, max_batch=max(batches), cache_tokens=100_000, run=F.Run(matmul=matmul))
        with engine:
            rounds(engine_seconds(engine), batches, f"{preset} in FP8, matmul={matmul}, ")


def show_memory(held: int) -> None:
    free, total = torch.cuda.mem_get_info()
    beyond = torch.cuda.memory_reserved() - held, total - free - torch.cuda.memory_reserved()
    print("beyond weights and cache: {:.2f} GiB in torch, and {:.2f} of CUDA's own".format(*(x / GIB for x in beyond)))


def profile(engine, batch: int, length: int = 127, **sampling: float) -> None:
    from decoding import show_kernels

    requests = [engine.submit(ids, 200, stop_tokens=[], **sampling) for ids in prompts_for([(length, 0)] * batch)]
    while not all(request.tokens for request in requests):
        engine.step()
    show_kernels(engine)
    for request in requests:
        engine.cancel(request)


def main() -> None:
    loads = {"rounds": rounds, "mixed": mixed, "long": long, "turn": turn}
    others = {"fp8": ("qwen3.5-4b", BATCHES, (None, "float8")), "moe": ("qwen3.5-35b-a3b", (1, 32), (None,))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*loads, *others])
    parser.add_argument("--vllm", metavar="FOLDER")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a round of 256 requests")
    options = parser.parse_args()
    chosen = [load for name, load in loads.items() if name in options.parts]
    if options.vllm:
        seconds = vllm_seconds(options.vllm)
        for load in (load for load in chosen if load is not turn):
            load(seconds)
        return
    if chosen:
        from decoding import random_model

        ckpt = random_model("qwen3.5-4b", False, torch.device("cuda"))
        engine, held = warm_engine(ckpt, max_batch=256, cache_tokens=900_000)
        del ckpt
        show_memory(held)
        for load in chosen:
            load(engine_seconds(engine))
        show_memory(held)
        if options.profile:
            profile(engine, 256)
        engine.close()
    for name in options.parts:
        if name in others:
            in_fp8(*others[name])


if __name__ == "__main__":
    main()
