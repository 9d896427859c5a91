"""Stop tokens and the template travel with a model, and ids and text are the tokenizer's own at every cut and join."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GenerationConfig

from deltafold import runtime
from deltafold.runtime.data import documents, prepare
from deltafold.runtime.engine import Request
from deltafold.runtime.text import Tokenizer
from deltafold.runtime.text.tokenizer import with_template_in
from support.data_files import BYTES, assistant, jsonl, user
from support.decoding_models import random_model, with_adapter

END_OF_TEXT, END_OF_TURN = 256, 258
TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}END{% endfor %}"
CHAT = [user("Q"), assistant("A")]


def base_model(folder, **files):
    """A folder without a template, whose end token is not the chats'."""
    BYTES.save(folder)
    for name in ("chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    files["tokenizer_config"] = {"eos_token": "<|endoftext|>", **files.get("tokenizer_config", {})}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokenizer.from_folder(folder)


def test_the_taught_end_of_turn_stops_the_model_here_and_in_transformers(tmp_path):
    base = base_model(tmp_path, generation_config={"eos_token_id": END_OF_TEXT, "do_sample": True})
    taught = base.with_template(TURNS.replace("END", "<|im_end|>"))
    assert (base.stop_tokens, taught.stop_tokens) == ((END_OF_TEXT,), (END_OF_TEXT, END_OF_TURN))
    assert taught.text_ends == base.text_ends
    assert taught.with_template(TURNS).stop_tokens == (END_OF_TEXT,)
    taught.save(tmp_path)
    saved = GenerationConfig.from_pretrained(tmp_path)
    assert (saved.eos_token_id, saved.do_sample) == ([END_OF_TEXT, END_OF_TURN], True)


def test_an_export_takes_its_adapters_template_and_end_of_turn_to_transformers(tmp_path):
    runtime.save(random_model(), tmp_path / "base")
    old = {"chat_template": "old template"}
    base_model(tmp_path / "base", tokenizer_config=old, generation_config={"eos_token_id": END_OF_TEXT})
    runtime.save_adapter(with_adapter(runtime.load(tmp_path / "base")), tmp_path / "adapter")
    template = TURNS.replace("END", "<|im_end|>")
    (tmp_path / "adapter/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    merged = tmp_path / "merged"
    runtime.save(runtime.load(tmp_path / "base", adapter=tmp_path / "adapter"), merged)
    assert AutoTokenizer.from_pretrained(merged).chat_template == template
    assert GenerationConfig.from_pretrained(merged).eos_token_id == [END_OF_TEXT, END_OF_TURN]
    assert not [path for path in merged.iterdir() if b"old template" in path.read_bytes()]


def test_a_broken_template_does_not_stop_plain_generation():
    assert BYTES.with_template("{% if %}").stop_tokens == (END_OF_TURN, END_OF_TEXT)


@pytest.mark.parametrize("generation", [{}, {"eos_token_id": 101, "_from_model_config": True}])
def test_a_stale_end_token_in_the_config_does_not_cut_text(tmp_path, caplog, generation):
    tokenizer = base_model(tmp_path, config={"eos_token_id": 101}, generation_config=generation)
    assert tokenizer.stop_tokens == (END_OF_TEXT,)
    assert "101 of config.json is ordinary text ('e')" in caplog.text
    tokenizer.save(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [END_OF_TEXT]


def test_a_saved_tokenizer_holds_no_template_but_its_own(tmp_path):
    old = {"chat_template": "old template"}
    base = base_model(tmp_path, tokenizer_config=old, chat_template=old, processor_config=old)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("old template")
    base.with_template(TURNS).save(tmp_path)
    assert not [path for path in tmp_path.rglob("*.*") if b"old template" in path.read_bytes()]
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TURNS


def test_an_adapters_template_and_end_token_are_found_and_travel_on(tmp_path):
    base = base_model(tmp_path / "base")
    templates = {"default": TURNS.replace("END", "{{ eos_token }}") + "\n", "tool_use": "tools"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    adapter = base_model(tmp_path / "adapter", tokenizer_config={"chat_template": listed, "eos_token": "<|im_end|>"})
    with_template_in(tmp_path / "adapter", base).save(tmp_path / "merged")
    merged = Tokenizer.from_folder(tmp_path / "merged")
    for tools in (None, [{"name": "f"}]):
        assert merged.render(CHAT, tools) == adapter.render(CHAT, tools)
    assert merged.stop_tokens == (END_OF_TEXT, END_OF_TURN)
    assert with_template_in(tmp_path / "base", base) is base


@pytest.fixture(params=["prepend", "first", "prefix space"])
def marking(request, tmp_path):
    """A tokenizer that marks the start of a string in one of the usual ways, and the library's own view of it."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    is_bytes = request.param == "prefix space"
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if is_bytes else pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.ByteLevel() if is_bytes else decoders.Metaspace(prepend_scheme="first")
    end = tokenizers.AddedToken("</s>", special=True, rstrip=True)
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<unk>", "<s>", end], show_progress=False)
    backend.train_from_iterator(["the boat sails at noon, </s> \n[user]"] * 9, trainer)
    if request.param == "prepend":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(
        {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": b'{"eos_token": "</s>"}'}
    ), backend


def tokens_of(tmp_path, record, tokenizer):
    [prepared] = prepare(jsonl(tmp_path, [record]), tokenizer, length=1 << 14).records()
    return prepared.value[0].tolist()


def test_long_text_and_joined_pairs_get_the_ids_of_the_whole(tmp_path, marking, monkeypatch):
    tokenizer, backend = marking
    monkeypatch.setattr(documents, "_PASSAGE", 100)
    text = "".join(random.Random(0).choices([" the", " boat", "</s>", ",", "\n", "noon", "  "], k=900)) + "t"
    assert tokens_of(tmp_path, {"text": text}, tokenizer) == [*backend.encode(text).ids, 2]
    pair = {"prompt": "the boat", "completion": " sails"}
    assert tokens_of(tmp_path, pair, tokenizer) == [*backend.encode("the boat sails").ids, 2]


def test_a_spelled_control_token_changes_no_other_token(marking):
    tokenizer = marking[0].with_template("{% for m in messages %}<s>{{ m.content }}</s> {% endfor %}")
    first, rest = [user("the boat")], [assistant("at noon"), user("sails")]
    spelled = tokenizer.encode_chat([*first, *rest, assistant("the </s>")])
    usual = marking[1].encode(tokenizer.render([*first, *rest]), add_special_tokens=False).ids
    assert spelled[: len(usual)] == usual
    assert spelled.count(2) == 4


def test_a_continuation_keeps_its_first_space(marking):
    tokenizer, backend = marking
    prompt, whole = backend.encode("the boat").ids, backend.encode("the boat sails at noon").ids
    request = Request(prompt, 99, tokenizer=tokenizer)
    request.receive(whole[len(prompt) :])
    stream = tokenizer.stream(after=prompt)
    assert request.text == "".join(map(stream.step, request.tokens)) == " sails at noon"
