"""Decision records: each case's evidence, questions and labels, checked and flattened to one `Question` a row."""

import hashlib
import json
import logging
import math
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from ...functional.core.errors import InputError
from ..data.files import Paths, named_format
from ..data.records import read_records
from ..media.sources import checksum, located
from ..text.attachments import IMAGE, Attachment, media_columns

logger = logging.getLogger("deltafold")

LETTERS = ascii_uppercase
MAX_OPTIONS = {"choice": len(LETTERS), "noul": 2, "score": 10}  # by type of question
MAX_ID = 200  # characters
MAX_QUESTIONS = 1000  # a case

_DEFAULT_YES_NO = "Which answer fits the evidence?"
_YES_NO = {"true": "true", "yes": "true", "false": "false", "no": "false"}
_MEDIA_TYPES = ("image", "image_url", "video", "video_url")
_MEDIA_KEYS = (*_MEDIA_TYPES, "images", "videos")
_CASE_FIELDS = ("state", "questions", "targets", "gold", "images", "videos")
_QUESTION_FIELDS = ("type", "instructions", "question", "criteria", "options")
_NOT_A_RECORD = (
    "a decision record is a JSON object with 'state' and 'questions'. "
    "To make such records from a table of text and labels, use `deltafold records`"
)


class Option(NamedTuple):
    id: str
    description: str = ""


@dataclass(frozen=True)
class Case:
    """The evidence that one or more questions ask about."""

    state: Any
    id: str  # a hash of the state and the questions
    state_id: str  # a hash of the state alone
    where: str  # file and line
    images: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class Question:
    case: Case
    key: str
    type: str  # choice, noul (yes or no) or score
    instructions: str
    options: tuple[Option, ...]
    target: tuple[float, ...] | None = None  # a probability for each option
    gold: int | None = None  # the right option's index

    @property
    def where(self) -> str:
        return f"{self.case.where}, question {shown(self.key)}"


def read_questions(paths: Paths, *, allow_repeats: bool = False) -> list[Question]:
    """Every question of these files, in order. A fault raises with its file, line and question."""
    return list(stream_questions(paths, allow_repeats=allow_repeats))


def stream_questions(paths: Paths, *, allow_repeats: bool = False) -> Iterator[Question]:
    """`read_questions`, one at a time."""
    seen: dict[str, str] = {}
    notes: dict[str, str] = {}
    for record in read_records(paths):
        if named_format(record.path) in ("csv", "tsv", "parquet"):  # Parquet would give each case all cases' options
            raise InputError(f"{record.where}: {_NOT_A_RECORD}")
        questions = parse_case(record.value, record.where, notes, record.path.parent)
        case = questions[0].case
        if case.id in seen:
            raise InputError(
                f"{case.where}: this case repeats {seen[case.id]}. Keep one; its targets can count both labels"
            )
        if not allow_repeats:
            seen[case.id] = case.where
        yield from questions
    for note, where in list(notes.items())[:20]:
        logger.warning("%s (first: %s).", note, where)


def supervised(questions: Sequence[Question]) -> list[Question]:
    """The questions that have a target. The others are counted in a warning."""
    kept = [question for question in questions if question.target is not None]
    left_out = [question for question in questions if question.target is None]
    if not kept:
        raise InputError(f"{left_out[0].where}: neither this question nor any other has 'targets' or 'gold'. Add them")
    if left_out:
        logger.warning(
            "Skipped for having no target and no gold: %d of %d questions (first: %s).",
            *(len(left_out), len(questions), left_out[0].where),
        )
    return kept


def encoders_for(questions: Sequence[Question]) -> list[str]:
    return ["vision"] if any(question.case.images for question in questions) else []


def require_gold(questions: Sequence[Question]) -> None:
    for question in questions:
        if question.gold is None:
            example = json.dumps({"gold": {question.key: question.options[0].id}})
            raise InputError(
                f"{question.where}: there is no gold label, and none is guessed from targets. Add one, like {example}"
            )


