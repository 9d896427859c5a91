import copy
import hashlib
import json
import math
import random
import re

import pytest

from deltafold.functional import InputError
from deltafold.runtime.decisions.overlap import TrainingCases
from deltafold.runtime.decisions.prompt import user_message
from deltafold.runtime.decisions.questions import read_questions, require_gold, supervised
from support.decision_cases import BANK, EXAMPLES, KILN, PLOT, case, questions_of, write_jsonl


def test_examples_give_their_targets_and_gold(tmp_path):
    questions = read_questions(write_jsonl(tmp_path / "cases.jsonl", EXAMPLES))
    assert [(q.key, q.type, q.target, q.gold) for q in questions] == [
        ("desk", "choice", (1, 0, 0), 0),
        ("water", "noul", (0.9, 0.1), 0),
        ("stress", "score", (0.25, 0.75, 0), 1),
        ("sense", "choice", (0.5, 0.5), 1),
    ]


def test_case_id_hashes_state_and_questions_with_sorted_keys():
    (question,) = questions_of(case("é", gold="x"))
    text = '["é", {"q": {"criteria": ["x", "y"], "instructions": "Which?"}}]'
    assert question.case.id == hashlib.sha256(text.encode()).hexdigest()


def test_aliases_and_defaults():
    aliased = {"state": "s", "questions": {"a": {"question": " Pick ", "options": [3, "b"]}, "b": {"type": "bool"}}}
    first, second = questions_of(aliased)
    assert (first.type, first.instructions, [o.id for o in first.options]) == ("choice", "Pick", ["3", "b"])
    assert (second.type, second.instructions) == ("noul", "Which answer fits the evidence?")


@pytest.mark.parametrize(
    ("kind", "gold", "index"),
    [("noul", True, 0), ("noul", False, 1), ("noul", "Yes", 0), ("noul", "no", 1), ("score", 0, 0), ("score", 1.0, 1)],
)
def test_gold_may_be_a_boolean_a_word_or_a_level_and_then_is_the_target(kind, gold, index):
    (question,) = questions_of(case(type=kind, criteria=None if kind == "noul" else ["low", "high"], gold=gold))
    assert (question.gold, question.target) == (index, (1 - index, index))


@pytest.mark.parametrize(
    ("criteria", "order"), [({"10": "c", "2": "b", "-1": "a"}, "abc"), ({"z": "a", "2": "b", "1": "c"}, "abc")]
)
def test_score_levels_are_sorted_only_by_numeric_keys(criteria, order):
    (question,) = questions_of(case(type="score", criteria=criteria))
    assert list(question.options) == [(str(level), text) for level, text in enumerate(order)]


def test_huge_weights_do_not_overflow():
    assert questions_of(case(target={"x": 1.5e308, "y": 1.5e308}))[0].target == (0.5, 0.5)


def test_a_line_separator_inside_a_string_does_not_end_the_record(tmp_path):
    (question,) = read_questions(write_jsonl(tmp_path / "cases.jsonl", [case("a\u2028b\x85c")]))
    assert question.case.state == "a\u2028b\x85c"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (case(target={"z": 1}), "the target 'z' is no option"),
        (case(target={"x": -1, "y": 2}), "finite number, 0 or more, not -1"),
        (case(target={"x": math.nan}), "finite number"),
        (case(target={"x": math.inf}), "finite number"),
        (case(target={"x": "1"}), "finite number"),
        (case(target={"x": True}), "finite number"),
        (case(target={"x": 0}), "add up to 0"),
        (case(target={}), "add up to 0"),
        (case(target="x"), "gives each option a weight"),
        (case(type="noul", criteria=None, target={"true": 1, "yes": 1}), "twice"),
        (case(gold="z"), "the gold label 'z' is no option"),
        (case(gold=0), "the gold label 0 is no option"),
        (case(criteria=["x"]), "2 to 26 options, and this has 1"),
        (case(criteria=list(range(27))), "2 to 26 options, and this has 27"),
        (case(type="score", criteria=list(range(11))), "2 to 10 options"),
        (case(criteria=["x", "x"]), "appears twice"),
        (case(criteria=["x", " "]), "one line"),
        (case(criteria=["x", "y\n"]), "one line"),
        (case(criteria=["x", "y" * 201]), "200 characters"),
        (case(criteria="xy"), "a list or an object"),
        (case(options=["x", "y"]), "two names for one field"),
        (case(type="noul", criteria={"maybe": "?"}), "only"),
        (case(type="rank"), "'rank' is unknown"),
        (case(instructions=" "), "no 'instructions'"),
    ],
)
def test_a_bad_question_is_refused_with_file_line_and_key(tmp_path, record, message):
    path = write_jsonl(tmp_path / "cases.jsonl", [KILN, record])
    with pytest.raises(InputError, match=rf"cases\.jsonl, line 2, question 'q': .*{re.escape(message)}"):
        read_questions(path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (KILN | {"targets": {"dusk": {"repairs": 1}}}, "'targets' names the question 'dusk'"),
        (KILN | {"gold": {"dusk": "repairs"}}, "'gold' names the question 'dusk'"),
        (KILN | {"gold": "repairs"}, "must be an object"),
        (KILN | {"gold": {"desk": "bookings"}}, "repeats"),
        (case() | {"images": ["a.png"]}, "'a.png' is missing"),
        (case() | {"videos": "a.mp4"}, "holds 'videos'"),
        (case({"turns": [{"image_url": ""}]}), "holds 'image_url'"),
        (case([[{"type": "video"}]]), "holds 'video'"),
        ({"questions": KILN["questions"]}, "no 'state'"),
        ({"state": "s", "questions": {}}, "1 to 1,000"),
        ({"state": "s", "questions": {str(n): {"type": "noul"} for n in range(1001)}}, "1 to 1,000"),
        ({"text": "s", "label": "x"}, "deltafold records"),
        (case(json.loads("[" * 70 + "]" * 70)), "nested"),
        (case("\ud800"), "surrogate"),
    ],
)
def test_a_bad_case_is_refused_with_file_and_line(tmp_path, record, message):
    path = tmp_path / "cases.jsonl"
    path.write_text(f"{json.dumps(KILN)}\n{json.dumps(record)}\n")
    with pytest.raises(InputError, match=rf"cases\.jsonl, line 2: .*{re.escape(message)}"):
        read_questions(path)


