import io
import json
import sys

import pytest

from deltafold.runtime.cli import main
from support.data_files import BYTES, assistant, jsonl, user

CHAT = [user("[red]Hi[/red] :smile:\n+ \x1b[2J"), assistant("Café\nau lait")]


def test_json_has_a_line_for_each_record(tmp_path, capsys):
    path = jsonl(tmp_path, [{"messages": CHAT}, {"text": "t" * 300}, {"prompt": "p" * 300, "completion": "lost"}])
    main(["data", str(path), "--seq-len", "128", "--json"])
    out, err = capsys.readouterr()
    chat, text = map(json.loads, out.splitlines())
    assert chat["tokens"] == BYTES.encode_chat(CHAT)
    assert [label for label in chat["labels"] if label != -100] == BYTES.encode("Café\nau lait<|im_end|>")
    assert (chat["target"], chat["file"], chat["line"]) == ("Café\nau lait<|im_end|>", str(path), 1)
    assert text["target"] == "t" * 300 + "<|im_end|>"
    assert "2 records" in err
    assert "1 truncated, 1 skipped" in err


def test_the_preview_marks_what_is_learned_and_keeps_text_inert(tmp_path, capsys):
    main(["data", str(jsonl(tmp_path, [CHAT, CHAT])), "--show", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith("+")] == ["+ Café\\n", "+ au lait<|im_end|>"]
    assert "  [red]Hi[/red] :smile:\\n" in lines
    assert "  + \\x1b[2J<|im_end|>\\n" in lines
    assert lines[-1].startswith("2 records, ")


def test_a_terminal_gets_colour_even_if_it_knows_only_ascii(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["data", str(jsonl(tmp_path, [CHAT]))])
    assert b"\x1b[32m+ Caf\\xe9" in sys.stdout.buffer.getvalue()


def test_template_and_columns_are_options(tmp_path, capsys):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}")
    path = jsonl(tmp_path, [{"f": "Q", "a": "A"}])
    main(["data", str(path), "--columns", "prompt=f,completion=a", "--chat-template", str(template), "--json"])
    assert BYTES.decode(json.loads(capsys.readouterr().out)["tokens"]) == "user:Q<|im_end|>assistant:A<|im_end|>"


def test_each_sources_share_is_shown(tmp_path, capsys):
    paths = [str(jsonl(tmp_path, [{"text": "t" * 15}] * count, f"{count}.jsonl")) for count in (6, 2)]
    main(["data", *paths, "--data-weights", "1,3", "--seq-len", "16", "--show", "0"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"  25.0% of the rows from {paths[0]}: 6 records in 6 rows, each seen 0.333 times an epoch",
        f"  75.0% of the rows from {paths[1]}: 2 records in 2 rows, each seen 3 times an epoch",
    ]


def test_a_bad_record_exits_with_one_message(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["data", str(jsonl(tmp_path, [CHAT, {"f": "Q"}])), "--json"])
    out, err = capsys.readouterr()
    assert out == ""
    assert "data.jsonl, line 2: its columns ['f']" in err
