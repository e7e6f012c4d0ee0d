"""Choose each row's token in a few passes over its logits, with no sorting.

Both filters only set a least logit. For each, a cheap bound first leaves a few candidates, among
which histograms then find that logit exactly.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from distrt.ir.types import FLOAT32, FLOAT64, Array
from distrt.kernels.backend import Site
from distrt.kernels.cpu.jit.compiler import (
    Dense1,
    Dense2,
    Integers,
    Real,
    Wide1,
    Wide2,
    f32,
    inline,
    loop,
)
from distrt.kernels.cpu.jit.lanes import (
    LOWEST,
    at_least,
    between,
    first_lane,
    higher,
    highest,
    reaches,
    summed,
    weight,
)
from distrt.kernels.cpu.jit.scalars import rank
from distrt.kernels.cpu.jit.threads import call_together, shares
from distrt.kernels.cpu.jit.tiles import LANES
from distrt.kernels.cpu.jit.vectors import load, load_first, splat, store
from distrt.opset.sampling import HOTTEST, Sample

_RUN = 16 * LANES  # logits whose weights are summed in float32, and that share a vector of peaks
_BINS = 1024
_PASSES = 4  # over memory, that take as long as a logit does
_COLDEST = 1e-38  # a lower temperature has no inverse in float32
_NONE = -math.inf


@inline
def _logits(row: Array, at: int) -> Any:
    if at + LANES <= row.size:
        return load(row, at)
    return between(load_first(row, at, row.size - at), 0, row.size - at)


@inline
def _find_peaks(row: Array, peaks: Array) -> Real:
    """Note each run's largest logit in each lane, and return the largest of all."""
    top = splat(f32(_NONE))
    for run in range(peaks.size // LANES):
        peak = splat(f32(_NONE))
        for at in range(run * _RUN, min((run + 1) * _RUN, row.size), LANES):
            peak = higher(_logits(row, at), peak)
        store(peaks, run * LANES, peak)
        top = higher(peak, top)
    return first_lane(highest(top))


@inline
def _weights(logits: Any, top: Real, coldness: Real, least: Real) -> Any:
    return weight((at_least(logits, splat(least)) - splat(top)) * splat(coldness))


@inline
def _weigh(row: Array, top: Real, coldness: Real, least: Real, masses: Array) -> float:
    """Note the weight of each run's logits of `least` or more, and return that of all."""
    total = 0.0
    for run in range(masses.size):
        mass = splat(f32(0))
        for at in range(run * _RUN, min((run + 1) * _RUN, row.size), LANES):
            mass = mass + _weights(_logits(row, at), top, coldness, least)
        masses[run] = first_lane(summed(mass))
        total += masses[run]
    return total


@inline
def _gather(row: Array, bound: Real, found: Array) -> int:
    """Copy the finite logits of `bound` or more, and return their count."""
    count, bound = 0, max(bound, f32(LOWEST))
    for start in range(0, row.size, LANES):
        if reaches(_logits(row, start), splat(bound)):
            for at in range(np.uint64(start), np.uint64(min(start + LANES, row.size))):
                found[np.uint64(count)] = row[at]
                count += row[at] >= bound
    return count


@inline
def _least_needed(found: Array, weights: Array, goal: float, bins: Array) -> Real:
    """The first of `found`, from the largest down, at which their `weights` add up to `goal`.

    If there is none, it is the last that has a weight. Both arrays are overwritten.
    """
    count, goal = np.uint64(found.size), np.nextafter(goal, 0.0)
    while True:
        low = high = rank(found[0])
        for at in range(count):
            low, high = min(low, rank(found[at])), max(high, rank(found[at]))
        if low == high:
            return found[0]
        shift = 0
        while (high - low) >> shift >= min(_BINS, 4 * np.int64(count)):
            shift += 1
        used = bins[: ((high - low) >> shift) + 1]
        used[:] = 0
        for at in range(count):
            used[np.uint64((high - rank(found[at])) >> shift)] += weights[at]
        chosen, goal = _passing(used, goal)
        kept = np.uint64(0)
        for at in range(count):
            logit = found[at]
            found[kept], weights[kept] = logit, weights[at]
            kept += np.uint64((high - rank(logit)) >> shift == chosen)
        count = kept


@inline
def _passing(masses: Array, goal: float) -> tuple[int, float]:
    """Where the running sum passes `goal`, or else its last rise; and what was left to go then."""
    chosen, left = 0, goal
    for at in range(masses.size):
        if masses[at] > 0:
            chosen, left = at, goal
            goal -= masses[at]
            if goal < 0:
                break
    return chosen, left


@inline
def _kth_largest(logits: Array, bound: Real, k: int, rooms: Array, bins: Array) -> Real:
    """It is `bound` or more, or else `bound` is returned."""
    count = _gather(logits, bound, rooms[0])
    if count < k:
        return bound
    rooms[1, :count] = 1
    return _least_needed(rooms[0, :count], rooms[1], float(k), bins)


@loop
def _sample(
    logits: Dense2,
    settings: Wide2,
    tokens: Integers,
    logprobs: Dense1,
    peaks: Dense1,
    masses: Wide1,
    rooms: Dense2,
    bins: Wide1,
) -> None:
    found, weights = rooms[0], rooms[1]
    for index in range(len(logits)):
        row, (temperature, top_k, top_p, draw) = logits[index], settings[index]
        top, least = _find_peaks(row, peaks), f32(_NONE)
        whole = _weigh(row, top, f32(1), least, masses)
        if math.isnan(whole):
            tokens[index], logprobs[index] = 0, whole
            continue
        if temperature > 0:
            coldness = f32(1 / min(max(temperature, _COLDEST), HOTTEST))
            if top_k < row.size:
                for source in (peaks, row):  # k logits reach the kth largest of the peaks
                    least = _kth_largest(source, least, int(max(top_k, 1)), rooms, bins)
            total = _weigh(row, top, coldness, least, masses)
            if top_p < 1:
                # Logits this light have under half of the weight that goes, however many they are.
                bound = f32(top + math.log(min(1 - top_p, 1) * total / (2 * row.size)) / coldness)
                count = _gather(row, max(least, bound), found)
                for at in range(0, count, LANES):
                    store(weights, at, _weights(load(found, at), top, coldness, least))
                least = _least_needed(found[:count], weights, top_p * total, bins)
                total = _weigh(row, top, coldness, least, masses)
            run, left = _passing(masses, draw * total)
            for at in range(0, _RUN, LANES):
                store(weights, at, _weights(_logits(row, run * _RUN + at), top, coldness, least))
            token = run * _RUN + _passing(weights[:_RUN], left)[0]
        else:
            at = 0
            while not reaches(load(peaks, at), splat(top)):
                at += LANES
            token = at // LANES * _RUN
            while row[token] != top:
                token += 1
        tokens[index], logprobs[index] = token, np.float64(row[token]) - top - math.log(whole)


def sample(op: Sample, site: Site) -> bool:
    (logits, settings), (tokens, logprobs) = site.operands, site.results
    if logits.dtype == FLOAT64 or not logits.size:
        return False
    logits, settings = site.dense(logits, FLOAT32), site.dense(settings, FLOAT64)
    wide = logprobs if logprobs.dtype == FLOAT32 else site.scratch(logprobs.shape, FLOAT32)
    runs = -(-logits.shape[1] // _RUN)
    calls = []
    for part in shares(len(logits), _PASSES * logits.size):
        own = [site.scratch((runs * LANES,), FLOAT32), site.scratch((runs,), FLOAT64)]
        own += [site.scratch((2, (runs + 1) * _RUN), FLOAT32), site.scratch((_BINS,), FLOAT64)]
        calls.append(partial(_sample(), *(x[part] for x in (logits, settings, tokens, wide)), *own))
    call_together(site, calls)
    if wide is not logprobs:
        site.call(np.copyto, logprobs, wide, casting="unsafe")
    return True
