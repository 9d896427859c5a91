"""`deltafold generate` and `deltafold chat`."""

import json
import logging
import re
import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .options import Adapter, AsJson, Backend, Device, Dtype, Mesh, Nproc, Revision, option

if TYPE_CHECKING:
    from ...functional import Run
    from ..checkpoint import Checkpoint, Source
    from ..data.prompts import ChatPrompt
    from ..engine.conversation import Conversation, Prompter
    from ..engine.request import Request
    from ..system.launch import Rank
    from ..text import Tokenizer

log = logging.getLogger("deltafold")

BaseModel = Annotated[
    str | None,
    option(
        "model",
        "A model folder, a hub id, a run's checkpoints/step-N or a preset. With --adapter, by default its base.",
    ),
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]
Think = Annotated[
    bool | None,
    Option(
        "--think/--no-think", help="Whether the model reasons before it answers.", show_default="as its template does"
    ),
]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End an answer before this text. May be repeated.")]
MaxNewTokens = Annotated[int, Option(min=1, metavar="N", help="The most tokens in each answer.")]
Drafts = Annotated[int, Option(min=0, metavar="K", help="Tokens that the MTP head guesses in each round.")]
Temperature = Annotated[float, Option(min=0, metavar="T", help="0 is greedy; above 0 samples.")]
TopK = Annotated[int | None, Option(min=1, metavar="N", help="Sample among the N likeliest tokens.")]
TopP = Annotated[float, Option(metavar="P", help="Sample among the likeliest tokens whose probabilities add up to P.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The first answer's seed for sampling; each further one adds 1.")]

_CHAT_HELP = "/clear starts again, and /exit or Ctrl-D ends. Ctrl-C stops an answer. End a line with \\ to go on."


def generate(
    model: BaseModel = None,
    prompt: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help='A prompt; may be repeated. With "-", it is read from standard input.'),
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="A text file with a prompt on each line, or a file of records.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: System = None,
    think: Think = None,
    stop: Stop = None,
    max_new_tokens: MaxNewTokens = 256,
    drafts: Drafts = 0,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    adapter: Adapter = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = "auto",
    backend: Backend = "auto",
    nproc: Nproc = 1,
    mesh: Mesh = None,
    as_json: AsJson = False,
) -> None:
    """Answer prompts, or with --raw continue them."""
    from ... import functional as F
    from .. import engine
    from ..data.prompts import ChatPrompt, read_prompts
    from ..engine.conversation import Prompter
    from ..engine.engine import check_fits
    from ..engine.streaming import InOrder, write_out
    from ..system.launch import ranks

    _check_sampling(max_new_tokens, temperature, top_k, top_p, seed)
    if bool(prompt) == (prompts is not None):
        raise F.InputError("Give --prompt TEXT or --prompts FILE" + (", not both." if prompt else "."))
    if raw and (system is not None or think is not None):
        raise F.InputError("--system and --think go through the chat template, which --raw does not use.")
    run = F.Run(backend)
    with ranks(nproc, mesh, device) as rank:
        model, source, tokenizer = _describe(model, adapter, revision, drafts, stop, raw)
        records = [] if prompts is None else read_prompts(prompts)
        texts = _with_piped(prompt or [], alone=rank.mesh is None)
        asked = [(f"prompt {n}", ChatPrompt([{"role": "user", "content": text}])) for n, text in enumerate(texts, 1)]
        prompter = None if raw else Prompter(tokenizer, system, think)
        encoded = []
        for where, chat in asked or [(record.where, record.value) for record in records]:
            try:
                encoded.append(_encode(chat, tokenizer, prompter))
                check_fits(len(encoded[-1]), max_new_tokens, source.config.max_positions, None)
            except F.InputError as error:
                raise F.InputError(f"{where}: {error}") from None

        def as_line(number: int, request: "Request") -> str:
            fields = {name: getattr(request, name) for name in ("tokens", "text", "finish_reason", "tokens_per_round")}
            return json.dumps(fields | ({"line": records[number].line} if records else {}))

        ckpt, run = _load(model, source, adapter, revision, dtype, rank, run)
        show = InOrder(len(encoded), write_out, as_line if as_json else None) if rank.leads else None
        done = engine.generate(
            ckpt, encoded, max_new_tokens, drafts, None, temperature,
            top_k=top_k, top_p=top_p, seed=seed, on_tokens=show, run=run, stop=stop,
        )  # fmt: skip
        if drafts and not as_json:
            log.info("tokens a round: %s", ", ".join(f"{request.tokens_per_round:.2f}" for request in done))


def chat(
    model: BaseModel = None,
    system: System = None,
    think: Think = None,
    stop: Stop = None,
    max_new_tokens: MaxNewTokens = 2048,
    drafts: Drafts = 0,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    adapter: Adapter = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = "auto",
    backend: Backend = "auto",
) -> None:
    """Talk with a model in the terminal."""
    from ... import functional as F
    from ..engine.conversation import Conversation, Prompter
    from ..system.launch import rank_count, ranks

    _check_sampling(max_new_tokens, temperature, top_k, top_p, seed)
    if rank_count(1) > 1:
        raise F.InputError("chat runs on one device. Start it without torchrun, or use generate.")
    run = F.Run(backend)
    with ranks(1, None, device) as rank:
        model, source, tokenizer = _describe(model, adapter, revision, drafts, stop, raw=False)
        prompter = Prompter(tokenizer, system, think)
        ckpt, run = _load(model, source, adapter, revision, dtype, rank, run)
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stop}
        _talk(Conversation(ckpt, prompter, max_new_tokens, drafts, run, **settings))