def parse_case(fields: Any, where: str, notes: dict[str, str], folder: Path = Path()) -> list[Question]:
    """One record's questions. What deserves a warning goes into `notes`, with the place where it was first seen."""
    try:
        case = _with_images(_case(fields, where), fields.get("images"), folder, notes)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    for name in fields:
        if name not in _CASE_FIELDS:
            notes.setdefault(f"The field {shown(name)} is not used", case.where)
    targets, golds = (fields.get(name) or {} for name in ("targets", "gold"))
    questions = []
    for key, definition in fields["questions"].items():
        try:
            question = _question(case, key, definition, notes)
            questions.append(_labelled(question, targets.get(key), golds.get(key)))
        except InputError as error:
            raise InputError(f"{case.where}, question {shown(key)}: {error}") from None
    return questions


def shown(value: Any) -> str:
    """A user's value for a message: quoted, escaped and short."""
    short = reprlib.Repr()
    short.maxstring = 80
    short.maxlist = len(LETTERS)
    short.maxlevel = 2
    return short.repr(value)


def _case(fields: Any, where: str) -> Case:
    if not isinstance(fields, dict) or "questions" not in fields:
        raise InputError(_NOT_A_RECORD)
    if "state" not in fields:
        raise InputError("there is no 'state'. Give the evidence there, or null if there is none")
    state, questions = fields["state"], fields["questions"]
    if not isinstance(questions, dict) or not 0 < len(questions) <= MAX_QUESTIONS:
        raise InputError(
            f"'questions' must be an object of 1 to {MAX_QUESTIONS:,} named questions, not {shown(questions)}"
        )
    for name in ("targets", "gold"):
        labels = {} if fields.get(name) is None else fields[name]
        if not isinstance(labels, dict):
            raise InputError(f"{name!r} must be an object with the questions' keys, not {shown(labels)}")
        if unknown := [key for key in labels if key not in questions]:
            raise InputError(
                f"{name!r} names the question {shown(unknown[0])}, but the case has {shown(list(questions))}"
            )
    if media := "videos" if fields.get("videos") else next(_media(state), None):
        raise InputError(
            f"the case holds {media!r}, but its only media can be a list of 'images' beside 'state'. "
            "Move, remove or rename it"
        )
    return Case(state, _digest([state, questions]), _digest(state), where)


def _with_images(case: Case, images: Any, folder: Path, notes: dict[str, str]) -> Case:
    """A case is known by its images' contents too, wherever their files lie."""

    def report(event: str) -> None:
        notes.setdefault(f"There are cases {event}", case.where)

    listed = tuple(replace(image, folder=folder) for image in media_columns({"images": images}, report).get(IMAGE, ()))
    if not listed:
        return case
    contents = [checksum([located(image.source, folder)]) for image in listed]
    return replace(case, id=_digest([case.id, contents]), state_id=_digest([case.state_id, contents]), images=listed)


def _media(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key in _MEDIA_KEYS if key in value)
        if value.get("type") in _MEDIA_TYPES:
            yield value["type"]
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _media(child)


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    try:
        return hashlib.sha256(text.encode()).hexdigest()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds {text[error.start]!a}, half of a surrogate pair. Remove it") from None


def _question(case: Case, key: str, fields: Any, notes: dict[str, str]) -> Question:
    if not isinstance(fields, dict):
        raise InputError(f"a question is an object with 'type', 'instructions' and 'criteria', not {shown(fields)}")
    for name in fields:
        if name not in _QUESTION_FIELDS:
            notes.setdefault(f"A question's field {shown(name)} is not used", case.where)
    kind = "choice" if fields.get("type") is None else fields["type"]
    if kind == "bool":
        kind = "noul"
    if not isinstance(kind, str) or kind not in MAX_OPTIONS:
        raise InputError(f"the type {shown(kind)} is unknown. Choose choice, noul (yes or no) or score")
    instructions = _text(_either(fields, "instructions", "question"))
    if not instructions and kind != "noul":
        raise InputError("there are no 'instructions'. Write there what is being asked")

    criteria = _either(fields, "criteria", "options")
    if kind == "noul":
        return Question(case, key, kind, instructions or _DEFAULT_YES_NO, _yes_no_options(criteria))
    if not isinstance(criteria, dict | list):
        raise InputError(f"'criteria' must be a list or an object of options, not {shown(criteria)}")
    if not 2 <= len(criteria) <= MAX_OPTIONS[kind]:
        raise InputError(f"a {kind} question takes 2 to {MAX_OPTIONS[kind]} options, and this has {len(criteria)}")
    if kind == "choice":
        return Question(case, key, kind, instructions, _choice_options(criteria))
    numbers = in_numeric_order([name if isinstance(name, str) else _text(name) for name in criteria])
    if numbers and list(map(float, numbers)) != list(range(len(numbers))):
        notes.setdefault("Labels and answers count a score's levels from 0, not by the numbers in criteria", case.where)
    if isinstance(criteria, dict):
        criteria = [criteria[name] for name in numbers or criteria]
    levels = tuple(Option(str(level), _text(text)) for level, text in enumerate(criteria))
    return Question(case, key, kind, instructions, levels)


