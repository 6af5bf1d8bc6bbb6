"""The commands that change jobs. One job's failure does not stop the others."""

import re
from collections.abc import Callable, Iterator

import trio

from wikibridge.adapters.local.requests import sweep_number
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
from wikibridge.model import Cancel, Command, Outcome, Status
from wikibridge.scheduler import Decision, JobName, NoSuchJobError, Operations, SchedulerError

_ALL_HOLDS: frozenset[Hold] = frozenset(("user", "system", "batch"))
_PATTERN = r"\*|\[\w-\w\]"
_JOBS_PER_TURN = 200


def _operations(caller: Caller) -> Operations:
    return caller.daemon.scheduler.operations(caller.daemon.core.now())


def _is_operator(caller: Caller) -> bool:
    return caller.authority >= Authority.ADMIN2


def _named(word: str, caller: Caller, patterns: bool) -> list[JobName]:
    """ALL and patterns reach only the jobs that the caller may change."""
    try:
        return [_operations(caller).find(word)]
    except NoSuchJobError:
        if sweep_number(word.partition("@")[0]):
            return _in_sweep(word, caller)
        if word != "ALL" and not (patterns and re.search(_PATTERN, word)):
            raise
    # A user's regular expression could keep the daemon busy for ever; a glob cannot.
    glob = "*" if word == "ALL" else word.strip("^$").replace(".*", "*")
    found = _operations(caller).matching(glob, None if _is_operator(caller) else caller.user)
    if not found and word != "ALL":
        raise SchedulerError(f"no job that {caller.user} may change matches {word}")
    return found


def _in_sweep(word: str, caller: Caller) -> list[JobName]:
    sweep, _, manager = word.partition("@")
    glance = caller.daemon.scheduler.questions.glance
    found = [
        job
        for job in _operations(caller).matching("*", None)
        if manager in ("", job.manager)
        and (seen := glance(job.manager, job.id))
        and ("SWEEP", sweep) in seen.job.extra
    ]
    if len(managers := sorted({job.manager for job in found})) > 1:
        choices = " or ".join(f"{sweep}@{name}" for name in managers)
        raise SchedulerError(f"sweep {sweep} is ambiguous: write {choices}")
    if not found:
        raise SchedulerError(f"no unfinished job or sweep {word}")
    return found


async def _select(
    request: JobChange, caller: Caller, results: list[Result], patterns: bool
) -> list[JobName]:
    targets: dict[JobName, None] = {}
    for word in dict.fromkeys(request.jobs):
        try:
            targets |= dict.fromkeys(_named(word, caller, patterns))
        except SchedulerError as error:
            results.append(Result(word, False, str(error)))
        await trio.lowlevel.checkpoint()
    return list(targets)


def _check(job: JobName, caller: Caller) -> None:
    if not _operations(caller).exists(job):
        raise SchedulerError(f"job {job.id} has ended")
    try:
        caller.require_owner(job.owner)
    except ForbiddenError as error:
        raise ForbiddenError(f"job {job.id}: {error}") from None


async def _change_each(
    request: JobChange, caller: Caller, change: Callable[[JobName], str]
) -> list[Result]:
    results: list[Result] = []
    for count, target in enumerate(await _select(request, caller, results, patterns=True), 1):
        job = target.id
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

    def change(target: JobName) -> str:
        _operations(caller).hold(target.full, holds, message)
        job = caller.daemon.scheduler.questions.glance(target.manager, target.id)
        later = "; it has started, so that matters only if it is requeued"
        return f"has a {' and a '.join(sorted(holds))} hold" + later * bool(job and job.started)

    results = await _change_each(request, caller, change)
    await caller.await_answers({result.id for result in results if result.ok})
    return results


