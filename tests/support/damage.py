"""Seeded damage to a text, for fuzzing the readers."""

import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))


def damaged(text, splinters, seed=0):
    """`ROUNDS` copies of `text`, each with one to three stretches replaced by one of `splinters`."""
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        copy = text
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(copy) + 1)
            copy = copy[:start] + rng.choice(splinters) + copy[start + rng.choice([0, 0, 1, 1, 5, 99]) :]
        yield copy
