import ast
import dataclasses
import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import typer

from deltafold import runtime
from deltafold.runtime import cli
from deltafold.runtime.system import devices
from deltafold.runtime.training import trainer
from support.runs import logged, phrases, small_model

COMMANDS = typer.main.get_command(cli.application()).commands
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def parsed(deltafold, monkeypatch):
    """The settings that a `train` command line comes to."""

    def parse(*args):
        def capture(settings):
            seen.append(settings)
            raise typer.Exit

        seen = []
        monkeypatch.setattr(trainer, "train", capture)
        assert deltafold("train", *args) == (0, "", "")
        return seen[0]

    return parse


def test_help_does_not_import_torch():
    script = (
        "import sys; from deltafold.runtime.cli import main\n"
        f"for args in [[], *([name] for name in {list(COMMANDS)})]: main([*args, '--help'])\n"
        "sys.exit(' '.join({'torch', 'numpy', 'tokenizers'} & set(sys.modules)) or None)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("Usage: deltafold") == 1 + len(COMMANDS) and "--lora-rank" in done.stdout


def test_a_first_run_needs_only_the_first_screen_of_help(deltafold, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = deltafold("train", "--help")[1].splitlines()
    listed = set(re.findall(r"^  (--[\w-]+)", "\n".join(lines[:24]), re.MULTILINE))
    first_runs = re.findall(r"^deltafold train .*", (DOCS.parent / "README.md").read_text(), re.MULTILINE)
    assert {"--lr", "--epochs", "--resume", *re.findall(r"--[\w-]+", first_runs[0])} <= listed
    assert "..." not in deltafold("--help")[1].partition("Commands:")[2]


def test_the_lazy_names_of_runtime_are_listed_and_typed():
    module = ast.parse(Path(runtime.__file__).read_text())
    typed = {name.name: node.module for node in ast.walk(module) if getattr(node, "level", 0) for name in node.names}
    assert typed == runtime._HOMES and sorted(typed) == sorted(runtime.__all__)
    assert set(typed) <= set(dir(runtime))


def test_flags_are_the_settings_and_all_are_in_the_manual(parsed):
    assert parsed() == runtime.Settings()
    names = {option.name for option in COMMANDS["train"].params}
    assert names == {field.name for field in dataclasses.fields(runtime.Settings)} | {"as_json"}
    manual = (DOCS / "command-line.md").read_text()
    training = (DOCS / "training.md").read_text() + (DOCS / "post-training.md").read_text()
    mentioned = set(re.findall(r"--[a-z0-9-]+", manual + training))
    assert {option.opts[0] for name in ("train", "eval", "doctor") for option in COMMANDS[name].params} <= mentioned
    assert [name for name in COMMANDS if f"`{name}" not in manual] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_gives_defaults_that_flags_override(parsed, encoding):
    text = "lr: 1e-4\r\nseq_len: 64\r\nlora-rank: 8\r\ndata: [a.txt, no]\r\neval-data: b.txt\r\nremat: yes\r\nout:\r\n"
    Path("run.yaml").write_bytes((text + "affinity: off\r\nlora-targets: [q_proj, v_proj]\r\n").encode(encoding))
    expected = runtime.Settings(
        lr=1e-4, seq_len=64, lora_rank=8, data=["a.txt", "no"], eval_data="b.txt", remat=True, affinity="off",
        lora_targets=["q_proj", "v_proj"],
    )  # fmt: skip
    assert parsed("run.yaml") == expected
    overridden = dataclasses.replace(expected, lr=0.5, remat=False, data="c.yaml")
    assert parsed("--data", "c.yaml", "--no-remat", "run.yaml", "--lr=0.5") == overridden


def test_a_flag_also_overrides_the_files_other_way_to_say_it(parsed):
    Path("run.yaml").write_text("epochs: 3\neval-data: a.txt\n")
    assert parsed("run.yaml", "--steps", 2, "--eval-split", 4) == runtime.Settings(steps=2, eval_split=4)
    Path("run.yaml").write_text("model: owner/name\nrevision: v1\n")
    assert (parsed("run.yaml").revision, parsed("run.yaml", "--model", "folder").revision) == ("v1", None)


def test_a_typed_model_drops_the_files_revision_in_commands_without_settings(deltafold):
    Path("run.yaml").write_text("model: owner/name\nrevision: v1\n")
    assert deltafold("export", "run.yaml", "--model", "tiny", "--out", "exported")[0] == 0
    status, _, error = deltafold("export", "run.yaml", "--model", "tiny", "--revision", "v2", "--out", "other")
    assert status == 2 and "'v2' cannot apply to tiny" in error


def test_a_bare_resume_heeds_options_that_are_typed_at_their_defaults(deltafold, tmp_path):
    model, data = small_model(tmp_path / "base"), phrases(tmp_path / "texts.jsonl")
    options = "--model", model, "--data", data, "--seq-len", 40, "--steps", 1, "--seed", 5, "--remat", "--device", "cpu"
    assert deltafold("train", *options, "--out", "run")[0] == 0
    resume = "train", "--out", "run", "--resume", "--device", "cpu"
    status, _, error = deltafold(*resume, "--seed", 0)
    assert status == 2 and "--seed was 5 and is now 0" in error
    assert deltafold(*resume, "--no-remat")[0] == 0
    assert "remat: false" in Path("run/settings.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nlora_rnk: 4", "run.yaml, line 2: train has no option 'lora_rnk'. Did you mean 'lora-rank'?"),
        ("seq-len: 1\nseq_len: 2", "line 2: 'seq_len' is given twice"),
        ("\nsteps: many", "run.yaml, line 2: Invalid value for '--steps'"),
        ("steps: 0", "--steps 0 must be at least 1"),
        ("lr: [1, 2]", "line 1: 'lr' takes a single value"),
        ("data: &a [*a]", "line 1: 'data' takes a value or a list of values"),
        ("- lr", "must hold one `option: value` a line"),
        ("lr: 1\n  steps: 2", "line 2: this is not valid YAML"),
        ("lr: " + "[" * 600, "nested too deeply"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        ("lr: \x00", "is not UTF-8"),
        ("", "holds no options"),
        ("# lr: 1\n---\n", "holds no options"),
        ("{}", "holds no options"),
        ('out: "a\\0b"', "must be a name or a path"),
        (None, "cannot read run.yaml"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml(deltafold, text, message):
    if text is not None:
        Path("run.yaml").write_text(text)
    status, out, error = deltafold("train", "run.yaml")
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


def test_a_mistake_is_one_line_in_which_text_stays_text(deltafold):
    status, out, error = deltafold("eval", "--data", "\x1b[2J[bold]x.txt", "--device", "cpu")
    assert (status, out, error) == (2, "", "error: there is no data file or folder \\x1b[2J[bold]x.txt\n")
    assert deltafold("eval")[0] == deltafold("trian")[0] == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --stepz 1", "--stepz"),
        ("train --steps", "requires an argument. See `deltafold train --help`"),
        ("train chats.jsonl", "'chats.jsonl' belongs to no option"),
        ("generate --model tiny --prompt two \x1bwords", "'\\x1bwords' belongs to no option"),
        ("train --seq-len 99999999999999999999", "must be at most 16,777,216"),
        ("train --batch 9999999999", "must be at most 65,536"),
        ("train --accumulate 999 --batch 999", "must be at most 65,536"),
        ("plan --nproc 257", "must be at most 256"),
        ("affinity --nproc 257", "--nproc"),
        ("generate --model tiny --prompt a --nproc 0", "--nproc 0 must be at least 1"),
        ("eval --data a.txt --backend fast", "'fast'"),
        ("export --model tiny --out a --import absent.py", "--import absent.py: there is no such Python file"),
        ("data a.txt --import no.such.module", "--import no.such.module: there is no such module"),
        ("doctor --dtype half", "--dtype 'half' cannot be checked"),
        ("data a.txt --chat-template nope.jinja", "nope.jinja does not exist"),
        ("generate --model run --prompt a", "adapter as the adapter"),
    ],
)
def test_a_wrong_command_line_gets_one_message(deltafold, line, message):
    Path("run/adapter").mkdir(parents=True)
    Path("run/adapter/adapter_config.json").touch()
    status, out, error = deltafold(*line.split())
    assert (status, out, error.count("\n")) == (2, "", 1) and error.startswith("error: ") and message in error


def test_every_path_option_refuses_the_home_of_an_unknown_user(deltafold):
    required = {"model": "tiny", "prompt": "a", "question": "a"}
    tried = set()
    for name, command in COMMANDS.items():
        for path in command.params:
            if path.metavar in ("PATH", "FILE", "FILE...", "FOLDER", "RUN..."):
                values = {param: required.get(param.name, "a") for param in command.params if param.required}
                pairs = [(param.opts[0], value) for param, value in (values | {path: "~nouser/x"}).items()]
                status, _, error = deltafold(name, *(word for pair in pairs for word in pair[pair[0][0] != "-" :]))
                assert status == 2 and "there is no user 'nouser'" in error, (name, path.name)
                tried.add(path.name)
    assert tried >= {"model", "adapter", "data", "files", "out", "calibration", "train_data", "chat_template"}
    assert list(Path().iterdir()) == []


def test_a_file_whose_name_starts_with_a_tilde_is_read(deltafold):
    Path("~draft.txt").write_text("Some text.")
    assert deltafold("data", "~draft.txt")[0] == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("line", ["--version", "train --help", "plan", "generate --model tiny --prompt a"])
def test_standard_output_on_a_full_disk_is_one_message(deltafold, line):
    with open("/dev/full", "w") as full, redirect_stdout(full):
        status, _, error = deltafold(*line.split())
    assert status == 1 and error.endswith("error: cannot write to standard output: No space left on device\n")


def test_import_runs_a_file_once_and_a_module(deltafold, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "by_file", "by_name", "json":
        Path(f"{name}.py").write_text("print('ran', __name__)")
    imports = "--import", "by_file.py", "--import", "by_name", "--import", "./by_file.py"
    status, out, _ = deltafold("export", "--model", "tiny", "--out", "model", *imports)
    assert status == 0 and out.startswith("ran by_file\nran by_name\nWrote")
    assert "another module is already called 'json'" in deltafold("plan", "--import", "json.py")[2]
    runs_a_model = [command for command in COMMANDS.values() if "model" in {param.name for param in command.params}]
    assert all("imports" in {param.name for param in command.params} for command in runs_a_model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_is_read_as_editors_save_it(deltafold, encoding):
    source = "{% for m in messages %}\r\n«{{ m.role }}»\r\n{{ m.content }}<|im_end|>{% endfor %}\r\n"
    Path("chat.jinja").write_bytes(source.encode(encoding))
    Path("chat.json").write_text('{"prompt": "Q", "completion": "A"}')
    tokens = json.loads(deltafold("data", "chat.json", "--chat-template", "chat.jinja", "--json")[1])["tokens"]
    assert runtime.Tokenizer.byte_level().decode(tokens) == "«user»\nQ<|im_end|>«assistant»\nA<|im_end|>"


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "2.00 GiB more. What would help"),
        (RuntimeError("NPU out of memory. Tried to allocate 20.00 MiB (NPU 0)"), "--dtype bfloat16"),
        (FloatingPointError("step 3 has the loss nan"), "error: step 3"),
    ],
)
def test_a_failed_run_exits_with_1_and_no_traceback(deltafold, monkeypatch, failure, message):
    def fail(settings):
        raise failure

    monkeypatch.setattr(trainer, "train", fail)
    status, _, error = deltafold("train")
    assert status == 1 and message in error


def test_train_eval_and_the_saved_settings(deltafold, tmp_path, monkeypatch):
    small_model(tmp_path / "base")
    phrases(tmp_path / "texts.jsonl")
    common = "--data", "texts.jsonl", "--seq-len", 40, "--batch", 4, "--device", "cpu"
    status, out, error = deltafold("train", "--model", "base", *common, "--lr", 0.01, "--out", "run", "--json")
    assert status == 0 and "\x1b" not in error
    assert "One epoch is only 3 steps" in error and "3 steps of 4 rows, 1 epoch, " in error
    assert re.search(r"step 3/3 +loss \d.*tokens/s.*GiB.*left", error)
    assert json.loads(out) == {"out": "run", "folder": "run/model", **logged(Path("run"))[-1]}
    scores = [
        json.loads(deltafold("eval", "--model", model, *common, "--json")[1])
        for model in ("base", "run/model", "run/checkpoints/step-3")
    ]
    assert scores[0]["loss"] > scores[1]["loss"] and scores[1] == scores[2]
    assert f"{scores[0]['loss']:.4f}" in deltafold("eval", "--model", "base", *common)[1]

    monkeypatch.chdir("base")
    assert deltafold("train", "../run/settings.yaml", "--out", "../again")[0] == 0
    assert logged(tmp_path / "again", "loss") == logged(tmp_path / "run", "loss")
    assert deltafold("train", "../run/settings.yaml")[0] == 2
    for args in ["../run/settings.yaml"], ["--out", "../run", "--device", "cpu"]:
        _, out, error = deltafold("train", *args, "--resume")
        assert "resuming after step 3" in error and out == ""  # a sample is only for the built-in text
    assert "--lr was 0.01 and is now 0.02" in deltafold("train", "../run/settings.yaml", "--resume", "--lr", 0.02)[2]


def test_bare_train_learns_the_built_in_sample_and_shows_a_bar(deltafold, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("TTY_COMPATIBLE", raising=False)
    status, _, error = deltafold("train", "--steps", 6, "--batch", 1)
    (out,) = Path("runs").iterdir()
    losses = logged(out, "ce")
    assert status == 0 and losses[-1] < losses[0] - 1
    assert "random weights" in error and "built-in sample" in error and "━" in error


def test_the_best_device_is_chosen(monkeypatch):
    counts = {"npu": 2, "cuda": 0}
    monkeypatch.setattr(devices, "device_count", counts.get)
    monkeypatch.setattr(torch, "device", lambda *parts: parts)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.choose_device() == ("npu", 1)
    counts |= {"npu": 0, "cuda": 2}
    assert [devices.choose_device(name) for name in ("auto", "cuda:0", "cpu")] == [("cuda", 1), ("cuda", 0), ("cpu",)]
    for name, message in ("npu", "needs torch_npu"), ("cuda:2", "Use cuda:0 to cuda:1"):
        with pytest.raises(ValueError, match=message):
            devices.choose_device(name)