async def release_hold(request: ReleaseHold, caller: Caller) -> list[Result]:
    asked = request.holds or _ALL_HOLDS
    holds = asked if _is_operator(caller) else asked & {"user"}

    def change(target: JobName) -> str:
        release = _operations(caller).release(target.full, holds, deferral="batch" in holds)
        left = [f"{hold} hold" for hold in sorted(release.holds & asked)]
        left += ["deferral"] * ("batch" in asked and release.deferred)
        if left:
            raise ForbiddenError(
                f"job {target.id} keeps its {' and '.join(left)}: releasing that needs ADMIN2"
            )
        if release.held_by_manager and not release.anything:
            raise SchedulerError(
                f"job {target.id} is held in resource manager {target.manager}: release it there"
            )
        still = f", but {release.barrier}" if release.barrier else ""
        return ("is released" if release.anything else "had no such hold") + still

    return await _change_each(request, caller, change)


async def set_priority(request: SetPriority, caller: Caller) -> list[Result]:
    def change(target: JobName) -> str:
        _operations(caller).set_priority(target.full, request.priority, request.relative)
        if not request.priority:
            return "has its calculated priority again"
        if request.relative:
            return f"has its priority adjusted by {request.priority:+}"
        return f"has system priority {request.priority}"

    return await _change_each(request, caller, change)


async def set_qos(request: SetQos, caller: Caller) -> list[Result]:
    def change(target: JobName) -> str:
        _operations(caller).set_qos(target.full, request.qos, _is_operator(caller))
        return f"has QOS {request.qos}"

    return await _change_each(request, caller, change)


async def _send_each(
    request: JobChange, caller: Caller, done: str, decide: Callable[[JobName], Command]
) -> list[Result]:
    results: list[Result] = []
    by_manager: dict[str, list[JobName]] = {}
    for target in await _select(request, caller, results, patterns=False):
        by_manager.setdefault(target.manager, []).append(target)
    for manager, targets in by_manager.items():
        results += await _send(manager, targets, caller, done, decide)
    return results


async def _send(
    manager: str,
    targets: list[JobName],
    caller: Caller,
    done: str,
    decide: Callable[[JobName], Command],
) -> list[Result]:
    results: dict[str, Result] = {}
    commands: list[Command] = []

    def prepare() -> Iterator[Decision]:
        for target in targets:
            try:
                _check(target, caller)
                commands.append(decide(target))
                yield Decision(commands[-1], f"asked for by {caller.user}", by_hand=True)
            except WikibridgeError as error:
                results[target.id] = Result(target.id, False, str(error))

    try:
        if not (loop := caller.daemon.managers.get(manager)):
            raise SchedulerError(f"resource manager {manager} has been removed")
        outcomes = await loop.carry_out(lambda: list(prepare()))
    except WikibridgeError as error:
        jobs = (target.id for target in targets)
        return [Result(job, False, f"job {job}: {error}") for job in jobs]
    for command, outcome in zip(commands, outcomes, strict=True):
        if isinstance(command, Cancel) and outcome.status in (Status.REFUSED, Status.UNSENT):
            _operations(caller).keep(manager, command.job)
        results[command.job] = _result(command.job, done, outcome)
    return [results[target.id] for target in targets]


def _result(job: str, done: str, outcome: Outcome) -> Result:
    if outcome.status is Status.DONE:
        return Result(job, True, f"job {job} {done}")
    verb = "may or may not have been" if outcome.status is Status.UNKNOWN else "was not"
    return Result(job, False, f"job {job} {verb} {done}: {outcome.message or outcome.status}")


async def cancel_jobs(request: CancelJobs, caller: Caller) -> list[Result]:
    def decide(target: JobName) -> Command:
        return _operations(caller).control(target.full, "cancel")

    return await _send_each(request, caller, "cancelled", decide)


async def control_jobs(request: ControlJobs, caller: Caller) -> list[Result]:
    def decide(target: JobName) -> Command:
        return _operations(caller).control(target.full, request.action)

    return await _send_each(request, caller, request.action.removesuffix("e") + "ed", decide)


async def run_job(request: RunJob, caller: Caller) -> list[Result]:
    def decide(target: JobName) -> Command:
        operations = _operations(caller)
        if request.clear:
            operations.release(target.full, (), deferral=True)
        return operations.run(
            target.full,
            request.nodes,
            request.partition,
            ignore_policies=request.ignore_policies,
            ignore_reservations=request.ignore_reservations,
        )

    return await _send_each(request, caller, "started", decide)
