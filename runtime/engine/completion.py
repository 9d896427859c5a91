"""Complete a list of prompts with an engine that is sized for them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ... import functional as F
from ...models import Config
from ..settings import checked_number
from ..text import Tokenizer
from .engine import Engine, check_drafts, check_fits, default_page_size
from .request import Prompt, Request, check_settings, encode_prompt, token_ids
from .scheduler import pages_for
from .stop_strings import stop_strings

if TYPE_CHECKING:
    from ..checkpoint import Checkpoint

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
) -> list[Request]:
    """The finished request of each prompt, in order.

    Args:
        ckpt: The model and its tokenizer.
        prompts: Each is a string, which is taken as it is; token ids; or a list of messages.
        max_new_tokens: The most tokens for each prompt.
        drafts: The tokens that the model's MTP head guesses in each round.
        stop_tokens: Ids that end a request; by default the tokenizer's `stop_tokens`.
        temperature: 0 is greedy; above 0 samples.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens whose probabilities add up to this.
        seed: Prompt i samples with `seed + i`.
        max_batch: The most prompts that run at once.
        on_tokens: `on_tokens(i, request)` is called whenever prompt i has got more tokens.
        run: The back end, and under tensor parallelism the plan's exchange.
        stop: Strings that end a request as soon as its text has one. They are no part of `text`.
    """
    prompts = _listed(prompts)
    check_settings(max_new_tokens, temperature, top_k, top_p, seed)
    checked_number("max_batch", max_batch, int, least=1)
    stop = stop_strings(stop, ckpt.tokenizer)
    check_drafts(drafts, len(ckpt.params.get("mtp", ())))
    if stop_tokens is not None:
        stop_tokens = token_ids(stop_tokens, ckpt.config.vocab_size, "stop_tokens")
    encoded = _encoded(ckpt.config, ckpt.tokenizer, prompts, max_new_tokens)
    if not encoded:
        return []
    page = default_page_size(ckpt, run)
    needs = sorted(page * pages_for(len(ids) + max_new_tokens, drafts, page) for ids in encoded)[-max_batch:]
    cache_tokens = max(needs[-1], min(sum(needs), AMPLE_CACHE_TOKENS))
    with Engine(ckpt, drafts=drafts, max_batch=len(needs), cache_tokens=cache_tokens, run=run) as engine:
        numbers = {
            engine.submit(
                ids, max_new_tokens, stop_tokens=stop_tokens, temperature=temperature, top_k=top_k, top_p=top_p,
                seed=seed + number, stop=stop,
            ): number
            for number, ids in enumerate(encoded)
        }  # fmt: skip
        while engine.busy:
            for request in engine.step():
                if on_tokens is not None:
                    on_tokens(numbers[request], request)
    return list(numbers)


def _listed(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping | Set):
        listed = list(prompts)
        is_one_prompt = listed and all(isinstance(item, Integral | Mapping) for item in listed)
        if not is_one_prompt:
            return listed
    raise F.InputError("prompts must be a list of prompts. For one string, list of ids or chat, write [prompt].")


def _encoded(
    config: Config, tokenizer: Tokenizer | None, prompts: Sequence[Prompt], max_new_tokens: int
) -> list[list[int]]:
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        try:
            encoded.append(encode_prompt(prompt, tokenizer, config.vocab_size))
            check_fits(len(encoded[-1]), max_new_tokens, config.max_positions, None)
        except F.InputError as error:
            raise F.InputError(f"prompt {number}: {error}") from None
    return encoded
