"""Checks for models of your own layers."""

import torch
from torch import Tensor

from ... import functional as F
from ...functional.ops.linear import Params
from ..config import Config
from ..inference.cache import decode, init_cache, prefill, rollback
from ..transformer import logits

__all__ = ["assert_decodes"]

_DRAFTS = 3


def assert_decodes(
    config: Config, params: Params, length: int = 40, tolerance: float = 1e-4, *, run: F.Run = F.Run()
) -> None:
    """Decoding from a cache gives the logits of the forward pass, in every way in which the engine uses a cache.

    Those are: prompts packed together, a prompt read in pieces, single tokens, drafts of which some are taken back,
    and a slot that held another sequence before. Freshly initialised weights are so small that they can hide a fault,
    so use trained ones, or a config with a large `init_std`.

    Args:
        config: The model.
        params: Its parameters, on any device.
        length: The tokens of the longer of two random documents. It should exceed any sliding window.
        tolerance: The relative L2 error that the logits may have.
        run: Chooses the back end.
    """
    if length < 24:
        raise F.InputError(f"length must be at least 24, so that every way of decoding has some tokens, not {length}")
    device, generator = params["norm"].device, torch.Generator().manual_seed(0)

    def random(count: int) -> list[int]:
        return torch.randint(config.vocab_size, (count,), generator=generator).tolist()

    documents = [random(length), random(length - 9)]
    with torch.no_grad():
        expected = [logits(config, params, F.pack([document], device=device), run=run)[0] for document in documents]

    def following(counts: list[int]) -> list[list[int]]:
        return [document[start : start + count] for document, start, count in zip(documents, read, counts, strict=True)]

    def check(stage: str, scores: Tensor, counts: list[int]) -> None:
        """`scores` [2, T, V] follow each document's next `counts` tokens, or with T = 1 the last of them."""
        for number, count in enumerate(counts):
            read[number] += count
            got = scores[number, :count]
            try:
                F.testing.assert_close(got, expected[number][read[number] - len(got) : read[number]], tolerance)
            except AssertionError as error:
                raise AssertionError(f"decoding differs from the forward pass {stage}{reuse}: {error}") from None

    cache = init_cache(config, params, 3, length + _DRAFTS, drafts=_DRAFTS, page_size=16, run=run)
    for slots in [2, 0], [0, 2]:
        reuse = ", in a slot that held another sequence" if cache["lengths"].any() else ""
        read = [0, 0]
        scores, cache = prefill(config, params, cache, following([5, 1]), slots, run=run)
        check("after a prefill", scores[:, None], [5, 1])
        scores, cache = decode(config, params, cache, torch.tensor(following([1, 1]), device=device), slots, run=run)
        check("in a step of one token", scores, [1, 1])
        for kept in [_DRAFTS + 1, 1], [2, 3], [1, 2]:
            drafted = [tokens + random(_DRAFTS + 1 - len(tokens)) for tokens in following(kept)]
            scores, cache = decode(config, params, cache, torch.tensor(drafted, device=device), slots, run=run)
            check("in a step with drafts, or after rolling some back", scores, kept)
            cache = rollback(cache, [_DRAFTS + 1 - count for count in kept], slots)
        rest = [len(document) - start - 1 for document, start in zip(documents, read, strict=True)]
        scores, cache = prefill(config, params, cache, following(rest), slots, resume=True, run=run)
        check("in a prefill that continues a sequence", scores[:, None], rest)
        scores, cache = decode(config, params, cache, torch.tensor(following([1, 1]), device=device), slots, run=run)
        check("in a step after a continued prefill", scores, [1, 1])
