"""Which row each document goes into. Sizes in, row numbers out.

Both results are fixed for good: scripts rely on `F.pack`'s, and a run can only resume on the rows that it began with.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

_WINDOW = 1 << 16  # documents packed together. More would fill rows no better, and need memory in proportion


def first_fit(sizes: Sequence[int], length: int) -> list[int]:
    """Each document's row: in their order, each goes to the first row with room for it. None may exceed `length`."""
    # A binary heap over the rows, in which each node holds the most room that a row below it has.
    first_leaf = 1 << (len(sizes) - 1).bit_length()
    room = [length] * (2 * first_leaf)
    rows = []
    for size in sizes:
        node = 1
        while node < first_leaf:
            node = 2 * node if room[2 * node] >= size else 2 * node + 1
        rows.append(node - first_leaf)
        room[node] -= size
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return rows


def best_fit(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows for a whole data set: longest first, each document goes to the fullest row with room for it.

    Returns `order` [documents] and `starts` [rows + 1]: row r holds the documents `order[starts[r]:starts[r + 1]]`.
    """
    order = np.empty(len(sizes), np.int64)
    counts = [np.zeros(1, np.int64)]
    for first in range(0, len(sizes), _WINDOW):
        rows = _best_fit_rows(sizes[first : first + _WINDOW], length)
        order[first : first + _WINDOW] = first + np.argsort(rows, kind="stable")
        counts.append(np.bincount(rows))
    return order, np.cumsum(np.concatenate(counts))


def _best_fit_rows(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each document's row."""
    longest_first = np.argsort(-sizes, kind="stable")
    rooms: list[int] = []  # the distinct amounts of room that rows have left, ascending
    rows_with: dict[int, list[int]] = {}
    chosen = []
    row_count = 0
    for size in sizes[longest_first].tolist():
        index = bisect_left(rooms, size)
        if index == len(rooms):
            row, room = row_count, length
            row_count += 1
        else:
            room = rooms[index]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[index]
        chosen.append(row)
        if room := room - size:
            if room not in rows_with:
                insort(rooms, room)
            rows_with.setdefault(room, []).append(row)
    rows = np.empty(len(sizes), np.int64)
    rows[longest_first] = chosen
    return rows
