"""Seeded damage to texts, files and records, for fuzzing the readers."""

import os
import random
import traceback
from collections import Counter

from deltafold.functional import InputError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
ODD = [
    None, True, 0, -1, 1.5, 1 << 70, float("nan"), "", " ", "[]", "{}", "5", "\ud800", "<|im_end|>", [], [[]], {}, [{}],
]  # fmt: skip


def damaged(text, splinters, seed=0, rounds=ROUNDS):
    """Copies of `text`, each with one to three stretches replaced by one of `splinters`."""
    rng = random.Random(seed)
    for _ in range(rounds):
        copy = text
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(copy) + 1)
            copy = copy[:start] + rng.choice(splinters) + copy[start + rng.choice([0, 0, 1, 1, 5, 99]) :]
        yield copy


def mutated(value, rng, values, keys):
    """A JSON value with one part taken out, added under one of `keys`, or replaced from `ODD` or `values`."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice([*ODD, *values])
    copy = value.copy()
    key = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    if (action := rng.random()) < 0.1:
        del copy[key]
    elif action < 0.25 and isinstance(copy, dict):
        copy[rng.choice(keys)] = rng.choice([copy[key], *ODD])
    else:
        copy[key] = mutated(copy[key], rng, values, keys)
    return copy


def parts_of(value):
    """Every value inside a JSON value, each with its key, or None in a list."""
    children = (
        value.items() if isinstance(value, dict) else [(None, x) for x in value] if isinstance(value, list) else []
    )
    return [part for key, child in children for part in [(key, child), *parts_of(child)]]


def mutants(samples, values=(), keys=(), rounds=ROUNDS):
    """Copies of `samples` with one to three changes each. Their own keys and parts also turn up in the wrong places."""
    rng, parts = random.Random(0), parts_of(list(samples))
    keys = [*keys, *dict.fromkeys(key for key, _ in parts if key)]
    for _ in range(rounds):
        value = rng.choice(samples)
        for _ in range(rng.choice([1, 1, 2, 3])):
            value = mutated(value, rng, [*values, *(part for _, part in rng.choices(parts, k=12))], keys)
        yield value


def assert_read_or_refused(read, cases, refusals=(InputError,)):
    """`read` takes some of the cases, refuses some, and fails in no other way. Each place that does is shown once."""
    outcomes, faults = Counter(), {}
    for case in cases:
        try:
            read(case)
            outcomes["read"] += 1
        except refusals:
            outcomes["refused"] += 1
        except Exception as error:
            place = traceback.format_tb(error.__traceback__)[-1]
            faults.setdefault(place, f"{case!a:.700}\n{place}{error!a:.300}")
    assert not faults, "\n\n".join(faults.values())
    assert outcomes["read"] and outcomes["refused"], outcomes
