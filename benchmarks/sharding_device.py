"""What one accelerator can tell about sharding. Both parts run the trainer's own step, on random weights.

    python benchmarks/sharding_device.py overhead    a mesh of one rank, with all its collectives, against no mesh
    python benchmarks/sharding_device.py memory      LoRA as one rank of fsdp=2, against `deltafold plan`

In `memory` the other rank does not exist, and this one's shards stand in for its own: only the memory means anything.
"""

import argparse
import statistics
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.parallel.comm import collectives
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime.checkpoint import describe
from deltafold.runtime.checkpoint.leaf_reader import LeafReader
from deltafold.runtime.diagnostics.estimates import Estimator
from deltafold.runtime.system.devices import choose_device, device_name, peak_memory, reset_peak_memory
from deltafold.runtime.training.train_step import Stepper
from deltafold.runtime.training.worker import MeshWorker, Worker

GIB = 2**30


def stepper(settings: runtime.Settings, device: torch.device, mesh: parallel.Mesh | None) -> Stepper:
    source = describe(settings.model)
    worker = MeshWorker(mesh, source.config, parallel.Schedule()) if mesh else Worker(device)
    spec = F.tree.paths(models.spec(source.config))
    generator, read_stored = torch.Generator(device).manual_seed(0), worker.read

    def draw_on_device(reader: LeafReader, path: str) -> Tensor:
        shape = worker.plan.placement(path).shape if mesh else spec[path].shape
        if len(shape) == 1:
            return read_stored(reader, path)
        return torch.empty(shape, dtype=reader.dtype(path), device=device).normal_(0, 0.02, generator=generator)

    with mock.patch.object(worker, "read", draw_on_device):
        return Stepper(source, settings, worker=worker)


def random_batch(trainer: Stepper) -> F.Batch:
    settings = trainer.settings
    shape = (settings.batch * trainer.worker.data_ranks, settings.seq_len)
    return F.pack(list(torch.randint(trainer.weights.config.vocab_size, shape)), settings.seq_len)


def print_memory(trainer: Stepper, peak: float, layout: Layout) -> None:
    estimate = Estimator(describe(trainer.settings.model), trainer.settings).estimate(layout)
    print(f"peak {peak / GIB:.2f} GiB; plan says {estimate.peak / GIB:.2f} GiB ({estimate.peak / peak - 1:+.1%})")
    print("  " + ", ".join(f"{name} {size / GIB:.2f}" for name, size in estimate.memory.items()))


def overhead(args: argparse.Namespace, device: torch.device) -> None:
    sizes = {"batch": args.rows or 4, "seq_len": args.length, "remat": args.remat}
    settings = runtime.Settings(model=args.model or "qwen3.5-0.8b", steps=1000, lr=1e-5, mtp_depth=0, **sizes)
    with parallel.mesh("fsdp=1", device) as mesh:
        print(f"{settings.model}, {settings.batch} x {settings.seq_len} tokens, over {dist.get_backend()}")
        sides = {"plain": stepper(settings, device, None)}
        batch = random_batch(sides["plain"])
        reset_peak_memory(device)
        sides["plain"].step(batch).wait()
        print_memory(sides["plain"], peak_memory(device), mesh.layout)
        sides["sharded"] = stepper(settings, device, mesh)
        sides["sharded"].step(batch).wait()
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(3):
            for name, trainer in sides.items():
                trainer.pause()
                _, *steps = [reading.wait() for reading in [trainer.step(batch) for _ in range(1 + args.steps)]]
                seconds[name] += [step["seconds"] for step in steps]
                print(f"  {name:8} {1000 * statistics.median(seconds[name]):8.2f} ms  loss {steps[-1]['loss']:.4f}")
    print(f"overhead {statistics.median(seconds['sharded']) / statistics.median(seconds['plain']) - 1:+.2%}")


def memory(args: argparse.Namespace, device: torch.device) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def gather(out: Tensor, shard: Tensor, **_: object) -> mock.Mock:
        for row in out.view(2, -1):
            row.copy_(shard)
        return mock.Mock()

    def scatter(out: Tensor, whole: Tensor, **_: object) -> mock.Mock:
        out.copy_(whole.view(2, -1)[0])
        return mock.Mock()

    sizes = {"batch": args.rows or 1, "seq_len": args.length, "remat": args.remat, "dtype": "bfloat16"}
    settings = runtime.Settings(model=args.model or "qwen3.5-35b-a3b", steps=1000, lora_rank=16, **sizes)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    with (
        mock.patch.multiple(collectives, _all_gather=gather, _reduce_scatter=scatter),
        mock.patch.object(parallel.Plan, "check_copies"),  # which would wait for the rank that is only pretended
        mock.patch.object(parallel.Mesh, "host_group", dist.group.WORLD),  # a gloo group needs a real store
        parallel.mesh(None, device) as mesh,
    ):
        print(f"{settings.model}, LoRA, {settings.batch} x {settings.seq_len} tokens, remat {settings.remat}")
        trainer = stepper(settings, device, mesh)
        reset_peak_memory(device)
        for _ in range(args.steps):
            step = trainer.step(random_batch(trainer)).wait()
            print(f"  step {step['step']}  gradient norm {step['grad_norm']:.4g}  skipped {bool(step['skipped'])}")
        print_memory(trainer, peak_memory(device), mesh.layout)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["overhead", "memory"])
    parser.add_argument("--model", help="a preset; by default 0.8B for overhead, and 35B-A3B for memory")
    parser.add_argument("--rows", type=int, help="by default 4 for overhead, and 1 for memory")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--remat", action="store_true")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    chosen = choose_device(arguments.device)
    print(f"{device_name(chosen)}, torch {torch.__version__}")
    {"overhead": overhead, "memory": memory}[arguments.part](arguments, chosen)
