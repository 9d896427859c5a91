import json

import pytest

from deltafold.functional.core.errors import InputError
from deltafold.runtime.data import prepare
from support.data_files import BYTES, assistant, call, jsonl, lessons, user

SYSTEM = {"role": "system", "content": "S"}
PAIR = [user("Q"), assistant("A")]
EARLIER = [user("q"), assistant("a")]


@pytest.mark.parametrize(
    ("record", "chat"),
    [
        ({"prompt": "Q", "completion": "A"}, PAIR),
        ({"Question": "Q", "Answer": "A", "id": 7}, PAIR),
        ({"input": "Q", "output": "A"}, PAIR),
        ({"query": "Q", "response": "A", "images": []}, PAIR),
        ({"instruction": "Q", "input": "", "output": "A", "text": "both", "prompt": "both"}, PAIR),
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\nI"), assistant("A")]),
        ({"instruction": "Q", "context": "I", "response": "A"}, [user("Q\nI"), assistant("A")]),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["q", "a"]]}, [SYSTEM, *EARLIER, *PAIR]),
        ({"prompt": "Q", "reasoning": "R", "answer": "A"}, [user("Q"), assistant("A", reasoning_content="R")]),
        ({"prompt": "Q", "answer": "<think>R</think>\nA"}, [user("Q"), assistant("A", reasoning_content="R")]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, PAIR),
        ({"conversation": [{"human": "q", "assistant": "a"}, {"human": "Q", "assistant": "A"}]}, [*EARLIER, *PAIR]),
        ({"messages": json.dumps(PAIR), "system": "S"}, [SYSTEM, *PAIR]),
        ({"messages": [{"role": "developer", "content": "S"}, *PAIR]}, [SYSTEM, *PAIR]),
        (
            {
                "messages": [
                    user([{"type": "text", "text": "Q"}, {"type": "input_text", "text": "?"}]),
                    assistant([{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
                ]
            },
            [user("Q?"), assistant("A", reasoning_content="R")],
        ),
    ],
)
def test_shapes_are_recognised(tmp_path, record, chat):
    [(text, target)] = lessons(jsonl(tmp_path, [record]))
    assert text == BYTES.template.text(chat)
    assert target.endswith("A<|im_end|>")
    assert "Q" not in target


def test_sharegpt_tool_calls_equal_the_openai_form(tmp_path):
    tokenizer = BYTES.with_template("{{ tools | tojson }}" + BYTES._templates["default"])
    function = {"name": "add", "parameters": {"type": "object"}}
    calls = [{"name": "add", "arguments": {"x": number}} for number in (1, 2)]
    turns = [("human", "Q"), ("function_call", json.dumps(calls)), ("observation", "3"), ("gpt", "A")]
    sharegpt = {"conversations": [{"from": r, "value": v} for r, v in turns], "tools": json.dumps([function])}
    caller = {"role": "assistant", "content": None, "tool_calls": [call(**entry) for entry in calls]}
    messages = [user("Q"), caller, {"role": "tool", "content": "3"}, assistant("A")]
    openai = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    first, second = lessons(jsonl(tmp_path, [sharegpt, openai]), tokenizer)
    assert first == second
    assert first[1] == "\n".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in calls) + "<|im_end|>A<|im_end|>"


def test_a_call_in_a_turn_of_its_own_keeps_its_reasoning_and_its_weight(tmp_path):
    spelled, calls = '{"name": "f", "arguments": {}}', [call("f", {})]
    result = [{"role": "tool", "content": "3"}, assistant("A")]
    pairs = [
        ({"content": f"<think>\nR\n</think>\n\n{spelled}"}, {"reasoning_content": "R"}),
        ({"content": spelled, "loss": False}, {"weight": 0}),
    ]
    for apart, usual in pairs:
        chats = [
            [user("Q"), turn, *result]
            for turn in ({"role": "tool_call", **apart}, assistant("", tool_calls=calls, **usual))
        ]
        first, second = lessons(jsonl(tmp_path, chats))
        assert first == second
    assert first[1] == "A<|im_end|>"


def test_trls_masks_say_what_is_learned(tmp_path):
    record = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}
    dataset = prepare(jsonl(tmp_path, [record, record | {"assistant_masks": [False, True, 1.0, 0.0]}]), BYTES, length=8)
    assert [entry.value[1].tolist() for entry in dataset.records()] == [[-100, -100, 7, 8], [-100, -100, 7, -100]]
    with pytest.raises(InputError, match="line 1: its completion_mask can hold only"):
        prepare(jsonl(tmp_path, [record | {"completion_mask": [0, 0, 2, 1]}]), BYTES, length=8)


