"""Line charts as the coordinates of an SVG drawing. Their size does not depend on the number of steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

MAX_POINTS = 300  # on one line. A longer one is drawn as means of neighbouring steps
LEFT, RIGHT, TOP, BOTTOM = 62, 540, 10, 250  # the plot's edges in the drawing

_MAX_DOTS = 40
_LOGARITHMIC_FROM = 100  # the largest value over the smallest


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray  # [n], ascending
    values: np.ndarray  # [n], NaN where the value was not finite


@dataclass(frozen=True)
class Line:
    path: str  # broken where values are not finite
    band: str  # the outline from least to greatest, if points are means
    dots: list[tuple[float, float, str]]  # x, y and a label


@dataclass(frozen=True)
class Chart:
    lines: list[Line]  # one for each curve
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool


def draw(curves: Sequence[Curve], last_step: int, from_zero: bool) -> Chart | None:
    """None if no value is finite. Unless the axis is to start `from_zero`, a wide range makes it logarithmic."""
    values = np.concatenate([curve.values for curve in curves])
    if np.isnan(values).all():
        return None
    least, greatest = float(np.nanmin(values)), float(np.nanmax(values))
    is_logarithmic = not from_zero and least > 0 and greatest >= _LOGARITHMIC_FROM * least
    if is_logarithmic:
        y_marks = _round_marks(math.log10(least), math.log10(greatest), finest=1)
        y_labels = [_short(10**mark) for mark in y_marks]
    else:
        y_marks = _round_marks(min(least, 0) if from_zero else least, greatest)
        y_labels = [_short(mark) for mark in y_marks]
    last_step = max(last_step, 1)
    x_marks = [mark for mark in _round_marks(0, last_step, finest=1) if mark <= last_step]

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y_of_mark(mark: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (mark - y_marks[0]) / (y_marks[-1] - y_marks[0]), 1)

    def y_of(value: float) -> float:
        return y_of_mark(math.log10(value) if is_logarithmic else value)

    def line(curve: Curve) -> Line:
        is_thinned = len(curve.steps) > MAX_POINTS
        paths, bands, dots = [], [], []
        for points in _unbroken_stretches(curve):
            paths.append("M" + " ".join(f"{x_of(step)},{y_of(mean)}" for step, _, mean, _ in points))
            if is_thinned:
                outline = [(step, low) for step, low, _, _ in points] + [
                    (step, high) for step, *_, high in points[::-1]
                ]
                bands.append("M" + " ".join(f"{x_of(step)},{y_of(value)}" for step, value in outline) + "Z")
            if len(curve.steps) <= _MAX_DOTS or len(points) == 1:  # a lone point makes no line
                dots += [(x_of(step), y_of(mean), f"step {step:,.0f}: {mean:.5g}") for step, _, mean, _ in points]
        return Line("".join(paths), "".join(bands), dots)

    return Chart(
        [line(curve) for curve in curves],
        [(x_of(mark), _short(mark)) for mark in x_marks],
        list(zip(map(y_of_mark, y_marks), y_labels, strict=True)),
        is_logarithmic,
    )


def _unbroken_stretches(curve: Curve) -> list[list[tuple[float, float, float, float]]]:
    """Points of a step and the least, mean and greatest value near it. A point without a finite value parts them."""
    count = min(len(curve.steps), MAX_POINTS)
    if not count:
        return []
    groups = zip(np.array_split(curve.steps, count), np.array_split(curve.values, count), strict=True)
    return [
        [(steps.mean(), np.nanmin(values), np.nanmean(values), np.nanmax(values)) for steps, values in stretch]
        for is_gap, stretch in groupby(groups, key=lambda group: np.isnan(group[1]).all())
        if not is_gap
    ]


def _round_marks(low: float, high: float, finest: float = 0) -> list[float]:
    """About six evenly spaced round numbers that enclose `low` to `high`, at least `finest` apart."""
    size = max(abs(low), abs(high))
    if high - low <= 1e-4 * size:  # flat, as far as the labels could show
        low, high = (low - size / 100, high + size / 100) if size else (0, 1)
    rough = max((high - low) / 6, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / spacing + 1e-3)  # a float32 rate of 0.003 is a little above that mark
    last = math.ceil(high / spacing - 1e-3)
    return [number * spacing for number in range(first, last + 1)]


def _short(number: float) -> str:
    for unit, size in ("M", 1e6), ("k", 1e3):
        if size <= abs(number) < 1000 * size:
            return f"{number / size:g}{unit}"
    return f"{number:g}"
