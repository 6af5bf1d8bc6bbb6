"""The commands that change jobs. One job's failure does not stop the others."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import trio

from wikibridge.control.requests import (
    CancelJobs,
    ControlJobs,
    Hold,
    JobChange,
    ReleaseHold,
    RunJob,
    SetHold,
    SetPriority,
    SetQos,
)
from wikibridge.control.views import Result
from wikibridge.daemon.handlers import Authority, Caller, ForbiddenError
from wikibridge.errors import WikibridgeError
from wikibridge.model import Cancel, Command, JobState, Outcome, Status
from wikibridge.scheduler import Decision
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.operations import Operations
from wikibridge.scheduler.results import NoSuchJobError, SchedulerError
from wikibridge.scheduler.state.jobs import Entry

_ALL_HOLDS: frozenset[Hold] = frozenset(("user", "system", "batch"))
_PATTERN = r"\*|\[\w-\w\]"
_JOBS_PER_TURN = 200


class _Target(NamedTuple):
    cluster: Cluster
    entry: Entry

    @property
    def key(self) -> str:
        return f"{self.entry.job.id}@{self.cluster.name}"


def _operations(caller: Caller) -> Operations:
    return Operations(caller.daemon.scheduler, caller.daemon.core.now())


def _is_operator(caller: Caller) -> bool:
    return caller.authority >= Authority.ADMIN2


def _named(word: str, caller: Caller, patterns: bool) -> list[_Target]:
    """ALL and patterns reach only the jobs that the caller may change."""
    scheduler = caller.daemon.scheduler
    try:
        return [_Target(*scheduler.find(word))]
    except NoSuchJobError:
        if word != "ALL" and not (patterns and re.search(_PATTERN, word)):
            raise
    # A user's regular expression could keep the daemon busy for ever; a glob cannot.
    glob = "*" if word == "ALL" else word.strip("^$").replace(".*", "*")
    matches = re.compile(fnmatch.translate(glob)).match
    found = [
        _Target(cluster, entry)
        for cluster in scheduler.clusters.values()
        for job, entry in cluster.entries.items()
        if (_is_operator(caller) or entry.reported.user == caller.user)
        and (matches(job) or matches(job.partition(".")[0]))
    ]
    if not found and word != "ALL":
        raise SchedulerError(f"no job that {caller.user} may change matches {word}")
    return found


async def _select(
    request: JobChange, caller: Caller, results: list[Result], patterns: bool
) -> list[_Target]:
    targets: dict[Entry, _Target] = {}
    for word in dict.fromkeys(request.jobs):
        try:
            targets |= {target.entry: target for target in _named(word, caller, patterns)}
        except SchedulerError as error:
            results.append(Result(word, False, str(error)))
        await trio.lowlevel.checkpoint()
    return list(targets.values())


def _check(target: _Target, caller: Caller) -> None:
    job = target.entry.reported
    if target.cluster.entries.get(job.id) is not target.entry:
        raise SchedulerError(f"job {job.id} has ended")
    try:
        caller.require_owner(job.user)
    except ForbiddenError as error:
        raise ForbiddenError(f"job {job.id}: {error}") from None


async def _mark_each(
    request: JobChange, caller: Caller, change: Callable[[_Target], str]
) -> list[Result]:
    results: list[Result] = []
    for count, target in enumerate(await _select(request, caller, results, patterns=True), 1):
        job = target.entry.job.id
        try:
            _check(target, caller)
            results.append(Result(job, True, f"job {job} {change(target)}"))
        except WikibridgeError as error:
            results.append(Result(job, False, str(error)))
        if not count % _JOBS_PER_TURN:
            await trio.lowlevel.checkpoint()
    return results


async def set_hold(request: SetHold, caller: Caller) -> list[Result]:
    holds = request.holds or frozenset(["batch" if _is_operator(caller) else "user"])
    if holds != {"user"}:
        caller.require(Authority.ADMIN2)
    message = f"{request.message} ({caller.user})" if request.message else f"set by {caller.user}"

    def change(target: _Target) -> str:
        _operations(caller).hold(target.key, holds, message)
        later = "; it has started, so that matters only if it is requeued"
        return f"has a {' and a '.join(sorted(holds))} hold" + later * bool(target.entry.activity)

    return await _mark_each(request, caller, change)


async def release_hold(request: ReleaseHold, caller: Caller) -> list[Result]:
    asked = request.holds or _ALL_HOLDS
    holds = asked if _is_operator(caller) else asked & {"user"}

    def change(target: _Target) -> str:
        cluster, entry = target
        released = _operations(caller).release(target.key, holds, deferral="batch" in holds)
        marks = cluster.marks_of(entry)
        left = [f"{hold} hold" for hold in sorted(marks.holds & asked)]
        left += ["deferral"] * ("batch" in asked and marks.deferred_until > cluster.now)
        if left:
            raise ForbiddenError(
                f"job {entry.job.id} keeps its {' and '.join(left)}: releasing that needs ADMIN2"
            )
        if entry.job.state is JobState.HOLD and not released:
            raise SchedulerError(
                f"job {entry.job.id} is held in resource manager {cluster.name}: release it there"
            )
        still = f", but {entry.barrier.text}" if entry.barrier and not entry.activity else ""
        return ("is released" if released else "had no such hold") + still

    return await _mark_each(request, caller, change)


async def set_priority(request: SetPriority, caller: Caller) -> list[Result]:
    def change(target: _Target) -> str:
        _operations(caller).set_priority(target.key, request.priority, request.relative)
        if not request.priority:
            return "has its calculated priority again"
        if request.relative:
            return f"has its priority adjusted by {request.priority:+}"
        return f"has system priority {request.priority}"

    return await _mark_each(request, caller, change)


async def set_qos(request: SetQos, caller: Caller) -> list[Result]:
    def change(target: _Target) -> str:
        _operations(caller).set_qos(target.key, request.qos, _is_operator(caller))
        return f"has QOS {request.qos}"

    return await _mark_each(request, caller, change)


async def _send_each(
    request: JobChange, caller: Caller, done: str, decide: Callable[[_Target], Command]
) -> list[Result]:
    results: list[Result] = []
    by_manager: dict[str, list[_Target]] = {}
    for target in await _select(request, caller, results, patterns=False):
        by_manager.setdefault(target.cluster.name, []).append(target)
    for manager, targets in by_manager.items():
        results += await _send(manager, targets, caller, done, decide)
    return results


async def _send(
    manager: str,
    targets: list[_Target],
    caller: Caller,
    done: str,
    decide: Callable[[_Target], Command],
) -> list[Result]:
    results: dict[str, Result] = {}
    commands: list[Command] = []

    def prepare() -> Iterator[Decision]:
        for target in targets:
            try:
                _check(target, caller)
                commands.append(decide(target))
                yield Decision(commands[-1], f"asked for by {caller.user}")
            except WikibridgeError as error:
                results[target.entry.job.id] = Result(target.entry.job.id, False, str(error))

    try:
        if not (loop := caller.daemon.managers.get(manager)):
            raise SchedulerError(f"resource manager {manager} has been removed")
        outcomes = await loop.carry_out(lambda: list(prepare()))
    except WikibridgeError as error:
        jobs = (target.entry.job.id for target in targets)
        return [Result(job, False, f"job {job}: {error}") for job in jobs]
    for command, outcome in zip(commands, outcomes, strict=True):
        if isinstance(command, Cancel) and outcome.status in (Status.REFUSED, Status.UNSENT):
            _operations(caller).keep(manager, command.job)
        results[command.job] = _result(command.job, done, outcome)
    return [results[target.entry.job.id] for target in targets]


def _result(job: str, done: str, outcome: Outcome) -> Result:
    if outcome.status is Status.DONE:
        return Result(job, True, f"job {job} {done}")
    verb = "may or may not have been" if outcome.status is Status.UNKNOWN else "was not"
    return Result(job, False, f"job {job} {verb} {done}: {outcome.message or outcome.status}")


async def cancel_jobs(request: CancelJobs, caller: Caller) -> list[Result]:
    def decide(target: _Target) -> Command:
        return _operations(caller).control(target.key, "cancel")[1]

    return await _send_each(request, caller, "cancelled", decide)


async def control_jobs(request: ControlJobs, caller: Caller) -> list[Result]:
    def decide(target: _Target) -> Command:
        return _operations(caller).control(target.key, request.action)[1]

    return await _send_each(request, caller, request.action.removesuffix("e") + "ed", decide)


async def run_job(request: RunJob, caller: Caller) -> list[Result]:
    def decide(target: _Target) -> Command:
        operations = _operations(caller)
        if request.clear:
            operations.release(target.key, (), deferral=True)
        return operations.run(
            target.key,
            request.nodes,
            request.partition,
            ignore_policies=request.ignore_policies,
            ignore_reservations=request.ignore_reservations,
        )[1]

    return await _send_each(request, caller, "started", decide)
