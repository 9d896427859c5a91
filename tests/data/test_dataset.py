import errno
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import tokenizers

from deltafold import functional as F
from deltafold import runtime
from deltafold.functional.batches import row_assignment
from deltafold.functional.core.errors import InputError
from deltafold.runtime.data import documents, prefetch, prepare, store
from deltafold.runtime.text import Tokenizer
from support.data_files import BYTES, jsonl, lessons

DOCUMENTS = [[number] * (2 + number % 7) for number in range(60)]


@pytest.fixture
def path(tmp_path):
    return jsonl(tmp_path, [{"input_ids": ids} for ids in DOCUMENTS])


def unpacked(batches):
    return [ids.tolist() for batch in batches for ids in F.unpack(batch, batch.tokens)]


def test_every_epoch_holds_every_document_once_in_a_new_order(path):
    dataset = prepare(path, None, length=16)
    steps = dataset.steps_per_epoch(4)
    assert len(dataset) % 4, "the last batch should need empty rows"

    def epoch(number, seed):
        return unpacked(dataset.batch(number * steps + step, rows=4, seed=seed) for step in range(steps))

    orders = [epoch(0, 0), epoch(1, 0), epoch(2, 0), epoch(0, 1), unpacked(dataset.in_order(4))]
    assert all(sorted(order) == DOCUMENTS for order in orders)
    assert len(set(map(str, orders))) == len(orders)
    assert dataset.batch(steps - 1, rows=4, seed=0).tokens.shape == (4, 16)
    assert sum(int((batch.labels >= 0).sum()) for batch in dataset.in_order(4)) == dataset.counts.targets


def test_a_resumed_stream_continues_the_unbroken_one(path):
    def stream(**options):
        return [b.tokens.tolist() for b in islice(runtime.batches(path, None, rows=4, length=16, **options), 20)]

    unbroken = stream(epochs=3)
    assert len(unbroken) == 15
    assert stream(epochs=3, start=7) == unbroken[7:]
    assert stream(epochs=None, start=7)[:8] == unbroken[7:]
    assert stream(epochs=1.5) == unbroken[:8]
    assert stream(epochs=0.2 * 3) == unbroken[:3]  # a hair above 0.6, which the trainer also takes for 3 steps


def test_the_order_of_a_seed_never_changes(path):
    # Saved runs hold only a step number, so another order would silently change what a resumed run sees.
    batch = prepare(path, None, length=16).batch(7, rows=4, seed=3)
    assert [ids[0] for ids in unpacked([batch])] == [48, 55, 7, 33, 40, 16, 18, 25, 30, 37, 44, 51]


def test_a_description_counts_a_text_s_documents_and_gives_the_files_losses_once(tmp_path):
    dataset = prepare(jsonl(tmp_path, [{"input_ids": [7] * 64}, {"text": ""}]), BYTES, length=16)
    assert dataset.describe().startswith("4 documents cut from 1 record, 64 tokens")
    train, held = dataset.split(1)
    assert "0 truncated, 1 skipped" in train.describe()
    assert held.describe() == "1 record, 16 tokens (15 learned) in 1 row of 16, 100.0% full"


def test_split_is_a_seeded_partition(path):
    dataset = prepare(path, None, length=16)
    train, held = dataset.split(0.1)
    assert (train.counts.records, held.counts.records) == (54, 6)
    assert sorted(unpacked([*train.in_order(2), *held.in_order(2)])) == DOCUMENTS
    assert dataset.split(6)[1].fingerprint == held.fingerprint != dataset.split(6, seed=1)[1].fingerprint
    for impossible in (0, 60, 1.5, -1, 0.999):
        with pytest.raises(InputError, match="cannot hold out"):
            dataset.split(impossible)


@pytest.mark.parametrize("window", [500, 1 << 16])
def test_packing_is_a_tight_partition(monkeypatch, window):
    monkeypatch.setattr(row_assignment, "_WINDOW", window)
    sizes = np.random.default_rng(0).lognormal(5.5, 0.9, 3000).clip(2, 2048).astype(np.int32)
    order, starts = row_assignment.best_fit(sizes, 2048)
    used = np.add.reduceat(sizes[order], starts[:-1])
    assert sorted(order) == list(range(3000))
    assert used.max() <= 2048
    assert used.mean() / 2048 > 0.98


def test_long_text_is_cut_into_rows_with_the_ids_of_the_whole(tmp_path, smol_folder, monkeypatch):
    monkeypatch.setattr(documents, "_PASSAGE", 100)
    monkeypatch.setattr(documents, "_BATCH", 1000)
    rng = random.Random(0)
    words = ["the", " the", " don't", "\n", "\n\n", "  ", " 1234", "日本語。", ", ", "...", " naïve"]
    text = "".join(rng.choices(words, k=3000))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    tokenizer = Tokenizer.from_folder(smol_folder)
    expected = [*tokenizer.encode(text), tokenizer.eos_token]
    dataset = prepare([tmp_path / "a.txt", jsonl(tmp_path, [{"text": text}])], tokenizer, length=256)
    assert [record.value[0].tolist() for record in dataset.records()] == [expected, expected]
    assert (dataset.counts.records, dataset.counts.truncated) == (2, 0)


