"""Finds the first time at which enough tasks fit, in one pass over all coming changes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from wikibridge.scheduler.arrays import Ints, least

_TIME_BITS = 40

Room: TypeAlias = Callable[[Ints, Ints], Ints]
"""Takes a level and the nodes of its columns, and counts the tasks that fit on each."""


class Steps(NamedTuple):
    """Changes to what is free: a column of `amount` for each, negative where it is taken."""

    node: Ints
    time: Ints
    amount: Ints


def first_fit(
    free: Ints,
    nodes: Ints,
    steps: Steps,
    room: Room,
    tasks: int,
    not_before: int,
    duration: int,
) -> int | None:
    """Return the earliest start at which `nodes` have room for `tasks` throughout `duration`.

    `steps` lie on `nodes`.
    """
    node, time, amount = steps
    dips = (amount.min(axis=0) < 0).nonzero()[0] if least(amount.ravel()) < 0 else None
    if len(nodes) == 1 and dips is None:
        return _first_rise(free, nodes, steps, room, tasks, not_before)
    before = np.zeros(free.shape[1], np.int64)
    before[nodes] = room(free.take(nodes, axis=1), nodes)
    total = int(np.add.reduce(before))
    if not len(node):
        return not_before if total >= tasks else None
    if dips is not None:
        # A dip spoils every start from one duration before it, so that moment is a step too.
        node = np.concatenate((node, node.take(dips)))
        time = np.concatenate((time, time.take(dips) - duration + 1))
        amount = np.concatenate((amount, np.zeros((len(amount), len(dips)), np.int64)), axis=1)
    key = node << _TIME_BITS | np.maximum(time, not_before)
    order = key.argsort()
    key = key.take(order)
    settled = _ends_of_runs(key)
    sums = amount.take(order, axis=1).cumsum(axis=1).take(settled, axis=1)
    key = key.take(settled)
    node, time = key >> _TIME_BITS, key & ((1 << _TIME_BITS) - 1)

    # The running sums include all earlier nodes' steps: take those out again.
    lasts = _ends_of_runs(node)
    firsts = np.concatenate(((0,), lasts[:-1] + 1))
    offset = free.take(node.take(firsts), axis=1)
    offset[:, 1:] -= sums.take(lasts[:-1], axis=1)
    fits = room(sums + offset.repeat(lasts - firsts + 1, axis=1), node)
    if dips is not None:
        fits = _least_within(fits, key, duration, steps.node.take(dips), len(before))

    gain = fits.copy()
    gain[1:] -= fits[:-1]
    gain[firsts] = fits.take(firsts) - before.take(node.take(firsts))
    order = time.argsort()
    time = time.take(order)
    if total >= tasks and time[0] > not_before:
        return not_before
    settled = _ends_of_runs(time)
    enough = gain.take(order).cumsum().take(settled) >= tasks - total
    first = enough.argmax()
    return time.item(settled.item(first)) if enough[first] else None


def _first_rise(
    free: Ints,
    only: Ints,
    steps: Steps,
    room: Room,
    tasks: int,
    not_before: int,
) -> int | None:
    """On one node that only ever gains, as a simulator's pool does, a running sum tells all."""
    order = steps.time.argsort()
    changes = free.take(only, axis=1), steps.amount.take(order, axis=1)
    level = np.concatenate(changes, axis=1).cumsum(axis=1)
    needed = int(room(level, only.repeat(len(order) + 1)).searchsorted(tasks))
    if needed > len(order):
        return None
    return max(steps.time.item(order.item(needed - 1)), not_before) if needed else not_before


def _ends_of_runs(values: Ints) -> Ints:
    """The last index of each run of equal values."""
    differs = np.empty(len(values), np.bool_)
    differs[-1] = True
    np.not_equal(values[:-1], values[1:], out=differs[:-1])
    return differs.nonzero()[0]


def _least_within(fits: Ints, key: Ints, duration: int, dipping: Ints, size: int) -> Ints:
    """Lower each step to the least that fits on its node during the next `duration` seconds."""
    dips = np.zeros(size, np.bool_)
    dips[dipping] = True
    chosen = dips.take(key >> _TIME_BITS).nonzero()[0]
    key = key.take(chosen)
    bounds = np.empty(2 * len(key), np.int64)
    bounds[0::2] = np.arange(len(key))
    bounds[1::2] = key.searchsorted(key + duration)
    lowered = fits.copy()
    lowered[chosen] = np.minimum.reduceat(np.append(fits.take(chosen), 0), bounds)[0::2]
    return lowered
