"""The operators of `ops/sampling.py`. They read the logits a few times, but never sort them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops import sampling
from ....ops.sampling import Adjustments, Distribution, Sampling
from ...triton.kernels.random_bits import scramble
from ...triton.launch import ceil_div, launch, power_of_two
from ...triton.tiling import wide

BLOCK = 2048  # of a row, where each program takes one
LANES = 8192  # of a program that reads a whole row
COLDEST, TRACE = tl.constexpr(sampling.COLDEST), tl.constexpr(sampling.TRACE)
INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["seeds", "positions", "count", "tokens"])
def _position_keys(seeds, positions, keys, count, tokens, USES: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    seed, position = tl.load(seeds + at // (tokens * USES), at < count), tl.load(positions + at // USES, at < count)
    tl.store(keys + at, scramble(seed ^ scramble(USES * position.to(tl.int32) + at % USES)), at < count)


@triton.jit
def _scores(row, tokens, VOCABULARY: tl.constexpr):
    return tl.load(row + tokens, tokens < VOCABULARY, -INFINITY).to(tl.float32)


@triton.jit
def _best_and_normalizer(logits, best, normalizers, VOCABULARY: tl.constexpr, LANES: tl.constexpr):
    row, lane = wide(tl.program_id(0)), tl.arange(0, LANES)
    peaks, sums, places = tl.full((LANES,), -1e38, tl.float32), tl.zeros((LANES,), tl.float32), tl.zeros_like(lane)
    for first in tl.range(0, VOCABULARY, LANES, num_stages=3):
        x = _scores(logits + row * VOCABULARY, first + lane, VOCABULARY)
        is_higher, ratio = x > peaks, tl.exp(-tl.abs(x - peaks))
        sums = tl.where(is_higher, sums * ratio + 1.0, sums + ratio)
        peaks, places = tl.where(is_higher, x, peaks), tl.where(is_higher, first + lane, places)
    peak = tl.max(peaks)
    tl.store(best + row, tl.min(tl.where(peaks == peak, places, VOCABULARY - 1)))
    tl.store(normalizers + row, peak + tl.log(tl.sum(sums * tl.exp(peaks - peak))))


@triton.jit(
    do_not_specialize=[
        "slots",
        "repetitions",
        "presences",
        "frequencies",
        "drafts",
        "places",
        "depth",
        "draft_stride",
        "mask_rows",
    ]
)
def _adjusted_logits(
    logits, slots, repetitions, presences, frequencies, counts, masks, drafts, out,
    places, depth, draft_stride, mask_rows, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, token = wide(tl.program_id(0)), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sequence, place, inside = row // places, depth + row % places, token < VOCABULARY
    slot = wide(tl.load(slots + sequence))
    repetition, presence = tl.load(repetitions + sequence), tl.load(presences + sequence)
    frequency = tl.load(frequencies + sequence)
    x = _scores(logits + row * VOCABULARY, token, VOCABULARY)
    if (repetition != 1.0) | (presence != 0.0) | (frequency != 0.0):
        seen = tl.load(counts + slot * VOCABULARY + token, inside, 0)
        for earlier in range(place):
            seen += 2 * (token == tl.load(drafts + sequence * draft_stride + earlier)).to(tl.int32)
        x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= frequency * (seen >> 1) + tl.where(seen > 1, presence, 0.0)
    if masks is not None:
        words = tl.load(masks + (slot * mask_rows + place) * ((VOCABULARY + 31) // 32) + token // 32, inside, 0)
        x = tl.where((words >> (token % 32)) & 1 != 0, x, -INFINITY)
    tl.store(out + row * VOCABULARY + token, x, inside)


@triton.jit
def _tally(x, pivot, peak, temperature, BY_MASS: tl.constexpr):
    weights = tl.exp((x - peak) / temperature) if BY_MASS else 1.0
    is_above = x > pivot
    return tl.where(is_above, weights, 0.0), tl.where(is_above, x, INFINITY), tl.where(is_above, -INFINITY, x)


@triton.jit
def _lowest_kept(
    row, maxima, low, target, peak, temperature,
    BY_MASS: tl.constexpr, WHOLE_ROW: tl.constexpr, VOCABULARY: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The highest score, from `low` up, whose tokens and all better ones reach `target` in number or in mass.

    It bisects, and moves each end to a score that occurs. The first pivot is `low`, which is mostly the answer already.
    """
    high, pivot = peak, low
    while low < high:
        if WHOLE_ROW:
            above, ups = tl.zeros((LANES,), tl.float32), tl.full((LANES,), INFINITY, tl.float32)
            downs = tl.full((LANES,), -INFINITY, tl.float32)
            for first in tl.range(0, VOCABULARY, LANES, num_stages=3):
                x = _scores(row, first + tl.arange(0, LANES), VOCABULARY)
                weights, up, down = _tally(x, pivot, peak, temperature, BY_MASS)
                above, ups, downs = above + weights, tl.minimum(ups, up), tl.maximum(downs, down)
        else:
            above, ups, downs = _tally(maxima, pivot, peak, temperature, BY_MASS)
        if tl.sum(above) >= target:
            low = tl.min(ups)
        else:
            high = tl.max(downs)
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle > low) & (middle < high), middle, low)
    return low