def test_answers_inside_a_prompt_are_not_learned(tmp_path):
    record = {"prompt": [*EARLIER, user("Q")], "completion": [assistant("A")]}
    assert lessons(jsonl(tmp_path, [record])) == [(BYTES.render([*EARLIER, *PAIR]), "A<|im_end|>")]


def test_a_completion_that_spells_messages_stays_text_with_a_warning(tmp_path, caplog):
    spelled = '[{"role": "assistant", "content": "A"}]'
    assert lessons(jsonl(tmp_path, [{"prompt": "Q", "completion": spelled}]))[0][1] == f"{spelled}<|im_end|>"
    assert "1 record whose prompt or completion spells a list of messages" in caplog.text


def test_numbers_keep_their_spelling(tmp_path):
    spellings = ["1.50", "1e3", "0.1", "12345678901234567890123", "0"]
    (tmp_path / "a.jsonl").write_text("".join(f'{{"question": "Q", "answer": {n}}}\n' for n in spellings))
    assert [target for _, target in lessons(tmp_path)] == [f"{n}<|im_end|>" for n in spellings]


def test_columns_can_be_named(tmp_path):
    (tmp_path / "a.csv").write_text("Bericht\nFrage;Die Antwort;text\nQ;A;T\n")
    assert lessons(tmp_path, columns="prompt=frage,completion=Die Antwort") == [(BYTES.render(PAIR), "A<|im_end|>")]
    assert lessons(tmp_path, columns={"text": "Frage"})[0][0] == "Q<|im_end|>"
    with pytest.raises(InputError, match=r"--columns prompt=fraeg.*'Frage'"):
        lessons(tmp_path, columns="prompt=Fraeg,completion=text")
    with pytest.raises(InputError, match="'promt' is not one"):
        lessons(tmp_path, columns="promt=Frage")


def test_odd_records_are_reported(tmp_path, caplog):
    records = [{"instruction": "Q", "output": "A", "score": 1}, {"input": "", "output": "A"}]
    lessons(jsonl(tmp_path, records))
    assert "1 from 'instruction' + 'output', 1 from 'input' + 'output'" in caplog.text
    assert "not used: 'score'" in caplog.text
    assert "1 record with an empty user message" in caplog.text


def test_ready_ids_need_no_tokenizer(tmp_path):
    records = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 9, 0], "attention_mask": [1, 1, 1, 0]},
    ]
    dataset = prepare(jsonl(tmp_path, records), None, length=8, vocab_size=10)
    assert [[part.tolist() for part in record.value] for record in dataset.records()] == [
        [[5, 6, 7], [5, 6, 7]],
        [[5, 6, 7], [-100, -100, 9]],
    ]
    with pytest.raises(InputError, match=r"line 1: .* no tokenizer\.json"):
        prepare(jsonl(tmp_path, [{"text": "a"}]), None, length=8)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: the tokenizer gives the id 258"):
        prepare(jsonl(tmp_path, [{"text": "a"}]), BYTES, length=8, vocab_size=256)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"left": "a", "right": "b"}, r"\['left', 'right'\] are no known shape"),
        ({"query": "Q", "response": "A", "answer": "B"}, "both 'response' and 'answer'"),
        ({"text": "a", "Text": "b"}, "both 'text' and 'Text'"),
        ({"prompt": "Q", "completion": None}, "'completion' is null"),
        ({"prompt": "Q", "completion": True}, "must be text, not True"),
        ({"messages": []}, "one or more messages"),
        ({"messages": [user("Q"), {"role": "critic", "content": "A"}]}, "message 2: its role is 'critic'"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "weight 0.5"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}]), assistant("A")]}, "only text"),
        ({"messages": [user([{"type": "video"}]), assistant("A")]}, "its video items is 0"),
        ({"messages": PAIR, "images": ["a.png"]}, "<image> markers"),
        ({"messages": PAIR, "audios": ["a.wav"]}, "'audios'"),
        ({"input_ids": [1, 265]}, "hold 265, outside"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels hold -1"),
        ({"input_ids": [1, 2.0]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids and 1 labels"),
        ({"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 4, 5, -100]}, "shifted by one"),
        (7, "must be an object"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, record, cause):
    with pytest.raises(InputError, match=rf"data\.jsonl, line 2: .*{cause}"):
        lessons(jsonl(tmp_path, [{"text": "fine"}, record]))
