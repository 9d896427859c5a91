"""Models by their ModelScope names, through ModelScope's real client and a server on this host."""

import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.checkpoint import base_of, describe
from support.model_folders import assert_same_bytes

NAME = "modelscope:owner/name"


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    root = tmp_path_factory.mktemp("revisions")
    config = models.preset("tiny", layers=1, hidden_size=16, mlp_size=16, mtp_heads=0)
    for seed, name in enumerate(("master", "v1")):
        runtime.save(runtime.Checkpoint(config, models.init(config, seed), runtime.Tokenizer.byte_level()), root / name)
        (root / name / "pytorch_model.bin").write_bytes(b"never needed")
    return root


@pytest.fixture
def hub(revisions, tmp_path, monkeypatch):
    from modelscope_hub import set_default_config  # a host that runs only the device tests need not have it

    state = SimpleNamespace(fetched=[], refuses=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlparse(self.path)
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            folder = revisions / query.get("Revision", "master")
            if state.refuses or not url.path.startswith("/api/v1/models/owner/name/") or not folder.is_dir():
                return self.answer(404, json.dumps({"Code": 404, "Message": "not found"}).encode())
            if url.path.endswith("/repo/files"):
                files = [self.entry(path) for path in folder.iterdir()]
                return self.answer(200, json.dumps({"Code": 200, "Data": {"Files": files}}).encode())
            state.fetched.append(query["FilePath"])
            return self.answer(200, (folder / query["FilePath"]).read_bytes())

        def entry(self, path):
            data = path.read_bytes()
            return {"Path": path.name, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    def on_this_host(host, *args, real=socket.getaddrinfo, **keywords):
        assert host == "127.0.0.1", f"the client asked for {host}"
        return real(host, *args, **keywords)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(socket, "getaddrinfo", on_this_host)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # or the client asks which cloud it runs in
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "home"))
        set_default_config(None)  # it holds the variables as it first read them
        yield state
        server.shutdown()


def assert_is(ckpt, folder):
    assert_same_bytes(F.tree.paths(models.lora.split(ckpt.params)[1]), F.tree.paths(runtime.load(folder).params))


def test_weights_are_fetched_only_when_they_are_needed(hub, revisions):
    assert describe(NAME).config.hidden_size == 16
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched
    assert_is(runtime.load(NAME), revisions / "master")
    assert "pytorch_model.bin" not in hub.fetched


def test_a_run_and_its_adapter_keep_the_revision(hub, revisions, tmp_path):
    (tmp_path / "data.txt").write_text("The ferry leaves at dawn.\n" * 4)
    settings = {"data": "data.txt", "steps": 1, "seq_len": 16, "batch": 1, "lora_rank": 2, "out": "run"}
    result = runtime.train(runtime.Settings(model=NAME, revision="v1", **settings))
    assert base_of(result.folder) == NAME
    assert_is(runtime.load(NAME, adapter=result.folder), revisions / "v1")
    assert_is(runtime.load("run/checkpoints/step-1"), revisions / "v1")


def test_the_cache_serves_when_the_hub_does_not(hub, revisions, caplog):
    runtime.load(NAME)
    describe(NAME, revision="v1")
    hub.refuses = True
    assert_is(runtime.load(NAME), revisions / "master")
    assert "using cached files" in caplog.text
    with pytest.raises(F.InputError, match="ModelScope did not give 'owner/name' at 'v1'"):
        runtime.load(NAME, revision="v1")  # whose weights were never fetched


def test_an_unknown_model_and_a_missing_client_are_named(hub, monkeypatch):
    with pytest.raises(F.InputError, match="ModelScope did not give 'owner/other'"):
        runtime.load("modelscope:owner/other")
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(F.InputError, match=r"deltafold\[modelscope\]"):
        runtime.load(NAME)
