"""Marks, other trainers' forms and bent answers: what is learned is what the record says, or the user is told."""

import json

import pytest

from deltafold.functional.core.errors import InputError
from support.data_files import BYTES, assistant, call, jsonl, lessons, user

END = "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLAIN = BYTES.with_template(CHATML.replace("BODY", "{{ m.content | trim }}"))
TOOL = {"role": "tool", "content": "3"}


def learned(tmp_path, record, tokenizer=BYTES, **options):
    [(_, target)] = lessons(jsonl(tmp_path, [record]), tokenizer, **options)
    return target


def part(text, kind="text", **marks):
    return {"type": kind, "text": text, **marks}


@pytest.mark.parametrize("mark", ["weight", "loss", "loss_scale", "train", "training", "loss_weight", "step_loss_mask"])
def test_every_trainers_mark_is_honoured_on_a_turn_and_on_a_part(tmp_path, caplog, mark):
    chat = [user("a", **{mark: 0}), assistant("bad", **{mark: 0.0}), user("b")]
    chat += [assistant([part("bad ", **{mark: False}), part("good", **{mark: 1})], **{mark: True})]
    assert learned(tmp_path, chat) == "good" + END
    assert not caplog.text


@pytest.mark.parametrize(
    ("turn", "tokenizer", "expected"),
    [
        (assistant([part(" one "), part("bad", train=False), part(" two ")]), PLAIN, "one  two"),
        (assistant([part("  bad  ", train=False), part("bad"), part(" bad ", train=False)]), PLAIN, "bad"),
        (assistant([part("bad", "reasoning", weight=0), part("good")]), BYTES, "\n</think>\n\ngood"),
        (assistant([part("<think>bad</think>", weight=0), part("good")]), BYTES, "\n</think>\n\ngood"),
        (assistant([part("<think>bad</think>", weight=0), part("good")]), PLAIN, "good"),
        (assistant([part(END, weight=0), part("good")]), PLAIN, "good"),
        (assistant("0123456789", train_detail=[{"begin_offset": 2, "end_offset": 4, "train": True}]), BYTES, "234"),
    ],
)
def test_a_marked_part_is_context_wherever_the_template_puts_it(tmp_path, turn, tokenizer, expected):
    [(text, target)] = lessons(jsonl(tmp_path, [[user("bad"), turn]]), tokenizer)
    assert target == expected + END
    assert text == tokenizer.render([user("bad"), turn])


def test_a_zero_wins_over_a_one(tmp_path):
    chat = [
        user("a"),
        assistant("bad", weight=1, loss=False),
        user("b"),
        assistant([part("bad", train="1")], train="False"),
    ]
    assert learned(tmp_path, [*chat, user("c"), assistant("good")]) == "good" + END


def test_a_call_and_the_text_before_it_keep_their_own_marks(tmp_path, caplog):
    def chat(text_mark, call_mark):
        called = {"role": "tool_call", "content": '{"name": "f"}', "loss": call_mark}
        return [user("Q"), assistant("text", loss=text_mark), called, TOOL, assistant("A")]

    assert (
        learned(tmp_path, chat(False, True))
        == f'\n<tool_call>{{"name": "f", "arguments": {{}}}}</tool_call>{END}A{END}'
    )
    assert not caplog.text
    assert learned(tmp_path, chat(True, False)) == "A" + END
    assert "makes its whole turn context" in caplog.text


