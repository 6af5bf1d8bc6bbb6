"""Reservations: those of jobs, standing ones, and what `setres` makes."""

import re
from collections import Counter
from collections.abc import Iterator

from wikibridge.config.parameters.nodes import match_hosts
from wikibridge.control.requests import (
    ReleaseReservations,
    SetReservation,
    ShowReservations,
)
from wikibridge.control.views import ReservationRow, Reserved, Result
from wikibridge.daemon.commands.queue import partition_of, state_of
from wikibridge.daemon.handlers import Authority, Caller, ForbiddenError
from wikibridge.errors import WikibridgeError
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.hosts import expand_hosts
from wikibridge.scheduler import Scheduler
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.operations import Operations
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.planner.windows import Fence
from wikibridge.scheduler.results import SchedulerError
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.reservations import Terms
from wikibridge.scheduler.state.stored import AdminReservation
from wikibridge.text import format_duration

_MOST_NAMED = 10
_MOST_PER_USER = 100


def reservation_rows(
    scheduler: Scheduler, query: ShowReservations, now: int
) -> Iterator[ReservationRow]:
    """The scheduler may be used between one row and the next."""
    found = False
    plans = [
        (cluster, _bookings(scheduler, cluster, now), list(_fence_rows(cluster)))
        for cluster in scheduler.clusters.values()
    ]
    for cluster, bookings, fenced in plans:
        jobs = (_job_row(cluster, entry, booking) for entry, booking in bookings)
        for rows in (jobs, fenced):
            for row in rows:
                named = not query.name or f"{row.id}.".startswith(f"{query.name}.")
                if named and (not query.node or query.node in row.procs):
                    found = True
                    yield row
    if query.name and not found:
        raise SchedulerError(f"there is no reservation {query.name}")


def _bookings(scheduler: Scheduler, cluster: Cluster, now: int) -> list[tuple[Entry, Booking]]:
    reserved = scheduler.explainer(cluster.name, now).rehearsal.reserved
    running = cluster.started.values()
    return [
        *((e, e.activity.booking) for e in running if e.activity and e.activity.booking),
        *reserved.items(),
    ]


def _finite(time: int) -> int | None:
    return time if time < FOREVER else None


def _job_row(cluster: Cluster, entry: Entry, booking: Booking) -> ReservationRow:
    nodes = cluster.table.nodes
    procs = {nodes[node].name: amounts.get(PROCS, 0) for node, amounts in booking.pieces.items()}
    return ReservationRow(
        *(entry.job.id, cluster.name, "job", state_of(cluster, entry)),
        *(booking.start, _finite(booking.end), procs, partition_of(cluster, list(procs))),
        access=[f"JOB=={entry.job.id}"],
    )


def _fenced_procs(cluster: Cluster, fence: Fence) -> dict[str, int]:
    procs = cluster.planner.capacity[PROCS].take(fence.nodes)
    if fence.amounts:
        procs = procs.clip(max=fence.amounts.get(PROCS, 0))
    names = (cluster.table.nodes[node].name for node in fence.nodes.tolist())
    return dict(zip(names, procs.tolist(), strict=True))


def _fence_rows(cluster: Cluster) -> Iterator[ReservationRow]:
    periods: Counter[str] = Counter()

    def row(terms: Terms, start: int, end: int, procs: dict[str, int]) -> ReservationRow:
        period = f".{periods[terms.name]}.0" if terms.kind == "standing" else ""
        periods[terms.name] += 1
        flags = ["BYNAME"] * terms.by_name
        flags += [f"CHARGEACCOUNT={terms.charge_account}"] * bool(terms.charge_account)
        return ReservationRow(
            *(terms.name + period, cluster.name, terms.kind, "", start, _finite(end), procs),
            *(partition_of(cluster, list(procs)), _access(terms), flags),
        )

    calendar = cluster.calendar
    for fence in cluster.planner.fences.all:
        if terms := calendar.terms.get(fence.name):
            yield row(terms, fence.start or cluster.now, fence.end, _fenced_procs(cluster, fence))
    for name, made in calendar.administrative.items():
        if not periods[name]:
            yield row(calendar.terms[name], made.start, made.end, {})


def _access(terms: Terms) -> list[str]:
    marks = {1: "+", 0: "=", -1: "-"}
    return [
        *(f"{kind.upper()}=={name}{marks[pull]}" for (kind, name), pull in terms.members.items()),
        *(f"{kind.upper()}=={name}*" for kind, name in sorted(terms.required)),
        *(f"{kind.upper()}!={name}" for kind, name in sorted(terms.denied)),
        *[f"DURATION<={format_duration(terms.time_limit)}"] * bool(terms.time_limit),
    ]


def _matching(word: str, cluster: Cluster, privileged: bool) -> list[str]:
    """A range of nodes that all exist is taken as such, and anything else as in a HOSTLIST."""
    known = cluster.table.index
    try:
        if all(name in known for name in expand_hosts(word, len(known))):
            return expand_hosts(word)
    except RemoteProtocolError:
        pass
    if not privileged and not re.fullmatch(r"[\w.-]+", word):
        # A regular expression could keep the daemon busy for ever.
        return []
    try:
        return match_hosts((word,), known)
    except re.error as error:
        raise SchedulerError(f"{word} is not a regular expression: {error}") from None