@triton.jit
def _mass(row, floor, peak, temperature, VOCABULARY: tl.constexpr, LANES: tl.constexpr):
    sums = tl.zeros((LANES,), tl.float32)
    for first in tl.range(0, VOCABULARY, LANES, num_stages=3):
        x = _scores(row, first + tl.arange(0, LANES), VOCABULARY)
        sums += tl.where(x >= floor, tl.exp((x - peak) / temperature), 0.0)
    return tl.sum(sums)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "places"])
def _distribution(
    scores, temperatures, top_ks, top_ps, min_ps, out, places, VOCABULARY: tl.constexpr, LANES: tl.constexpr
):  # fmt: skip
    """Each cut is first sought among the lanes' maxima, in registers. A cut among them cannot be too high."""
    at, rows = tl.program_id(0), tl.num_programs(0)
    row, sequence = scores + wide(at) * VOCABULARY, at // places
    temperature = tl.maximum(tl.load(temperatures + sequence), COLDEST)
    top_k, top_p = tl.load(top_ks + sequence).to(tl.float32), tl.load(top_ps + sequence)
    maxima = tl.full((LANES,), -INFINITY, tl.float32)
    for first in tl.range(0, VOCABULARY, LANES, num_stages=3):
        maxima = tl.maximum(maxima, _scores(row, first + tl.arange(0, LANES), VOCABULARY))
    peak, floor = tl.max(maxima), tl.full((), -INFINITY, tl.float32)
    if top_k < VOCABULARY:
        floor = _lowest_kept(row, maxima, floor, top_k, peak, temperature, False, False, VOCABULARY, LANES)
        floor = _lowest_kept(row, maxima, floor, top_k, peak, temperature, False, True, VOCABULARY, LANES)
    if top_p < 1.0:
        target = tl.maximum(top_p * _mass(row, floor, peak, temperature, VOCABULARY, LANES), TRACE)
        floor = _lowest_kept(row, maxima, floor, target, peak, temperature, True, False, VOCABULARY, LANES)
        floor = _lowest_kept(row, maxima, floor, target, peak, temperature, True, True, VOCABULARY, LANES)
    floor = tl.maximum(floor, peak + temperature * tl.log(tl.load(min_ps + sequence)))
    tl.store(out + at, temperature)
    tl.store(out + rows + at, peak)
    tl.store(out + 2 * rows + at, floor)
    tl.store(out + 3 * rows + at, _mass(row, floor, peak, temperature, VOCABULARY, LANES))


@triton.jit
def _probabilities(scores, temperatures, peaks, floors, masses, row, token, VOCABULARY: tl.constexpr):
    x = _scores(scores + row * VOCABULARY, token, VOCABULARY)
    shares = tl.exp((x - tl.load(peaks + row)) / tl.load(temperatures + row)) / tl.load(masses + row)
    return tl.where(x >= tl.load(floors + row), shares, 0.0)