def test_a_pair_without_a_template_does_not_lose_its_mark(tmp_path):
    BYTES.save(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        learned(
            tmp_path, {"prompt": "Q", "completion": [assistant("A", weight=0)]}, BYTES.from_folder(tmp_path / "model")
        )


@pytest.mark.parametrize(
    ("chat", "warning"),
    [
        ([user("Q"), assistant("A", masked=True)], "the key 'masked' on a turn or a part"),
        ([user("Q"), assistant([part("A", learn=False)])], "the key 'learn'"),
        ([user("Q", skip=0), assistant("A")], "the key 'skip'"),
        ([user("Q"), assistant("A", tool_calls=[call("f", {}) | {"reward": 0}])], "the key 'reward'"),
        ([user("Q"), assistant("A", reasoning="one", thinking="other")], "the key 'thinking'"),
        ([user("Q"), assistant([{"type": "redacted_thinking", "data": "x"}, part("A")])], "'redacted_thinking'"),
        ([user("Q", train=True), assistant("A")], "is not the assistant's"),
        ([user("Q"), assistant("A"), assistant("B")], "two assistant messages in a row"),
        ([user("Q"), assistant("A", reasoning="R"), user("q"), assistant("a")], "reasoning before the last user"),
        ([user("Q"), assistant("<think>R</think>A"), user("q"), assistant("a")], "add a record that ends with"),
    ],
)
def test_what_is_not_understood_or_not_learned_is_reported(tmp_path, caplog, chat, warning):
    learned(tmp_path, chat)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("{{ m.content[:3] if m.role == 'assistant' and m.content[0] != 'P' else m.content }}", "an answer that"),
        ("{{ m.content if m.role != 'tool' }}", "a tool's result that the chat template leaves out"),
        ("{{ m.content }}", "a tool call's arguments that"),
    ],
)
def test_each_record_is_compared_with_what_the_template_wrote(tmp_path, caplog, body, warning):
    tokenizer = BYTES.with_template(
        CHATML.replace("BODY", body + "{{ m.tool_calls[0].function.name if m.tool_calls }}")
    )
    chat = [user("Q"), assistant("Looking", tool_calls=[call("f", {"x": "Oslo"})]), TOOL, assistant("A")]
    learned(tmp_path, chat, tokenizer)
    assert warning in caplog.text


def test_white_space_and_json_escapes_are_no_change(tmp_path, caplog):
    tokenizer = BYTES.with_template(CHATML.replace("BODY", "{{ m.content.replace('\\n\\n', '\\n') }}"))
    learned(tmp_path, [user("a\n\nb"), assistant("c\n\nd")], tokenizer)
    learned(tmp_path, [user("Q"), assistant(None, tool_calls=[call("f", {"x": 'a\n"é"'})]), TOOL, assistant("A")])
    assert not caplog.text


def test_a_dropped_answer_does_not_teach_silence(tmp_path, caplog):
    tokenizer = BYTES.with_template(CHATML.replace("BODY", "{{ m.content if m.name is undefined }}"))
    assert (
        learned(tmp_path, [user("Q"), assistant("lost", name="x"), user("q"), assistant("a")], tokenizer) == "a" + END
    )
    assert "1 record with an answer that the chat template leaves out" in caplog.text


def test_an_answer_without_a_stop_token_is_reported(tmp_path, caplog):
    tokenizer = BYTES.with_template(CHATML.replace("BODY" + END, "{{ m.content }}[done]"))
    assert learned(tmp_path, [user("Q"), assistant("A")], tokenizer) == "A[done]"
    assert "will not learn to stop" in caplog.text


def with_tokens(tmp_path, template, *tokens):
    BYTES.save(tmp_path / "model")
    settings = {"eos_token": tokens[0], "additional_special_tokens": tokens}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "model/generation_config.json").unlink()
    return BYTES.from_folder(tmp_path / "model").with_template(template)


