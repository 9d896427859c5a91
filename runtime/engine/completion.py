"""Complete a list of prompts with an engine that is sized for them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ... import functional as F
from ...models import Config
from ..text import Tokenizer
from .engine import Engine, check_drafts, check_fits, default_page_size
from .request import Prompt, Request, check_settings, check_whole, encode_prompt, token_ids
from .scheduler import pages_for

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
) -> list[Request]:
    """The finished request of each prompt, in order. Prompt i samples with `seed + i`.

    `on_tokens(i, request)` is called whenever prompt i has got more tokens.
    """
    prompts = _listed(prompts)
    check_settings(max_new_tokens, temperature, top_k, top_p, seed)
    check_whole("max_batch", max_batch, 1)
    check_drafts(drafts, len(ckpt.params.get("mtp", ())))
    if stop_tokens is not None:
        stop_tokens = token_ids(stop_tokens, ckpt.config.vocab_size, "stop_tokens")
    encoded = encode_prompts(ckpt.config, ckpt.tokenizer, prompts, max_new_tokens)
    if not encoded:
        return []
    page = default_page_size(ckpt, run)
    needs = sorted(page * pages_for(len(ids) + max_new_tokens, drafts, page) for ids in encoded)[-max_batch:]
    cache_tokens = max(needs[-1], min(sum(needs), AMPLE_CACHE_TOKENS))
    with Engine(ckpt, drafts=drafts, max_batch=len(needs), cache_tokens=cache_tokens, run=run) as engine:
        numbers = {
            engine.submit(
                ids, max_new_tokens, stop_tokens=stop_tokens, temperature=temperature, top_k=top_k, top_p=top_p,
                seed=seed + number,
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


def encode_prompts(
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
