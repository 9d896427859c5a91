"""Complete a list of prompts with an engine that is sized for them."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ... import functional as F
from ..checkpoint.loading import processor_of, with_encoders
from ..data.prompts import EncodedPrompt
from ..media import Processor
from ..settings import checked_number
from .engine import Engine, check_drafts, check_fits, default_page_size
from .request import Prompt, Request, check_adjustments, check_settings, encode_prompt, token_ids
from .scheduler import pages_for
from .stop_strings import stop_strings

if TYPE_CHECKING:
    from ..checkpoint import Checkpoint

log = logging.getLogger("deltafold")

AMPLE_CACHE_TOKENS = 1 << 17  # beyond this, long requests take turns


def generate(
    ckpt: "Checkpoint",
    prompts: Sequence[Prompt],
    max_new_tokens: int = 32,
    drafts: int = 0,
    stop_tokens: Collection[int] | None = None,
    temperature: float = 0.0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    max_batch: int = 32,
    on_tokens: Callable[[int, Request], None] | None = None,
    run: F.Run = F.Run(),
    stop: str | Iterable[str] | None = None,
    n: int = 1,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    min_p: float = 0.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    repetition_penalty: float = 1.0,
) -> list[Request]:
    """The finished requests of each prompt, in order.

    One that fails has the `finish_reason` "error", and a warning says so. If all fail, the first error is raised.

    Args:
        ckpt: The model and its tokenizer.
        prompts: Each is a string, which is taken as it is; token ids; or a list of messages. An
            encoder that their media need is loaded, if `ckpt` lacks it.
        max_new_tokens: The most tokens for each prompt.
        drafts: The tokens that the model's MTP head guesses in each round.
        stop_tokens: Ids that end a request; by default the tokenizer's `stop_tokens`.
        temperature: 0 is greedy; above 0 samples.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens whose probabilities add up to this.
        seed: Request i samples with `seed + i`.
        max_batch: The most requests that run at once.
        on_tokens: `on_tokens(i, request)` is called whenever request i has got more tokens.
        run: The back end, and under tensor parallelism the plan's exchange.
        stop: Strings that end a request as soon as its text has one. They are no part of `text`.
        n: How many independent samples each prompt gets. They share one prefill, and follow each other in the result.
        logprobs: As in `Engine.submit`.
        prompt_logprobs: Likewise.
        min_p: Likewise.
        presence_penalty: Likewise.
        frequency_penalty: Likewise.
        repetition_penalty: Likewise.
    """
    prompts = _listed(prompts)
    check_settings(max_new_tokens, temperature, top_k, top_p, seed)
    counts = {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
    check_adjustments(min_p, presence_penalty, frequency_penalty, repetition_penalty, **counts)
    checked_number("max_batch", max_batch, int, least=1)
    checked_number("n", n, int, least=1)
    check_drafts(drafts, len(ckpt.params.get("mtp", ())))
    if stop_tokens is not None:
        stop_tokens = token_ids(stop_tokens, ckpt.config.vocab_size, "stop_tokens")
    settings: dict[str, Any] = {
        "stop_tokens": stop_tokens, "stop": stop_strings(stop, ckpt.tokenizer), "temperature": temperature,
        "top_k": top_k, "top_p": top_p, "min_p": min_p, "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty, "repetition_penalty": repetition_penalty, **counts,
    }  # fmt: skip
    processor = processor_of(ckpt.config, ckpt.source)
    encoded = _encoded(ckpt, processor, prompts, max_new_tokens)
    if not encoded:
        return []
    if missing := set().union(*(prompt.encoders for prompt in encoded)) - ckpt.params.keys():
        ckpt = with_encoders(ckpt, {*ckpt.config.encoders, *missing})
    page = default_page_size(ckpt, run)
    needs = sorted([page * pages_for(len(p.ids) + max_new_tokens, drafts, page) for p in encoded] * n)[-max_batch:]
    cache_tokens = max(needs[-1], min(sum(needs) + page, AMPLE_CACHE_TOKENS))
    numbers: dict[Request, int] = {}

    def step(engine: Engine) -> None:
        for request in engine.step():
            if on_tokens is not None:
                on_tokens(numbers[request], request)

    with Engine(
        ckpt, drafts=drafts, max_batch=len(needs), cache_tokens=cache_tokens, run=run, prefix_cache=len(encoded) * n > 1
    ) as engine:
        for prompt in encoded:
            media = list(map(processor.decode, prompt.items))
            for _ in range(n):
                request = engine.submit(prompt.ids, max_new_tokens, seed=seed + len(numbers), media=media, **settings)
                numbers[request] = len(numbers)
                while engine.load["waiting"] >= max_batch:  # so that only the next requests' media are held decoded
                    step(engine)
        while engine.busy:
            step(engine)
    return _checked(list(numbers))


def _checked(requests: list[Request]) -> list[Request]:
    errors = {number: request.error for number, request in enumerate(requests, 1) if request.error is not None}
    if len(errors) == len(requests):
        raise errors[1]
    if errors:
        log.warning(
            "%d of %d requests failed. The first is number %d: %s", len(errors), len(requests), *min(errors.items())
        )
    return requests


def _listed(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping | Set):
        listed = list(prompts)
        is_one_prompt = listed and all(isinstance(item, Integral | Mapping) for item in listed)
        if not is_one_prompt:
            return listed
    raise F.InputError("prompts must be a list of prompts. For one string, list of ids or chat, write [prompt].")


def _encoded(
    ckpt: "Checkpoint", processor: Processor, prompts: Sequence[Prompt], max_new_tokens: int
) -> list[EncodedPrompt]:
    config, encoded = ckpt.config, []
    for number, prompt in enumerate(prompts, 1):
        try:
            encoded.append(encode_prompt(prompt, ckpt.tokenizer, processor, config.vocab_size))
            check_fits(len(encoded[-1].ids), max_new_tokens, config.max_positions, None)
        except F.InputError as error:
            raise F.InputError(f"prompt {number}: {error}") from None
    return encoded