def test_the_last_turn_and_the_reasoning_may_have_end_tokens_of_their_own(tmp_path):
    template = (
        "{% for m in messages %}{% if m.reasoning_content %}"
        "<|im_start|>assistant<|to|>self {{ m.reasoning_content }}<|im_end|>{% endif %}"
        "<|im_start|>{{ m.role }}<|to|>all {{ m.content }}"
        "{{ '<|last|>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    tokenizer = with_tokens(tmp_path, template, "<|last|>", "<|to|>")
    chat = [user("q"), assistant("a"), user("Q"), assistant("A", reasoning="R")]
    expected = f"<|to|>all a{END}<|to|>self R{END}<|im_start|>assistant<|to|>all A<|last|>"
    assert learned(tmp_path, chat, tokenizer) == expected
    assert tokenizer.decode(tokenizer.stop_tokens) == "<|last|>"  # the other would stop it after its reasoning


def test_a_call_that_ends_in_its_own_token_does_not_run_into_the_result(tmp_path):
    body = "{{ m.tool_calls[0].function.name + '<|wait|>' if m.tool_calls else m.content + '<|im_end|>' }}"
    tokenizer = with_tokens(tmp_path, CHATML.replace("BODY" + END, body), END, "<|wait|>")
    chat = [user("Q"), assistant("", tool_calls=[call("f", {})]), TOOL, assistant("A")]
    assert learned(tmp_path, chat, tokenizer) == "f<|wait|>A" + END
    assert tokenizer.decode(tokenizer.stop_tokens) == END + "<|wait|>"


def test_an_answer_may_open_a_second_turn_after_its_reasoning(tmp_path):
    body = "{{ m.reasoning_content + '<|im_start|>final ' if m.reasoning_content }}{{ m.content }}"
    chat = [user("Q"), assistant("A", reasoning="R")]
    assert learned(tmp_path, chat, BYTES.with_template(CHATML.replace("BODY", body))) == "R<|im_start|>final A" + END


def test_a_call_that_runs_into_its_result_is_refused(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ 'f' if m.tool_calls }}{% endfor %}"
    with pytest.raises(InputError, match="cannot tell where the chat template puts message 2"):
        learned(tmp_path, [user("Q"), assistant("", tool_calls=[call("f", {})]), TOOL], BYTES.with_template(template))


def test_an_answer_that_runs_into_the_next_turn_is_refused(tmp_path):
    tokenizer = BYTES.with_template(CHATML.replace("BODY" + END, "{{ m.content }}{{ eos_token if not m.name }}"))
    with pytest.raises(InputError, match="cannot tell where the chat template puts message 2"):
        learned(tmp_path, [user("Q"), assistant("A", name="x"), user("q"), assistant("a")], tokenizer)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content if m.content is not none else m.tool_calls[0].function.name }}",
        "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}",
        "{{ m.content + (m.tool_calls[0].function.name if m.tool_calls else '') }}",
    ],
    ids=["needs null", "would print None", "fails on null"],
)
def test_a_call_without_content_suits_every_template(tmp_path, body):
    chat = [user("Q"), assistant(None, tool_calls=[call("f", {})])]
    assert learned(tmp_path, chat, BYTES.with_template(CHATML.replace("BODY", body))) == "f" + END


@pytest.mark.parametrize("first", [assistant("<think>\nR\n</think>\n"), assistant(None, reasoning="R")])
def test_reasoning_in_a_message_of_its_own_joins_its_answer(tmp_path, first):
    assert learned(tmp_path, [user("Q"), first, assistant("A")]) == "R\n</think>\n\nA" + END


def test_anthropics_and_llama_factorys_parts_equal_the_openai_form(tmp_path, caplog):
    schema = {"type": "object"}
    openai = {
        "messages": [
            {"role": "system", "content": "S"},
            user("Q"),
            assistant("Wait.", reasoning_content="R", tool_calls=[call("f", {"x": 1})]),
            TOOL,
            assistant("A"),
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
    }
    thinking = {"type": "thinking", "thinking": "R", "signature": "s"}
    anthropic = {
        "system": [part("S", cache_control={"type": "ephemeral"})],
        "messages": [
            user("Q"),
            assistant([thinking, part("Wait."), {"type": "tool_use", "id": "t", "name": "f", "input": {"x": 1}}]),
            user([{"type": "tool_result", "tool_use_id": "t", "content": [part("3")], "is_error": False}]),
            assistant([part("A")]),
        ],
        "tools": [{"name": "f", "input_schema": schema}],
    }
    values = [[("text", "S")], [("text", "Q")]]
    values += [[("reasoning", "R"), ("text", "Wait."), ("tool_call", '{"name": "f", "arguments": {"x": 1}}')]]
    values += [[("text", "3")], [("text", "A")]]
    turns = [
        {"role": m["role"], "content": [{"type": t, "value": v} for t, v in parts]}
        | {"loss_weight": float(m["role"] == "assistant")}
        for m, parts in zip(openai["messages"], values, strict=True)
    ]
    first, second, third = lessons(jsonl(tmp_path, [openai, anthropic, openai | {"messages": turns}]))
    assert first == second == third
    assert first[0] == BYTES.render(openai["messages"], openai["tools"])
    assert not caplog.text


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "pretrain", "content": "T"}]},
        [{"content": "T", "role": "pretrain"}],
        {"messages": [assistant("T")]},
        {"response": "T"},
        {"response": "T", "system": None},
        {"conversation": [{"system": "", "input": "", "output": "T"}]},
    ],
)
def test_other_trainers_forms_of_plain_text(tmp_path, record):
    assert lessons(jsonl(tmp_path, [record])) == [("T" + END, "T" + END)]


