"""Files as people save them give the clean file's records, or a message that names the place and the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from deltafold.functional.core.errors import InputError
from deltafold.runtime.data import files, json_values, prepare, read_records, tables
from support.data_files import BYTES, assistant, call, jsonl, lessons, user

ROWS = [
    {"prompt": 'Say "café", twice;\n\nplease', "completion": "007"},
    {"prompt": "1.50\u2028| 日本語\t😀", "completion": "null"},
    {"prompt": " 2024-01-02 ", "completion": "TRUE"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(delimiter=",", header=("prompt", "completion"), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def values(path):
    return [record.value for record in read_records(path)]


SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("block", [7, 1 << 16])
def test_encodings_and_line_ends_change_nothing(tmp_path, monkeypatch, save, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    for name, text in {"a.jsonl": JSONL, "a.json": ARRAY, "a.csv": table(), "a.tsv": table("\t")}.items():
        assert values(saved(tmp_path, name, save(text))) == ROWS
    assert lessons(saved(tmp_path, "a.txt", save("one\n\ntwo é\n")))[0][0] == "one\n\ntwo é\n<|im_end|>"


LAYOUTS = {
    "blank-lines.jsonl": "\n \n" + JSONL.replace("\n", "\n\n"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "array.jsonl": ARRAY,
    "lines.json": JSONL.rstrip(),
    "pretty.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "renamed.jsonl.txt": JSONL,
    "UPPER.CSV": table(header=(" Prompt", "COMPLETION ")),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Export, March 2024\n,\n\n" + table() + ",\n\n",
    "header-again.csv": table() + "prompt,completion\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_give_the_clean_files_dataset(tmp_path, name):
    clean, other = (
        prepare(p, BYTES, length=128) for p in (jsonl(tmp_path, ROWS), saved(tmp_path, name, LAYOUTS[name]))
    )
    assert (other.fingerprint, other.counts) == (clean.fingerprint, clean.counts)
    assert clean.counts.records == 3


def test_a_list_of_messages_is_one_chat_whatever_the_order_of_keys(tmp_path):
    chat = [{"name": "x" * 300, "content": "Q", "Role": "User"}, assistant("A")]
    assert values(jsonl(tmp_path, [chat, chat])) == [chat, chat]
    letters = [{"from": "Ann", "text": "a"}, {"role": "engineer", "text": "b"}]
    assert values(jsonl(tmp_path, [letters])) == letters


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", 'text,id\n"a,1\nb,2\nc",3\n', "line 2: a quote joins 3 lines"),
        ("a.tsv", 'text\tid\n"a"\t1\n', "line 2: quotes around a cell are not read"),
        ("a.csv", "Title\ntext,id\na,1\n", "the header is on line 2"),
    ],
)
def test_a_doubtful_reading_is_reported_also_from_the_cache(tmp_path, caplog, name, content, warning):
    path = saved(tmp_path, name, content)
    for _ in ("built", "cached"):
        caplog.clear()
        lessons(path)
        assert warning in caplog.text


def test_a_list_of_records_that_have_a_role_is_no_chat(tmp_path):
    records = [{"role": role, "instruction": "Q", "output": "A"} for role in ("developer", "teacher")]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert [record.value for record in read_records(tmp_path / "a.json")] == records


def test_a_link_to_a_folder_is_reported_as_not_read(tmp_path, caplog):
    for name in "data", "elsewhere":
        (tmp_path / name).mkdir()
        jsonl(tmp_path / name, [{"text": name}])
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    assert [record.value for record in read_records(tmp_path / "data")] == [{"text": "data"}]
    assert f"Not read as data in {tmp_path / 'data'}: more" in caplog.text


def test_records_know_their_lines(tmp_path):
    for name, text, lines in [
        ("a.jsonl", "\n" + JSONL.replace("\n", "\n\n"), [2, 4, 6]),
        ("a.json", ARRAY, [2, 6, 10]),
        ("a.csv", "Title\n" + table(), [3, 6, 7]),
    ]:
        assert [record.line for record in read_records(saved(tmp_path, name, text))] == lines


def test_parquet_gives_the_records_of_json_without_its_filler(tmp_path):
    records = [{"messages": [user("?"), assistant("", tool_calls=[call("f", {key: 1})])]} for key in "ab"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet") == records
    assert [record.where for record in read_records(tmp_path)][1].endswith("a.parquet, row 2")


def test_a_folder_is_its_data_files_in_order_and_the_rest_is_reported(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    saved(tmp_path, "b/z.jsonl.gz", gzip.compress(b'{"n": 2}'))
    for name, content in {"a.json": '{"n": 1}', "c.csv": "n\n3", "README.txt": "x", ".hidden.json": "{"}.items():
        saved(tmp_path, name, content)
    assert values(tmp_path) == [{"n": 1}, {"n": 2}, {"n": "3"}]
    assert "README.txt" in caplog.text
    assert values([tmp_path / "c.csv", tmp_path / "a*"]) == [{"n": "3"}, {"n": 1}]
    with pytest.raises(InputError, match=r"no data file or folder .*nothing\.json"):
        values(tmp_path / "nothing.json")


BAD = [
    ("a.jsonl", "", "is empty"),
    ("a.txt", "", "is empty"),
    ("a.csv", "prompt,completion\n", "is empty"),
    ("a.jsonl", JSONL + '{"text": "cut\n' + JSONL, "line 4: .* not closed"),
    ("a.jsonl", JSONL + '{"text": "a",\n' + JSONL, "line 4: the record is not valid JSON"),
    ("a.jsonl", '{"text": "a",}', "line 1: .* remove the comma"),
    ("a.jsonl", "{'text': 'a'}", "double quotes"),
    ("a.jsonl", "```json\n" + JSONL, "Markdown fence"),
    ("a.jsonl", JSONL + "// end", "line 4: .* no comments"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "'text' appears twice"),
    ("a.jsonl", '\n{"text": "\\ud83d"}', "line 2: .* surrogate"),
    ("a.jsonl", '{"text": ' + "[" * 70 + "]" * 70 + "}", "more than 64 levels"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "more than 64 levels"),
    ("a.json", ARRAY[:-1], "cut short"),
    ("a.json", ARRAY.replace("},", "}"), "line 6: expected ','"),
    ("a.csv", "text\na\nb, c\n", "line 3: the header has 1 cells and this row has 2"),
    ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: not a valid table row"),
    ("a.tsv", 'text\tid\n"a\t1\nb\t2\nc"\t3\n', "line 2: a quote joins 3 lines"),
    ("a.csv", "Note,Kind\nslow,speed\ntypo,content\nbill,money\n", r"line 1, \['Note', 'Kind'\], or line 3"),
    ("a.csv", "Note,Kind\n\ntypo,content\n\nbill,money\n", "the header could be line 1"),
    ("a.csv", ",Note,Kind\n0,typo,content\n1,bill,money\n", "the header could be line 1"),
    ("a.csv", "Word\nchair\ntext\ntable\n", "the header could be line 1"),
    ("a.csv", "text,text\na,b\n", "'text' twice"),
    ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
    ("a.csv", b"PK\x03\x04....", "Excel"),
    ("a.txt", "some words\nand\0more", "line 2: found a NUL"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cut short"),
    ("a.parquet", b"PAR1 not really", "not a readable Parquet file"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_file_is_named_with_the_cause(tmp_path, cache, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        lessons(saved(tmp_path, name, content))
    assert not any(path.is_dir() for path in cache.iterdir())


def test_a_gzip_bomb_is_refused_before_any_record(tmp_path):
    bomb = gzip.compress(b'{"text": "a"}\n' * 100_000) * 2000  # 2.8 GB
    with pytest.raises(InputError, match="expands to more than 300 times"):
        next(read_records(saved(tmp_path, "a.jsonl.gz", bomb)))


def test_a_parquet_bomb_is_refused(tmp_path):
    cells = pyarrow.DictionaryArray.from_arrays([0] * 10_000, ["a" * 1_000_000])  # 10 GB
    pyarrow.parquet.write_table(pyarrow.table({"text": cells}), tmp_path / "a.parquet", store_schema=False)
    with pytest.raises(InputError, match="expands to more than"):
        for _ in read_records(tmp_path):
            pass


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.json", '\n{"text": "', "a"), ("a.csv", "text\n", "a"), ("a.csv", 'text\n"', "a\n")],
)
def test_an_endless_record_is_refused_at_the_limit(tmp_path, monkeypatch, name, start, filler):
    for module in (json_values, tables):
        monkeypatch.setattr(module, "MAX_RECORD", 100_000)
    read = []
    with pytest.raises(InputError, match=r"line 2: .*longer than the limit of 100,000"):
        list(read_records(saved(tmp_path, name, start + filler * 2_000_000), on_read=read.append))
    assert sum(read) < 400_000
