"""`deltafold report`. The curves are read back from the drawing through its own axes."""

import json
import math
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from deltafold import runtime
from support.runs import logged, phrases, small_model, stop_after


def write_run(folder, rows):
    Path(folder).mkdir(parents=True)
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    Path(folder, "metrics.jsonl").write_text("".join(line + "\n" for line in lines))
    return folder


def page():
    return Path("report.html").read_text(encoding="utf-8")


def chart(title):
    (found,) = re.findall(rf'<svg class="chart"[^>]*aria-label="{title} by step">.*?</svg>', page(), re.DOTALL)
    return ElementTree.fromstring(found)


def stretches(title, path="path[@class='curve']", scale=float):
    """For each run that has a line, its unbroken stretches as [points, 2] of step and `scale(value)`."""
    drawing = chart(title)

    def axis(anchor, attribute, scale):
        ticks = [text for text in drawing.iter("text") if text.get("text-anchor") == anchor and text.text != "step"]
        numbers = [scale(float(tick.text.replace("k", "e3").replace("M", "e6"))) for tick in ticks]
        return np.poly1d(np.polyfit([float(tick.get(attribute)) for tick in ticks], numbers, 1))

    step_at, value_at = axis("middle", "x", float), axis("end", "y", scale)

    def points(text):
        x, y = np.array([pair.split(",") for pair in text.rstrip("Z").split()], float).T
        return np.column_stack([step_at(x), value_at(y)])

    return [[points(text) for text in line.get("d").split("M")[1:]] for line in drawing.findall(path)]


def test_the_curves_are_those_of_real_runs_one_of_them_resumed(deltafold, tmp_path):
    usual = {"model": small_model(tmp_path / "base"), "data": phrases(tmp_path / "texts.jsonl"), "seq_len": 40}
    usual |= {"steps": 4, "batch": 1, "device": "cpu", "lr": 3e-3}
    first = runtime.train(runtime.Settings(**usual, out="x/run", eval_split=2, eval_every=2))
    runtime.train(runtime.Settings(**usual, out="y/run", seed=7), on_step=stop_after(2))
    second = runtime.train(runtime.Settings(**usual, out="y/run", seed=7, resume=True))
    status, out, _ = deltafold("report", "x/run", "y/run/metrics.jsonl", "--json")
    assert (status, json.loads(out)) == (0, {"out": "report.html"})

    titles = {"Loss": "loss", "Learning rate": "lr", "Gradient norm": "grad_norm", "Tokens per second": "tokens_per_s"}
    for title, key in titles.items():
        expected = np.array([logged(run.out, "step", key) for run in (first, second)])
        drawn = np.concatenate(stretches(title))
        np.testing.assert_allclose(drawn[..., 0], expected[..., 0], atol=0.01)
        np.testing.assert_allclose(drawn[..., 1], expected[..., 1], atol=1e-3 * expected[..., 1].max())
    rows = logged(first.out)
    held_out = [(0, rows[0]["initial_eval_loss"]), (2, rows[1]["eval_loss"]), (4, rows[3]["eval_loss"])]
    np.testing.assert_allclose(stretches("Held-out loss"), [[held_out]], atol=2e-3)
    best_step, best = min(held_out, key=lambda point: point[1])
    assert f"{best:.4f} at step {best_step}" in page()
    assert "--seed</th><td>0</td><td>7</td>" in page() and "--seq-len" not in page()
    assert "</svg>x/run<" in page() and "</svg>y/run<" in page()


def test_gaps_damage_and_repeated_steps(deltafold):
    losses = [(1, 4), (2, 9), (2, 3), (3, None), (4, math.nan), (5, 2), (6, 1), (7, math.inf)]
    rows = [{"step": step, "loss": loss} for step, loss in losses]
    write_run("run", [rows[0], "[1]", *rows[1:], '{"step": 8, "lo'])
    status, _, messages = deltafold("report", "run", write_run("new", []))
    assert status == 0
    np.testing.assert_allclose(stretches("Loss"), [[[(1, 4), (2, 3)], [(5, 2), (6, 1)]]], atol=0.01)
    for note in "left out: 2 (first: line 2)", "loss is not a finite number: 3 (first: step 3)", "not finished a step":
        assert note in messages and note in page()
    assert page().count("No finite values were logged") == 4 and "<td>not finite</td>" in page()


def test_rewards_and_margins_are_drawn_only_for_runs_that_log_them(deltafold):
    write_run("run", [{"step": 1, "reward": 0.25}, {"step": 2, "reward": 0.75}])
    assert deltafold("report", "run")[0] == 0
    np.testing.assert_allclose(stretches("Reward"), [[[(1, 0.25), (2, 0.75)]]], atol=0.01)
    assert "Preference margin" not in page()


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(deltafold):
    write_run("run", [{"step": step, "grad_norm": 1e4 if step == 12_345 else 0.1} for step in range(1, 30_001)])
    assert deltafold("report", "run")[0] == 0
    assert len(page()) < 30_000 and "logarithmic scale" in page() and "the band is their range" in page()
    ((band,),) = stretches("Gradient norm", "path[@opacity]", math.log10)
    step, exponent = band[band[:, 1].argmax()]
    assert step == pytest.approx(12_345, abs=100) and exponent == pytest.approx(4, abs=0.01)


def test_any_values_stay_inside_the_plot(deltafold):
    values = [0, 1, 1 + 1e-15, -3, 1e-7, 5e-324, 1e99, -1e99, 1e308, 10**400, None, "x", True, [1], 0.003000000026]
    rng = random.Random(0)
    for number in range(25):
        pool = rng.sample(values, rng.randint(1, 3))
        steps = rng.sample([0, 1, 2, 1000, 10**15], rng.randint(1, 4))
        rows = [{"step": step, "loss": rng.choice(pool), "lr": rng.choice(pool)} for step in steps]
        assert deltafold("report", write_run(str(number), rows))[0] == 0
        places = re.findall(r'<circle cx="([^"]*)" cy="([^"]*)"', page())
        finite = [row[key] for row in rows for key in ("loss", "lr") if type(row[key]) in (int, float)]
        assert len(places) == sum(abs(value) < 1e100 for value in finite)
        assert all(62 <= float(x) <= 540 and 9 <= float(y) <= 251 for x, y in places)


def test_names_stay_text_and_nothing_is_fetched(deltafold):
    write_run('<img src=x onerror="f()">{{ 7 * 7 }}\x1b', [{"step": 1, "loss": 1}])
    assert deltafold("report", next(Path().glob("<*")))[0] == 0
    assert "&lt;img src=x onerror=&#34;f()&#34;&gt;{{ 7 * 7 }}\\x1b" in page()
    assert not re.search(r"<img|<script|<link|href=|url\(|\x1b", page())


def test_mistakes_are_refused_and_no_other_file_is_replaced(deltafold):
    write_run("run", [{"step": 1, "loss": 1}])
    Path("notes.html").write_text("mine")
    for args, message in [
        (["nowhere"], "there is no nowhere"),
        (["~nouser/x"], "there is no user"),
        (["."], "there is no metrics.jsonl"),
        (["notes.html"], "holds no metrics"),
        (["run", "./run/metrics.jsonl"], "given twice"),
        (["run", "--out", "notes.html"], "is not a report"),
        (["run", "--out", "run"], "is not a report"),
        (["run", "--out", "notes.html/page.html"], "not a folder"),
    ]:
        status, _, messages = deltafold("report", *args)
        assert status == 2 and message in messages
    assert Path("notes.html").read_text() == "mine" and not Path("report.html").exists()