def test_a_text_without_any_safe_cut_loses_no_character(tmp_path, smol_folder, monkeypatch):
    for name, size in {"_PASSAGE": 100, "_LONGEST_PASSAGE": 101}.items():
        monkeypatch.setattr(documents, name, size)
    text = "".join(random.Random(0).choices(["river", "mouth", "nation"], k=400))
    assert lessons(jsonl(tmp_path, [{"text": text}]), Tokenizer.from_folder(smol_folder))[0][0] == text + "<|im_end|>"


def test_a_text_gets_the_models_start_and_end_tokens_once(tmp_path):
    BYTES.save(tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("S $A", special_tokens=[("S", 256)])
    backend.save(str(tmp_path / "model/tokenizer.json"))
    tokenizer = Tokenizer.from_folder(tmp_path / "model")
    framed = "<|endoftext|>ab<|im_end|>"
    assert lessons(jsonl(tmp_path, [{"text": "ab"}, {"text": framed}]), tokenizer) == [(framed, framed)] * 2


def test_truncated_and_skipped_records_are_counted_every_time(tmp_path, caplog):
    records = [
        {"prompt": "short", "completion": "fine"},
        {"prompt": "p" * 200, "completion": "lost"},
        {"prompt": "short", "completion": "c" * 200},
        {"prompt": "short", "completion": " "},
        {"text": "\n"},
        {"input_ids": [1, 2], "labels": [1, -100]},
    ]
    for _ in ("built", "cached"):
        caplog.clear()
        counts = prepare(jsonl(tmp_path, records), BYTES, length=64).counts
        assert (counts.records, counts.truncated, counts.skipped) == (2, 2, 4)
        assert "1 record skipped, as truncation leaves nothing to learn" in caplog.text
        assert "data.jsonl, line 2). Raise --seq-len" in caplog.text


def test_nothing_to_learn_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"nothing to learn.*3 records skipped.*--seq-len"):
        prepare(jsonl(tmp_path, [{"prompt": "p" * 200, "completion": "lost"}] * 3), BYTES, length=64)


def test_the_sample_needs_no_file():
    dataset = prepare(None, BYTES, length=256)
    assert dataset.counts.tokens > 100_000
    assert "assert" in BYTES.decode(next(dataset.records()).value[0])


@pytest.fixture
def builds(monkeypatch):
    calls, write = [], store.write
    monkeypatch.setattr(store, "write", lambda *args: calls.append(1) or write(*args))
    return calls


def test_the_cache_is_used_until_anything_changes(tmp_path, builds):
    def fingerprint(answer="A", tokenizer=BYTES, length=64, **options):
        path = jsonl(tmp_path, [{"prompt": "Q", "completion": answer}])
        return prepare(path, tokenizer, length=length, **options).fingerprint

    first = fingerprint()
    assert (fingerprint(), len(builds)) == (first, 1)
    other = BYTES.with_template("{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}")
    changed = [
        fingerprint("B"),
        fingerprint(length=65),
        fingerprint(tokenizer=other),
        fingerprint(columns="text=prompt"),
    ]
    assert len({first, *changed}) == 5


def test_ranks_that_prepare_at_once_build_once(path, builds):
    barrier = threading.Barrier(4)

    def rank(_):
        barrier.wait()
        return unpacked(prepare(path, None, length=16).in_order(8))

    with ThreadPoolExecutor(4) as pool:
        assert all(sorted(result) == DOCUMENTS for result in pool.map(rank, range(4)))
    assert len(builds) == 1


def test_a_damaged_cache_is_rebuilt(path, cache):
    prepare(path, None, length=16)
    next(cache.glob("*/ids.bin")).write_bytes(b"\0" * 8)
    assert sorted(unpacked(prepare(path, None, length=16).in_order(8))) == DOCUMENTS


def test_a_full_disk_names_the_cure_and_leaves_no_entry(path, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store.os, "fsync", full)
    with pytest.raises(InputError, match=r"No space left.*DELTAFOLD_CACHE"):
        prepare(path, None, length=16)
    assert not any(entry.is_dir() for entry in cache.iterdir())


def test_prefetch_works_ahead_and_raises_in_order():
    third_is_made = threading.Event()

    def items():
        yield from (1, 2)
        third_is_made.set()
        yield 3
        raise KeyError("late")

    stream = prefetch(items(), ahead=2)
    assert next(stream) == 1
    assert third_is_made.wait(60)
    assert list(islice(stream, 2)) == [2, 3]
    with pytest.raises(KeyError, match="late"):
        next(stream)