def _either(fields: dict[str, Any], name: str, alias: str) -> Any:
    if fields.get(name) is not None and fields.get(alias) is not None:
        raise InputError(f"{name!r} and {alias!r} are two names for one field. Keep one")
    return fields.get(alias) if fields.get(name) is None else fields[name]


def _text(value: Any) -> str:
    if value is None:
        return ""
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).strip()


def in_numeric_order(names: list[str]) -> list[str] | None:
    """`names` sorted as numbers, or None unless all are numbers."""
    try:
        return sorted(names, key=float) if all(math.isfinite(float(name)) for name in names) else None
    except ValueError:
        return None


def _yes_no_options(criteria: Any) -> tuple[Option, ...]:
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, dict) or criteria.keys() - {"true", "false"}:
        raise InputError(f'a yes/no question\'s \'criteria\' describe "true" and "false" only, not {shown(criteria)}')
    return tuple(Option(name, _text(criteria.get(name))) for name in ("true", "false"))


def _choice_options(criteria: dict[str, Any] | list[Any]) -> tuple[Option, ...]:
    options: dict[str, Option] = {}
    for written in criteria:
        name = as_id(written)
        if name is None or not name.strip() or name.splitlines() != [name] or len(name) > MAX_ID:
            raise InputError(f"the option id {shown(written)} must be 1 to {MAX_ID} characters of text on one line")
        if name in options:
            raise InputError(f"the option {shown(name)} appears twice. Keep one")
        options[name] = Option(name, _text(criteria[name]) if isinstance(criteria, dict) else "")
    return tuple(options.values())


def as_id(value: Any) -> str | None:
    """A JSON scalar as the id that it names: 2, 2.0 and "2" are one id, and so are true and "true"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value) if isinstance(value, int | float) else None


def _labelled(question: Question, weights: Any, label: Any) -> Question:
    gold = None if label is None else _index(question, label, "the gold label")
    if weights is not None:
        return replace(question, target=_target(question, weights), gold=gold)
    if gold is not None:
        return replace(question, target=tuple(float(i == gold) for i in range(len(question.options))), gold=gold)
    return question


def _index(question: Question, label: Any, role: str) -> int:
    ids = [option.id for option in question.options]
    name = as_id(label)
    if name is not None and question.type == "noul":
        name = _YES_NO.get(name.lower())
    if name not in ids:
        raise InputError(f"{role} {shown(label)} is no option. Use one of {shown(ids)}")
    return ids.index(name)


def _target(question: Question, weights: Any) -> tuple[float, ...]:
    if not isinstance(weights, dict):
        example = json.dumps({question.options[0].id: 1})
        raise InputError(f"a target gives each option a weight, like {example}, not {shown(weights)}")
    exact: dict[int, Fraction] = {}  # so that no sum overflows
    for name, weight in weights.items():
        index = _index(question, name, "the target")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"the weight of {shown(name)} must be a finite number, 0 or more, not {shown(weight)}")
        if index in exact:
            raise InputError(f"the target names the option {shown(name)} twice, in two spellings. Keep one")
        exact[index] = Fraction(weight)
    if not (total := sum(exact.values())):
        raise InputError("the target's weights add up to 0. Give some option a positive weight")
    return tuple(float(exact.get(index, 0) / total) for index in range(len(question.options)))
