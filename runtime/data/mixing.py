"""The order in which weighted sources take turns. It has no state and no randomness, so it can start anywhere."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

_HALF = Fraction(1, 2)


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """Exact shares that add up to 1. Decimals are read as written, so that 0.3 and 0.1 are the same as 3 and 1."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def draws(shares: Sequence[Fraction], start: int) -> Iterator[tuple[int, int]]:
    """From draw number `start` on: its source, and how many draws that source has had before.

    A source's draw k is due at the time (k + 1/2) / share, as in the Sainte-Laguë method. Draws happen in order of
    time, so every stretch of them has nearly the right shares.
    """
    earlier = max(0, start - len(shares))  # a time by which at most `start` draws were due
    counts = [math.ceil(earlier * share - _HALF) for share in shares]
    due = [((counts[source] + _HALF) / share, source) for source, share in enumerate(shares)]
    heapq.heapify(due)
    position = sum(counts)
    while True:
        time, source = due[0]
        if position >= start:
            yield source, counts[source]
        position += 1
        counts[source] += 1
        heapq.heapreplace(due, (time + 1 / shares[source], source))
