"""What drafts really gain: train a model with its head, then time it on held-out prompts with and without them.

    python benchmarks/decoding_drafts.py

"Repeats" is the share of generated 16-byte runs that occurred earlier in the same text. Loops are easy to draft, so
read each speed-up beside it.
"""

import argparse
import runpy
import time
from pathlib import Path

import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.system.devices import choose_device, device_name

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_and_draft.py"))


def timed(engine: runtime.Engine, prompts: list, count: int, temperature: float) -> tuple[float, list]:
    """Tokens a second for one request at a time. The time includes the prefill of each prompt's last 32 tokens."""
    seconds, done = 0.0, []
    for seed, prompt in enumerate(prompts):
        done.append(engine.submit(prompt, count, stop_tokens=[], temperature=temperature, seed=seed))
        engine.step()
        start = time.perf_counter()
        while engine.busy:
            engine.step()
        seconds += time.perf_counter() - start
    return len(prompts) * (count - 1) / seconds, done


def repeats(texts: list[list[int]], size: int = 16) -> float:
    runs = [[tuple(text[i : i + size]) for i in range(len(text) - size + 1)] for text in texts]
    return 1 - sum(len(set(run)) for run in runs) / sum(map(len, runs))


def compare(ckpt: runtime.Checkpoint, prompts: list, count: int) -> None:
    print(f"\n{len(prompts)} held-out prompts, {count} new tokens each")
    print("temperature drafts  tokens/s speed-up  a round accepted  repeats")
    for temperature in 0.0, 0.8:
        for drafts in range(4):
            with runtime.Engine(ckpt, drafts=drafts, max_batch=1) as engine:
                timed(engine, prompts[:1], 4, temperature)
                speed, done = timed(engine, prompts, count, temperature)
            if not drafts:
                plain, sample = speed, done[0].text
            per_round = len(done) * (count - 1) / sum(request.rounds for request in done)
            print(
                f"{temperature:11} {drafts:6} {speed:9.0f} {speed / plain:8.2f} {per_round:8.2f} "
                f"{(per_round - 1) / max(drafts, 1):8.0%} {repeats([request.tokens for request in done]):8.0%}",
                flush=True,
            )
        print(f"  the first text: {sample!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="qwen3.5-0.8b", help="its vocabulary is replaced by bytes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device, config = choose_device(options.device), models.preset(options.preset, vocab_size=272)
    training, held_out = EXAMPLE["standard_library"]()
    print(
        f"{device_name(device)}; {len(config.blocks)} layers of {config.hidden_size}; {len(training):,} bytes of text"
    )
    start = time.perf_counter()
    ckpt = EXAMPLE["train"](config, training, options.steps, options.rows, options.length, 6e-4, device)
    print(f"trained for {time.perf_counter() - start:.0f} s, compiling included")
    with torch.no_grad():
        batch = F.pack(EXAMPLE["passages"](held_out, options.rows, options.length, 0), options.length, device=device)
        print(f"held-out loss {models.loss(config, ckpt.params, batch)[1]['ce']:.2f}")
    compare(ckpt, EXAMPLE["passages"](held_out, options.prompts, 255, 0), options.new_tokens)


if __name__ == "__main__":
    main()
