"""Finds the fewest leaf switches that have room for a job."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wikibridge.model import Job, Request
from wikibridge.model.nodes import leaf_switches
from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Allocation
from wikibridge.text import format_duration

_MOST_TRIES = 4


class Switches:
    """Get it with `table.derived(Switches)`. Nodes that have no switch count as under one."""

    def __init__(self, table: NodeTable) -> None:
        names, self._leaf = np.unique(leaf_switches(table.nodes), return_inverse=True)
        self._leaves: list[int] = self._leaf.tolist()
        self.count = len(names)

    def under(self, allocation: Allocation) -> int:
        return len({self._leaves[share[1]] for share in allocation})

    def choices(
        self, requests: Sequence[Request], rooms: Sequence[Ints], named: Iterable[int], most: int
    ) -> Iterator[Mask]:
        """The nodes of the fewest switches, up to `most`, that seem to hold the requests.

        `rooms` has, for each request, the tasks that fit on each node, and `named` the nodes that
        must be used. Requests may compete for a node, so a few wider choices follow the first.
        """
        useful = [_useful(request, room) for request, room in zip(requests, rooms, strict=True)]
        held = np.array([np.bincount(self._leaf, each, self.count) for each in useful])
        wanted = np.array([[request.tasks] for request in requests], np.float64)
        chosen = np.zeros(self.count, np.bool_)
        chosen[[self._leaves[node] for node in named]] = True
        tries = 0
        for _ in range(most + 1 - int(chosen.sum())):
            short = np.maximum(wanted - held[:, chosen].sum(axis=1, keepdims=True), 0)
            if not short.any():
                yield chosen.take(self._leaf)
                short, tries = wanted, tries + 1
            others = held * ~chosen
            gain = (np.minimum(others, short) / wanted).sum(axis=0)
            if tries == _MOST_TRIES or not gain.any():
                return
            # The smallest that finishes the job leaves the larger ones to larger jobs.
            best = (gain >= gain.max()).nonzero()[0]
            chosen[best[others.sum(axis=0).take(best).argmin()]] = True


def _useful(request: Request, room: Ints) -> Ints:
    """The tasks that each node could be given."""
    if each := request.tasks_per_node:
        return (room >= each) * each
    if most := request.more_nodes or request.nodes:
        share = -(-request.tasks // most)
        return (room >= share) * (room if request.more_nodes else share)
    return room


def holding_out(job: Job, first_seen: int, under: int, start: int) -> Refusal | None:
    """Why a job will not take nodes under that many switches for a start at that time."""
    if not 0 < job.switches < under or start >= (until := holds_out_until(job, first_seen)):
        return None
    text = f"the free nodes are under {under} switches and it asks for {job.switches};"
    text += f" it will wait for another {format_duration(until - start)}"
    return Refusal("switches", text, retry_at=until)


def holds_out_until(job: Job, first_seen: int) -> int:
    """When a job stops waiting for few enough switches; 0 if it never waits."""
    if not (job.switches and job.switch_wait):
        return 0
    return max(job.queue_time or first_seen, job.start_date) + job.switch_wait
