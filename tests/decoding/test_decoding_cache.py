"""The pure functions over a cache, against the training forward."""

import dataclasses
from functools import partial

import pytest
import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.functional.ops.cached_recurrence import current_state
from deltafold.functional.testing import assert_close, assert_pure
from deltafold.models import mtp
from deltafold.models.inference import cache as decoding
from deltafold.models.inference import speculative
from deltafold.models.inference.choosing import Chooser
from support.decoding_models import forward_logits, random_model, trained_model, words
from support.oracles import random_documents

CKPT = random_model()
init_cache, prefill, decode = (
    partial(f, CKPT.config, CKPT.params) for f in (models.init_cache, models.prefill, models.decode)
)


def states(cache):
    return current_state(cache["layers"][0]["delta_net"], torch.arange(len(cache["lengths"])), cache["logged"])


def test_decoding_after_a_partly_filled_chunk_equals_one_forward():
    lengths = [63, 64, 65, 100, 1]
    documents = random_documents(*(length + 8 for length in lengths))
    first, cache = prefill(init_cache(5, 108, page_size=16), [document[:-8] for document in documents])
    logits = [first[:, None]]
    for place in range(-8, 0):
        later, cache = decode(cache, torch.tensor([[document[place]] for document in documents]), donate=True)
        logits.append(later)
    expected = torch.stack([forward_logits(CKPT, document)[-9:] for document in documents])
    assert_close(torch.cat(logits, 1), expected, 1e-5)
    assert_close(states(cache), states(prefill(init_cache(5, 108), documents)[1]), 1e-5)


def test_autocast_changes_nothing():
    def decoded():
        first, cache = prefill(init_cache(1, 16), [[1, 2, 3]])
        return first, decode(cache, torch.tensor([[4]]))[0], runtime.generate(CKPT, [[1, 2]], 6, drafts=2)[0].tokens

    expected = decoded()
    with torch.autocast("cpu"):
        torch.testing.assert_close(decoded(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2, 5, 70])
def test_a_prompt_in_pieces_equals_the_whole(size):
    (document,) = random_documents(2 * size + 7)
    cache = init_cache(2, 160, page_size=16)
    for start in range(0, len(document), size):
        logits, cache = prefill(cache, [document[start : start + size]], [1], resume=True)
    assert_close(logits[0], forward_logits(CKPT, document)[-1], 1e-5)


@pytest.mark.parametrize("then", ["decode", "prefill"])
def test_rejected_drafts_leave_no_trace(then):
    documents = random_documents(20, 20, 20, 20)
    _, cache = prefill(init_cache(4, 32, drafts=3, page_size=16), [document[:14] for document in documents])
    guesses = [document[14 : 15 + row] + [270] * (3 - row) for row, document in enumerate(documents)]
    cache = models.rollback(decode(cache, torch.tensor(guesses))[1], [3, 2, 1, 0])
    kept = [document[: 15 + row] for row, document in enumerate(documents)]
    assert_close(states(cache), states(prefill(init_cache(4, 32), kept)[1]), 1e-5)
    rest = [document[15 + row : 17 + row] for row, document in enumerate(documents)]
    logits = decode(cache, torch.tensor(rest))[0][:, 1] if then == "decode" else prefill(cache, rest, resume=True)[0]
    expected = [forward_logits(CKPT, document)[16 + row] for row, document in enumerate(documents)]
    assert_close(logits, torch.stack(expected), 1e-5)


@pytest.mark.parametrize("length", [1, 2, 20])
def test_a_reused_slot_forgets_everything(length):
    long, short = random_documents(40, length)
    tokens = torch.tensor([[5, 6, 7]])

    def run(cache, beside):
        first, cache = prefill(cache, [short, *beside])
        return first[0], decode(cache, tokens)[0]

    fresh = init_cache(2, 64, drafts=2, page_size=16)
    used = decode(prefill(fresh, [long])[1], tokens)[1]
    poisoned = F.tree.map(lambda x: torch.full_like(x, torch.nan) if x.is_floating_point() else x, used)
    for cache, beside in (used, []), (poisoned, []), (poisoned, [long]):
        assert_close(run(cache, beside), run(fresh, []), 1e-5)


def test_they_are_pure_and_donating_gives_the_same():
    empty, prompts, tokens = init_cache(2, 32, drafts=1), random_documents(5, 9), torch.tensor([[1, 2], [3, 4]])
    assert_pure(lambda cache: prefill(cache, prompts), empty)
    _, cache = prefill(empty, prompts)
    assert_pure(decode, cache, tokens)
    expected = decode(cache, tokens)
    assert_pure(lambda cache: models.rollback(cache, [1, 0]), expected[1])
    assert_close(decode(prefill(empty, prompts, donate=True)[1], tokens, donate=True), expected, 0)
    assert empty["lengths"].tolist() == [7, 11]


def test_the_head_drafts_from_the_normed_state_as_in_training():
    """A wrong input changes no token, only how many drafts are accepted. So compare the head's own state."""
    ckpt, run, text = trained_model(), F.Run(), words(1, 20)
    config, params = ckpt.config, ckpt.params
    cache = speculative.with_generation(config, params, models.init_cache(config, params, 1, 128, drafts=3), run)
    for start, stop, following in (0, 7, text[7]), (7, 20, -1):
        pieces = decoding.Pieces.of([text[start:stop]], [0], [start])
        first, _ = speculative.read_prompts(config, params, cache, pieces, torch.tensor([following]), Chooser(run))
    text += first.tokens[0].tolist()
    for _ in range(8):
        batch = F.pack([text])
        (expected,), _ = mtp.states(config, params, batch, models.hidden(config, params, batch), 1, False, run)
        assert_close(cache["draft_state"][0], expected[0, -2], 1e-5)
        new = speculative.advance(config, params, cache, torch.tensor([0]), Chooser(run)).tokens
        text += new[new >= 0].tolist()
    assert 21 + 8 < len(text) < 21 + 8 * 4


def test_mistakes_are_named():
    _, cache = prefill(init_cache(2, 16, drafts=1, page_size=16), [[1] * 15])
    one, two = torch.tensor([[1]]), torch.tensor([[1, 2]])
    mistakes = {
        "17 tokens does not fit a cache of length 16": lambda: decode(cache, two),
        "does not fit a cache": lambda: prefill(cache, [[1, 2]], resume=True),
        "slot 1 is empty": lambda: decode(cache, one, [1]),
        "1 to 2": lambda: decode(cache, torch.tensor([[1, 2, 3]])),
        "one slot each": lambda: prefill(cache, [[1], [2]], [1, 1]),
        "outside the model's vocabulary": lambda: prefill(cache, [[272]]),
        "token id -1 is outside": lambda: decode(cache, -one),
        "int64 tensor, not <class 'list'>": lambda: decode(cache, [[1]]),
        "int64 tensor, not torch.float32": lambda: decode(cache, one.float()),
        "cannot take back": lambda: models.rollback(decode(cache, one)[1], [1]),
        "multiple of 16": lambda: init_cache(1, 16, page_size=10),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(F.InputError, match=message):
            mistake()


def test_a_layer_without_a_step_is_refused():
    config = dataclasses.replace(CKPT.config, blocks=((models.Layer("own", models.MLP.spec, models.MLP.apply),),))
    with pytest.raises(F.InputError, match="'own' cannot decode"):
        models.init_cache(config, models.init(config), 1, 16)
