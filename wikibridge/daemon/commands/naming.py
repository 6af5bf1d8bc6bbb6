"""Which jobs the words of a command stand for: ids, arrays and sweeps, ALL, and patterns."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import trio

from wikibridge.control.requests import NameJobs
from wikibridge.control.views import Named, Result
from wikibridge.daemon.handlers import Authority, Caller
from wikibridge.scheduler import JobName, NoSuchJobError, SchedulerError

_PATTERN = r"\*|\[\w-\w\]|^\^.*\["


@dataclass
class Selected:
    jobs: dict[JobName, None] = field(default_factory=dict)
    failures: list[Result] = field(default_factory=list)
    unlisted: dict[str, str] = field(default_factory=dict)
    """The words that also name elements after the last one that is listed, with its id."""

    def out_of_reach(self) -> list[Result]:
        advice = "so only its own commands reach them"
        return [
            Result(word, False, f"{word}: {_unlisted(last)}, {advice}")
            for word, last in self.unlisted.items()
        ]


def _unlisted(last: str) -> str:
    return f"the resource manager does not list the elements after {last} yet"


def unreported(caller: Caller) -> str:
    """Name the managers whose jobs the daemon cannot know yet; empty if there are none."""
    scheduler = caller.daemon.scheduler
    return "; ".join(
        f"resource manager {each.name} has not listed its jobs ({each.problem})"
        for each in caller.daemon.health().managers
        if each.name in scheduler.clusters and not scheduler.has_reported(each.name)
    )


def explain_absence(error: NoSuchJobError, caller: Caller) -> str:
    """Keep the owner of a job that is only out of sight from taking it for lost."""
    return f"{error}, but {doubt}" if (doubt := unreported(caller)) else str(error)


async def select(words: Iterable[str], caller: Caller, *, patterns: bool) -> Selected:
    """The unfinished jobs. ALL and patterns reach only those that the caller may change."""
    selected = Selected()
    for word in dict.fromkeys(words):
        try:
            if array := caller.daemon.scheduler.questions.elements(word):
                selected.jobs |= dict.fromkeys(array.jobs)
                selected.unlisted |= {word: array.listed_until} if array.listed_until else {}
            else:
                for jobs in _named(word, caller, patterns):
                    selected.jobs |= dict.fromkeys(jobs)
                    selected.unlisted |= _partly_listed(jobs, caller) if word == "ALL" else {}
                    await trio.lowlevel.checkpoint()
        except NoSuchJobError as error:
            selected.failures.append(Result(word, False, explain_absence(error, caller)))
        except SchedulerError as error:
            selected.failures.append(Result(word, False, str(error)))
        await trio.lowlevel.checkpoint()
    return selected


def _partly_listed(jobs: list[JobName], caller: Caller) -> dict[str, str]:
    """The arrays that go on, unlisted, after one of the jobs. Only Slurm's ever do."""
    questions = caller.daemon.scheduler.questions
    return {
        f"{job.id.partition('_')[0]}_*@{job.manager}": job.id
        for job in jobs
        if questions.is_last_listed(job)
    }


def _named(word: str, caller: Caller, patterns: bool) -> Iterator[list[JobName]]:
    operations = caller.daemon.scheduler.operations(caller.daemon.core.now())
    try:
        yield [operations.find(word)]
        return
    except NoSuchJobError as error:
        if word != "ALL" and not re.search(_PATTERN, word):
            raise
        if word != "ALL" and not patterns:
            raise NoSuchJobError(f"{error} (this command takes no pattern)") from None
    # A user's regular expression could keep the daemon busy for ever; a glob cannot.
    glob = "*" if word == "ALL" else word.strip("^$").replace(".*", "*")
    owner, found = None if caller.authority >= Authority.ADMIN2 else caller.user, 0
    for jobs in operations.matching(glob, owner):
        found += len(jobs)
        yield jobs
    if not found and word != "ALL":
        raise NoSuchJobError(f"no job that {caller.user} may change matches {word}")
    if word == "ALL" and (doubt := unreported(caller)):
        raise SchedulerError(f"ALL may have missed jobs: {doubt}")


async def name_jobs(request: NameJobs, caller: Caller) -> Named:
    """For the commands that look, which then ask about each job."""
    try:
        array = caller.daemon.scheduler.questions.elements(request.job, ended_too=request.ended_too)
        if array and not array.jobs:
            raise SchedulerError(f"{request.job}: {_unlisted(array.listed_until)}")
    except SchedulerError:
        if request.strict:
            raise
        array = None
    if not array:
        return Named([request.job], is_one=True)
    warnings = [_unlisted(array.listed_until)] if array.listed_until else []
    return Named([job.full for job in array.jobs], array.is_one, warnings)
