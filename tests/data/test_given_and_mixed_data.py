"""Records from Python, and sources that are mixed by weight."""

import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from deltafold import functional as F
from deltafold import runtime
from deltafold.runtime.data import GivenRecords, prepare
from deltafold.runtime.data.mixing import draws, shares_of
from support.data_files import BYTES, assistant, jsonl, user

RECORDS = [
    {"text": "Café"},
    {"prompt": "Q", "completion": 1.5},
    [user("Q"), assistant("A")],
    "bare text",
    {"input_ids": [1, 2, 3], "attention_mask": [True, True, False]},
]


def test_records_from_python_equal_the_same_records_in_a_file(tmp_path):
    arrays = {"input_ids": torch.tensor([1, 2, 3]), "attention_mask": np.array([True, True, False])}
    given = pickle.loads(pickle.dumps(GivenRecords(iter([*RECORDS[:-1], arrays]))))
    dataset = prepare(given, BYTES, length=64)
    assert dataset.fingerprint == prepare(jsonl(tmp_path, RECORDS), BYTES, length=64).fingerprint
    assert dataset.fingerprint != prepare(GivenRecords([{"text": "Cafe"}, *RECORDS[1:]]), BYTES, length=64).fingerprint
    assert [record.where for record in dataset.records()] == [f"data[{index}]" for index in range(5)]
    (batch,) = runtime.batches(iter(RECORDS), BYTES, rows=4, length=64)
    assert torch.equal(batch.tokens, dataset.batch(0, rows=4, seed=0).tokens)


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([{"text": "a"}, {"body": "b"}], r"data\[1\]: its columns \['body'\] .* columns=\"text=NAME\""),
        ([{"text": "a"}, {"text": b"b"}], r"data\[1\]: it holds b'b'"),
        ([{"text": "\ud800"}], r"data\[0\]: .* surrogate"),
        ([{"prompt": "Q", "chosen": "A"}], r"data\[0\]: .* columns=\"prompt=prompt"),
        ([{"prompt": "Q" * 99, "completion": "A"}], r"first: data\[0\]\). Raise seq_len from 64"),
        (["chats.jsonl"], r"data\[0\]: 'chats.jsonl' looks like a file's name"),
        ([], "data holds no record"),
        ({"text": ["a"]}, "data must be an iterable of records"),
        ("chats.jsonl", "data must be an iterable of records"),
    ],
)
def test_mistakes_speak_of_the_argument_and_the_index(records, cause):
    with pytest.raises(F.InputError, match=cause) as error:
        prepare(GivenRecords(records), BYTES, length=64)
    assert "--" not in str(error.value)


def test_draws_keep_their_shares_and_can_start_anywhere():
    shares = shares_of([0.7, 0.25, 0.05, 0.05])
    unbroken = list(islice(draws(shares, 0), 300))
    for start in range(250):
        assert list(islice(draws(shares, start), 5)) == unbroken[start : start + 5]
        counts = Counter(source for source, _ in unbroken[:start])
        assert all(abs(counts[source] - start * share) < 1.5 for source, share in enumerate(shares))
    assert [drawn for source, drawn in unbroken if source == 2] == list(range(14))


@pytest.fixture
def sources(tmp_path):
    """Twelve rows in a folder and three in a file. Each row is one document, known by its token."""
    (tmp_path / "many").mkdir()
    for name, tokens in {"many/a.jsonl": range(6), "many/b.jsonl": range(6, 12), "few.jsonl": range(20, 23)}.items():
        jsonl(tmp_path, [{"input_ids": [token] * 4} for token in tokens], name)
    return [tmp_path / "many", tmp_path / "few.jsonl"]


def rows_of(mixture, steps, rows, seed=0):
    return [token for step in steps for token in mixture.batch(step, rows=rows, seed=seed).tokens[:, 0].tolist()]


def test_a_mixture_has_the_weights_shares_on_every_split_and_after_a_resume(sources):
    mixture = prepare(sources, None, length=4).mix([1, 3])
    order = rows_of(mixture, range(6), 8)
    assert Counter(order) == {**dict.fromkeys(range(12), 1), **dict.fromkeys(range(20, 23), 12)}
    assert rows_of(mixture, range(16), 3) == order != rows_of(mixture, range(6), 8, seed=1)
    resumed = prepare(sources, None, length=4).mix([0.1, 0.3])
    assert rows_of(resumed, range(4, 6), 8) == order[32:]
    assert resumed.fingerprint == mixture.fingerprint != prepare(sources, None, length=4).mix([1, 2]).fingerprint
    assert mixture.steps_per_epoch(4) == 4
    assert f"75.0% of the rows from {sources[1]}: 3 records in 3 rows, each seen 3.75 times" in mixture.describe()


def test_held_out_documents_never_enter_the_mixture(sources):
    train, held = prepare(sources, None, length=4).split(2)
    held_tokens = {int(record.value[0][0]) for record in held.records()}
    assert set(rows_of(train.mix([1, 1]), range(6), 8)) == {*range(12), 20, 21, 22} - held_tokens


@pytest.mark.parametrize(
    ("weights", "cause"), [([1], "1 data weight cannot be matched with 2 sources"), ([1, 0], "must be above 0")]
)
def test_wrong_weights_are_refused(sources, weights, cause):
    with pytest.raises(F.InputError, match=cause):
        prepare(sources, None, length=4).mix(weights)


def test_a_file_given_twice_is_reported_and_cannot_be_weighted(sources, caplog):
    dataset = prepare([sources[0], sources[0] / "../many/b.jsonl"], None, length=4)
    assert "b.jsonl is given 2 times" in caplog.text
    assert dataset.counts.records == 18
    with pytest.raises(F.InputError, match="no file may be given twice"):
        dataset.mix([1, 1])
