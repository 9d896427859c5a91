"""Decision records for tests."""

import json
import random

from deltafold.runtime.decisions.questions import parse_case

KILN = {
    "state": "The kiln display shows E4 and the coils stay cold.",
    "questions": {
        "desk": {
            "type": "choice",
            "instructions": "Who should take this?",
            "criteria": {"repairs": "Faulty equipment", "bookings": None, "gift_cards": "Gift cards"},
        }
    },
    "targets": {"desk": {"repairs": 1}},
    "gold": {"desk": "repairs"},
}
PLOT = {
    "state": {"plot": 7, "soil": "dry", "rain_mm": [0, 0, 2]},
    "questions": {
        "water": {"type": "noul", "instructions": "Water it today?"},
        "stress": {
            "type": "score",
            "instructions": "How stressed are the plants?",
            "criteria": ["fine", "wilting", "dying"],
        },
    },
    "targets": {"water": {"true": 0.9, "false": 0.1}, "stress": {"0": 1, "1": 3}},
    "gold": {"water": "true", "stress": "1"},
}
BANK = {
    "state": "Meet me at the bank.",
    "questions": {
        "sense": {
            "type": "choice",
            "instructions": "Which place is meant?",
            "criteria": {"a": "A riverside", "b": "A money lender"},
        }
    },
    "targets": {"sense": {"a": 0.5, "b": 0.5}},
    "gold": {"sense": "b"},
}
EXAMPLES = [KILN, PLOT, BANK]


def case(state="evidence", target=None, gold=None, **question):
    """A record of one question, `q`."""
    record = {"state": state, "questions": {"q": {"instructions": "Which?", "criteria": ["x", "y"], **question}}}
    return record | {name: {"q": label} for name, label in [("targets", target), ("gold", gold)] if label is not None}


def questions_of(*records):
    return [question for n, record in enumerate(records, 1) for question in parse_case(record, f"line {n}", {})]


def varied_cases(count, seed):
    """Short cases that differ in length, in their number of options and in their soft targets."""
    rng = random.Random(seed)
    records = []
    for number in range(count):
        options = list("wxyz"[: rng.randint(2, 4)])
        target = {option: rng.randint(1, 9) for option in options}
        state = f"{seed}.{number}" + "!" * rng.randrange(12)
        records.append(case(state, target, rng.choice(options), criteria=options))
    return records


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
