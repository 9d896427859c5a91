"""Seeded fuzzing: any mesh and any YAML file of options is understood, or refused in one message."""

import math
from pathlib import Path

import typer

from deltafold.functional.core.errors import InputError
from deltafold.parallel.comm.layout import Layout
from deltafold.runtime import cli
from deltafold.runtime.training import trainer
from support.damage import damaged


def test_any_mesh_fills_its_ranks_or_is_refused():
    outcomes = set()
    for text in damaged("dp=2,fsdp=2,sp=2,ep=4", ["", "²", "٢", "tp", "tp=1,", "1e1", *"\0\n =,;-+._01248"]):
        try:
            layout = Layout.parse(text, ranks=8)
        except InputError as error:
            assert "mesh" in str(error)
            outcomes.add("refused")
        else:
            assert math.prod([layout.dp, layout.fsdp, layout.sp, layout.tp]) == 8 and 8 % layout.ep == 0
            assert Layout.parse(str(layout)) == layout
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_any_yaml_gives_settings_or_one_message(deltafold, monkeypatch):
    def stop(settings):
        raise typer.Exit

    application, statuses = cli.application(), set()
    command = typer.main.get_command(application)  # built once, which is most of a call's time
    monkeypatch.setattr(cli, "application", lambda: application)
    monkeypatch.setattr(typer.main, "get_command", lambda _: command)
    monkeypatch.setattr(trainer, "train", stop)
    clean = "lr: 1e-4\nsteps: 20\ndata: [a.txt, 'b']\nremat: true\nlora-targets:\n  - q_proj\nout: \"run\"\n"
    splinters = [
        "",
        "9" * 5000,
        "&a ",
        "*a",
        "!!int ",
        "? ",
        "---\n",
        "nan",
        "\\U9999",
        "\\0",
        *"\0\t\n :-#'\"[]{},~|²",
    ]
    for text in damaged(clean, splinters):
        Path("run.yaml").write_text(text, encoding="utf-8")
        status, out, error = deltafold("train", "run.yaml")
        assert (status, out, error[:7]) in [(0, "", ""), (2, "", "error: ")]
        statuses.add(status)
    assert statuses == {0, 2}
