import dataclasses
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafold import functional as F
from deltafold import models, parallel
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
    assert [offsets.tolist() for offsets in F.unpack(batch, context.positions)] == [list(range(n)) for n in lengths]
    assert context.real.tolist() == sorted(torch.cat(F.unpack(batch, places)).tolist())
    assert batch.targets.index.tolist() == sorted(torch.cat([span[1:] for span in F.unpack(batch, places)]).tolist())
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
        (lambda: F.pack([[1, 2], [3]], 2, groups=[4, 4]), "group 4 has 3 tokens"),
        (lambda: F.pack([[1], [2]], groups=[0]), "`groups` must be 2 integers"),
        (lambda: F.pack([[1], [2]], groups=["a", "b"]), "`groups` must be an array of numbers"),
        (lambda: F.pack([[1]], per_document={"group": [0]}), "as `groups`"),
        (lambda: F.pack([[1]], per_document={"reward": [1, 2]}), r"'reward'.*\(1,\), not \(2,\)"),
        (lambda: F.pack([[1], [2]], per_token={"score": [[1]]}), "each of the 2 documents"),
        (lambda: F.pack([[1], [2, 3]], per_token={"score": [[1], [2]]}), r"document 1, which needs \(2,\)"),
        (lambda: dataclasses.replace(F.pack([[1]]), per_token={"score": torch.ones(2, 1)}), r"starts with \(1, 1\)"),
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


def test_accumulation_passes_none_through():
    def total(metric):
        return F.accumulate(lambda w, x: ((w * x, {"maybe": metric(x)}), w))(torch.ones(()), [1.0, 2.0])[0]

    assert total(lambda x: None) == (3, {"maybe": None})
    with pytest.raises(F.InputError, match=r"'1\.maybe' is None for some"):
        total(lambda x: x if x > 1 else None)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=40))
def test_each_document_goes_into_the_first_row_with_room(lengths):
    used, expected = [0] * len(lengths), []
    for size in lengths:
        row = next(row for row, tokens in enumerate(used) if tokens + size <= 9)
        expected.append((9 * row + used[row], 9 * row + used[row] + size))
        used[row] += size
    assert F.pack([[1] * size for size in lengths], 9).context.spans == expected


@pytest.mark.parametrize("by", POWERS)
def test_the_denominators_for_looking_ahead_are_sums_over_the_whole_step(by):
    documents = small.documents((50, 3, 41, 9))
    labels = [[-100 if place % 37 == 5 else token for place, token in enumerate(ids)] for ids in documents]
    batches = F.normalize([F.pack(documents[:2], 60, labels[:2]), F.pack(documents[2:], 45, labels[2:])], by)
    ahead, span = torch.zeros(2, 33, dtype=torch.float64)
    for weights in (weights for batch in batches for weights in F.unpack(batch, batch.weights)):
        run = 0
        for place, weight in enumerate(weights):
            run = run + 1 if weight and place > 1 else 0
            ahead[:place] += weight
            span[: run + 1] += weight
    for batch in batches:
        torch.testing.assert_close([batch.targets.ahead_mass, batch.targets.span_mass], [ahead.float(), span.float()])


def with_side_data(lengths, groups=None):
    """Document n is made of the token n, and all its side data says so."""
    per_token = {"score": [torch.full((size, 2), n + 0.5) for n, size in enumerate(lengths)]}
    rewards = [10.0 * n for n in range(len(lengths))]
    documents = [[n] * size for n, size in enumerate(lengths)]
    batch = F.pack(documents, 8, per_token=per_token, per_document={"reward": rewards}, groups=groups)
    rope = torch.stack([batch.tokens + axis for axis in range(3)])
    return dataclasses.replace(batch, context=dataclasses.replace(batch.context, rope=rope))


def test_side_data_and_identity_follow_their_documents():
    batch = with_side_data([5, 6, 3, 7, 2, 8, 1])
    assert batch.per_token["score"].shape == (4, 8, 2)
    (batch,) = F.normalize([batch.with_labels(batch.tokens).to("cpu")], "sample")
    parts = [quarter for half in F.split(batch, 2) for quarter in F.split(half, 2)]
    assert [part.document_ids.tolist() for part in parts] == [[0, 2], [1, 4], [3, 6], [5]]
    for part in parts:
        assert torch.equal(part.context.rope[2], part.tokens + 2)
        assert torch.equal(part.per_document["reward"], 10.0 * part.document_ids)
        for number, data in zip(part.document_ids, F.unpack(part, {"ids": part.tokens, **part.per_token}), strict=True):
            assert (data["ids"] == number).all() and (data["score"] == number + 0.5).all()
    assert all(leaf.is_meta for leaf in F.tree.leaves(batch.to("meta")))


def test_each_example_sees_its_own_side_data():
    def seen(params, batch):
        scores, rope = batch.per_token["score"], batch.context.rope
        return torch.stack([batch.document_ids[0], batch.per_document["reward"][0], scores.mean(), rope[2, 0, -1]])

    assert parallel.per_example(seen)({}, with_side_data([3, 5, 3])).tolist() == [
        [n, 10 * n, n + 0.5, n + 2] for n in range(3)
    ]


def test_no_split_separates_a_group():
    parts = F.split(with_side_data([5, 4, 3, 3, 1], groups=[7, -1, 7, -1, 2]), 2)
    assert [part.document_ids.tolist() for part in parts] == [[0, 2], [1, 3, 4]]
    assert [part.per_document["group"].tolist() for part in parts] == [[7, 7], [-1, -1, 2]]
    spanning = F.pack_rows([[[1]], [[2]], [[3]], [[4]]], 1, groups=[0, 0, 5, 5])
    assert [part.document_ids.tolist() for part in F.split(spanning, 2)] == [[0, 1], [2, 3]]
    with pytest.raises(F.InputError, match="separate the documents of group 0"):
        F.split(spanning, 4)
