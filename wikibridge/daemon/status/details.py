"""One job, node or reservation in full, with the names of those that it is linked to."""

from msgspec import Struct

from wikibridge.control.descriptions import job_lines, node_lines
from wikibridge.control.formats import bracketed, date, duration
from wikibridge.control.requests import Name, ShowReservations
from wikibridge.daemon.commands.jobs import ended_job
from wikibridge.daemon.status.pacing import Steps, UnavailableError
from wikibridge.daemon.status.sources import Sources
from wikibridge.daemon.status.tables import give_starts
from wikibridge.daemon.status.timeline import Timeline
from wikibridge.errors import StoreError
from wikibridge.scheduler import FOREVER, NoSuchJobError, Questions, SchedulerError
from wikibridge.text import counted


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
    if subject.reservation:
        return _reservation(await sources.timeline.get(), subject)
    core, questions = sources.daemon.core, sources.daemon.scheduler.questions
    if subject.node:
        return (await sources.pacer.run(_node(questions, subject, core.now())))[0]
    name = f"{subject.job}@{subject.manager}" if subject.manager else subject.job
    try:
        return (await sources.pacer.run(_job(questions, name, subject.verbose, core.now())))[0]
    except NoSuchJobError:
        try:
            ended = await ended_job(core, name)
        except StoreError:
            # The cause names files, which the page keeps to itself.
            raise UnavailableError("the history of jobs cannot be read") from None
        if not ended:
            raise NoSuchJobError(f"there is no job {subject.job}") from None
        return Details(ended.manager, list(job_lines(ended, core.now())), gist=ended.ending)


def _job(questions: Questions, name: str, verbose: bool, now: int) -> Steps[Details]:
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
    found = questions.nodes(now, subject.node)
    nodes = [node for node in found if subject.manager in ("", node.manager)]
    if not nodes:
        raise SchedulerError(f"there is no node {subject.node}")
    # A name may lack its domain, so it can stand for others too.
    node = min(nodes, key=lambda node: node.name != subject.node)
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
    for each in timeline.reservations.rows:
        claim = each.claim
        if claim.id == subject.reservation and subject.manager in ("", claim.manager):
            ends = claim.end < FOREVER
            lines = [
                f"{claim.kind} reservation {claim.id}",
                "",
                f"StartTime: {date(claim.start)}",
                f"EndTime:   {date(claim.end if ends else None)}",
                f"Duration:  {duration(claim.end - claim.start if ends else None)}",
                f"Size:      {counted(claim.procs, 'proc')} on {counted(len(each.nodes), 'node')}",
                f"Admits:    {bracketed(each.access)}",
            ]
            links = [("Clashes with", "job", each.clashes), ("Nodes", "node", each.nodes)]
            return Details(claim.manager, lines, links)
    raise SchedulerError(f"there is no reservation {subject.reservation}")
