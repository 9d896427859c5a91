import json
import pickle
import random

import pytest
import tokenizers
from transformers import AutoTokenizer

from deltafold.functional.core.errors import InputError
from deltafold.runtime.text import Tokenizer
from support.data_files import BYTES, assistant, call, user

TEXT = "Café 日本語 👩‍🔬\n\n  two  spaces\t1234 . n't"
CHAT = [
    {"role": "system", "content": "Be brief."},
    user("Weather in <Zürich>?"),
    assistant("", reasoning_content="Look it up.", tool_calls=[call("weather", {"city": "<Zürich>", "days": 2})]),
    {"role": "tool", "content": "Rain"},
    assistant("Wet."),
]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "It's <live> & Zürich's own"}}]


def test_ignored_labels_are_not_decoded():
    with pytest.raises(InputError, match="-100 is no token id"):
        BYTES.decode([-100, 104])


def test_byte_level_ids_are_bytes():
    text = "".join(map(chr, range(0x800))) + TEXT
    assert BYTES.encode(text) == list(text.encode())
    assert BYTES.decode(BYTES.encode(text)) == text
    assert BYTES.vocab_size == 265


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_transformers_reads_the_saved_byte_level_tokenizer_alike(tmp_path, variables):
    BYTES.save(tmp_path)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    expected = oracle.apply_chat_template(CHAT, TOOLS, add_generation_prompt=True, return_dict=False, **variables)
    assert BYTES.encode_chat(CHAT, TOOLS, True, **variables) == expected
    assert (len(oracle), oracle.eos_token_id) == (BYTES.vocab_size, BYTES.stop_tokens[0])
    thinks = variables.get("enable_thinking")
    assert BYTES.decode(expected).endswith("<think>\n" if thinks else "<think>\n\n</think>\n\n")


def test_real_tokenizer_matches_transformers(smol_folder):
    ours, oracle = Tokenizer.from_folder(smol_folder), AutoTokenizer.from_pretrained(smol_folder)
    assert ours.encode(TEXT + "<|im_end|>") == oracle.encode(TEXT + "<|im_end|>")
    chat = [user(TEXT), assistant("\n Yes "), user("More")]
    expected = oracle.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(chat, add_generation_prompt=True) == expected


def test_saving_and_pickling_keep_the_fingerprint_and_a_new_template_changes_it(tmp_path):
    BYTES.save(tmp_path)
    assert Tokenizer.from_folder(tmp_path).fingerprint == BYTES.fingerprint
    assert pickle.loads(pickle.dumps(BYTES)).fingerprint == BYTES.fingerprint
    assert BYTES.with_template("{{ messages }}").fingerprint != BYTES.fingerprint


def test_stop_tokens_unite_tokenizer_and_configs(tmp_path):
    BYTES.save(tmp_path)
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 256}}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 258]}')
    assert Tokenizer.from_folder(tmp_path).stop_tokens == (258, 7, 256)


def test_tokens_listed_only_in_the_config_get_the_ids_of_transformers(tmp_path):
    BYTES.save(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    added = {"265": {"content": "<|audio|>", "special": True}, "266": {"content": "<note>", "special": False}}
    path.write_text(json.dumps({**json.loads(path.read_text()), "added_tokens_decoder": added}))
    ours = Tokenizer.from_folder(tmp_path)
    assert ours.encode("<|audio|><note>") == AutoTokenizer.from_pretrained(tmp_path).encode("<|audio|><note>")
    assert {265, 266} & set(ours.encode_chat([user("<|audio|><note>")])) == {266}


def test_saved_truncation_and_padding_are_not_applied(tmp_path):
    BYTES.save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer.from_folder(tmp_path).encode("abcdefgh") == list(b"abcdefgh")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"model":'),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"eos_token": {"text": 1}}'),
        ("config.json", '{"eos_token_id": "end"}'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    assert Tokenizer.from_folder(tmp_path) is None
    BYTES.save(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=name):
        Tokenizer.from_folder(tmp_path)


def test_streamed_pieces_join_to_the_whole_decoding(smol_folder):
    rng = random.Random(0)
    for tokenizer in (BYTES, Tokenizer.from_folder(smol_folder)):
        noise = [[rng.randrange(265) for _ in range(rng.randrange(30))] for _ in range(200)]
        for ids in (tokenizer.encode(TEXT), *noise):
            stream = tokenizer.stream()
            assert "".join(map(stream.step, ids)) + stream.flush() == tokenizer.decode(ids)


def test_stream_holds_back_only_unfinished_characters():
    assert list(map(BYTES.stream().step, "a日b".encode())) == ["a", "", "", "日", "b"]
