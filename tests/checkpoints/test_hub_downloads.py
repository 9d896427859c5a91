"""Hub models, from a cache folder that the tests fill and from a stand-in for the hub. Nothing here uses a network."""

import dataclasses
import io
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled, filter_repo_objects

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime import checkpoint
from deltafold.runtime.cli import main
from support.model_folders import assert_same_bytes, read_settings, read_tensors

OLD, NEW = "1" * 40, "2" * 40
REFS = {"main": NEW, "v1": OLD}


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """The files of two commits of one model."""
    root = tmp_path_factory.mktemp("commits")
    config = models.preset("tiny", layers=1, hidden_size=16, mlp_size=16, mtp_heads=0)
    for seed, commit in enumerate((OLD, NEW)):
        ckpt = runtime.Checkpoint(config, models.init(config, seed), runtime.Tokenizer.byte_level())
        runtime.save(ckpt, root / commit)
    return root


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and offline mode."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def put_in_cache(cache, files, commit, ref=None, name="owner--name"):
    """As transformers leaves it: a snapshot and its ref, but no listing of the repository."""
    snapshot = shutil.copytree(files, cache / f"models--{name}" / "snapshots" / commit)
    if ref:
        (cache / f"models--{name}" / "refs").mkdir(exist_ok=True)
        (cache / f"models--{name}" / "refs" / ref).write_text(commit)
    return snapshot


@pytest.fixture
def online(cache, commits, monkeypatch):
    """A hub with the repository owner/name. `fetched` lists each file with whether progress bars were on."""
    hub = SimpleNamespace(refs=dict(REFS), fetched=[], unmatched=[], files=commits)

    def snapshot_download(repository, revision=None, **patterns):
        commit = hub.refs.get(revision or "main", revision)
        if repository != "owner/name" or commit not in (OLD, NEW):
            error = OSError("403 Forbidden: Request ID 123")
            error.response = SimpleNamespace(status_code=403)
            raise error
        snapshot = cache / "models--owner--name" / "snapshots" / commit
        names = [path.relative_to(hub.files / commit).as_posix() for path in (hub.files / commit).rglob("*.*")]
        matched = list(filter_repo_objects(names, **patterns))
        hub.unmatched += [] if matched else [patterns]
        for name in matched:
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(hub.files / commit / name, snapshot / name)
            hub.fetched.append((name, not are_progress_bars_disabled()))
        return snapshot

    def hf_hub_download(repository, name, revision=None):
        path = snapshot_download(repository, revision, allow_patterns=[name]) / name
        if not path.exists():
            raise EntryNotFoundError(name)
        return path

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return hub


def assert_is_commit(ckpt, commits, commit):
    assert ckpt.source.revision == commit
    base = models.lora.split(ckpt.params)[1]
    assert_same_bytes(F.tree.paths(base), F.tree.paths(runtime.load(commits / commit).params))


def save_an_adapter(ckpt, folder):
    params = models.lora.attach(ckpt.params, models.lora.init(ckpt.config, 2))
    runtime.save_adapter(dataclasses.replace(ckpt, params=params), folder)


@pytest.mark.parametrize(("revision", "commit"), [(None, NEW), ("v1", OLD), (OLD, OLD)])
def test_offline_mode_loads_what_is_cached(cache, commits, caplog, revision, commit):
    for ref, cached in REFS.items():
        put_in_cache(cache, commits / cached, cached, ref)
    assert_is_commit(runtime.load("owner/name", revision=revision), commits, commit)
    assert not caplog.text


def test_offline_mode_loads_a_cached_adapter(cache, commits, tmp_path):
    save_an_adapter(runtime.load(commits / OLD), tmp_path / "adapter")
    put_in_cache(cache, tmp_path / "adapter", NEW, "main", name="owner--adapter")
    assert models.lora.split(runtime.load(commits / OLD, adapter="owner/adapter").params)[0]


def test_offline_mode_names_what_is_not_cached(cache, commits):
    (put_in_cache(cache, commits / NEW, NEW, "main") / "model.safetensors").unlink()
    with pytest.raises(F.InputError, match=r"lacks model\.safetensors of owner/name.*HF_HUB_OFFLINE"):
        runtime.load("owner/name")
    with pytest.raises(F.InputError, match=r"revision 'v1' of 'owner/name' is not in the cache.*HF_HUB_OFFLINE"):
        runtime.load("owner/name", revision="v1")


def test_the_cache_serves_when_the_hub_fails(online, cache, commits, caplog):
    put_in_cache(cache, commits / OLD, OLD, "main", name="owner--gone")
    assert_is_commit(runtime.load("owner/gone"), commits, OLD)
    assert "using the cached files of owner/gone" in caplog.text


