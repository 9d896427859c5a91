import json
import math
from pathlib import Path

import numpy as np
import pytest

from deltafold.functional import InputError
from deltafold.runtime import Tokenizer
from deltafold.runtime.decisions.calibration import fit
from deltafold.runtime.decisions.overlap import TrainingCases
from deltafold.runtime.decisions.readout import Readout, answer
from support.decision_cases import KILN, PLOT, case, questions_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENIZER = Tokenizer.byte_level()
LETTER_IDS = list(range(65, 91))


@pytest.fixture
def readout(tmp_path):
    def read(bidirectional=False, **changes):
        settings = {"format": "StartLux-Decision-v1", "letter_token_ids": LETTER_IDS, **changes}
        (tmp_path / "decision_config.json").write_text(json.dumps(settings))
        return Readout.of(TOKENIZER, bidirectional, tmp_path / "decision_config.json")

    return read


def test_bias_comes_before_each_types_temperature(readout):
    served = readout(temperature_by_type={"noul": 2}, letter_bias=[0, 1] + [0] * 24)
    probabilities = served.probabilities(np.array([[4.0, 1.0, 0.0] + [9.0] * 23] * 2), questions_of(PLOT))
    assert probabilities[0] == pytest.approx([1 / (1 + math.exp(-1)), 1 / (1 + math.exp(1))] + [0] * 24)
    assert probabilities[1, :3] == pytest.approx(np.exp([4, 2, 0]) / np.exp([4, 2, 0]).sum())


def test_answers_by_type():
    desk, water, stress = questions_of(KILN, PLOT)
    choice, score = (answer(question, np.array([0.1, 0.2, 0.7, 0])) for question in (desk, stress))
    assert (choice["answer"], choice["confidence"]) == ("gift_cards", pytest.approx(0.55))
    assert choice["probabilities"] == {"repairs": 0.1, "bookings": 0.2, "gift_cards": 0.7}
    assert (score["answer"], score["score"], score["confidence"]) == ("2", pytest.approx(1.6), pytest.approx(0.4))
    assert answer(stress, np.array([0.5, 0.01, 0.49]))["confidence"] == 0
    assert [answer(water, np.array([0.2, 0.8]))[name] for name in ("answer", "noul")] == ["false", 0.2]


@pytest.mark.parametrize(
    "changes",
    [
        {"letter_token_ids": list(range(26))},
        {"letter_token_ids": None},
        {"temperature_by_type": {"choice": 0}},
        {"temperature_by_type": {"choice": math.nan}},
        {"temperature_by_type": {"choise": 1}},
        {"temperature_by_type": [1]},
        {"letter_bias": [0] * 25},
        {"letter_bias": [10**400] * 26},
        {"prompt_attention": "bidirectional"},
    ],
)
def test_a_bad_setting_is_refused_by_name(readout, changes):
    with pytest.raises(InputError, match=rf"decision_config\.json: {next(iter(changes))}"):
        readout(**changes)


@pytest.mark.parametrize(
    ("bidirectional", "changes", "said"),
    [
        (False, {}, False),
        (False, {"auto_think": {}}, True),
        (False, {"format": "x"}, True),
        (True, {"format": "x"}, False),
    ],
)
def test_autothink_folders_are_told_of_the_missing_pass(readout, caplog, bidirectional, changes, said):
    readout(bidirectional, **changes)
    assert ("second pass is not offered" in caplog.text) == said


def test_calibration_recovers_temperatures_and_pools_rare_types(readout):
    def sample(count, temperature, **question):
        scores = np.random.default_rng(count).normal(0, 2, (count, 26))
        first = 1 / (1 + np.exp((scores[:, 1] + 1 - scores[:, 0]) / temperature))
        ids = ["0", "1"] if question else ["x", "y"]
        return scores, questions_of(*(case(target=dict(zip(ids, [p, 1 - p], strict=True)), **question) for p in first))

    (choices, many), (scores, few) = sample(200, 2.0), sample(199, 0.5, type="score")
    before = readout(letter_bias=[0, 1] + [0] * 24, release_date="kept")
    fitted = fit(before, np.concatenate([choices, scores]), many + few)
    temperatures = fitted["temperature_by_type"]
    assert temperatures["choice"] == pytest.approx(2, rel=0.003)
    assert 0.8 < temperatures["score"] == temperatures["noul"] < 1.6
    assert fitted["after_loss"] < fitted["before_loss"]
    after = readout(**json.loads(before.refitted(temperatures, "", 1)))
    assert (after.temperatures, after.bias, after.settings["release_date"]) == (temperatures, before.bias, "kept")


def test_stored_files_of_version_1_open_and_newer_ones_are_refused(tmp_path, caplog):
    config, cases = (FIXTURES / f"{name}-v1.json" for name in ("decision_config", "training_cases"))
    assert Readout.of(TOKENIZER, False, config).temperatures == {"choice": 1.5, "noul": 0.5, "score": 2.0}
    assert not caplog.text
    with pytest.raises(InputError, match="also a training case"):
        TrainingCases.read(cases).check(questions_of(KILN))
    for path, read in (config, lambda path: Readout.of(TOKENIZER, False, path)), (cases, TrainingCases.read):
        (tmp_path / "newer.json").write_text(path.read_text().replace('"version": 1', '"version": 2'))
        with pytest.raises(InputError, match="version 2"):
            read(tmp_path / "newer.json")
