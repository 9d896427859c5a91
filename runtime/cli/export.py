"""`deltafold export`: write a Hugging Face folder, with any adapter merged."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ..system.terminal import printable
from .options import Adapter, AsJson, Backend, Device, Dtype, Mesh, Nproc, Revision, option


def export(
    out: Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder for the model.")],
    model: Annotated[
        str | None, option("model", "The model to export. By default, the base that --adapter names.")
    ] = None,
    adapter: Adapter = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = "cpu",
    backend: Backend = "auto",
    nproc: Nproc = 1,
    mesh: Mesh = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of a preset's random weights.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write a Hugging Face folder. This can merge an adapter, change the dtype, or quantise to FP8."""
    from ...functional import InputError, Run
    from .. import checkpoint
    from ..checkpoint.weight_files import model_headers
    from ..system.launch import ranks

    if model is None:
        if adapter is None:
            raise InputError("give the model to export with --model, or an adapter that names its base with --adapter")
        model = checkpoint.base_of(adapter)
    with ranks(nproc, mesh, device) as rank:
        checkpoint.export(model, out, adapter, dtype, rank.device, seed, rank.mesh, Run(backend), revision)
    if not rank.leads:
        return
    tensors = model_headers(out).values()
    size = sum(file.stat().st_size for file in {tensor.file for tensor in tensors})
    dtypes = sorted({tensor.dtype for tensor in tensors})
    if as_json:
        print(json.dumps({"folder": str(out), "tensors": len(tensors), "bytes": size, "dtypes": dtypes}))
    else:
        print(f"Wrote {len(tensors):,} tensors ({', '.join(dtypes)}; {size / 2**20:,.1f} MiB) to {printable(str(out))}")
