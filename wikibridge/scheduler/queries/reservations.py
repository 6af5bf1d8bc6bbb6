"""Reservations as `showres` lists them: those of jobs, standing ones, and what `setres` made."""

from collections import Counter
from collections.abc import Iterable, Iterator

from wikibridge.control.requests import ShowReservations
from wikibridge.control.views import ReservationRow, Reserved, Schedule
from wikibridge.model import Job, Placement
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.planner.windows import ReservationWindow
from wikibridge.scheduler.queries.dry_run import DryRuns
from wikibridge.scheduler.queries.listing import partition_of, state_of
from wikibridge.scheduler.results import SchedulerError
from wikibridge.scheduler.state.job_arrays import read_elements
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.reservations import Terms
from wikibridge.scheduler.state.stored import AdminReservation
from wikibridge.text import format_duration

_MOST_NAMED = 10


def reservation_rows(
    dry_runs: DryRuns, query: ShowReservations, now: int
) -> Iterator[ReservationRow]:
    """The scheduler may be used between one row and the next."""
    found, array = False, read_elements(query.name)
    plans = [
        (cluster, _bookings(dry_runs, cluster, now, query.node), list(_window_rows(cluster)))
        for cluster in dry_runs.clusters.values()
    ]
    for cluster, bookings, reserved in plans:
        jobs = ((_job_row(cluster, record, booking), None) for record, booking in bookings)
        for rows in (jobs, reserved):
            for row, window in rows:
                named = not query.name or f"{row.id}.".startswith(f"{query.name}.")
                named = named or bool(array and row.kind == "job" and array.includes(row.id))
                if named and (not query.node or query.node in row.procs):
                    found = True
                    if window and query.clashes:
                        row.clashes = _clashes(cluster, window)
                    yield row
    if query.name and not found:
        raise SchedulerError(f"there is no reservation {query.name}")


def _bookings(
    dry_runs: DryRuns, cluster: Cluster, now: int, node: str
) -> list[tuple[JobRecord, Booking]]:
    """With a node, the running jobs are only its own."""
    reserved = dry_runs.of(cluster, now).dry_run.reserved
    running: Iterable[JobRecord] = cluster.started.values()
    if node:
        index = cluster.table.index.get(node)
        occupants = () if index is None else cluster.planner.occupants[index]
        running = [cluster.started[booking.label] for booking in occupants]
    return [
        *((e, e.run.booking) for e in running if e.run and e.run.booking),
        *reserved.items(),
    ]


def _clashes(cluster: Cluster, window: ReservationWindow) -> list[str]:
    """Where a window keeps only a share of a node, other jobs are welcome to the rest."""
    planner, jobs = cluster.planner, set[str]()
    for place, node in enumerate(window.nodes.tolist()):
        strangers = [each for each in planner.occupants[node] if _intrudes(each, window)]
        if strangers and (
            not window.amounts
            or any(
                sum(each.pieces[node].get(resource, 0) for each in strangers)
                > max(planner.capacity[resource, node] - kept[place], 0)
                for resource, kept in window.amounts.items()
            )
        ):
            jobs.update(each.label for each in strangers)
    return sorted(jobs)


def _intrudes(booking: Booking, window: ReservationWindow) -> bool:
    if booking.end <= window.start:
        return False
    grant = booking.access.by_name.get(window.name)
    inside = min(booking.end, window.end) - max(booking.start, window.start)
    return inside > (grant.overlap if grant else 0)


def _finite(time: int) -> int | None:
    return time if time < FOREVER else None


def _job_row(cluster: Cluster, record: JobRecord, booking: Booking) -> ReservationRow:
    nodes = cluster.table.nodes
    procs = {nodes[node].name: amounts.get(PROCS, 0) for node, amounts in booking.pieces.items()}
    if record.run and not cluster.reported:
        procs = _stored_procs(record.job, record.run.stored.placement)
    return ReservationRow(
        *(record.job.id, cluster.name, "job", state_of(cluster, record)),
        *(booking.start, _finite(booking.end), procs, partition_of(cluster, list(procs))),
        access=[f"JOB=={record.job.id}"],
        credentials=[f"{kind.upper()}=={name}" for kind, name in record.profile.members],
    )


def _stored_procs(job: Job, placement: Placement) -> dict[str, int]:
    """After a restart or a take-over, a job is booked only once its nodes have been reported."""
    procs: dict[str, int] = {}
    for share in placement:
        asked = share.tasks * job.requests[min(share.request, len(job.requests) - 1)].procs
        own = dict(share.amounts).get("procs", asked)
        procs[share.node] = max(procs.get(share.node, 0) + own, share.procs)
    return procs


def _reserved_procs(cluster: Cluster, window: ReservationWindow) -> dict[str, int]:
    procs = cluster.planner.capacity[PROCS].take(window.nodes)
    if window.amounts:
        procs = procs.clip(max=window.amounts.get(PROCS, 0))
    names = (cluster.table.nodes[node].name for node in window.nodes.tolist())
    return dict(zip(names, procs.tolist(), strict=True))


def _window_rows(cluster: Cluster) -> Iterator[tuple[ReservationRow, ReservationWindow | None]]:
    periods: Counter[str] = Counter()

    def row(terms: Terms, start: int, end: int, procs: dict[str, int]) -> ReservationRow:
        period = f".{periods[terms.name]}.0" if terms.kind == "standing" else ""
        periods[terms.name] += 1
        flags = ["BYNAME"] * terms.by_name
        flags += [f"CHARGEACCOUNT={terms.charge_account}"] * bool(terms.charge_account)
        shown = ReservationRow(
            *(terms.name + period, cluster.name, terms.kind, "", start, _finite(end), procs),
            *(partition_of(cluster, list(procs)), _access(terms), flags),
        )
        if own := standing.get(terms.name) if terms.kind == "standing" else None:
            shown.per_task, shown.hosts = dict(own.resources), own.hosts
            shown.schedule = Schedule(own.tasks, own.start, own.end, sorted(own.days))
            shown.flags += sorted(own.flags.difference(shown.flags))
        elif made := calendar.administrative.get(terms.name):
            shown.per_task = dict(made.resources)
        return shown

    calendar = cluster.calendar
    standing = {each.name: each for each in calendar.standing}
    for window in cluster.planner.windows.all:
        if terms := calendar.terms.get(window.name):
            procs = _reserved_procs(cluster, window)
            yield row(terms, window.start or cluster.now, window.end, procs), window
    for name, made in calendar.administrative.items():
        if not periods[name]:
            yield row(calendar.terms[name], made.start, made.end, {}), None


def _access(terms: Terms) -> list[str]:
    marks = {1: "+", 0: "=", -1: "-"}
    return [
        *(f"{kind.upper()}=={name}{marks[pull]}" for (kind, name), pull in terms.members.items()),
        *(f"{kind.upper()}=={name}*" for kind, name in sorted(terms.required)),
        *(f"{kind.upper()}!={name}" for kind, name in sorted(terms.denied)),
        *[f"DURATION<={format_duration(terms.time_limit)}"] * bool(terms.time_limit),
    ]


def describe_new(cluster: Cluster, made: AdminReservation, jobs: list[str]) -> Reserved:
    """`jobs` are those that may still be running on its nodes when it begins."""
    rows = [row for row, _ in _window_rows(cluster)]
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
