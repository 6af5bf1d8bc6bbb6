"""One unfinished job, as `checkjob` describes it."""

import numpy as np
from msgspec.structs import asdict

from wikibridge.control.views import JobDetail
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.queries.listing import job_row
from wikibridge.scheduler.queries.request_view import request_view
from wikibridge.scheduler.queries.shortage import resource_name
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord


def job_detail(explainer: Explainer, record: JobRecord, verbose: bool) -> JobDetail:
    cluster, job = explainer.snapshot, record.job
    overrides = cluster.overrides_of(record)
    eligibility, waits = explainer.dry_run.eligibility, not record.run
    eligible = waits and bool((eligibility.unordered.rows == record.row).any())
    priority = eligibility.priority(record) if waits else None
    row = job_row(cluster, explainer, record, priority if eligible else None)
    row.priority = priority
    allocation: dict[str, int] = {}
    for share in record.run.stored.placement if record.run else ():
        allocation[share.node] = allocation.get(share.node, 0) + share.tasks
    booking = explainer.dry_run.reserved.get(record)
    reserved = sorted(booking.pieces) if booking else ()
    until, partitions = record.barred_since or cluster.now, record.profile.partitions
    return JobDetail(
        **asdict(row),
        requests=[request_view(request) for request in job.requests],
        allocation=allocation,
        reserved_nodes=[cluster.table.nodes[node].name for node in reserved],
        eligible_for=max(0, until - cluster.queue.get(record, queue.SINCE)) if waits else 0,
        start_date=job.start_date,
        holds=sorted(overrides.holds),
        flags=sorted(record.profile.flags),
        partitions=None if partitions is None else sorted(partitions),
        reservation=record.context.confined_to or "",
        depends=[f"{each.kind}:{each.job}" for each in job.depends],
        system_priority=overrides.system_priority,
        equivalents=cluster.accounting.equivalents(record),
        bypass=cluster.queue.get(record, queue.BYPASS) if waits else 0,
        attempts=job.attempts,
        extra=dict(job.extra),
        availability=_availability(cluster, record) if verbose and waits else {},
    )


def _negated(condition: str) -> str:
    verb, _, rest = condition.partition(" ")
    opposites = {"is": "is not", "has": "does not have"}
    return f"{opposites.get(verb, 'does not ' + verb.removesuffix('s'))} {rest}"


def _availability(cluster: Cluster, record: JobRecord) -> dict[str, str]:
    """For the job's first request, the most lasting test that each node fails."""
    table, planner, placer, now = cluster.table, cluster.planner, cluster.placer, cluster.now
    need, everywhere, end = record.shape.needs[0], np.arange(len(table.nodes)), now + record.wclimit
    nowhere, access = table.mask(()), record.context.access
    zones = np.logical_or.reduce([nowhere, *(zone.nodes for zone in placer.zones(record))])
    tests = [("is not up", table.usable)]
    tests += [(_negated(words), mask) for words, mask in need.match.tests(table)]
    tests.append(("is outside its partitions, node sets or reservation", zones))
    for state, level in (("in all", planner.capacity), ("free", planner.free)):
        for row, amount in (*need.demand.per_task, *need.demand.per_node):
            name = resource_name(cluster, need, row)
            tests.append((f"does not have enough {name} {state}", level[row] >= amount))
    for words, level in (
        ("is in use, and the job needs it whole", planner.free),
        ("is reserved for a job ahead", planner.unreserved(now, now + record.duration)),
    ):
        tests.append((words, need.demand.room(level, everywhere, planner.capacity) > 0))
    # Not `placer.attempt`, which offers no node to a job that lacks a licence.
    level = planner.available(now, now + record.duration, access, limit=end)
    fits = placer.room(Attempt(record, now, level), need, everywhere) > 0
    barring = planner.windows.in_the_way(now, end, access)
    for owner in np.unique(planner.windows.owner[barring]).tolist():
        window = planner.windows.given[owner]
        tests.append(
            (f"is in reservation {window.name}", fits | ~table.mask(window.nodes.tolist()))
        )
    tests.append(("is closed to this user by its access policy", fits))
    plugins_choose = cluster.policy.plugins.choose_nodes
    verdicts = np.full(
        len(table.nodes), "can take a task" + ", if plugins allow" * plugins_choose, object
    )
    for words, passes in reversed(tests):
        verdicts[~passes] = words
    return {name: verdicts[index] for name, index in table.index.items()}
