"""One job, node or reservation in full, with the names of those that it is linked to."""

import contextlib
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import urlencode

import trio
from msgspec import Struct

from wikibridge.control.descriptions import job_lines, node_lines
from wikibridge.control.formats import bracketed, date, duration
from wikibridge.control.requests import Name, ShowReservations
from wikibridge.daemon.commands.jobs import ended_job
from wikibridge.daemon.status.pacing import UnavailableError
from wikibridge.daemon.status.sources import Sources
from wikibridge.daemon.status.tables import give_starts
from wikibridge.daemon.status.timeline import Timeline
from wikibridge.errors import StoreError
from wikibridge.scheduler import FOREVER, NoSuchJobError, Questions, SchedulerError, Steps
from wikibridge.text import counted

T = TypeVar("T")


class Subject(Struct, frozen=True):
    """The query string, which gives one of the first three."""

    job: Name = ""
    node: Name = ""
    reservation: Name = ""
    manager: Name = ""
    """Needed only where several have that name."""
    verbose: bool = False
    """As `checkjob -v`."""


class Details(Struct):
    manager: str
    lines: list[str]
    links: list[tuple[str, str, list[str]]] = []
    """Each is a title, a kind of subject, and names."""
    gist: str = ""
    """Why a job waits, or how it ended. The lines say that last."""
    waits: bool = False
    """It is a job about which `verbose` says more."""


async def describe(sources: Sources, subject: Subject) -> Details:
    """Raises SchedulerError if there is no such thing, and UnavailableError."""
    core, questions = sources.daemon.core, sources.daemon.scheduler.questions
    if subject.job:
        name = f"{subject.job}@{subject.manager}" if subject.manager else subject.job
        try:
            return (await sources.pacer.run(_job(questions, name, subject.verbose, core.now())))[0]
        except NoSuchJobError:
            return await _ended(sources, name, subject.job)
    if subject.node:
        return (await sources.pacer.run(_node(questions, subject, core.now())))[0]
    return _reservation(await sources.timeline.get(), subject)


async def _ended(sources: Sources, name: str, short_name: str) -> Details:
    core, scheduler = sources.daemon.core, sources.daemon.scheduler
    try:
        # A job that never was costs a reading of the whole history.
        async with sources.lookups.turn(trio.current_time):
            ended = await ended_job(core, name)
    except StoreError:
        # The cause names files, which the page keeps to itself.
        raise UnavailableError("the history of jobs cannot be read") from None
    if ended:
        return Details(ended.manager, list(job_lines(ended, core.now())), gist=ended.ending)
    silent = " or ".join(each for each in scheduler.clusters if not scheduler.has_reported(each))
    but = f", but resource manager {silent} has not listed its jobs" * bool(silent)
    raise NoSuchJobError(f"there is no job {short_name}{but}")


def _job(questions: Questions, name: str, verbose: bool, now: int) -> Steps[Details]:
    array = None
    # As for `checkjob`, a word that names no array may still be an id.
    with contextlib.suppress(NoSuchJobError):
        array = questions.elements(name, ended_too=True)
    if array and array.jobs:
        if not array.is_one:
            ids = [each.id for each in array.jobs]
            line = f"an array of {counted(len(ids), 'job')}"
            line += ", and more that are not listed yet" * bool(array.listed_until)
            return Details(array.jobs[0].manager, [line], [("Jobs", "job", ids)])
        name = array.jobs[0].full
    yield
    job = questions.job(name, now, verbose)
    # These are for its owner and the administrators, and the page does not know who asks.
    job.extra = {}
    yield
    yield from give_starts(questions, [job])
    links = [
        ("Runs on", "node", list(job.allocation)),
        ("Has reserved", "node", job.reserved_nodes),
        ("Depends on", "job", [each.partition(":")[2] for each in job.depends]),
    ]
    yield
    return Details(job.manager, list(job_lines(job, now)), links, job.reason, not job.start_time)


def _node(questions: Questions, subject: Subject, now: int) -> Steps[Details]:
    named = questions.nodes(now, subject.node)
    found = [node for node in named if subject.manager in ("", node.manager)]
    # A name may lack its domain, so it can stand for others too.
    found = [node for node in found if node.name == subject.node] or found
    node = _the_one("node", subject.node, {(node.name, node.manager): node for node in found})
    yield
    listed = questions.reservations(ShowReservations(node=node.name), now)
    rows = [row for row in listed if row.manager == node.manager]
    waiting = [row.id for row in rows if row.kind == "job" and row.id not in node.jobs]
    links = [
        ("Runs", "job", node.jobs),
        ("Reserved for", "job", waiting),
        ("Part of", "reservation", [row.id for row in rows if row.kind != "job"]),
    ]
    return Details(node.manager, list(node_lines(node, rows, now, for_people=True)), links)


def _reservation(timeline: Timeline, subject: Subject) -> Details:
    found = {
        (each.claim.id, each.claim.manager): each
        for each in timeline.reservations.rows
        if each.claim.id == subject.reservation and subject.manager in ("", each.claim.manager)
    }
    reservation = _the_one("reservation", subject.reservation, found)
    claim, nodes = reservation.claim, reservation.nodes
    ends = claim.end < FOREVER
    lines = [
        f"{claim.kind} reservation {claim.id}",
        "",
        f"StartTime: {date(claim.start)}",
        f"EndTime:   {date(claim.end if ends else None)}",
        f"Duration:  {duration(claim.end - claim.start if ends else None)}",
        f"Size:      {counted(claim.procs, 'proc')} on {counted(len(nodes), 'node')}",
        f"Admits:    {bracketed(reservation.access)}",
    ]
    links = [("Clashes with", "job", reservation.clashes), ("Nodes", "node", nodes)]
    return Details(claim.manager, lines, links)


def _the_one(kind: str, word: str, found: Mapping[tuple[str, str], T]) -> T:
    """`found` is by name and manager. Raises SchedulerError unless it has just one."""
    if not found:
        raise SchedulerError(f"there is no {kind} {word}")
    if len(found) > 1:
        choices = [f"?{urlencode({kind: name, 'manager': manager})}" for name, manager in found]
        raise SchedulerError(f"{kind} {word} is ambiguous: write {' or '.join(choices[:5])}")
    return next(iter(found.values()))
