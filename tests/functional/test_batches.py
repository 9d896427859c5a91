import dataclasses
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafold import functional as F
from deltafold import models
from deltafold.functional.core.context import CHUNK, shift_left
from support import small

POWERS = {"token": 0.0, "sample": 1.0, "sqrt": 0.5}


def test_a_padded_batch_in_full():
    batch = F.pack([[5, 6, 7], [8, 9, 1], [2]], length=4, labels=[[5, -100, 7], [8, 9, 1], [2]])
    assert batch.tokens.tolist() == [[5, 6, 7, 2], [8, 9, 1, 0]]
    assert batch.labels.tolist() == [[-100, -100, 7, -100], [-100, 9, 1, -100]]
    torch.testing.assert_close(batch.weights, torch.tensor([[0, 0, 1, 0], [0, 1, 1, 0]]) / 3)
    assert batch.context.positions.tolist() == [[0, 1, 2, 0], [0, 1, 2, 0]]
    assert shift_left(batch.tokens, 1, batch.context, -1).tolist() == [[6, 7, -1, -1], [9, 1, -1, -1]]


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 140), min_size=1, max_size=7), st.none() | st.integers(0, 80))
def test_any_documents_come_back_and_every_index_agrees(lengths, slack):
    documents = small.documents(lengths)
    batch = F.pack(documents, None if slack is None else max(lengths) + slack)
    context, places = batch.context, torch.arange(batch.tokens.numel()).view_as(batch.tokens)
    assert [ids.tolist() for ids in F.unpack(batch, batch.tokens)] == documents
    assert [own.tolist() for own in F.unpack(batch, context.positions)] == [list(range(n)) for n in lengths]
    assert context.real.tolist() == sorted(torch.cat(F.unpack(batch, places)).tolist())
    assert batch.targets.index.tolist() == sorted(torch.cat([own[1:] for own in F.unpack(batch, places)]).tolist())
    assert context.cu_seqlens.tolist() == list(context.boundaries)
    assert set(range(0, places.numel(), context.length)) <= set(context.boundaries)
    starts = [start for begin, end in pairwise(context.boundaries) for start in range(begin, end, CHUNK)]
    assert context.chunk_bounds.tolist() == [*starts, places.numel()]
    assert context.chunk_bounds[context.first_chunks].tolist() == list(context.boundaries)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.pack([]), "at least one document"),
        (lambda: F.pack([[1], []]), "document 1 is empty"),
        (lambda: F.pack([1, 2]), "flat list of integer"),
        (lambda: F.pack([[1.5]]), "flat list of integer"),
        (lambda: F.pack([[1, [2]]]), "flat list of integer"),
        (lambda: F.pack(["text"]), "flat list of integer"),
        (lambda: F.pack([[1, -3]]), "negative token id -3"),
        (lambda: F.pack([[1, 2, 3]], 2), "3 tokens, more than length=2"),
        (lambda: F.pack([[1, 2]], labels=[[1]]), "2 tokens but 1 labels"),
        (lambda: F.pack([[1, 2]], labels=[]), "1 documents but 0 lists"),
        (lambda: F.pack([[1, 2]], labels=[[1, -1]]), "-100 to be ignored"),
        (lambda: F.pack([[1, 2]]).with_labels(torch.tensor([[1.0, 2.5]])), "integer"),
        (lambda: F.pack_rows([[[1, 2], [3]]], 2), "row 0 has 3 tokens"),
        (lambda: F.split(F.pack([[1]] * 3, 1), 2), "3 rows into 2"),
        (lambda: F.normalize([F.pack([[1]])], by="row"), "token, sample, sqrt"),
        (lambda: F.normalize([]), "at least one"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(F.InputError, match=message):
        call()


def test_a_context_that_does_not_fit_its_tensors_raises():
    batch, other = F.pack([[1, 2, 3, 4]]), F.pack([[1, 2], [3, 4]], 2)
    for call in (
        lambda: dataclasses.replace(batch, tokens=other.tokens),
        lambda: dataclasses.replace(batch, targets=other.targets),
        lambda: batch.with_labels(other.labels),
        lambda: F.unpack(batch, other.tokens),
        lambda: F.causal_conv(torch.ones(2, 2, 3), torch.ones(3, 4), batch.context),
        lambda: F.attention(*torch.ones(3, 1, 5, 1, 8), context=batch.context),
    ):
        with pytest.raises(F.InputError, match="does not fit"):
            call()
    with pytest.raises(F.InputError, match=r"batch\.to"):
        F.unpack(batch.to("meta"), batch.tokens)


@pytest.fixture(scope="module")
def model():
    config = small.hybrid()
    return config, small.lively(config)


def test_new_labels_leave_no_stale_index(model):
    documents = small.documents((5, 3))
    sparse = F.pack(documents, 6, labels=[[-100] * 4 + [1], [-100] * 3])
    relabelled, fresh = sparse.with_labels(sparse.tokens), F.pack(documents, 6)
    torch.testing.assert_close(F.tree.paths(relabelled), F.tree.paths(fresh), rtol=0, atol=0)

    def loss(labels):
        return models.loss(*model, sparse.with_labels(labels))[0]

    mapped = torch.func.vmap(loss)(torch.stack([sparse.labels, fresh.tokens]))
    torch.testing.assert_close(mapped, torch.stack([models.loss(*model, batch)[0] for batch in (sparse, fresh)]))


def test_a_batch_with_nothing_to_learn_gives_zeros(model):
    grad_fn = F.value_and_grad(partial(models.loss, model[0]), has_aux=True)
    (loss, _), grads = grad_fn(model[1], F.pack_rows([[[1], [2]], []], 3))
    assert loss == 0 and F.global_norm(grads) == 0


@pytest.mark.parametrize("by", POWERS)
def test_every_split_of_a_step_gives_its_weighted_mean(model, by):
    (config, params), documents = model, small.documents((3, 6, 41, 121, 81))
    rows = [documents[:1], documents[1:2], documents[2:3], documents[3:]]  # 2, 5, 40 and 200 targets

    def mean(params):
        total = mass = 0
        for ids in documents:
            logits, weight = models.logits(config, params, F.pack([ids]))[0, :-1], (len(ids) - 1) ** -POWERS[by]
            total += weight * torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
            mass += weight * (len(ids) - 1)
        return total / mass

    expected = F.value_and_grad(mean)(params)
    accumulated = F.accumulate(F.value_and_grad(lambda params, batch: models.loss(config, params, batch)[0]))
    whole = F.normalize([F.pack_rows([*rows, [], []], 202)], by)
    for batches in whole, F.split(whole[0], 3), F.normalize([F.pack(row) for row in rows], by):
        F.testing.assert_close(accumulated(params, batches), expected)


def test_micro_batches_that_were_weighted_apart_are_refused():
    accumulated = F.accumulate(F.value_and_grad(lambda w, batch: (w * batch.weights).sum()))
    with pytest.raises(F.InputError, match=r"F\.normalize"):
        accumulated(torch.ones(()), [F.pack([[1, 2]]), F.pack([[1, 2, 3]])])


def test_accumulation_is_in_float32_and_keeps_shared_gradients_apart():
    accumulated = F.accumulate(F.value_and_grad(lambda params, x: ((params[0] + params[1]) * x).sum()))
    for dtype in torch.bfloat16, torch.float32:
        _, grads = accumulated([torch.ones(2, dtype=dtype)] * 2, [256.0, 1.0, 1.0, 1.0])
        torch.testing.assert_close(grads, [torch.full((2,), 259.0)] * 2)
