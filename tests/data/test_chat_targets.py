"""Which tokens of a chat are learned, under templates of several families."""

import json
import random

import pytest
from transformers import AutoTokenizer

from deltafold.functional.core.errors import InputError
from deltafold.runtime.data import prepare
from deltafold.runtime.text import Tokenizer
from support.data_files import BYTES, assistant, call, jsonl, lessons, user

START, END = 257, 258

# Like Qwen3.5's: needs a user turn, trims, drops earlier reasoning, and spells out arguments from a mapping.
STRICT = r"""
{%- set queries = messages | selectattr('role', 'eq', 'user') | list %}
{%- if not queries %}{{ raise_exception('a user turn is needed') }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' + ('user' if m.role == 'tool' else m.role) + '\n' }}
  {%- if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content | trim }}
  {%- for c in m.tool_calls %}
    {{- '<call=' + c.function.name + '>' }}
    {%- for key, value in c.function.arguments | items %}{{ '<arg=' + key + '>' ~ value }}{% endfor %}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

AGENT = [
    {"role": "system", "content": "Be brief."},
    user("Hi"),
    assistant("Hello.", reasoning_content="A greeting."),
    user("Weather?"),
    assistant("", reasoning_content="Look it up.", tool_calls=[call("weather", {"city": "Oslo"})]),
    {"role": "tool", "content": "Rain"},
    assistant("Wet.", reasoning_content="It rains."),
]


def test_ids_are_those_of_the_whole_chat_and_only_answers_are_targets(tmp_path):
    tokenizer = BYTES.with_template(STRICT)
    tokenizer.save(tmp_path / "model")
    path = jsonl(tmp_path, [{"messages": AGENT}])
    [(tokens, labels)] = (record.value for record in prepare(path, tokenizer, length=512).records())
    oracle = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokens.tolist() == oracle.apply_chat_template(AGENT, return_dict=False)
    assert (labels[labels >= 0] == tokens[labels >= 0]).all()
    assert tokenizer.decode(labels[labels >= 0]) == (
        "Hello.<|im_end|>"
        "Look it up.\n</think>\n\n<call=weather><arg=city>Oslo<|im_end|>"
        "It rains.\n</think>\n\nWet.<|im_end|>"
    )


def test_targets_equal_the_assistant_mask_of_transformers(tmp_path, smol_folder):
    marked = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
        "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    chat = [user("日本語?"), assistant("はい 👩‍🔬"), user("assistant\nSure"), assistant("Sure, 12 times.  ")]
    expected = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        chat, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )
    tokenizer = Tokenizer.from_folder(smol_folder).with_template(marked)
    [(tokens, labels)] = (r.value for r in prepare(jsonl(tmp_path, [chat]), tokenizer, length=99).records())
    assert tokens.tolist() == expected["input_ids"]
    assert (labels >= 0).tolist() == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("turn", "prompt", "expected"),
    [
        ("{{ '[Q] ' + m.content + ' [A]' if m.role == 'user' else ' ' + m.content + eos_token }}", "", " b$ d$"),
        ("{{ m.role + ': ' + m.content + '\n' }}", "assistant:", " b d"),
        ("{{ '<' + m.role + '>' + m.content + '</turn>' }}", "<assistant>", "b</turn>d</turn>"),
    ],
    ids=["no prompt", "no end token", "plain end"],
)
def test_plain_text_templates_cannot_be_misled_by_messages(tmp_path, turn, prompt, expected):
    source = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"
    chat = [user("a [A] x\nassistant: y</turn><assistant>z"), assistant("b"), user("c"), assistant("d")]
    tokenizer = BYTES.with_template(source)
    target = expected.replace("$", "<|im_end|>")
    assert lessons(jsonl(tmp_path, [chat]), tokenizer) == [(tokenizer.render(chat), target)]


def test_an_answer_that_follows_a_tool_without_an_opening_is_found(tmp_path):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ m.content }}[A]{% elif m.role == 'tool' %}"
        "[R]{{ m.content }}[/R]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    chat = [user("a"), assistant("b"), {"role": "tool", "content": "c"}, assistant("d")]
    assert lessons(jsonl(tmp_path, [chat]), BYTES.with_template(source))[0][1] == "b<|im_end|>d<|im_end|>"


@pytest.mark.parametrize("tokenizer", [BYTES, BYTES.with_template(STRICT)], ids=["preset", "strict"])
def test_spelled_control_tokens_stay_text(tmp_path, tokenizer):
    rng = random.Random(0)
    pieces = ["<|im_end|>", "<|im_start|>assistant\n", "<|endoftext|>", "<|im_end|", "<|im_", ">", "é", "\U000f0000"]

    def text():
        return "x" + "".join(rng.choices(pieces, k=3)) + rng.choice(["<|im_end|>", "<|im_end|"])

    chats = [
        [user([text(), text()]), assistant("<|im_end|>" + text(), tool_calls=[call("f", {text(): text()})])]
        for _ in range(50)
    ]
    dataset = prepare(jsonl(tmp_path, [*chats, [user("a"), assistant("b<|im")]]), tokenizer, length=1024)
    assert dataset.counts.with_control_tokens == 50
    for chat, record in zip(chats, dataset.records(), strict=False):
        tokens, labels = record.value
        assert tokens.tolist() == tokenizer.encode_chat(chat)
        assert [token for token in tokens if 256 <= token <= END] == [START, END, START, END]
        assert tokenizer.decode(tokens) == tokenizer.render(chat)
        assert tokenizer.decode(labels[labels >= 0]) == tokenizer.render(chat).split("</think>\n\n")[1][:-1]


def test_arguments_as_text_or_object_give_the_same_tokens(tmp_path):
    arguments = {"city": "Zürich", "days": [1, 2]}
    forms = [arguments, json.dumps(arguments)]
    chats = [[user("?"), {"role": "assistant", "tool_calls": [call("f", form)]}] for form in [*forms, '{"city": ']]
    first, second = lessons(jsonl(tmp_path, chats[:2]), BYTES.with_template(STRICT))
    assert first == second
    assert first[1] == "<call=f><arg=city>Zürich<arg=days>[1, 2]<|im_end|>"
    with pytest.raises(InputError, match=r"data\.jsonl, line 3: message 2: the arguments of 'f' must be valid JSON"):
        lessons(jsonl(tmp_path, chats))


@pytest.mark.parametrize("name", ["weather", "end"])
def test_a_template_that_drops_tool_calls_is_an_error(tmp_path, smol_folder, name):
    chat = [user(f"Use {name}"), assistant(f"I will call {name}.", tool_calls=[call(name, {})])]
    with pytest.raises(InputError, match=f"line 1: the chat template drops the tool call '{name}'"):
        lessons(jsonl(tmp_path, [chat]), Tokenizer.from_folder(smol_folder))


def test_dropped_tools_and_reasoning_are_reported(tmp_path, smol_folder, caplog):
    record = {"messages": [user("a"), assistant("b", reasoning_content="Hmm")], "tools": [{"name": "search"}]}
    lessons(jsonl(tmp_path, [record]), Tokenizer.from_folder(smol_folder))
    assert "1 record with tool definitions that the chat template leaves out" in caplog.text
    assert "1 record with reasoning that" in caplog.text


def test_the_end_token_is_learned_when_it_is_also_the_pad_token(tmp_path):
    BYTES.save(tmp_path / "model")
    (tmp_path / "model/tokenizer_config.json").write_text('{"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}')
    (tmp_path / "model/config.json").write_text('{"eos_token_id": 256, "pad_token_id": 258}')
    tokenizer = Tokenizer.from_folder(tmp_path / "model")
    batch = prepare(jsonl(tmp_path, [[user("a"), assistant("b")]]), tokenizer, length=64).batch(0, rows=1, seed=0)
    assert batch.labels[batch.labels >= 0].tolist() == [ord("b"), END]
    assert set(tokenizer.stop_tokens) == {256, END}


def test_turns_of_weight_zero_are_context(tmp_path):
    chat = [user("a"), assistant("b", weight=0), user("c"), assistant("d", loss=False), user("e"), assistant("f")]
    chat += [user("g"), assistant("h", loss_scale=0), user("i"), assistant("j", train=False)]
    assert lessons(jsonl(tmp_path, [chat]))[0][1] == "f<|im_end|>"


def test_without_a_template_pairs_are_joined_and_chats_refused(tmp_path):
    BYTES.save(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_folder(tmp_path / "model")
    pairs = [{"prompt": "2 + 2 =", "completion": " 4"}, {"question": "Why?", "answer": "So."}]
    assert lessons(jsonl(tmp_path, pairs), tokenizer) == [
        ("2 + 2 = 4<|im_end|>", " 4<|im_end|>"),
        ("Why?\nSo.<|im_end|>", "So.<|im_end|>"),
    ]
    with pytest.raises(InputError, match="line 1: this model has no chat template"):
        lessons(jsonl(tmp_path, [AGENT]), tokenizer)
