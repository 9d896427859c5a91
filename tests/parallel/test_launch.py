"""Starting ranks, with --nproc and with torchrun, and what happens when one fails."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from deltafold import functional as F
from deltafold import models, parallel, runtime
from deltafold.runtime.cli import main
from deltafold.runtime.system import launch
from support.ranks import run_on

LOOP = Path(__file__).parents[2] / "examples/sharded_loop.py"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    return tmp_path / "text.txt"


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def fail_while_the_others_wait(folder, error):
    with parallel.mesh(None, "cpu") as mesh:
        (folder / f"{os.getpid()}.pid").touch()
        mesh.barrier()
        if mesh.rank == 1:
            raise error
        if mesh.rank == 2:
            time.sleep(3600)  # as a rank does that waits for its device
        mesh.barrier()


def test_one_ranks_error_ends_them_all(tmp_path):
    with pytest.raises(ZeroDivisionError, match="only here") as caught:
        run_on(3, fail_while_the_others_wait, tmp_path, ZeroDivisionError("only here"))
    assert re.search("on rank 1:.*fail_while_the_others_wait", str(caught.value.__cause__), re.DOTALL)
    assert [is_running(int(path.stem)) for path in tmp_path.glob("*.pid")] == [False] * 3


def train_and_die_while_saving(settings):
    from deltafold.runtime.checkpoint.torch_checkpointer import _ShardSaver

    def on_step(metrics):
        if metrics["step"] == 2 and os.environ["RANK"] == "1":
            _ShardSaver.lookup_object = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    runtime.train(settings, on_step=on_step)


def test_a_rank_killed_during_a_save_leaves_the_last_checkpoint_whole(tmp_path, data):
    settings = partial(
        runtime.Settings, data=data, seq_len=16, steps=3, save_every=1, out=tmp_path / "run", device="cpu"
    )
    with pytest.raises(launch.RankFailed, match="rank 1 was killed by SIGKILL"):
        run_on(2, train_and_die_while_saving, settings())
    assert [path.name for path in tmp_path.glob("run/checkpoints/step-*")] == ["step-1"]
    steps = []
    runtime.train(settings(batch=2, resume=True), on_step=lambda metrics: steps.append(metrics["step"]))
    assert steps == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mesh tp=2", "needs 2 ranks. Add --nproc 2"),
        ("--nproc 2 --mesh fsdp=4", "needs 4 ranks"),
        ("--nproc 2 --mesh ep=2", "has none"),
        ("--nproc 3 --mesh sp=3", "can be one of [1, 2, 4]"),
        ("--nproc 2 --interleave", "Add --accumulate 2"),
    ],
)
def test_a_wrong_mesh_is_refused_before_any_rank_starts(options, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(launch, "spawn", lambda *_: pytest.fail("ranks were started"))
    with pytest.raises(SystemExit) as stop:
        main(["train", "--device", "cpu", "--out", str(tmp_path / "run"), *options.split()])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_function_that_cannot_be_sent_is_refused():
    with pytest.raises(F.InputError, match="cannot send this to other processes"):
        runtime.spawn(2, print, (number for number in range(3)))


def test_sigterm_to_the_command_saves_on_all_ranks(tmp_path, data):
    out, options = tmp_path / "run", ["--data", data, "--seq-len", "16", "--steps", "100000", "--device", "cpu"]
    command = [sys.executable, "-m", "deltafold", "train", *options, "--nproc", "2", "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = "".join(iter(lambda: "" if "loss" in (line := process.stderr.readline()) else line, ""))
            process.terminate()
            log += process.communicate(timeout=300)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM, log
    assert log.count("stopped after step") == 1 and "Traceback" not in log
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert runtime.load_state(out / "checkpoints" / f"step-{last}")["progress"]["step"] == last


def test_the_hand_written_loop_on_two_torchrun_nodes(tmp_path, data):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    script = [LOOP, "--model", "tiny-moe", "--data", data, "--rows", "4", "--length", "16", "--out", tmp_path / "state"]
    script += ["--device", "cpu", "--mesh", "fsdp=2,ep=2", "--steps", "2"]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
    }
    with ExitStack() as stack:
        nodes = []
        for node in "01":
            command = [*torchrun, "--master-port", str(port), "--node-rank", node, *script]
            nodes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)))
            stack.callback(nodes[-1].terminate)
        printed = b"".join(node.communicate(timeout=600)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]

    config, expected = models.preset("tiny-moe"), []
    optimizer, params = F.chain(F.clip_by_global_norm(1.0), F.adamw(3e-3)), models.init(config)
    state, batches = optimizer.init(params), runtime.batches(data, runtime.Tokenizer.byte_level(), rows=4, length=16)
    for _, batch in zip(range(2), batches, strict=False):
        (loss, _), grads = F.value_and_grad(partial(models.loss, config), has_aux=True)(params, batch)
        params, state, stats = F.step(optimizer, params, grads, state)
        expected += [float(loss), float(stats["grad_norm"])]
    assert [float(number) for number in re.findall(rb"\d+\.\d+", printed)] == pytest.approx(expected, rel=2e-5)
    saved = runtime.load_state(tmp_path / "state")["params"]
    moved = F.global_norm(F.tree.map(lambda a, b: a - b, params, models.init(config)))
    assert F.global_norm(F.tree.map(lambda a, b: a - b, params, saved)) < 1e-3 * moved


def test_a_scripts_definitions_reach_its_ranks_from_anywhere(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "from deltafold import runtime\n"
        "class Shared: pass\n"
        "if __name__ == '__main__':\n"
        "    def guarded(kind, add):\n"
        "        return kind is sys.modules['__main__'].Shared, add(1)\n"
        "    print(runtime.spawn(1, guarded, Shared, lambda number: number + 1))\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=300)
    assert done.stdout == "(True, 2)\n", done.stderr
