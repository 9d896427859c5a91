"""`deltafold generate`."""

import json
import logging
import sys
from dataclasses import replace
from typing import Annotated

from typer import Option

from .options import Adapter, AsJson, Backend, Device, Dtype, Mesh, Model, Nproc

log = logging.getLogger("deltafold")


def generate(
    model: Model,
    prompt: Annotated[list[str], Option(metavar="TEXT", help="Repeat it for a batch. A - reads standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="The most tokens for each prompt.")] = 256,
    drafts: Annotated[int, Option(min=0, metavar="K", help="Tokens that the prediction head guesses a round.")] = 0,
    temperature: Annotated[float, Option(min=0, metavar="T", help="0 is greedy; above 0 samples.")] = 0.0,
    top_k: Annotated[int | None, Option(min=1, metavar="N", help="Sample among the N likeliest tokens.")] = None,
    top_p: Annotated[float, Option(metavar="P", help="Sample among the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int, Option(min=0, metavar="N", help="For sampling. Each further prompt takes the next.")] = 0,
    adapter: Adapter = None,
    dtype: Dtype = None,
    device: Device = "auto",
    backend: Backend = "auto",
    nproc: Nproc = 1,
    mesh: Mesh = None,
    as_json: AsJson = False,
) -> None:
    """Answer prompts, or with --raw continue them."""
    from ... import functional as F
    from ... import models
    from .. import checkpoint, engine
    from ..engine.completion import encode_prompts
    from ..engine.engine import check_drafts
    from ..engine.request import check_settings
    from ..engine.streaming import InOrder, write_out
    from ..system.devices import choose_dtype
    from ..system.launch import ranks

    check_settings(max_new_tokens, temperature, top_k, top_p, seed)
    if not temperature and (top_k is not None or top_p < 1):
        raise F.InputError("--top-k and --top-p have no effect on greedy decoding. Add --temperature 1.")
    run = F.Run(backend)
    with ranks(nproc, mesh, device) as rank:
        source, texts = checkpoint.describe(model, adapter=adapter), _read(prompt, alone=rank.mesh is None)
        if source.tokenizer is None:
            raise F.InputError(f"--model {model} has no tokenizer.json, so it cannot read text. Add one to its folder.")
        if not raw and not source.tokenizer.has_template:
            raise F.InputError(f"--model {model} has no chat template. Add --raw to continue the prompt as it is.")
        check_drafts(drafts, len(source.config.mtp_blocks))
        chats = [text if raw or not text else [{"role": "user", "content": text}] for text in texts]
        prompts = encode_prompts(source.config, source.tokenizer, chats, max_new_tokens)

        plan, fp8 = rank.plan(models.spec(source.config)), "keep" if not dtype and rank.device.type == "cuda" else None
        ckpt = checkpoint.load(model, choose_dtype(dtype, rank.device), rank.device, adapter, plan, fp8=fp8)
        if plan is not None:
            if plan.mesh.layout.tp * plan.mesh.layout.ep == 1:
                log.warning("every rank will repeat the same work. --mesh tp=N splits the model over N ranks.")
            params, run = plan.local(ckpt.params, run)
            ckpt = replace(ckpt, params=params)
        show = InOrder(source.tokenizer, len(prompts), write_out) if rank.leads and not as_json else None
        done = engine.generate(
            ckpt, prompts, max_new_tokens, drafts, None, temperature,
            top_k=top_k, top_p=top_p, seed=seed, on_tokens=show, run=run,
        )  # fmt: skip
        if as_json and rank.leads:
            for request in done:
                names = "tokens", "text", "finish_reason", "tokens_per_round"
                print(json.dumps({name: getattr(request, name) for name in names}))
        elif drafts:
            log.info("tokens a round: %s", ", ".join(f"{request.tokens_per_round:.2f}" for request in done))


def _read(prompts: list[str], alone: bool) -> list[str]:
    from ...functional.core.errors import InputError

    if "-" not in prompts:
        return prompts
    if not alone:
        raise InputError("--prompt - cannot be used on several ranks. Put the prompt in a YAML file of options.")
    try:
        piped = sys.stdin.read()
    except UnicodeError as error:
        raise InputError(f"--prompt -: standard input is not text ({error}).") from None
    return [piped if prompt == "-" else prompt for prompt in prompts]
