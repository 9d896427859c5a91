"""A training step of a small hybrid on the CPU, beside transformers:  python benchmarks/cpu_step.py

Both sides start from the same float32 weights and take the same steps (forward, backward, clipping and AdamW, with no
prediction head), turn by turn on one thread. Times are the process's CPU time, so other load matters little.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import transformers

from deltafold import functional as F
from deltafold import models, runtime

Step = Callable[[torch.Tensor], float]
RATE = 1e-3
MODELS = {
    "tiny": {},
    "small": {
        "hidden_size": 256, "mlp_size": 768, "head_dim": 64, "delta_value_heads": 4, "delta_key_dim": 64,
        "delta_value_dim": 64,
    },
}  # fmt: skip


def deltafold_step(folder: str) -> Step:
    checkpoint = runtime.load(folder)
    grad_fn = F.value_and_grad(partial(models.loss, checkpoint.config), has_aux=True)
    optimizer = F.chain(F.clip_by_global_norm(1.0), F.adamw(RATE, weight_decay=0.0))
    params, state = checkpoint.params, optimizer.init(checkpoint.params)

    def step(tokens: torch.Tensor) -> float:
        nonlocal params, state
        (loss, _), grads = grad_fn(params, F.pack(tokens.unbind(), tokens.shape[1]))
        params, state, _ = F.step(optimizer, params, grads, state, donate=True)
        return loss.item()

    return step


def transformers_step(folder: str) -> Step:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0, fused=True)

    def step(tokens: torch.Tensor) -> float:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def compare(name: str, rows: int, length: int, steps: int) -> None:
    config = models.preset("tiny", mtp_heads=0, **MODELS[name])
    with tempfile.TemporaryDirectory() as folder:
        runtime.save(replace(runtime.load("tiny"), config=config, params=models.init(config)), folder)
        sides = [deltafold_step(folder), transformers_step(folder)]
    seconds: list[list[float]] = [[], []]
    for tokens in torch.randint(256, (2 + steps, rows, length), generator=torch.Generator().manual_seed(0)):
        losses = []
        for step, times in zip(sides, seconds, strict=True):
            start = time.process_time()
            losses.append(step(tokens))
            times.append(time.process_time() - start)
        torch.testing.assert_close(losses[0], losses[1], rtol=1e-4, atol=0)
    ours, theirs = (1000 * statistics.median(times[2:]) for times in seconds)
    print(f"| {name} | {rows} x {length} | {ours:.0f} ms | {theirs:.0f} ms | {theirs / ours:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--shapes", nargs="+", default=["4x256", "1x2048"], help="rows x tokens, one document a row")
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after two that warm up")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, transformers {transformers.__version__}; medians of {args.steps} steps\n")
    print("| Model | Tokens | deltafold | transformers | Times as fast |\n|---|---|---|---|---|")
    for name in args.models:
        for shape in args.shapes:
            rows, length = map(int, shape.split("x"))
            compare(name, rows, length, args.steps)


if __name__ == "__main__":
    main()
