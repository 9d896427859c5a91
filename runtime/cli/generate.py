"""`deltafold generate` and `deltafold chat`."""

import json
import logging
import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..settings import RULES
from .options import Adapter, AsJson, Backend, Device, Dtype, Mesh, Nproc, Revision, option

if TYPE_CHECKING:
    from ...functional import Run
    from ..checkpoint import Checkpoint, Source
    from ..data.prompts import ChatPrompt, EncodedPrompt
    from ..engine.conversation import Conversation, Prompter
    from ..engine.request import Request
    from ..system.launch import Rank
    from ..text import Tokenizer

log = logging.getLogger("deltafold")

_sampling_option = partial(Option, rich_help_panel="Sampling")
_media_file = partial(Option, metavar="FILE", rich_help_panel=RULES["max_pixels"].section)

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
Temperature = Annotated[float, _sampling_option(min=0, metavar="T", help="0 is greedy; above 0 samples.")]
TopK = Annotated[int | None, _sampling_option(min=1, metavar="N", help="Sample among the N likeliest tokens.")]
TopP = Annotated[
    float, _sampling_option(metavar="P", help="Sample among the likeliest tokens whose probabilities add up to P.")
]
Seed = Annotated[
    int, _sampling_option(min=0, metavar="N", help="The first answer's seed for sampling; each further one adds 1.")
]

MinP = Annotated[
    float, _sampling_option(metavar="P", help="Sample among tokens at least P times as likely as the likeliest.")
]
Presence = Annotated[
    float, _sampling_option(metavar="X", help="Subtracted once from the logit of each token in the answer.")
]
Frequency = Annotated[
    float, _sampling_option(metavar="X", help="Subtracted from a token's logit for each time it is in the answer.")
]
Repetition = Annotated[
    float, _sampling_option(metavar="X", help="Scales down the logits of tokens in the prompt or the answer.")
]
Images = Annotated[list[str] | None, _media_file(help="An image to ask about. May be repeated.")]
Videos = Annotated[list[str] | None, _media_file(help="A video to ask about. May be repeated.")]
Series = Annotated[list[str] | None, _media_file(help="A time series to ask about. May be repeated.")]
MaxPixels = Annotated[int | None, option("max_pixels")]
Matmul = Annotated[str | None, option("matmul", "float8 holds the weights in FP8, and rounds activations to it.")]

_CHAT_HELP = (
    "/image, /video or /series with a file adds it to the next message. /clear starts again, and /exit or Ctrl-D ends. "
    "Ctrl-C stops an answer. End a line with \\ to go on."
)
_PART_TYPES = {"/image": "image", "/video": "video", "/series": "time_series"}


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
    min_p: MinP = 0.0,
    presence_penalty: Presence = 0.0,
    frequency_penalty: Frequency = 0.0,
    repetition_penalty: Repetition = 1.0,
    image: Images = None,
    video: Videos = None,
    time_series: Series = None,
    max_pixels: MaxPixels = None,
    matmul: Matmul = None,
) -> None:
    """Answer prompts, or with --raw continue them."""
    from ... import functional as F
    from .. import engine
    from ..data.prompts import ChatPrompt, read_prompts
    from ..engine.conversation import Prompter, user_message
    from ..engine.engine import check_fits
    from ..engine.streaming import InOrder, write_out
    from ..system.launch import ranks

    penalties = presence_penalty, frequency_penalty, repetition_penalty
    settings = _sampling(max_new_tokens, temperature, top_k, top_p, min_p, seed, *penalties)
    files = _files(image, video, time_series)
    if bool(prompt) == (prompts is not None):
        raise F.InputError("Give --prompt TEXT or --prompts FILE" + (", not both." if prompt else "."))
    if raw and (system is not None or think is not None):
        raise F.InputError("--system and --think go through the chat template, which --raw does not use.")
    if files and (raw or prompts):
        raise F.InputError("--image, --video and --time-series go with --prompt, and not with --raw or --prompts.")
    run = F.Run(backend, matmul=matmul)
    with ranks(nproc, mesh, device) as rank:
        model, source, tokenizer = _describe(model, adapter, revision, drafts, stop, raw, max_pixels)
        records = [] if prompts is None else read_prompts(prompts)
        texts = _with_piped(prompt or [], alone=rank.mesh is None)
        asked = [(f"prompt {n}", ChatPrompt([user_message(text, files)])) for n, text in enumerate(texts, 1)]
        prompter = None if raw else Prompter(tokenizer, source.processor, system, think)
        encoded = []
        for where, chat in asked or [(record.where, record.value) for record in records]:
            try:
                encoded.append(_encode(chat, tokenizer, prompter))
                check_fits(len(encoded[-1].ids), max_new_tokens, source.config.max_positions, None)
            except F.InputError as error:
                raise F.InputError(f"{where}: {error}") from None

        def as_line(number: int, request: "Request") -> str:
            fields = {name: getattr(request, name) for name in ("tokens", "text", "finish_reason", "tokens_per_round")}
            return json.dumps(fields | ({"line": records[number].line} if records else {}))

        ckpt, run = _load(model, source, adapter, revision, dtype, rank, run)
        show = InOrder(len(encoded), write_out, as_line if as_json else None) if rank.leads else None
        done = engine.generate(ckpt, encoded, max_new_tokens, drafts, on_tokens=show, run=run, stop=stop, **settings)
        if failures := [request.error for request in done if request.error is not None]:
            raise failures[0]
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
    min_p: MinP = 0.0,
    presence_penalty: Presence = 0.0,
    frequency_penalty: Frequency = 0.0,
    repetition_penalty: Repetition = 1.0,
    image: Images = None,
    video: Videos = None,
    time_series: Series = None,
    max_pixels: MaxPixels = None,
) -> None:
    """Talk with a model in the terminal."""
    from ... import functional as F
    from ..engine.conversation import Conversation, Prompter
    from ..system.launch import rank_count, ranks

    penalties = presence_penalty, frequency_penalty, repetition_penalty
    settings = _sampling(max_new_tokens, temperature, top_k, top_p, min_p, seed, *penalties)
    files = _files(image, video, time_series)
    if rank_count(1) > 1:
        raise F.InputError("chat runs on one device. Start it without torchrun, or use generate.")
    run = F.Run(backend)
    with ranks(1, None, device) as rank:
        model, source, tokenizer = _describe(model, adapter, revision, drafts, stop, False, max_pixels)
        prompter = Prompter(tokenizer, source.processor, system, think)
        ckpt, run = _load(model, source, adapter, revision, dtype, rank, run)
        _talk(Conversation(ckpt, prompter, max_new_tokens, drafts, run, stop=stop, **settings), files)


