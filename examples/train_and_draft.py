"""Train a byte-level model together with its MTP head, then let that head draft for it.

    python examples/train_and_draft.py

The text is Python's own standard library, so nothing is downloaded. Prompts come from files that training never sees.
"""

import argparse
import random
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import torch

from deltafold import functional as F
from deltafold import models, runtime


def standard_library() -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the files to train on, and of every twentieth file, which is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [root, *(root / name for name in ("asyncio", "email", "http", "logging", "multiprocessing", "unittest"))]
    files = [path for folder in folders for path in sorted(folder.glob("*.py"))]
    texts = [path.read_bytes() for path in files]
    held_out, training = texts[::20], [text for number, text in enumerate(texts) if number % 20]
    return np.frombuffer(b"".join(training), np.uint8), np.frombuffer(b"".join(held_out), np.uint8)


def passages(text: np.ndarray, count: int, length: int, seed: int) -> list[np.ndarray]:
    return [text[start : start + length] for start in random.Random(seed).sample(range(len(text) - length), count)]


def train(
    config: models.Config, text: np.ndarray, steps: int, rows: int, length: int, rate: float, device: torch.device
) -> runtime.Checkpoint:
    """One head serves every depth. Training it at depth 2 teaches it to read its own output, as later drafts do."""
    loss = partial(models.loss, config, options=models.LossOptions(mtp_depth=2, mtp_weight=0.3))
    grad_fn = F.value_and_grad(loss, has_aux=True)
    rates = F.schedule(rate, steps, warmup=steps // 10)
    optimizer = F.master_weights(F.chain(F.clip_by_global_norm(1.0), F.adamw(rates)))
    params = models.init(config, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16, device=device)
    state = optimizer.init(params)
    for step in range(1, steps + 1):
        (_, metrics), grads = grad_fn(params, F.pack(passages(text, rows, length, step), length, device=device))
        params, state, _ = F.step(optimizer, params, grads, state, donate=True)
        if step % max(steps // 5, 1) == 0:
            print(f"step {step}: loss {metrics['ce']:.2f}, the head's {metrics['mtp']:.2f}", flush=True)
    return runtime.Checkpoint(config, params, runtime.Tokenizer.byte_level())


def main(args: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args(args)
    training, held_out = standard_library()
    ckpt = train(models.preset("tiny"), training, options.steps, 4, 64, 3e-3, options.device)

    prompts = passages(held_out, 4, 48, seed=0)
    plain = runtime.generate(ckpt, prompts, 32)
    drafted = runtime.generate(ckpt, prompts, 32, drafts=2)
    for alone, helped in zip(plain, drafted, strict=True):
        same = "the same" if helped.tokens == alone.tokens else "other"
        print(f"{helped.text!r}: {same} text in {helped.rounds} rounds instead of {alone.rounds}")


if __name__ == "__main__":
    main()
