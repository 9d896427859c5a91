"""From letter scores to answers: a folder's decision_config.json, with its temperatures and letter bias."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...functional.core.errors import InputError
from ..system.files import check_version, json_text, read_json
from ..text import Tokenizer
from .prompt import letter_ids
from .questions import LETTERS, MAX_OPTIONS, Question, shown
from .statistics import log_probabilities

logger = logging.getLogger("deltafold")

FILE = "decision_config.json"
VERSION = 1  # of the `deltafold` block, which calibration adds

_FIRST_RELEASE = "StartLux-Decision-v1"
_PLAIN = "deltafold"  # the format of a file that calibration made for a model that had none


@dataclass(frozen=True)
class Readout:
    """`softmax((scores + bias) / temperature)` over a question's options, where `letters` are the scores' tokens."""

    letters: list[int]
    bias: list[float] = field(default_factory=lambda: [0.0] * len(LETTERS))
    temperatures: dict[str, float] = field(default_factory=dict)  # by type; a missing one is 1
    settings: dict[str, Any] = field(default_factory=lambda: {"format": _PLAIN})  # the whole file

    @classmethod
    def of(cls, tokenizer: Tokenizer, bidirectional: bool, path: Path | None = None) -> "Readout":
        """A model's read-out, from its decision_config.json if it has one."""
        if path is None:
            return cls(letter_ids(tokenizer))
        settings = read_json(path)
        if "deltafold" in settings:
            check_version(settings["deltafold"], path, VERSION)
        published = settings.get("format") != _PLAIN
        letters = letter_ids(tokenizer, needs_empty_thought=published)
        if settings.get("letter_token_ids") != letters:
            raise InputError(
                f"{path}: letter_token_ids is {shown(settings.get('letter_token_ids'))}, but the tokenizer gives "
                f"{letters} for A to Z. Use the tokenizer and the file of the same model"
            )
        attention = "bidirectional" if bidirectional else "causal"
        if settings.get("prompt_attention") not in (None, attention):
            raise InputError(
                f"{path}: prompt_attention is {shown(settings['prompt_attention'])}, but the model's config.json "
                f"means {attention!r} (jev_prompt_attention). Use both files of the same model"
            )
        first_release = settings.get("format") == _FIRST_RELEASE and "auto_think" not in settings
        if published and not bidirectional and not first_release:
            logger.warning("This is an AutoThink model. Its second pass is not offered: answers are its first pass.")
        return cls(letters, _bias(settings, path), _temperatures(settings, path), settings)

    def probabilities(self, logits: np.ndarray, questions: Sequence[Question]) -> np.ndarray:
        """[n, 26] -> [n, 26], with 0 beyond each question's options."""
        temperatures = np.array([self.temperatures.get(question.type, 1.0) for question in questions])
        return np.exp(log_probabilities((logits + np.array(self.bias)) / temperatures[:, None], questions))

    def refitted(self, temperatures: dict[str, float], data_sha256: str, runs: int) -> str:
        """The text of a decision_config.json with temperatures fitted after `runs` training runs, and all else kept."""
        note = {
            "version": VERSION,
            "runs": runs,
            "data_sha256": data_sha256,
            "previous_temperatures": self.temperatures,
        }
        changes = {"letter_token_ids": self.letters, "temperature_by_type": temperatures, "deltafold": note}
        return json_text({**self.settings, **changes})


def _is_within(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _bias(settings: dict[str, Any], path: Path) -> list[float]:
    bias = [0.0] * len(LETTERS) if settings.get("letter_bias") is None else settings["letter_bias"]
    if not (isinstance(bias, list) and len(bias) == len(LETTERS) and all(_is_within(b, -1e9, 1e9) for b in bias)):
        raise InputError(f"{path}: letter_bias must be 26 finite numbers, one a letter, not {shown(bias)}")
    return bias


def _temperatures(settings: dict[str, Any], path: Path) -> dict[str, float]:
    by_type = {} if settings.get("temperature_by_type") is None else settings["temperature_by_type"]
    if not isinstance(by_type, dict) or not all(
        kind in MAX_OPTIONS and _is_within(value, 1e-9, 1e9) for kind, value in by_type.items()
    ):
        raise InputError(
            f"{path}: temperature_by_type must give choice, noul or score a positive number, not {shown(by_type)}"
        )
    return by_type


def answer(question: Question, probabilities: np.ndarray) -> dict[str, Any]:
    """The likeliest option, how clearly it leads, and for yes/no or a score the number that the question asks for."""
    count = len(question.options)
    p = probabilities[:count]
    levels = np.arange(count)
    best = int(p.argmax())
    if question.type == "score":
        confidence = 1 - (p * abs(levels - best)).sum() / abs(levels - (count - 1) / 2).mean()
    else:
        confidence = (count * p[best] - 1) / (count - 1)
    values = {"choice": question.options[best].id, "noul": float(p[0]), "score": float(p @ levels)}
    return {
        "case_id": question.case.id,
        "question_id": question.key,
        "source": question.case.where,
        "type": question.type,
        "answer": question.options[best].id,
        question.type: values[question.type],
        "confidence": max(0.0, float(confidence)),
        "probabilities": {option.id: float(share) for option, share in zip(question.options, p, strict=True)},
    }
