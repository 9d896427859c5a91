"""Seeded fuzzing: any file gives a dataset or an InputError, and any table or JSON text is read back unchanged."""

import csv
import json
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from deltafold.functional.core.errors import InputError
from deltafold.runtime.data import files, read_records
from deltafold.runtime.data.columns import NAMES
from deltafold.runtime.data.documents import Encoder
from deltafold.runtime.data.shapes import Shapes
from deltafold.runtime.media import Processor
from support.damage import assert_read_or_refused, damaged, mutants
from support.data_files import BYTES, assistant, call, jsonl, user

quick = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

RECORDS = [
    {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]], "reasoning": "R"},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1]},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {"prompt": [user("Q")], "completion": [assistant("A")], "chat_template_kwargs": {"enable_thinking": True}},
    {"text": "T"},
    {
        "messages": [
            user([{"type": "text", "text": "Q"}]),
            assistant("", tool_calls=[call("f", '{"x": 1}')], reasoning="R"),
            {"role": "tool", "content": {"y": [2]}},
            assistant("A", weight=1),
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    },
]
KEYS = [*NAMES, "role", "content", "from", "type", "function", "name", "arguments", "tool_calls", "self", ""]


def encode(path, content):
    path.write_bytes(content)
    shapes = Shapes({})
    records = read_records(path, is_header=shapes.is_header)
    try:
        documents = list(Encoder(BYTES, shapes, 256, None, Processor()).documents(records))
    except InputError as error:
        assert path.name in str(error)
        raise
    assert all(2 <= len(document.tokens) <= 256 for document in documents)


def test_records_with_wrong_values_are_read_or_refused(tmp_path):
    contents = (json.dumps(record).encode() for record in mutants(RECORDS, keys=KEYS))
    assert_read_or_refused(partial(encode, tmp_path / "a.jsonl"), contents)


@pytest.mark.parametrize(
    ("name", "clean"),
    [
        ("a.json", json.dumps(RECORDS, indent=1)),
        ("a.csv", 'Title\nprompt;answer\n"a\n""b""";c\nd;e\n'),
        ("a.txt", "é a"),
    ],
    ids=["json", "csv", "text"],
)
def test_files_with_wrong_bytes_are_read_or_refused(tmp_path, name, clean):
    splinters = [b"", b"\xff\xfe", b"\x1f\x8b", *(bytes([byte]) for byte in b'\0\xc3\r\n\t",;\\[]{}: 9')]
    assert_read_or_refused(partial(encode, tmp_path / name), damaged(clean.encode(), splinters))


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
json_objects = st.dictionaries(st.text(), st.recursive(scalars, st.lists, max_leaves=5))


@quick
@given(
    records=st.lists(json_objects, min_size=1, max_size=9), block=st.integers(5, 99), indent=st.sampled_from([None, 1])
)
def test_json_is_read_as_the_standard_library_reads_it(tmp_path, monkeypatch, records, block, indent):
    monkeypatch.setattr(files, "_BLOCK", block)
    records = [{"padding": "p" * 300, **record} for record in records]  # so that windows end inside records
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    for path in (tmp_path / "a.json", jsonl(tmp_path, records)):
        assert [record.value for record in read_records(path)] == records


cells = st.text(' \n\t,;|"a0é\u2028', max_size=8)


@quick
@given(rows=st.lists(st.tuples(cells, cells.map("x{}".format)), min_size=1), delimiter=st.sampled_from(",;\t|"))
def test_any_table_is_read_back_unchanged(tmp_path, rows, delimiter):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("one", "two"), *rows])
    try:
        assert [tuple(record.value.values()) for record in read_records(tmp_path / "a.csv")] == rows
    except InputError as error:  # between tabs, a quoted line break can have a second reading
        assert delimiter == "\t"
        assert "a quote joins" in str(error)
