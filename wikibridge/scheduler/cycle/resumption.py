"""Gives the jobs that preemption suspended their processors back."""

from collections.abc import Iterable

from msgspec.structs import replace

from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.victims import started_priorities
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.state.jobs import JobRecord, RunState


def awaiting_resumption(cluster: Cluster) -> dict[JobRecord, Booking]:
    """The jobs that preemption suspended, the highest first, with what each needs back now."""
    suspended = cluster.in_state[RunState.SUSPENDED].values()
    marked = [record for record in suspended if cluster.overrides_of(record).preempted]
    now, accounting, needs = cluster.now, cluster.accounting, {}
    for place in (-started_priorities(cluster, marked)).argsort(kind="stable").tolist():
        record = marked[place]
        assert record.run
        left = max(1, record.end - record.run.stored.suspended_since)
        pieces = accounting.needs_to_resume(record)
        needs[record] = replace(record.booking(now, now + left, pieces), quotas=())
    return needs


def may_resume(cluster: Cluster, record: JobRecord, needs: Booking) -> bool:
    assert record.run
    if record.run.spared_until > cluster.now:
        return False
    level = cluster.planner.available(needs.start, needs.end, needs.access)
    return all(
        level[row, node] >= amount
        for node, amounts in needs.pieces.items()
        for row, amount in amounts.items()
    )


def reserve_for_suspended(cluster: Cluster, all_needs: Iterable[Booking]) -> None:
    """Keep ordinary jobs from taking, bit by bit, what the suspended ones are waiting for."""
    planner = cluster.planner
    for needs in all_needs:
        ends = [b.end for node in needs.pieces for b in planner.occupants[node] if b.end < FOREVER]
        start = max([cluster.now + 1, *ends])
        if needs.pieces:
            end = start + needs.end - needs.start
            planner.reserve(replace(needs, start=start, end=end, slots=[]))
