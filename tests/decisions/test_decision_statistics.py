import math
from html.parser import HTMLParser

import numpy as np
import pytest

from deltafold.runtime.decisions.comparison import comparison, verdict
from deltafold.runtime.decisions.report import render_report
from deltafold.runtime.decisions.statistics import Scores, bootstrap, mcnemar, reliability
from support.decision_cases import BANK, KILN, PLOT, case, questions_of


def logits_for(*rows):
    """Scores with these probabilities. The unused letters score highest, so that reading one shows."""
    return np.array([[*np.log(row), *[50.0] * (26 - len(row))] for row in rows])


@pytest.mark.parametrize(
    ("b", "c", "p"), [(3, 12, 0.03515625), (12, 3, 0.03515625), (0, 5, 0.0625), (0, 0, 1), (4, 4, 1)]
)
def test_mcnemar_check_values(b, c, p):
    assert mcnemar(b, c) == p


def test_mcnemar_on_large_counts_nears_the_normal_tail():
    assert mcnemar(5000, 5200) == pytest.approx(math.erfc(199 / math.sqrt(2 * 10200)), rel=1e-3)


def test_reliability_bins_are_closed_above():
    bins = reliability(np.array([0.3, 0.30001, 0.4, 1.0]), np.array([True, True, False, True]))
    assert [(b["up_to"], b["questions"], b["accuracy"]) for b in bins] == [(0.3, 1, 1), (0.4, 2, 0.5), (1, 1, 1)]


def test_bootstrap_matches_the_standard_error_and_draws_whole_cases():
    values = np.random.default_rng(0).normal(1, 2, (200, 1))
    interval = bootstrap(values, list(map(str, range(200))))
    assert interval[0] == pytest.approx(values.mean() + np.array([-1.96, 1.96]) * values.std() / 200**0.5, abs=0.03)
    repeated = bootstrap(values.repeat(5, 0), [str(n // 5) for n in range(1000)])
    assert repeated == pytest.approx(interval)


def test_every_figure_of_a_small_comparison():
    questions = questions_of(KILN, PLOT, BANK)  # gold: 0, 0, 1, 1
    base = logits_for([0.55, 0.25, 0.2], [0.25, 0.75], [0.1, 0.75, 0.15], [0.5, 0.5])
    adapter = logits_for([0.85, 0.1, 0.05], [0.85, 0.15], [0.65, 0.25, 0.1], [0.05, 0.95])
    metrics, predictions = comparison(questions, base, adapter)
    result = metrics["results"]["base"]
    assert (result["correct"], result["total"], result["accuracy"]) == (2, 4, 0.5)  # a tie goes to the first option
    assert result["nll"] == pytest.approx(-math.log(0.55 * 0.25 * 0.75 * 0.5) / 4)
    assert result["brier"] == pytest.approx((0.305 + 1.125 + 0.095 + 0.5) / 4)
    assert result["ece"] == pytest.approx((0.45 + 2 * 0.25 + 0.5) / 4)
    soft = -math.log(0.55 * 0.25**0.9 * 0.75**0.1 * 0.1**0.25 * 0.75**0.75 * 0.5) / 4
    assert result["mean_soft_ce"] == pytest.approx(soft)
    assert result["kl"] == pytest.approx(soft + math.log(0.9**0.9 * 0.1**0.1 * 0.25**0.25 * 0.75**0.75 * 0.5) / 4)
    assert result["total_variation"] == pytest.approx((0.45 + 0.65 + 0.15 + 0) / 4)
    assert result["letter_counts"] == {"A": 2, "B": 2, "C": 0}
    assert metrics["table"] == {"both_right": 1, "only_base": 1, "only_adapter": 2, "both_wrong": 0}
    assert metrics["accuracy_gain_percentage_points"] == 25
    assert metrics["chance"] == pytest.approx({"accuracy": 5 / 12, "nll": math.log(6) / 2, "brier": 7 / 12})
    assert metrics["mcnemar"] == {"p_value": 1, "questions_independent": False}
    assert metrics["probability_shift"] == pytest.approx({"mean": (0.3 + 0.6 + 0.55 + 0.45) / 4, "max": 0.6})
    assert (metrics["agreement"], metrics["cases"]) == (0.25, 3)
    assert [(entry["row"], entry["question_id"]) for entry in metrics["regressions"]] == [(2, "stress")]
    assert {kind: part["accuracy_gain_percentage_points"] for kind, part in metrics["by_type"].items()} == {
        "choice": 50, "noul": 100, "score": -100,
    }  # fmt: skip
    assert predictions[3]["gold"] == 1
    assert predictions[3]["adapter"]["probabilities_t1"] == pytest.approx([0.05, 0.95] + [0] * 24)


def test_nll_stays_finite_where_the_probability_underflows():
    assert Scores(np.array([[0.0, 2000.0] + [0] * 24]), questions_of(case(gold="x"))).nll[0] == 2000


@pytest.mark.parametrize(("count", "gold", "words"), [(3, "y", "no clear"), (8, "y", "more"), (8, "x", "less")])
def test_the_verdict_needs_enough_cases(count, gold, words):
    questions = questions_of(*(case(str(n), gold=gold) for n in range(count)))
    metrics, _ = comparison(questions, logits_for(*[[0.9, 0.1]] * count), logits_for(*[[0.1, 0.9]] * count))
    assert words in verdict(metrics)


def test_the_report_stands_alone_and_keeps_text_as_text():
    markup = '</td><script src="x">&amp; {{ 7 * 7 }}'
    questions = questions_of(case(f"1{markup}", instructions=f"2{markup}", criteria=[f"3{markup}", "y"], gold="y"))
    metrics, predictions = comparison(questions, logits_for([0.1, 0.9]), logits_for([0.9, 0.1]))
    metrics |= {
        "arguments": {"data": [f"4{markup}"]},
        "data_sha256": "",
        "adapter_sha256": "",
        "overlap": {"checked": False},
    }
    tags, attributes, texts = [], [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.extend(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed(render_report(metrics, predictions, questions))
    assert {f"{n}{markup}" for n in range(1, 5)} <= set(texts)
    assert tags.count("polyline") == 2
    assert not {"script", "link", "img", "src", "href"} & {*tags, *attributes}
