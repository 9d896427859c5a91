"""Reasoning, calls and grammars, without a server."""

import json
import random

import pytest
import tokenizers

from deltafold.runtime import Tokenizer
from deltafold.runtime.server.parsing import OutputParser
from deltafold.runtime.server.protocol import Refusal
from deltafold.runtime.server.tools import XML, Tools
from support.serving import tool

FUNCTION = tool(
    "f",
    text={"type": "string"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    number={"type": "number"},
    flag={"type": "boolean"},
    items={"type": "array"},
    code={"$ref": "#/$defs/code"},
)
FUNCTION["function"]["parameters"]["$defs"] = {"code": {"enum": ["1", "2"]}}
TOOLS = Tools.of({"tools": [FUNCTION]})


def xml(name="f", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parsed(chunks, is_thinking=True, tools=TOOLS, has_format=False):
    parser = OutputParser(is_thinking, tools, has_format)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", True)
    texts = ("".join(value for kind, value in pieces if kind == wanted) for wanted in ("reasoning", "content"))
    return *texts, [(value.name, json.loads(value.arguments)) for kind, value in pieces if kind == "call"]


TAGS = "a</function>\n</tool_call>\n</parameter> b\n"
CASES = [
    ("why\n</think>\n\nso < and <tool", ("why", "so < and <tool", [])),
    ("still <thinking>", ("still <thinking>", "", [])),
    ("why\n" + xml(text="x"), ("why", "", [("f", {"text": "x"})])),
    (f"</think>\n\nFirst.\n\n{xml()}\n{xml('g', a=1, b='x')}", ("", "First.", [("f", {}), ("g", {"a": 1, "b": "x"})])),
    (
        "</think>" + xml(text=123, maybe=123, number=123, code=1),
        ("", "", [("f", {"text": "123", "maybe": "123", "number": 123, "code": "1"})]),
    ),
    (
        "</think>" + xml(text="None", maybe="None", flag="True"),
        ("", "", [("f", {"text": "None", "maybe": None, "flag": True})]),
    ),
    (
        "</think>" + xml(maybe="null", flag="false", items='["é"]'),
        ("", "", [("f", {"maybe": None, "flag": False, "items": ["é"]})]),
    ),
    ("</think>" + xml(number="1e999", text='"q"'), ("", "", [("f", {"number": "1e999", "text": '"q"'})])),
    ("</think>" + xml(text=f"\n {TAGS}", number=1.5), ("", "", [("f", {"text": f"\n {TAGS}", "number": 1.5})])),
    (
        '</think><tool_call>\n{"name": "f", "arguments": {"text": "</tool_call>"}}\n</tool_call>',
        ("", "", [("f", {"text": "</tool_call>"})]),
    ),
    ("</think>cut \n" + xml(text="x")[:-5], ("", "cut \n" + xml(text="x")[:-5], [])),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_known_outputs_in_every_split(text, expected):
    for chunks in [text, *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert parsed(chunks) == expected


def test_tags_are_text_where_they_can_mean_nothing():
    text = f"\n a</think> {xml()}\n"
    assert parsed(text, False, None) == ("", text, [])
    assert parsed("<think>\nwhy\n</think>\n\nso", False, None) == ("why", "so", [])
    assert parsed(quoted := json.dumps([xml().replace("\n", "")]), False, has_format=True) == ("", quoted, [])


@pytest.mark.parametrize("seed", range(4))
def test_random_outputs_give_one_result_wherever_they_are_cut(seed):
    rng, calls = random.Random(seed), 0
    atoms = [
        "<think>", "</think>", "</thi", "<tool_call>", "</tool_call>", "<tool", "<", "\n", "\n\n", " ", "a", "世",
        "<function=f>", "</function>", "<parameter=text>", "</parameter>", '{"name": "f"}', xml(), xml(number=1),
    ]  # fmt: skip
    for _ in range(300):
        text = "".join(rng.choices(atoms, k=rng.randint(1, 9)))
        mode = rng.random() < 0.5, TOOLS if rng.random() < 0.8 else None, rng.random() < 0.2
        whole = parsed([text], *mode)
        calls += len(whole[2])
        for chunks in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
            assert parsed(chunks, *mode) == whole, (chunks, mode)
    assert calls > 20


@pytest.fixture(scope="module")
def grammars():
    from deltafold.runtime.server.grammar import Grammars

    return Grammars(Tokenizer.byte_level(), 272)


def test_a_value_of_an_enum_of_several_types_gets_the_type_that_is_listed():
    tools = Tools.of({"tools": [tool("f", a={"enum": ["1", 2]})]})
    calls = [tools.read_call(f"<function=f><parameter=a>{text}</parameter></function>") for text in "12"]
    assert [call.arguments for call in calls] == ['{"a": "1"}', '{"a": 2}']


def allows(grammars, constraint, text, end="<|im_end|>"):
    (mask,), ids = grammars.masks(constraint, 1), Tokenizer.byte_level().encode(text + end)
    return all(int(mask(ids[:place])[token // 32]) >> token % 32 & 1 for place, token in enumerate(ids))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, ["", "a\n</function>\n世"], ["</parameter>"]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["世界", "abc"], ["a", "abcd"]),
        ({"type": "string", "pattern": r"^\d+/x$"}, ["12/x"], ["a12/x", "12/xa"]),
        ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb"], ["xa", "bx"]),
        ({"enum": ['a"b', 3, None]}, ['a"b', "3", "null"], ["c", "4"]),
        ({"type": ["boolean", "null"]}, ["true", "False", "None"], ["1"]),
        ({"type": "array", "items": {"$ref": "#/$defs/digit"}}, ["[1, 2]"], ["[10]", "1"]),
    ],
)
def test_the_grammar_of_a_parameter(grammars, schema, good, bad):
    function = tool("f", ["a"], a=schema, b={"type": "integer"})
    function["function"]["parameters"]["$defs"] = {"digit": {"type": "integer", "maximum": 9}}
    constraint = grammars.constraint(
        None, Tools.of({"tools": [function], "tool_choice": "required"}), XML, False, [258]
    )
    assert [value for value in good + bad if allows(grammars, constraint, xml(a=value))] == good
    assert allows(grammars, constraint, xml(a=good[0], b=1) + "\n" + xml(a=good[0]))
    assert not any(allows(grammars, constraint, text) for text in (xml(b=1), xml("g", a=good[0]), "words"))


def test_a_single_call_may_follow_text_and_a_format_may_give_way_to_calls(grammars):
    single = Tools.of({"tools": [FUNCTION], "parallel_tool_calls": False})
    texts = ["words", "words\n\n" + xml(), xml() + "\n" + xml(), "{}", xml()]
    for schema, expected in (None, [1, 1, 0, 1, 1]), ({"type": "object"}, [0, 0, 0, 1, 1]):
        constraint = grammars.constraint(schema, single, XML, True, [258])
        assert [allows(grammars, constraint, f"why\n</think>\n\n{text}") for text in texts] == expected
        assert not allows(grammars, constraint, "why")


def test_a_parameter_that_allows_no_value_is_left_out_or_refused(grammars):
    def constraint(required, schema):
        tools = Tools.of({"tools": [tool("f", required, a=schema)], "tool_choice": "required"})
        return grammars.constraint(None, tools, XML, False, [258])

    unclosed = xml(a="").replace("\n</parameter>\n", "")
    for schema in False, {"enum": []}, {"type": "string", "enum": [1]}:
        assert [allows(grammars, constraint([], schema), text) for text in (xml(), xml(a=1), unclosed)] == [1, 0, 0]
        with pytest.raises(Refusal, match="allows no value"):
            constraint(["a"], schema)


def test_an_answer_ends_with_the_request_s_stop_tokens_and_not_with_the_base_model_s(grammars):
    """An adapter's template may end its turns with another token."""
    single = Tools.of({"tools": [FUNCTION], "parallel_tool_calls": False})
    for schema, tools, text in ({"type": "object"}, None, "{}"), (None, single, "words"):
        constraint = grammars.constraint(schema, tools, XML, False, [257])
        assert [allows(grammars, constraint, text, end) for end in ("<|im_start|>", "<|im_end|>")] == [True, False]
    assert not allows(grammars, grammars.constraint({"type": "object"}, None, XML, False, [257]), "{", "<|im_start|>")
    with pytest.raises(Refusal, match="no stop token"):
        grammars.constraint({}, None, XML, False, [])


def test_a_model_that_opens_its_own_reasoning_may_do_so_before_the_grammar_binds(grammars):
    texts = ["<think>\nwhy\n</think>\n\n{}", "{}", "<think>\nwhy", "<think>\nwhy\n</think>\n\nso", "why</think>{}"]
    for may_think, expected in (True, [1, 1, 0, 0, 0]), (False, [0, 1, 0, 0, 0]):
        constraint = grammars.constraint({"type": "object"}, None, None, False, [258], may_think)
        assert [allows(grammars, constraint, text) for text in texts] == expected


def test_a_tokenizer_that_llguidance_cannot_read_only_rules_out_grammars(caplog):
    from deltafold.runtime.server.grammar import Grammars

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"silt": 0, "?": 1}, "?"))
    grammars = Grammars(Tokenizer({"tokenizer.json": words.to_str().encode()}), 2)
    assert grammars.bytes_of(0) == b"silt" and "cannot read this tokenizer" in caplog.text
    with pytest.raises(Refusal, match="cannot read"):
        grammars.constraint({}, None, None, False, [1])


def test_a_mask_takes_drafts_back(grammars):
    constraint, encode = (
        grammars.constraint({"enum": [[1, 2], [13]]}, None, None, True, [258]),
        Tokenizer.byte_level().encode,
    )
    (mask,) = grammars.masks(constraint, 1)
    for text in "a</think>[1", "a", "ab</think>[13]", "ab</think>[1,", "ab</think>", "ab</think>[1,2]":
        assert (mask(encode(text)) == grammars.masks(constraint, 1)[0](encode(text))).all()
