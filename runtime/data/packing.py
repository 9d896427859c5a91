"""Assigns documents to rows: longest first, each to the fullest row that still has room for it."""

from bisect import bisect_left, insort

import numpy as np

_WINDOW = 1 << 16  # documents packed together. More would fill rows no better, and need memory in proportion


def pack(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """`order` [documents] and `starts` [rows + 1]: row r holds the documents `order[starts[r]:starts[r + 1]]`."""
    order = np.empty(len(sizes), np.int64)
    counts = [np.zeros(1, np.int64)]
    for first in range(0, len(sizes), _WINDOW):
        rows = _best_fit(sizes[first : first + _WINDOW], length)
        order[first : first + _WINDOW] = first + np.argsort(rows, kind="stable")
        counts.append(np.bincount(rows))
    return order, np.cumsum(np.concatenate(counts))


def _best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each document's row."""
    longest_first = np.argsort(-sizes, kind="stable")
    rooms: list[int] = []  # the distinct amounts of room that rows have left, ascending
    rows_with: dict[int, list[int]] = {}
    chosen, row_count = [], 0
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