def _talk(conversation: "Conversation", files: list[tuple[str, str]]) -> None:
    """At a terminal, a mistake or Ctrl-C costs only one answer. From a pipe, either ends the command."""
    from ...functional.core.errors import InputError
    from ..engine.conversation import user_message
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
            command, _, path = message.strip().partition(" ")
            if message.strip() == "/clear":
                conversation.messages, files = [], []
            elif command in _PART_TYPES and path:
                files = [*files, (_PART_TYPES[command], path.strip())]
            elif command in _PART_TYPES:
                log.warning("%s needs a file, as in: %s FILE", command, command)
            elif re.fullmatch(r"/[a-z]+", message.strip()):
                log.warning("%s is no command. %s", message.strip(), _CHAT_HELP)
            elif message.strip():
                question, files = user_message(message, files), []
                request = conversation.answer(question, write_out)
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


def _sampling(
    max_new_tokens: int, temperature: float, top_k: int | None, top_p: float, min_p: float, seed: int, *penalties: float
) -> dict[str, Any]:
    """The keywords of `generate`, checked."""
    from ...functional.core.errors import InputError
    from ..engine.request import check_adjustments, check_settings

    check_settings(max_new_tokens, temperature, top_k, top_p, seed)
    check_adjustments(min_p, *penalties)
    if not temperature and (top_k is not None or top_p < 1 or min_p):
        raise InputError("--top-k, --top-p and --min-p have no effect on greedy decoding. Add --temperature 1.")
    named = zip(("presence_penalty", "frequency_penalty", "repetition_penalty"), penalties, strict=True)
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed, **dict(named)}


def _files(*paths: list[str] | None) -> list[tuple[str, str]]:
    return [(kind, path) for kind, listed in zip(_PART_TYPES.values(), paths, strict=True) for path in listed or ()]


def _describe(
    model: str | None,
    adapter: str | None,
    revision: str | None,
    drafts: int,
    stop: list[str] | None,
    raw: bool,
    max_pixels: int | None,
) -> tuple[str, "Source", "Tokenizer"]:
    """The model's name and what it holds, checked against the options before any weights are read."""
    from ...functional.core.errors import InputError
    from ..engine.loading import describe_model
    from ..engine.stop_strings import stop_strings

    model, source = describe_model(model, adapter, revision, drafts, max_pixels)
    assert source.tokenizer is not None
    if not raw and not source.tokenizer.has_template:
        raise InputError(f"--model {model} has no chat template. To continue a text as it is, use generate --raw.")
    stop_strings(stop, source.tokenizer)
    return model, replace(source, processor=source.processor.changed(max_pixels)), source.tokenizer


def _load(
    model: str, source: "Source", adapter: str | None, revision: str | None, dtype: str | None, rank: "Rank", run: "Run"
) -> tuple["Checkpoint", "Run"]:
    from ... import models
    from ..engine.loading import load_model, on_this_rank
    from ..system.devices import check_fp8_matmuls

    if run.matmul:
        check_fp8_matmuls(source.config, rank.device)
    plan = rank.plan(models.spec(source.config))
    ckpt = load_model(model, adapter, revision, dtype, rank.device, plan, run)
    ckpt = replace(ckpt, source=ckpt.source and replace(ckpt.source, processor=source.processor))  # for --max-pixels
    return on_this_rank(ckpt, plan, run)


def _encode(prompt: "ChatPrompt", tokenizer: "Tokenizer", prompter: "Prompter | None") -> "EncodedPrompt":
    """Without a `prompter`, the text is continued as it is."""
    from ...functional.core.errors import InputError
    from ..data.prompts import EncodedPrompt
    from ..text.attachments import attachments

    last = prompt.messages[-1]
    if last["role"] == "user" and not last["content"]:
        raise InputError("the prompt is empty. Give it at least one token.")
    if prompter is not None:
        return prompter.encode(prompt)
    if len(prompt.messages) > 1 or prompt.tools or attachments(prompt.messages):
        raise InputError("it is a chat, and --raw continues only plain text.")
    return EncodedPrompt(tokenizer.encode(last["content"]))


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