@triton.jit(do_not_specialize=["keys", "temperatures", "peaks", "floors", "masses"])
def _race(
    keys, scores, temperatures, peaks, floors, masses, less, less_temperatures, less_peaks, less_floors, less_masses,
    speeds, winners, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The winner among one block of a row's tokens."""
    row, first = wide(tl.program_id(0)), tl.program_id(1) * BLOCK
    runner, at = first + tl.arange(0, BLOCK), row * tl.num_programs(1) + tl.program_id(1)
    weight = _probabilities(scores, temperatures, peaks, floors, masses, row, runner, VOCABULARY)
    if less is not None:
        rest = weight - _probabilities(
            less, less_temperatures, less_peaks, less_floors, less_masses, row, runner, VOCABULARY
        )
        weight = tl.where(rest > TRACE * weight, rest, TRACE * weight)
    if tl.max(weight) > 0:  # after a cut, most blocks have no runner
        bits = scramble(tl.load(keys + row) + runner) & 0x7FFFFFFF
        u = tl.minimum((bits.to(tl.float32) + 0.5) / 2147483648.0, 1.0 - 2.0**-24)
        # -log(1 - u), by its series where 1 - u would round u away. Those are the runners that win.
        wait = tl.where(u < 0.03, u * (1.0 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4)))), -tl.log(1.0 - u))
        tl.store(speeds + at, tl.max(weight / wait))
        tl.store(winners + at, tl.minimum(first + tl.argmax(weight / wait, 0), VOCABULARY - 1))
    else:
        tl.store(speeds + at, 0.0)
        tl.store(winners + at, first)


def _whole_rows(logits: Tensor) -> dict[str, int]:
    lanes = min(LANES, power_of_two(logits.shape[-1]))
    return {"VOCABULARY": logits.shape[-1], "LANES": lanes, "num_warps": max(lanes // 512, 1)}


def best_and_normalizer(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, normalizers = (logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype in (torch.int64, torch.float32))
    launch(_best_and_normalizer, (best.numel(),), logits.contiguous(), best, normalizers, **_whole_rows(logits))
    return best, normalizers


def adjusted_logits(logits: Tensor, adjustments: Adjustments, drafts: Tensor, depth: int) -> Tensor:
    (sequences, places, vocabulary), out = logits.shape, logits.new_empty(logits.shape, dtype=torch.float32)
    masks, drafts = adjustments.masks, drafts.contiguous() if drafts.numel() else adjustments.slots[:, None]
    launch(
        _adjusted_logits, (sequences * places, ceil_div(vocabulary, BLOCK)),
        logits.contiguous(), *(field.contiguous() for field in adjustments[:5]), masks, drafts, out,
        places, depth, drafts.shape[1], 0 if masks is None else masks.shape[1], VOCABULARY=vocabulary, BLOCK=BLOCK,
    )  # fmt: skip
    return out


def distribution(scores: Tensor, settings: Sampling) -> Distribution:
    scores, out = scores.contiguous(), scores.new_empty(4, *scores.shape[:2], dtype=torch.float32)
    limits = (setting.contiguous() for setting in settings[1:5])
    launch(_distribution, (out[0].numel(),), scores, *limits, out, scores.shape[1], **_whole_rows(scores))
    return Distribution(scores, *out)


def position_keys(seeds: Tensor, positions: Tensor, uses: int) -> Tensor:
    keys, block = seeds.new_empty(*positions.shape, uses), 128
    launch(
        _position_keys, (ceil_div(keys.numel(), block),),
        seeds.contiguous(), positions.contiguous(), keys, keys.numel(), positions.shape[1], USES=uses, BLOCK=block,
    )  # fmt: skip
    return keys


def sample(keys: Tensor, wanted: Distribution, less: Distribution | None = None) -> Tensor:
    vocabulary = wanted.scores.shape[-1]
    speeds = keys.new_empty(*keys.shape, ceil_div(vocabulary, BLOCK), dtype=torch.float32)
    winners = torch.empty_like(speeds, dtype=torch.int64)
    fields = [field if field is None else field.contiguous() for field in (keys, *wanted, *(less or [None] * 5))]
    launch(_race, (keys.numel(), speeds.shape[-1]), *fields, speeds, winners, VOCABULARY=vocabulary, BLOCK=BLOCK)
    return winners.gather(-1, speeds.argmax(-1, keepdim=True))[..., 0]