def _talk(conversation: "Conversation") -> None:
    """At a terminal, a mistake or Ctrl-C costs only one answer. From a pipe, either ends the command."""
    from ...functional.core.errors import InputError
    from ..engine.streaming import write_out

    if at_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and a history)
        log.info("%s", _CHAT_HELP)
    while True:
        try:
            message = _read_message(at_terminal)
            if message.strip() == "/exit":
                return
            if message.strip() == "/clear":
                conversation.messages.clear()
            elif re.fullmatch(r"/[a-z]+", message.strip()):
                log.warning("%s is no command. %s", message.strip(), _CHAT_HELP)
            elif message.strip():
                request = conversation.answer(message, write_out)
                write_out("\n\n" if at_terminal else "\n")
                if request.finish_reason == "length":
                    log.warning("the answer was cut off after %d tokens. See --max-new-tokens.", len(request.tokens))
        except EOFError:
            write_out("\n" if at_terminal else "")
            return
        except (KeyboardInterrupt, InputError) as error:
            if not at_terminal:
                raise
            write_out("\n")
            log.warning("%s The message was not kept. %s", str(error) or "Interrupted.", _CHAT_HELP)


def _read_message(at_terminal: bool) -> str:
    from ...functional.core.errors import InputError

    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        try:
            lines.append(input(("... " if lines else ">>> ") if at_terminal else ""))
        except UnicodeError as error:
            raise InputError(f"standard input is not text ({error}).") from None
        except EOFError:
            if not lines:
                raise
            break
    return "\n".join(line.removesuffix("\\") for line in lines)


def _check_sampling(max_new_tokens: int, temperature: float, top_k: int | None, top_p: float, seed: int) -> None:
    from ...functional.core.errors import InputError
    from ..engine.request import check_settings

    check_settings(max_new_tokens, temperature, top_k, top_p, seed)
    if not temperature and (top_k is not None or top_p < 1):
        raise InputError("--top-k and --top-p have no effect on greedy decoding. Add --temperature 1.")


def _describe(
    model: str | None, adapter: str | None, revision: str | None, drafts: int, stop: list[str] | None, raw: bool
) -> tuple[str, "Source", "Tokenizer"]:
    """The model's name and what it holds, checked against the options before any weights are read."""
    from ...functional.core.errors import InputError
    from .. import checkpoint
    from ..engine.engine import check_drafts
    from ..engine.stop_strings import stop_strings

    if model is None:
        if adapter is None:
            raise InputError("Give --model, or an --adapter that names its base model.")
        model = checkpoint.base_of(adapter)
    source = checkpoint.describe(model, adapter=adapter, revision=revision)
    if source.tokenizer is None:
        raise InputError(f"--model {model} has no tokenizer.json, so it cannot read text. Add one to its folder.")
    if not raw and not source.tokenizer.has_template:
        raise InputError(f"--model {model} has no chat template. To continue a text as it is, use generate --raw.")
    check_drafts(drafts, len(source.config.mtp_blocks))
    stop_strings(stop, source.tokenizer)
    return model, source, source.tokenizer


def _load(
    model: str, source: "Source", adapter: str | None, revision: str | None, dtype: str | None, rank: "Rank", run: "Run"
) -> tuple["Checkpoint", "Run"]:
    from ... import models
    from .. import checkpoint
    from ..system.devices import choose_dtype

    plan = rank.plan(models.spec(source.config))
    fp8 = "keep" if not dtype and rank.device.type == "cuda" else None
    ckpt = checkpoint.load(
        model, choose_dtype(dtype, rank.device), rank.device, adapter, plan, fp8=fp8, revision=revision
    )
    if plan is None:
        return ckpt, run
    plan.mesh.host_barrier()
    if plan.mesh.layout.tp * plan.mesh.layout.ep == 1:
        log.warning("every rank will repeat the same work. --mesh tp=N splits the model over N ranks.")
    params, run = plan.local(ckpt.params, run)
    return replace(ckpt, params=params), run


def _encode(prompt: "ChatPrompt", tokenizer: "Tokenizer", prompter: "Prompter | None") -> list[int]:
    """Without a `prompter`, the text is continued as it is."""
    from ...functional.core.errors import InputError

    last = prompt.messages[-1]
    if last["role"] == "user" and not last["content"]:
        raise InputError("the prompt is empty. Give it at least one token.")
    if prompter is not None:
        return prompter.encode(prompt)
    if len(prompt.messages) > 1 or prompt.tools:
        raise InputError("it is a chat, and --raw continues only plain text.")
    return tokenizer.encode(last["content"])


def _with_piped(prompts: list[str], alone: bool) -> list[str]:
    from ...functional.core.errors import InputError

    if "-" not in prompts:
        return prompts
    if not alone:
        raise InputError("--prompt - cannot be used on several ranks. Give --prompts FILE.")
    try:
        piped = sys.stdin.read()
    except UnicodeError as error:
        raise InputError(f"--prompt -: standard input is not text ({error}).") from None
    return [piped if prompt == "-" else prompt for prompt in prompts]
