"""Gives each named job a route, and says which must wait so that their routes cross usefully."""

from collections import deque
from collections.abc import Sequence
from itertools import cycle

from msgspec.structs import astuple

from wikibridge.conformance.behaviour.jobs import Subject
from wikibridge.conformance.behaviour.moves import (
    COMPLETING,
    CUT_SHORT,
    FAILING,
    HELD,
    RERUN,
    ROUTES,
    SPARE,
    TRUSTING,
    WAITING,
    WITNESS,
    Move,
    Route,
)
from wikibridge.conformance.behaviour.placement import place
from wikibridge.conformance.checks import MUST, Check
from wikibridge.conformance.cluster import STARTED, Poll
from wikibridge.conformance.findings import Findings
from wikibridge.conformance.options import Options
from wikibridge.errors import WikibridgeError
from wikibridge.model import Job, JobState, Request

DISPLACING = (TRUSTING, RERUN)
"""Their jobs first start on the processors of the suspended witness, as a preemptor does."""
_SUPPLIES = {
    HELD: "it needs a job in Hold: name one with --job",
    COMPLETING: "it needs a job such as `sleep 5`: name one with --short-job",
    CUT_SHORT: "it needs two jobs such as `sleep 5`: name each with --short-job",
    FAILING: "it needs a job such as `sleep 5; exit 3`: name one with --failing-job",
}


def enlist(poll: Poll, options: Options, findings: Findings) -> list[Subject]:
    """Give each named job a route. One that cannot be used is a failure, and is left alone.

    Raises WikibridgeError if there is no room for one, which is no fault of the manager's.
    """
    routes: list[tuple[Job, Route]] = []
    idle, short_routes = [], cycle((COMPLETING, CUT_SHORT))
    for name in options.named:
        job = poll.jobs.get(name)
        if job is None or job.state not in WAITING:
            absent = "listed, but cannot be read" if name in poll.job_listing else "not listed"
            state = job.state if job else absent
            findings.fail(Check.LIFE_START, f"job {name} must be Idle, and is {state}")
        elif job.state is JobState.HOLD:
            routes.append((job, HELD))
        elif name in options.failing_jobs:
            routes.append((job, FAILING))
        elif name in options.short_jobs:
            routes.append((job, next(short_routes)))
        else:
            idle.append(job)
    routes[:0] = zip(_in_order_of_routes(idle, poll, options), cycle(ROUTES))
    for job, route in routes:
        if Move.START in route.moves and not place(job, poll, options):
            if findings.has_failed(*(c for c in Check if c.level == MUST or c.group == "cluster")):
                findings.fail(
                    Check.LIFE_START, f"no free nodes suit job {job.id}, as they are listed"
                )
                return []
            raise WikibridgeError(f"no free nodes suit job {job.id}: name another")
    for number, route in enumerate(ROUTES[len(idle) :], len(idle) + 1):
        reason = f"it needs {number} Idle jobs: submit more, and name each with --job"
        findings.skip(reason, *route.checks)
    for route, reason in _SUPPLIES.items():
        if not any(route is given for _, given in routes):
            findings.skip(reason, *route.checks)
    return [Subject(job, route, deque(route.moves)) for job, route in routes]


def _in_order_of_routes(idle: list[Job], poll: Poll, options: Options) -> list[Job]:
    """The witness asks for most, and the job that is first to end beside it has the same owner.

    The spare job never starts, so it is one that cannot, or else the plainest of the rest.
    """
    unfit = [job for job in idle if not place(job, poll, options)]
    jobs = sorted((job for job in idle if job not in unfit), key=_demands, reverse=True)
    for job in jobs if len(idle) > 2 else ():
        if pair := [other for other in jobs if other.user == job.user][:2][1:]:
            jobs = [job, *pair, *(other for other in jobs if other not in (job, *pair))]
            break
    jobs += unfit
    if len(jobs) > 1:
        jobs.insert(ROUTES.index(SPARE), jobs.pop())
    return jobs


def _demands(job: Job) -> tuple[int, int]:
    """In how many ways a job is more than one plain task, and its tasks."""
    pairs = zip(astuple(job.requests[0]), astuple(Request()), strict=True)
    return sum(asked != plain for asked, plain in pairs) + len(job.requests), job.tasks


def should_wait(subject: Subject, going: Sequence[Subject]) -> bool:
    """Whether a job's next move would show more if other jobs moved first.

    The witness is suspended while the others start, so that they take its processors. It runs
    whenever one of them leaves the nodes, and it is the last to end.
    """
    others = [s for s in going if s is not subject and s.route is not SPARE and s.ahead]
    if not subject.ahead or subject.route.short:
        return False
    move = subject.ahead[0]
    if subject.route is WITNESS:
        others = [other for other in others if not other.route.short]
        if move is Move.RESUME:
            return any(other.route in DISPLACING and not other.made for other in others)
        if move is Move.SUSPEND:
            return any(s.ahead[0].evicts and s.job.state in STARTED for s in others)
        return move is Move.CANCEL and bool(others)
    witness = next((other for other in others if other.route is WITNESS), None)
    if witness and move is Move.START and not subject.made:
        return len(witness.ahead) >= len(WITNESS.moves) - 1
    return bool(witness and move.evicts and witness.job.state is JobState.SUSPENDED)
