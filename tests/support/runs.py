"""Very small models and runs, and what they leave behind."""

import dataclasses
import json
import random
from contextlib import contextmanager

import torch

from deltafold import functional as F
from deltafold import models, runtime
from deltafold.runtime.cli import main

WORDS = ("fold", "delta", "gate", "state", "chunk", "norm", "head", "route", "draft", "scan")
SIZES = {"hidden_size": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "delta_key_heads": 1, "delta_value_heads": 2}


def small_model(folder, preset="tiny", dtype=None, **changes):
    """A folder with one GatedDeltaNet block, one attention block and the byte-level tokenizer."""
    widths = {"mlp_size": 32} if preset == "tiny" else {"experts": 4, "expert_size": 16, "shared_expert_size": 16}
    config = models.preset(preset, **SIZES, **widths, **changes)
    config = dataclasses.replace(config, blocks=config.blocks[-2:])
    runtime.save(runtime.Checkpoint(config, models.init(config, seed=5), runtime.Tokenizer.byte_level()), folder, dtype)
    return folder


def phrases(path, count=20, seed=0):
    """Short texts of very different lengths."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    path.write_text("".join(json.dumps({"text": words(5)}) + "\n" for _ in range(count)))
    return path


def logged(out, *names):
    """The lines of metrics.jsonl; or with names, those columns."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [tuple(row[name] for name in names) if len(names) > 1 else row[names[0]] for row in rows] if names else rows


def leaves(source, **options):
    return F.tree.paths(runtime.load(source, **options).params)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def stop_after(step):
    return lambda metrics: metrics["step"] == step


def command(capsys, *args):
    """The exit status, standard output and standard error of a command line."""
    status = 0
    try:
        main([str(arg) for arg in args])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


@contextmanager
def refusing_to_wait(device):
    """On CUDA, whatever makes the host wait for the device raises an error."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
