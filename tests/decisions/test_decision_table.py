import csv
import json
import random

import pytest

from deltafold.runtime.cli import main
from support.decision_cases import questions_of, read_jsonl, write_jsonl


@pytest.fixture
def convert(tmp_path, capsys):
    def run(text, *options):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8", newline="")
        main(["records", "--data", str(tmp_path / "table.csv"), "--question", "Which?", *map(str, options)])
        return [json.loads(line) for line in capsys.readouterr().out.split("\n") if line]

    return run


def test_a_table_becomes_records_with_sorted_options(convert):
    first, second = convert('id,Text,Label\n1,"Hi, you",sales\n2,Broken, Repairs \n')
    assert first == {
        "state": "Hi, you",
        "questions": {
            "label": {"type": "choice", "instructions": "Which?", "criteria": {"Repairs": None, "sales": None}}
        },
        "targets": {"label": {"sales": 1}},
        "gold": {"label": "sales"},
    }
    assert [q.gold for q in questions_of(first, second)] == [1, 0]


@pytest.mark.parametrize(
    ("labels", "options", "expected", "gold"),
    [
        ("B a", ["--option", "b=x=y", "--option", "a", "--option", "c"], [("b", "x=y"), ("a", ""), ("c", "")], [0, 1]),
        ("0 Yes", ["--type", "noul", "--option", "no=Ham"], [("true", ""), ("false", "Ham")], [1, 0]),
        ("1.0 0.0", ["--type", "noul"], [("true", ""), ("false", "")], [0, 1]),
        ("2.0 1", ["--option", "1=Low", "--option", "2=High"], [("1", "Low"), ("2", "High")], [1, 0]),
        ("y n", ["--type", "bool"], [("true", ""), ("false", "")], [0, 1]),
        ("10 9", ["--type", "score"], [("0", "9"), ("1", "10")], [1, 0]),
        ("hi lo", ["--type", "score", "--option", "lo", "--option", "hi=High"], [("0", "lo"), ("1", "High")], [1, 0]),
    ],
)
def test_types_and_written_options(convert, labels, options, expected, gold):
    table = "Frage;Art\none;{}\ntwo;{}\n".format(*labels.split())
    questions = questions_of(*convert(table, "--text-column", "Frage", "--label-column", "Art", *options))
    assert (list(questions[0].options), [q.gold for q in questions]) == (expected, gold)


def test_repeated_texts_are_merged_and_disputes_get_no_gold(convert, caplog):
    agreed, disputed = questions_of(*convert("text,label\ns,a\nt,a\ns,a\nt,b\nt,b\nt,b\n"))
    assert (agreed.target, agreed.gold, disputed.target, disputed.gold) == ((1, 0), 0, (0.25, 0.75), None)
    assert "'a' 3, 'b' 3" in caplog.text and "first record: 4" in caplog.text and "no gold label: 1" in caplog.text


@pytest.mark.parametrize(("last", "uneven"), [(0.3, False), (0.5, True)])
def test_a_scale_is_told_its_levels_and_its_gaps(convert, caplog, last, uneven):
    convert(f"text,label\na,0.1\nb,0.2\nc,{last}\n", "--type", "score")
    assert f"0 is '0.1', 1 is '0.2', 2 is '{last}'" in caplog.text
    assert ("unevenly spaced" in caplog.text) == uneven


def test_texts_without_labels_can_be_asked_about(convert):
    assert [q.target for q in questions_of(*convert("text\none\n", "--option", "a", "--option", "b"))] == [None]


def test_json_lines_with_numbers_and_structured_text(tmp_path):
    table = write_jsonl(tmp_path / "table.jsonl", [{"text": {"a": [1]}, "label": 10}, {"text": "b", "label": 2.0}])
    main(["records", "--data", str(table), "--question", "Which?", "--out", str(tmp_path / "cases.jsonl")])
    first, second = questions_of(*read_jsonl(tmp_path / "cases.jsonl"))
    assert (first.case.state, [o.id for o in first.options], first.gold, second.gold) == ({"a": [1]}, ["2", "10"], 1, 0)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("text,label\na,x\nb,\n", [], "line 3: the label in column 'label' is empty"),
        ("text,label\na,x\n ,y\n", [], "line 3: the text in column 'text' is empty"),
        ("text,label\na,x\nb,X\n", [], "line 3: the label 'X' is also spelled 'x'"),
        ("text,label\na,x\nb,z\n", ["--option", "x", "--option", "y"], "line 3: the label 'z' is no option"),
        ("text,label\na,maybe\n", ["--type", "noul"], "line 2: the label 'maybe' is no option"),
        ("text,label\na,x\nb,x.\n", [], "line 3: the label 'x.' is also spelled 'x'"),
        ("text,label\na,1\nb,1.0\n", [], "line 3: the label '1.0' is also spelled '1'"),
        ("text,label\na,x\n", [], "1 in all"),
        ("text,label\n" + "".join(f"t{n},{n}\n" for n in range(27)), [], "27 in all"),
        ("text,label\na,1\nb,nan\n", ["--type", "score"], "line 3: the label 'nan' is no number"),
        ("text,label\na,x\nb,y\n", ["--held-out", "0.5"], "--out"),
        ("text,label\na,x\nb,y\n", ["--out", "missing/cases.csv"], "ends in .jsonl"),
        ("text,label\na,x\nb,y\n", ["--out", "missing/cases.jsonl.gz"], "ends in .jsonl"),
        ("text,label\na,x\nb,y\n", ["--text-column", "label"], "both text and label"),
        ("text,kind\na,x\n", [], "--label-column"),
        ("text,message,label\na,b,x\n", [], "--text-column"),
    ],
)
def test_a_bad_table_is_refused(convert, capsys, table, options, message):
    with pytest.raises(SystemExit, match="2"):
        convert(table, *options)
    assert message in capsys.readouterr().err


def test_an_existing_file_is_kept(convert, tmp_path):
    (tmp_path / "cases.jsonl").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        convert("text,label\na,x\nb,y\n", "--out", tmp_path / "cases.jsonl")
    assert (tmp_path / "cases.jsonl").read_text() == "mine"


def test_every_text_and_label_lands_on_exactly_one_side(tmp_path):
    rng = random.Random(0)
    rows = {f"{n}" + "".join(rng.choices('ab ,;"\n\t\\é\u2028{', k=8)): rng.choice("xyz") for n in range(100)}
    with (tmp_path / "table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows.items()])
    out = ["--out", str(tmp_path / "cases.jsonl"), "--held-out", "0.2"]
    main(["records", "--data", str(tmp_path / "table.csv"), "--question", "Which?", *out])
    kept, held = (read_jsonl(tmp_path / name) for name in ("cases.jsonl", "cases.held-out.jsonl"))
    assert (len(kept), len(held)) == (80, 20)
    assert {record["state"]: record["gold"]["label"] for record in kept + held} == rows
