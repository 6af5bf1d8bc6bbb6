"""What a job's record must say after a move, given what it said before."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from wikibridge.conformance.behaviour.moves import WAITING, Move
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import STARTED
from wikibridge.conformance.records import Problem
from wikibridge.model import Job, JobState, Placement

CLOCK_SLACK = 5
"""Seconds by which a time may be off: a manager's hosts need not share one clock."""

_IDENTITY = {"user": "UNAME", "group": "GNAME", "account": "ACCOUNT", "wclimit": "WCLIMIT"}
_DETAILS = {"queue_time": "QUEUETIME", "job_class": "RCLASS", "qos": "QOS", "name": "JOBNAME"}
_WISHES = "requests", "partitions", "flags", "reservation", "node_access"
_TEXTS = frozenset(("COMMENT", "EXEC", "ARGS", "IWD"))


class Change(NamedTuple):
    """A job as the model has it and as it is listed. With no move, nothing should have changed."""

    before: Job
    after: Job
    move: Move | None = None
    earliest: int = 0
    """This and the next bound the time of the move, on the manager's clock."""
    latest: int = 0
    clock_known: bool = True
    """If not, those bounds are on our clock, and a time outside them may be right."""


def departures(change: Change, *, slurm: bool) -> Iterator[Problem]:
    """What is wrong with a record whose state is right. `slurm` allows for its old plugins."""
    yield from _of_identity(change.before, change.after, slurm)
    yield from _of_placement(change, slurm)
    yield from _of_start_time(change)
    yield from _of_ending(change)
    if change.move is None:
        yield from _at_rest(change.before, change.after, slurm)


def own_ending(change: Change, *, slurm: bool) -> Iterator[Problem]:
    """What is wrong with the record of a job that has ended by itself."""
    before, after = change.before, change.after
    yield from _of_identity(before, after, slurm)
    yield from _of_time("COMPLETETIME", after.completion_time, change)
    if before.state in STARTED and before.start_time:
        yield from _of_kept_start(before, after)


def task_list(placement: Placement) -> str:
    return ":".join(f"{node}*{tasks}" for node, tasks in sorted(_tasks(placement).items()))


def _tasks(placement: Placement) -> Counter[str]:
    tasks: Counter[str] = Counter()
    for share in placement:
        tasks[share.node] += share.tasks
    return tasks


def _of_identity(before: Job, after: Job, slurm: bool) -> Iterator[Problem]:
    for check, fields in ((Check.LIFE_IDENTITY, _IDENTITY), (Check.LIFE_RECORD, _DETAILS)):
        for attribute, name in fields.items():
            old, new = getattr(before, attribute), getattr(after, attribute)
            # sched/wiki shows a job's default limit only once the job has started.
            if old and new != old and not (slurm and name == "WCLIMIT"):
                lost = not new and after.state.finished
                yield Check.LIFE_RECORD if lost else check, f"has {name}={new}, and had {old}"
    # Slurm's plugins show what a job was given in place of what it asked for.
    if not (slurm or after.state.finished) and _needs(after) != _needs(before):
        check = Check.LIFE_IDENTITY if after.procs < before.procs else Check.LIFE_RECORD
        yield check, f"asks for {_needs(after)}, and asked for {_needs(before)}"
    elif not (slurm or after.state.finished):
        if any(getattr(before, wish) != getattr(after, wish) for wish in _WISHES):
            yield Check.LIFE_RECORD, "asks for other nodes, resources or flags than it did"
        for name in dict(before.extra).keys() & _TEXTS - dict(after.extra).keys():
            yield Check.LIFE_RECORD, f"has lost its {name}"


def _at_rest(before: Job, after: Job, slurm: bool) -> Iterator[Problem]:
    """What may not change without a command, besides what may not change with one."""
    if before.state in WAITING and not slurm:
        if after.placement and not before.placement:
            yield Check.LIFE_LASTS, "waits, and has gained a TASKLIST"
        if after.completion_time and not before.completion_time:
            yield Check.LIFE_LASTS, "waits, and has gained a COMPLETETIME"
        if after.start_time and not before.start_time:
            yield Check.LIFE_RECORD, "waits, and has gained a STARTTIME"
    if before.state is not JobState.SUSPENDED and after.suspended_for > before.suspended_for + 1:
        yield Check.LIFE_RECORD, f"is {after.state}, and its SUSPENDTIME grows"
    if before.state.finished:
        if before.exit_code is not None and after.exit_code != before.exit_code:
            yield Check.LIFE_KEPT, f"has EXITCODE={after.exit_code}, and had {before.exit_code}"
        if before.placement and not after.placement:
            yield Check.LIFE_KEPT, "has lost its TASKLIST since it ended"


