"""`deltafold export`: write a Hugging Face folder, with any adapter merged."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ..system.terminal import printable
from .options import Adapter, AsJson, Backend, Device, Dtype, Mesh, Model, Nproc


def export(
    model: Model,
    out: Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder for the model.")],
    adapter: Adapter = None,
    dtype: Dtype = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    nproc: Nproc = 1,
    mesh: Mesh = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of a preset's random weights.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write a Hugging Face folder: merge an adapter, change the dtype, or quantise to FP8."""
    from ...functional import Run
    from .. import checkpoint
    from ..checkpoint.weight_files import model_headers
    from ..system.launch import ranks

    with ranks(nproc, mesh, device) as rank:
        checkpoint.export(model, out, adapter, dtype, rank.device, seed, rank.mesh, Run(backend))
    if not rank.leads:
        return
    tensors = model_headers(out.expanduser()).values()
    size = sum(file.stat().st_size for file in {tensor.file for tensor in tensors})
    dtypes = sorted({tensor.dtype for tensor in tensors})
    if as_json:
        print(json.dumps({"folder": str(out), "tensors": len(tensors), "bytes": size, "dtypes": dtypes}))
    else:
        print(f"Wrote {len(tensors):,} tensors ({', '.join(dtypes)}; {size / 2**20:,.1f} MiB) to {printable(str(out))}")