def test_a_mirror_that_describes_a_commit_which_it_lacks_gives_the_one_that_it_has(online, commits, monkeypatch):
    serve = huggingface_hub.snapshot_download

    def stale(repository, revision=None, **patterns):
        return serve(repository, revision or "3" * 40, **patterns)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", stale)
    assert_is_commit(runtime.load("owner/name"), commits, NEW)


def test_an_export_of_a_revision(online, commits, tmp_path):
    main(["export", "--model", "owner/name", "--revision", "v1", "--out", "out"])
    assert_same_bytes(read_tensors(tmp_path / "out"), read_tensors(commits / OLD))
    card = (tmp_path / "out" / "README.md").read_text()
    assert "base_model: owner/name" in card and OLD in card


def test_an_adapter_keeps_the_commit_of_its_base(online, commits, tmp_path):
    save_an_adapter(runtime.load("owner/name", revision="v1"), "adapter")
    assert read_settings(tmp_path / "adapter", "adapter_config.json")["revision"] == OLD
    assert_is_commit(runtime.load(checkpoint.base_of("adapter"), adapter="adapter"), commits, OLD)
    assert_is_commit(runtime.load("owner/name", adapter="adapter", revision="main"), commits, NEW)


def test_a_runs_checkpoint_keeps_the_commit_of_its_base(online, commits, tmp_path):
    (tmp_path / "data.txt").write_text("The ferry leaves at dawn.\n" * 4)
    settings = {"data": "data.txt", "steps": 1, "seq_len": 16, "batch": 1, "lora_rank": 2, "out": "run"}
    runtime.train(runtime.Settings(model="owner/name", **settings))
    online.refs["main"] = OLD
    (step,) = (tmp_path / "run" / "checkpoints").glob("step-*")
    assert_is_commit(runtime.load(step), commits, NEW)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("runs/modle", None, r"the folder 'runs/modle' does not exist\. Did you mean runs/model\?.*does not have it"),
        ("rusn/model", None, r"Did you mean runs/model\?"),
        ("./runs/modle", None, r"does not exist\. Did you mean runs/model\? Give a model folder"),
        ("owner/name@v1", None, "give owner/name with --revision v1"),
        ("owner/name", "v9", "revision 'v9' of 'owner/name'.*does not have it"),
        ("owner/name", "", "must name a branch"),
        ("runs/model", "v1", "only a hub model has revisions"),
        ("tiny", "v1", "only a hub model has revisions"),
        ("~nobody-of-this-name/model", None, "there is no user"),
    ],
)
def test_a_mistyped_name(online, commits, name, revision, message):
    shutil.copytree(commits / OLD, "runs/model")
    with pytest.raises(F.InputError, match=message) as refusal:
        runtime.load(name, revision=revision)
    assert "403" not in str(refusal.value)


def test_only_what_is_needed_is_fetched(online, commits, tmp_path):
    online.files = tmp_path / "hub"
    files = shutil.copytree(commits / NEW, online.files / NEW)
    for name in ("onnx/config.json", "additional_chat_templates/tool_use.jinja"):
        (files / name).parent.mkdir()
        (files / name).write_text("{}")
    torch.save({}, files / "pytorch_model.bin")
    checkpoint.describe("owner/name")
    fetched = {name for name, _ in online.fetched}
    assert {"config.json", "additional_chat_templates/tool_use.jinja"} <= fetched
    assert not fetched & {"model.safetensors", "pytorch_model.bin", "onnx/config.json"}


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_bars_and_only_for_missing_weights(online, monkeypatch, caplog, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    allowed = not are_progress_bars_disabled()
    with caplog.at_level("INFO", "deltafold"):
        for _ in range(2):
            checkpoint.describe("owner/name", weights=True)
    assert [name for name, bars in online.fetched if bars] == ["model.safetensors"] * (allowed and terminal)
    assert caplog.text.count("downloading the weights of owner/name") == 1
    assert are_progress_bars_disabled() != allowed


def test_decisions_are_scored_at_the_pinned_revision(online, commits, tmp_path):
    (tmp_path / "case.jsonl").write_text('{"state": "dry", "questions": {"water": {"type": "noul"}}}')

    def yes(model, **options):
        return runtime.decide(runtime.Settings(model=model, data="case.jsonl", device="cpu", **options))[0]["noul"]

    assert yes("owner/name", revision="v1") == yes(commits / OLD) != yes(commits / NEW)


def test_no_download_asks_only_for_files_that_are_missing_from_the_repository(online):
    """From version 2, the hub's client would warn of each."""
    runtime.load("owner/name")
    assert online.fetched and online.unmatched == []
