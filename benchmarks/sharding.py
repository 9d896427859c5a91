"""Our `fsdp=2` beside torch's `fully_shard` on transformers' model: the same weights, batches and AdamW, on the CPU.

    python benchmarks/sharding.py

Both run in the same two gloo ranks, with one thread each, and take turns step by step. CPU time is that of both ranks.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from deltafold import functional as F
from deltafold import models, parallel, runtime

Step = Callable[[Tensor], float]
RATE = 1e-4
CONFIG = models.preset(
    "qwen3.5-0.8b", layers=8, mtp_heads=0, vocab_size=8192, hidden_size=256, mlp_size=896,
    heads=4, head_dim=128, rotary_dim=32, delta_key_heads=4, delta_value_heads=4,
)  # fmt: skip


def ours(mesh: parallel.Mesh, folder: str) -> Step:
    plan = parallel.plan(mesh, models.spec(CONFIG))
    params = runtime.load(folder, plan=plan).params
    optimizer = F.chain(F.clip_by_global_norm(1.0, norm=plan.norm), F.adamw(RATE, weight_decay=0.0))
    state = optimizer.init(params)
    grad_fn = parallel.value_and_grad(partial(models.loss, CONFIG), plan, has_aux=True)

    def step(tokens: Tensor) -> float:
        nonlocal params, state
        (loss, _), grads = grad_fn(params, parallel.split(plan, F.pack(list(tokens), tokens.shape[1])))
        params, state, _ = F.step(optimizer, params, grads, state, donate=True)
        return float(loss)

    return step


def theirs(mesh: parallel.Mesh, folder: str) -> Step:
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh.device_mesh["fsdp"])
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0, fused=True)

    def step(tokens: Tensor) -> float:
        share = tokens.chunk(2)[mesh.rank]
        loss = model(input_ids=share, labels=share, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(mesh.sum(loss.detach())) / 2

    return step


def compare(folder: str, args: argparse.Namespace) -> dict[str, list[tuple[float, float, float]]]:
    """Each side's loss, seconds and CPU seconds, step by step."""
    torch.set_num_threads(1)
    generator = torch.Generator().manual_seed(0)
    with parallel.mesh("fsdp=2", "cpu") as mesh:
        sides = {"deltafold": ours(mesh, folder), "fully_shard": theirs(mesh, folder)}
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in sides}
        for _ in range(1 + args.steps):
            tokens = torch.randint(CONFIG.vocab_size, (2 * args.rows, args.length), generator=generator)
            for name, step in sides.items():
                mesh.barrier()
                wall, cpu = time.perf_counter(), time.process_time()
                loss = step(tokens)
                results[name].append((loss, time.perf_counter() - wall, mesh.sum(time.process_time() - cpu)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2, help="for each rank")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=7, help="timed, after one that is not")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        params = models.init(CONFIG)
        runtime.save(runtime.Checkpoint(CONFIG, params), folder)
        results = runtime.spawn(2, compare, folder, args)
    count = sum(leaf.numel() for leaf in F.tree.leaves(params))
    print(f"{count:,} parameters, float32, {args.rows} x {args.length} tokens a rank; medians of {args.steps} steps")
    for name, (_, *steps) in results.items():
        losses, wall, cpu = zip(*steps, strict=True)
        times = (f"{statistics.median(share):.2f} ({min(share):.2f} to {max(share):.2f})" for share in (wall, cpu))
        print("{:12} seconds {}   CPU seconds {}   last loss {:.5f}".format(name, *times, losses[-1]))


if __name__ == "__main__":
    main()