CHAT = [user("Q"), assistant("A")]


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference"),
        ({"text": "Q", "Chosen": "A", "Rejected": "B"}, "preference"),
        ({"messages": CHAT, "rejected_response": "B"}, "preference"),
        ({"conversations": CHAT, "chosen": CHAT[1], "rejected": CHAT[1]}, "preference"),
        (
            {"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": CHAT[1:]},
            "preference",
        ),
        ({"prompt": "Q", "completion": "A", "label": True}, "KTO"),
        ({"prompt": "Q", "completion": "A", "label": "False"}, "KTO"),
        ({"messages": CHAT, "label": 0}, "KTO"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "KTO"),
        ({"prompt": CHAT[:1], "answer": "4"}, "reinforcement"),
        ({"prompt": json.dumps(CHAT[:1]), "solution": "4"}, "reinforcement"),
        ({"prompt": CHAT[:1], "reward_model": {"ground_truth": "4"}, "text": "Q"}, "reinforcement"),
        ({"messages": [*CHAT, user("q")], "solution": "4"}, "reinforcement"),
        ({"prompt": "Q", "label": "1"}, "reinforcement"),
        ({"query": None, "response": "A"}, "'query' is null"),
        ({"prompt": "Q", "completion": "A", "label": "Undesirable"}, "KTO"),
        ({"prompt": "Q", "completion": "A", "label": -1}, "KTO"),
        ({"prompt": "Q", "completion": "A", "rejected": True}, "preference"),
        ({"question": "Q", "answer": "4", "reward_model": {"ground_truth": "4"}}, "--columns completion=answer$"),
        ({"prompt": CHAT[:1], "reward_model": {"ground_truth": "4"}}, "not to be learned$"),
        ({"messages": [*CHAT, CHAT[0]], "label": "sport"}, "own answers, say --columns messages=messages"),
        ({"content": "A", "role": "assistant"}, "one message, not a chat"),
    ],
)
def test_records_for_other_objectives_are_never_trained_as_text_or_chats(tmp_path, record, kind):
    with pytest.raises(InputError, match=f"line 1: .*{kind}"):
        learned(tmp_path, record)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "prompt=prompt,completion=chosen"),
        ({"prompt": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[0]}, "completion=chosen"),
        ({"messages": CHAT, "chosen": CHAT, "rejected": CHAT}, "messages=messages"),
        ({"prompt": CHAT[:1], "answer": "A"}, "prompt=prompt,completion=answer"),
        ({"instruction": "Q", "output": "A", "label": 0}, "completion=output"),
        ({"instruction": "Q", "output": "A", "label": "sport"}, None),
        ({"messages": CHAT, "solution": "4", "rejected_response": None}, None),
        ({"problem": "Q", "solution": "A", "answer": "4"}, None),
        ({"instruction": "Q", "output": "A", "chosen": 1, "rejected": False}, None),
        ({"question": "Q", "answer": "A", "reward_model": "owner/name"}, None),
        ({"question": "Q", "answer": "A", "reward_model": {"ground_truth": "4"}}, "completion=answer"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:], "ground_truth": "4"}, None),
    ],
)
def test_naming_the_answer_settles_it_and_ordinary_records_pass(tmp_path, record, columns):
    assert lessons(jsonl(tmp_path, [record]), columns=columns) == [(BYTES.render(CHAT), "A" + END)]


def test_a_bad_answer_is_not_learned_even_if_its_columns_are_named(tmp_path):
    with pytest.raises(InputError, match="KTO"):
        learned(tmp_path, {"f": "Q", "a": "A", "label": False}, columns="prompt=f,completion=a")
