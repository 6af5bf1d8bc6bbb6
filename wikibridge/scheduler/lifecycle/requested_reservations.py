"""Grants or denies the reservations that a manager's users have asked it for.

One is granted if its tasks fit on the same nodes in each of its periods, beside the jobs that may
still run then and every other reservation. Waiting jobs make way for it.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from msgspec.structs import replace

from wikibridge.model import Cancel, Job, ManagerReservation, Share, Start
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import queueing, runs
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.planner.windows import Access, Grant
from wikibridge.scheduler.results import Decision
from wikibridge.scheduler.state.hosts import is_divisible
from wikibridge.scheduler.state.reservations import Answer

_ASK_AGAIN_AFTER = 30
"""An answer that the manager's reports do not show by then is taken to have been lost."""


def answer_all(cluster: Cluster) -> Iterator[Decision]:
    for job, periods in cluster.calendar.unanswered():
        decision, granted = _answer(cluster.snapshot(), job, periods)
        cluster.calendar.answers[job.id] = Answer(granted, cluster.now + _ASK_AGAIN_AFTER)
        cluster.calendar.invalidate()
        queueing.refresh(cluster)
        yield decision


def _answer(
    cluster: Cluster, job: Job, periods: Sequence[ManagerReservation]
) -> tuple[Decision, list[ManagerReservation]]:
    def denial(why: str) -> tuple[Decision, list[ManagerReservation]]:
        return Decision(Cancel(job.id), f"the reservation is denied: {why}"), []

    if job.blocked:
        return denial(job.blocked)
    if not (spans := [(max(p.start, cluster.now), p.end) for p in periods if p.end > cluster.now]):
        return denial("its time has passed")
    record, placer, table = (
        cluster.trial_intake.admit(job, None, cluster.now),
        cluster.placer,
        cluster.table,
    )
    # One that is being changed does not stand in its own way.
    access = Access((Grant(periods[0].name),))
    level = reduce(np.minimum, (cluster.planner.available(*span, access) for span in spans))
    if not (allocation := placer.place(Attempt(record, spans[0][0], level))):
        return denial("it does not fit beside the running jobs and the other reservations")
    rows = [(name, row) for name, row in table.resources.items() if is_divisible(name)]
    parts = tuple(
        Share(table.nodes[node].name, 0, amounts=tuple((n, held[r]) for n, r in rows if r in held))
        for node, held in record.shape.pieces(allocation, table).items()
    )
    nodes = tuple(part.node for part in parts)
    granted = [replace(period, nodes=nodes, parts=parts, request=None) for period in periods]
    start = Start(job.id, runs.placement_of(cluster, allocation))
    return Decision(start, "the reservation is granted"), granted