def test_a_table_is_sent_to_the_records_command(tmp_path):
    (tmp_path / "rows.csv").write_text("state,questions\na,b\n")
    with pytest.raises(InputError, match="deltafold records"):
        read_questions(tmp_path / "rows.csv")


def test_what_is_not_used_is_said(tmp_path, caplog):
    records = [
        KILN | {"images": []},
        case(critera=1) | {"target": 1},
        case(type="score", criteria={"1": "a", "2": "b"}),
    ]
    assert [q.key for q in supervised(read_questions(write_jsonl(tmp_path / "cases.jsonl", records)))] == ["desk"]
    for words in ("'target' is not used", "'critera' is not used", "levels from 0", "2 of 3 questions"):
        assert words in caplog.text
    with pytest.raises(InputError, match="line 1, question 'q': neither"):
        supervised(questions_of(case()))


@pytest.mark.parametrize(("levels", "said"), [([1, 2], True), (["1", "2"], True), ([0, 1], False), ([None, 5], False)])
def test_a_list_of_numbers_is_told_that_levels_count_from_0(tmp_path, caplog, levels, said):
    (question,) = read_questions(write_jsonl(tmp_path / "cases.jsonl", [case(type="score", criteria=levels, gold=1)]))
    assert (question.gold, "levels from 0" in caplog.text) == (1, said)


def test_gold_is_never_taken_from_the_target():
    with pytest.raises(InputError, match="line 2, question 'q': there is no gold"):
        require_gold(questions_of(BANK, case(target={"x": 1})))


def test_overlap_refuses_a_case_and_reports_shared_evidence(caplog):
    trained = TrainingCases.of(questions_of(KILN)) | TrainingCases.of(questions_of(PLOT))
    assert trained.check(questions_of(BANK)) == 0
    assert trained.check(questions_of(BANK, case(KILN["state"]))) == 1
    assert "another question: 1 (first: line 2" in caplog.text
    with pytest.raises(InputError, match=r"line 2: .*training case.* 1 of 2 cases"):
        trained.check(questions_of(BANK, PLOT | {"gold": {"water": "no"}}))


ODD_VALUES = [
    *(None, True, 0, -1, 10**400, 1e308, 5e-324, math.nan, "", " ", "true", "score", "noul", "0", "\x1b[2J", "\udfff"),
    *([], {}, [[]], [None, None], [{}, {}], {"": None}, {"nan": 1, "1": 2}, {"type": []}, list(range(9)), "x" * 999),
]


def mutate(record, rng):
    """Replace, remove or rename one entry, at any depth."""
    node = record
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    action = rng.random()
    if action < 0.7:
        node[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    elif action < 0.85 and isinstance(node, dict):
        node[rng.choice(["", "type", "options", "question", "gold", "yes", "1"])] = node.pop(key)
    else:
        del node[key]


def test_any_mutated_record_is_read_soundly_or_refused_with_its_place(tmp_path):
    rng, path, accepted = random.Random(0), tmp_path / "cases.jsonl", 0
    for _ in range(1500):
        record = copy.deepcopy(rng.choice(EXAMPLES))
        for _ in range(rng.randint(1, 3)):
            mutate(record, rng)
        path.write_text(json.dumps(record))
        try:
            questions = read_questions(path)
        except InputError as error:
            assert "cases.jsonl, line 1" in str(error) and len(str(error)) < 1000
            continue
        accepted += 1
        assert [q.key for q in questions] == list(record["questions"])
        for q in questions:
            assert 2 <= len({option.id for option in q.options}) == len(q.options) <= 26
            assert q.target is None or (min(q.target) >= 0 and sum(q.target) == pytest.approx(1))
            assert q.gold is None or 0 <= q.gold < len(q.options)
            assert user_message(q).encode().startswith(b"Evidence:\n")
    assert 150 < accepted < 1350
