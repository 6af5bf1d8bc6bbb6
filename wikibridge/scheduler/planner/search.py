"""Searches the planner's timeline for the first time at which a job has room."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.pieces import AMOUNTS, END, NODE, START, apply_to
from wikibridge.scheduler.planner.planner import Planner
from wikibridge.scheduler.planner.sweep import Room, Steps, first_fit
from wikibridge.scheduler.planner.windows import REPEATS_WITHIN, Access

_LOOK_AHEAD = 2 * 86400
_FIRST_ENDS = 1024
"""A sweep through fewer takes about as long."""


class Search(NamedTuple):
    """For one job, which runs for `duration`."""

    planner: Planner
    duration: int
    access: Access

    def earliest(self, usable: Mask, room: Room, tasks: int, not_before: int) -> int | None:
        """The first start at which the usable nodes have room for `tasks` throughout."""
        # The answer is mostly among the next few ends, and then few nodes can have a part in it.
        for horizon in self._horizons(max(not_before, self.planner.now + 1)):
            nodes, level = self._most_free_by(horizon, usable)
            if (fits := room(level, nodes)).sum() >= tasks:
                near = np.zeros_like(usable)
                near[nodes.compress(fits)] = True
                start = self._sweep(near, room, tasks, not_before)
                if start is not None and start <= horizon:
                    return start
        return self._sweep(usable, room, tasks, not_before)

    def _horizons(self, first: int) -> Iterator[int]:
        """Times by which ever more of the running pieces have ended, up to a quarter of them."""
        count = _FIRST_ENDS
        while 4 * count < self.planner.slots_used:
            yield max(self.planner.ends().item(count), first)
            count *= 4

    def _most_free_by(self, time: int, usable: Mask) -> tuple[Ints, Ints]:
        """The usable nodes on which a processor comes free by then, and all that does."""
        free, outside, ended = self.planner.free, self.planner.outside, self.planner.ended_by(time)
        some = free[PROCS] + outside[PROCS] > 0
        some[ended[NODE]] = True
        nodes = (some & usable).nonzero()[0]
        level = free.take(nodes, axis=1) + outside.take(nodes, axis=1)
        ended = ended.compress(usable.take(ended[NODE]), axis=1)
        ended[NODE] = nodes.searchsorted(ended[NODE])
        apply_to(level, ended, np.add)
        return nodes, level

    def _sweep(self, usable: Mask, room: Room, tasks: int, not_before: int) -> int | None:
        planner, duration, nodes, last = self.planner, self.duration, usable.nonzero()[0], None
        # Recurring windows have no end, so look a few days ahead at a time.
        while True:
            until = not_before + duration + _LOOK_AHEAD
            steps = self._steps(usable, not_before, until)
            start = first_fit(planner.free, nodes, steps, room, tasks, not_before, duration)
            if start is None or start + duration <= until or not planner.windows.recur:
                return start
            last = last or int(self._steps(usable).time.max(initial=not_before))
            if (not_before := start) > last + REPEATS_WITHIN:
                return None

    def changes(self, usable: Mask) -> Ints:
        """Every time at which something may come free on these nodes, in order."""
        now, windows = self.planner.now, self.planner.windows
        times = np.unique(self._steps(usable).time)
        if windows.recur:
            until = int(times.max(initial=now)) + REPEATS_WITHIN
            times = np.union1d(times, windows.openings(now, until, self.access))
        return times

    def _steps(self, usable: Mask, after: int = 0, until: int = 0) -> Steps:
        """The last two bound the periods of recurring windows."""
        planner, duration, access = self
        now, running = planner.now, planner.running_on(usable)
        # An overdue job may end at any moment.
        parts = [Steps(running[NODE], np.maximum(running[END], now + 1), running[AMOUNTS:])]

        def span(node: Ints, start: Ints, end: Ints, amount: Ints) -> None:
            if len(here := usable.take(node).nonzero()[0]):
                node, amount = node.take(here), amount.take(here, axis=1)
                parts.append(Steps(node, start.take(here), -amount))
                parts.append(Steps(node, end.take(here), amount))

        if planner.outside_count:
            nodes = (planner.outside.max(axis=0) * usable).nonzero()[0]
            ends = np.full(len(nodes), now + planner.outside_lasts)
            parts.append(Steps(nodes, ends, planner.outside.take(nodes, axis=1)))
        if planner.job_reservations:
            reserved = planner.reserved
            span(reserved[NODE], reserved[START], reserved[END], reserved[AMOUNTS:])
        if planner.windows.all:
            span(*planner.windows.closed_spans(now, duration, access, after, until))
        if others := planner.strangers(access):
            node, start, end = others
            closed = np.zeros((len(planner.free), len(node)), np.int64)
            closed[PROCS] = PLENTY
            span(node, start, end, closed)
        joined = (np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
        node, time, amount = parts[0] if len(parts) == 1 else joined
        if len(wanted := (time < FOREVER).nonzero()[0]) == len(time):
            return Steps(node, time, amount)
        return Steps(node.take(wanted), time.take(wanted), amount.take(wanted, axis=1))
