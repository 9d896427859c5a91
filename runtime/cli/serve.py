"""`deltafold serve`."""

import logging
import os
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from .generate import BaseModel, Drafts, Matmul, MaxPixels
from .options import Adapter, Backend, Device, Dtype, Mesh, Nproc, Revision

log = logging.getLogger("deltafold")

KEY_VARIABLE = "DELTAFOLD_API_KEY"
_EXTRA = ("starlette", "uvicorn", "prometheus_client", "llguidance")


def serve(
    model: BaseModel = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen. 0.0.0.0 is every network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="Clients must send this key.", show_default=f"${KEY_VARIABLE}")
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The model's name in requests.", show_default="--adapter, else --model"),
    ] = None,
    lora: Annotated[
        list[str] | None, Option(metavar="NAME=FOLDER", help="Also serve this adapter, by name. May be repeated.")
    ] = None,
    drafts: Drafts = 0,
    max_batch: Annotated[
        int | None,
        Option(min=1, max=4096, metavar="N", help="The most choices that run at once.", show_default="64; 8 on a CPU"),
    ] = None,
    max_queue: Annotated[int, Option(min=0, metavar="N", help="The most that wait beyond those.")] = 1024,
    cache_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The cache's size.", show_default="what free memory allows")
    ] = None,
    images: Annotated[
        bool, Option("--images/--no-images", help="Whether to take images, if the model has a vision encoder.")
    ] = True,
    max_pixels: MaxPixels = None,
    adapter: Adapter = None,
    revision: Revision = None,
    dtype: Dtype = None,
    matmul: Matmul = None,
    device: Device = "auto",
    backend: Backend = "auto",
    nproc: Nproc = 1,
    mesh: Mesh = None,
) -> None:
    """Serve a model and its adapters with OpenAI's HTTP protocol."""
    from ...functional.core.errors import InputError
    from ..engine.loading import describe_model
    from ..settings import Settings
    from ..system.launch import ranks
    from ..system.signals import deferred_signals

    if not all(map(find_spec, _EXTRA)):
        raise InputError("serve needs the extra: pip install 'deltafold[serve]'")
    from ..server.catalog import load_catalog
    from ..server.running import Server, bind, follow

    key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise InputError(f"the key from --api-key or {KEY_VARIABLE} must be ASCII text without spaces, and not empty.")
    if max_pixels is not None and not images:
        raise InputError("--max-pixels has no effect with --no-images. Leave one out.")
    name = name or adapter or model or ""
    loras = _named_folders(lora or [], name)
    with ranks(nproc, mesh, device) as rank, ExitStack() as stack:
        listener = stack.enter_context(bind(host, port, key is not None)) if rank.leads else None
        model, source = describe_model(model, adapter, revision, drafts, max_pixels)
        settings = Settings(
            model=model, adapter=adapter, revision=revision, dtype=dtype, matmul=matmul, backend=backend,
            max_pixels=max_pixels,
        )  # fmt: skip
        max_batch = max_batch or (8 if rank.device.type == "cpu" else 64)
        catalog = load_catalog(
            settings, source, rank, name, loras,
            drafts=drafts, max_batch=max_batch, cache_tokens=cache_tokens, images=images,
        )  # fmt: skip
        stack.enter_context(catalog.engine).warm_up()
        if listener is None:
            assert rank.mesh is not None
            with deferred_signals():  # the first rank says when to stop
                follow(catalog, rank.mesh)
            return
        server = Server(catalog, listener, max_batch + max_queue, key, rank.mesh)
        with deferred_signals(lambda _: server.stop()):
            names = ", ".join(catalog.models)
            log.info("Serving %s at %s/v1, with a context of %s tokens.", names, server.url, f"{catalog.context:,}")
            server.run()


def _named_folders(pairs: list[str], base: str) -> dict[str, str]:
    from ...functional.core.errors import InputError

    folders: dict[str, str] = {}
    for pair in pairs:
        name, _, folder = pair.partition("=")
        if not name or not folder:
            raise InputError(f"--lora {pair!r} must be NAME=FOLDER.")
        if name == base or name in folders:
            raise InputError(f"--lora {pair!r}: another model has the name {name!r}. Choose a new one.")
        folders[name] = os.path.expanduser(folder)
    return folders