def _offered(request: SetReservation, caller: Caller) -> dict[str, list[str]]:
    """By manager, the nodes that the request selects."""
    clusters = caller.daemon.scheduler.clusters
    if request.manager and request.manager not in clusters:
        raise SchedulerError(f"there is no resource manager {request.manager}")
    offered: dict[str, list[str]] = {}
    unmatched = dict.fromkeys(request.hosts)
    for name in [request.manager] if request.manager else clusters:
        table, nodes = clusters[name].table, []
        for word in dict.fromkeys(request.hosts):
            if found := _matching(word, clusters[name], caller.authority >= Authority.ADMIN2):
                nodes += found
                unmatched.pop(word, None)
        suits = table.named(nodes)
        for feature in request.features:
            suits &= table.having("feature", feature)
        if request.partition:
            suits &= table.having("partition", request.partition)
        if suits.any():
            offered[name] = [table.nodes[node].name for node in suits.nonzero()[0].tolist()]
    if unmatched:
        raise SchedulerError(f"no node matches {next(iter(unmatched))}")
    if not offered:
        raise SchedulerError("none of those nodes has the features and the partition asked for")
    return offered


def _made(scheduler: Scheduler) -> dict[str, AdminReservation]:
    clusters = scheduler.clusters.values()
    return {name: made for c in clusters for name, made in c.calendar.administrative.items()}


def _check_may_reserve(request: SetReservation, caller: Caller) -> None:
    if caller.daemon.settings.server.reservation_control != "ANY" or request.charge_account:
        caller.require(Authority.ADMIN2)
    own = sum(made.owner == caller.user for made in _made(caller.daemon.scheduler).values())
    if caller.authority < Authority.ADMIN2 and own >= _MOST_PER_USER:
        raise ForbiddenError(f"{caller.user} has {own} reservations, the most that a user may")


async def set_reservation(request: SetReservation, caller: Caller) -> list[Reserved]:
    _check_may_reserve(request, caller)
    scheduler, now, access = caller.daemon.scheduler, caller.daemon.core.now(), request.access
    offered, start = _offered(request, caller), request.start or now
    if request.tasks:
        offered = dict([max(offered.items(), key=lambda item: len(item[1]))])
    first_admitted = next((names[0] for names in access.values() if names), "SYSTEM")
    made = []
    for manager, nodes in offered.items():
        wanted = AdminReservation(
            name=request.name or re.sub(r"[^\w-]", "_", first_admitted)[:64],
            manager=manager,
            nodes=tuple(nodes),
            start=start,
            end=start + request.duration if request.duration else request.end or FOREVER,
            resources=tuple(item for item in request.resources.items() if item[1]),
            users=access.get("user", ()),
            groups=access.get("group", ()),
            accounts=access.get("account", ()),
            classes=access.get("class", ()),
            qos=access.get("qos", ()),
            by_name=request.by_name,
            charge_account=request.charge_account,
            owner=caller.user,
        )
        reservation, jobs = Operations(scheduler, now).reserve(wanted, request.tasks)
        made.append(_reserved(scheduler.clusters[manager], reservation, jobs))
    return made


def _reserved(cluster: Cluster, made: AdminReservation, jobs: list[str]) -> Reserved:
    cluster.refresh()
    rows = list(_fence_rows(cluster))
    procs = next(row.procs for row in rows if row.id == made.name)
    others = [
        row.id
        for row in rows
        if row.id != made.name
        and row.start < made.end
        and made.start < (row.end or FOREVER)
        and not procs.keys().isdisjoint(row.procs)
    ]
    down = [name for name in procs if not cluster.table.usable[cluster.table.index[name]]]
    warnings = [
        f"{words}: {', '.join(names[:_MOST_NAMED])}{', ...' * (len(names) > _MOST_NAMED)}"
        for words, names in (
            ("these jobs may still be running on its nodes when it begins", jobs),
            ("it overlaps these reservations", others),
            ("these nodes are not up", down),
        )
        if names
    ]
    return Reserved(made.name, made.manager, made.start, _finite(made.end), procs, warnings)


async def release_reservations(request: ReleaseReservations, caller: Caller) -> list[Result]:
    scheduler, results = caller.daemon.scheduler, []
    for word in request.names:
        made = _made(scheduler)
        stems = [name for name in made if name.rpartition(".")[0] == word]
        name = stems[0] if len(stems) == 1 else word
        try:
            if len(stems) > 1:
                raise SchedulerError(f"{word} is ambiguous: write {' or '.join(stems[:5])}")
            if name in made:
                caller.require_owner(made[name].owner)
            Operations(scheduler, caller.daemon.core.now()).release_reservation(name)
            results.append(Result(name, True, f"released reservation '{name}'"))
        except WikibridgeError as error:
            results.append(Result(name, False, str(error)))
    return results
