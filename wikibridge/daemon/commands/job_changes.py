"""The commands that change jobs. One job's failure does not stop the others."""

from collections.abc import Callable, Iterator
from itertools import islice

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
from wikibridge.daemon.commands.naming import Selected, select
from wikibridge.daemon.handlers import Authority, Caller, ForbiddenError
from wikibridge.errors import WikibridgeError
from wikibridge.model import Cancel, Command, Outcome, Status
from wikibridge.scheduler import Decision, JobName, Operations, SchedulerError

_ALL_HOLDS: frozenset[Hold] = frozenset(("user", "system", "batch"))
_JOBS_PER_TURN = 200
_LISTED_WITHIN = 30


def _operations(caller: Caller) -> Operations:
    return caller.daemon.scheduler.operations(caller.daemon.core.now())


def _is_operator(caller: Caller) -> bool:
    return caller.authority >= Authority.ADMIN2


def _check(job: JobName, caller: Caller, operations: Operations) -> None:
    if not operations.exists(job):
        raise SchedulerError(f"job {job.id} has ended")
    try:
        caller.require_owner(job.owner)
    except ForbiddenError as error:
        raise ForbiddenError(f"job {job.id}: {error}") from None


async def _change_each(
    request: JobChange, caller: Caller, change: Callable[[Operations, JobName], str]
) -> list[Result]:
    selected = await select(request.jobs, caller, patterns=True)
    results = selected.failures + selected.out_of_reach()
    targets = iter(selected.jobs)
    while some := list(islice(targets, _JOBS_PER_TURN)):
        operations = _operations(caller)
        for target in some:
            job = target.id
            try:
                # In a long queue some job always ends before its turn, and that is no failure.
                if "ALL" not in request.jobs or operations.exists(target):
                    _check(target, caller, operations)
                    results.append(Result(job, True, f"job {job} {change(operations, target)}"))
            except WikibridgeError as error:
                results.append(Result(job, False, str(error)))
        if len(some) == _JOBS_PER_TURN:
            caller.daemon.core.save_if_many()
            await trio.lowlevel.checkpoint()
    return results


async def set_hold(request: SetHold, caller: Caller) -> list[Result]:
    holds = request.holds or frozenset(["batch" if _is_operator(caller) else "user"])
    if holds != {"user"}:
        caller.require(Authority.ADMIN2)
    message = f"{request.message} ({caller.user})" if request.message else f"set by {caller.user}"

    def change(operations: Operations, target: JobName) -> str:
        operations.hold(target.full, holds, message)
        job = caller.daemon.scheduler.questions.glance(target.manager, target.id)
        later = "; it has started, so that matters only if it is requeued"
        return f"has a {' and a '.join(sorted(holds))} hold" + later * bool(job and job.started)

    results = await _change_each(request, caller, change)
    await caller.await_answers({result.id for result in results if result.ok})
    return results


async def release_hold(request: ReleaseHold, caller: Caller) -> list[Result]:
    asked = request.holds or _ALL_HOLDS
    holds = asked if _is_operator(caller) else asked & {"user"}

    def change(operations: Operations, target: JobName) -> str:
        release = operations.release(target.full, holds, deferral="batch" in holds)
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
    def change(operations: Operations, target: JobName) -> str:
        operations.set_priority(target.full, request.priority, request.relative)
        if not request.priority:
            return "has its calculated priority again"
        if request.relative:
            return f"has its priority adjusted by {request.priority:+}"
        return f"has system priority {request.priority}"

    return await _change_each(request, caller, change)


async def set_qos(request: SetQos, caller: Caller) -> list[Result]:
    def change(operations: Operations, target: JobName) -> str:
        operations.set_qos(target.full, request.qos, _is_operator(caller))
        return f"has QOS {request.qos}"

    return await _change_each(request, caller, change)


async def _send_each(
    request: JobChange, caller: Caller, done: str, decide: Callable[[JobName], Command]
) -> list[Result]:
    selected = await select(request.jobs, caller, patterns=False)
    results, sent = selected.failures, set[JobName]()
    while fresh := [job for job in selected.jobs if job not in sent]:
        sent.update(fresh)
        for manager in dict.fromkeys(job.manager for job in fresh):
            targets = [job for job in fresh if job.manager == manager]
            results += await _send(manager, targets, caller, done, decide)
        if selected.unlisted and isinstance(request, CancelJobs) and results[-1].ok:
            selected = await _next_listed(selected, sent, caller)
    return results + selected.out_of_reach()


async def _next_listed(selected: Selected, sent: set[JobName], caller: Caller) -> Selected:
    """Wait for the elements of an array that come into view as those before them are cancelled."""
    with trio.move_on_after(2 * caller.daemon.settings.server.poll_interval + _LISTED_WITHIN):
        while selected.unlisted and sent.issuperset(selected.jobs):
            # An empty part keeps the client from giving up.
            await caller.send([])
            await trio.sleep(0.2)
            selected = await select(list(selected.unlisted), caller, patterns=False)
    return selected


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
                _check(target, caller, _operations(caller))
                commands.append(decide(target))
                yield Decision(commands[-1], f"asked for by {caller.user}", by_hand=True)
            except WikibridgeError as error:
                results[target.id] = Result(target.id, False, str(error))

    try:
        if not (loop := caller.daemon.managers.get(manager)):
            raise SchedulerError(f"resource manager {manager} has been removed")
        outcomes = await loop.carry_out(prepare)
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
