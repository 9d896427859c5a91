"""A training loop written by hand, on any mesh. It continues from its folder if that holds a saved state.

torchrun --nproc-per-node 4 examples/sharded_loop.py --mesh fsdp=2,sp=2 --out runs/by-hand
"""

import argparse
from functools import partial
from itertools import islice
from pathlib import Path

from deltafold import functional as F
from deltafold import models, parallel, runtime


def main(args: argparse.Namespace) -> None:
    config, tokenizer = models.preset(args.model), runtime.Tokenizer.byte_level()
    with parallel.mesh(args.mesh, args.device) as mesh:
        plan = parallel.plan(mesh, models.spec(config))
        params = models.init(config, seed=0, plan=plan)
        optimizer = F.chain(F.clip_by_global_norm(1.0, norm=plan.norm), F.adamw(3e-3))
        state, done = optimizer.init(params), 0
        if args.out.exists():
            saved = runtime.load_state(args.out, plan=plan)
            params, state, done = saved["params"], saved["optimizer"], saved["step"]

        grad_fn = parallel.value_and_grad(partial(models.loss, config), plan, has_aux=True)
        batches = runtime.batches(args.data, tokenizer, rows=args.rows, length=args.length, epochs=None, start=done)
        for batch in islice(batches, max(0, args.steps - done)):
            (loss, _), grads = grad_fn(params, parallel.split(plan, batch, accumulate=2))
            params, state, stats = F.step(optimizer, params, grads, state, donate=True)
            done += 1
            if mesh.rank == 0:
                print(f"step {done}  loss {loss:.5f}  gradient norm {stats['grad_norm']:.5f}", flush=True)
        runtime.save_state(args.out, {"params": params, "optimizer": state, "step": done}, plan=plan)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", help="as in fsdp=2,sp=2; by default fsdp over all ranks")
    parser.add_argument("--model", default="tiny", help="a preset")
    parser.add_argument("--data", help="a file or folder; by default a built-in sample")
    parser.add_argument("--device", help="by default each rank's accelerator, or the CPU")
    parser.add_argument("--out", type=Path, default=Path("runs/by-hand"))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    main(parser.parse_args())