def _needs(job: Job) -> str:
    memory = sum(request.tasks * request.memory for request in job.requests)
    return f"{job.tasks} tasks, {job.procs} processors, {memory} MB"


def _of_placement(change: Change, slurm: bool) -> Iterator[Problem]:
    before, after = change.before, change.after
    if change.move is Move.REQUEUE and after.placement:
        yield Check.LIFE_RECORD, "waits, and still has a TASKLIST"
    if after.state not in STARTED or not before.placement:
        return
    due, listed = _tasks(before.placement), _tasks(after.placement)
    if listed and listed != due:
        # Whole cores or nodes can make more tasks. With fewer, the node would be overcommitted.
        harmless = listed.keys() == due.keys() and (slurm or listed > due)
        grave = change.move.check if change.move else Check.LIFE_LASTS
        message = f"runs on {task_list(after.placement)}, not {task_list(before.placement)}"
        yield Check.LIFE_RECORD if harmless else grave, message
    elif not listed and change.move and change.move is not Move.START:
        yield Check.LIFE_RECORD, "has lost its TASKLIST"


def _of_start_time(change: Change) -> Iterator[Problem]:
    before, after = change.before, change.after
    if change.move is Move.START:
        yield from _of_time("STARTTIME", after.start_time, change)
    elif change.move is Move.REQUEUE:
        if after.start_time:
            yield Check.LIFE_RECORD, f"waits, and still has STARTTIME={after.start_time}"
        if after.suspended_for:
            yield Check.LIFE_RECORD, f"waits, and still has SUSPENDTIME={after.suspended_for}"
    elif before.state not in WAITING and before.start_time:
        yield from _of_kept_start(before, after)
    elif change.move and before.state in WAITING and after.start_time and not before.start_time:
        yield Check.LIFE_RECORD, f"never ran, and has STARTTIME={after.start_time}"
    if change.move and after.start_time and after.state in STARTED:
        if after.suspended_for > change.latest - after.start_time + CLOCK_SLACK:
            # What a run before a requeue left in it should be gone, but need not be.
            gained = after.suspended_for - before.suspended_for
            grave = change.clock_known and change.move is not Move.START
            grave = grave and gained > change.latest - after.start_time + CLOCK_SLACK
            check = Check.LIFE_TIMES if grave else Check.LIFE_RECORD
            yield check, f"has SUSPENDTIME={after.suspended_for}, longer than its run"


def _of_kept_start(before: Job, after: Job) -> Iterator[Problem]:
    if abs(after.start_time - before.start_time) > 1:
        check = Check.LIFE_TIMES if after.start_time else Check.LIFE_RECORD
        yield check, f"has STARTTIME={after.start_time}, and had {before.start_time}"


def _of_ending(change: Change) -> Iterator[Problem]:
    before, after = change.before, change.after
    if change.move and after.state.finished:
        # Slurm ends a suspended job when it last ran, which charges it rightly.
        last_ran = before.state is JobState.SUSPENDED and before.start_time > 0
        last_ran = last_ran and before.start_time <= after.completion_time < change.earliest
        for check, message in _of_time("COMPLETETIME", after.completion_time, change):
            yield Check.LIFE_RECORD if last_ran else check, message
        if after.state is JobState.COMPLETED and not after.exit_code:
            yield Check.LIFE_ENDING, "was cancelled, and reads as a success: list it as Removed"
        elif after.state is JobState.COMPLETED:
            yield Check.LIFE_RECORD, "was cancelled, and is Completed: list it as Removed"
    elif change.move and (after.completion_time or after.exit_code):
        yield Check.LIFE_RECORD, f"is {after.state}, and has a COMPLETETIME or an EXITCODE"
    elif before.state.finished:
        if before.completion_time and abs(after.completion_time - before.completion_time) > 1:
            old, new = before.completion_time, after.completion_time
            yield Check.LIFE_TIMES, f"has COMPLETETIME={new}, and had {old}"


def _of_time(name: str, value: int, change: Change) -> Iterator[Problem]:
    if not value:
        yield Check.LIFE_RECORD, f"is {change.after.state}, and has no {name}"
    elif not change.earliest - CLOCK_SLACK <= value <= change.latest + CLOCK_SLACK:
        check = Check.LIFE_TIMES if change.clock_known else Check.LIFE_RECORD
        yield check, f"has {name}={value}, for what happened at about {change.earliest}"
