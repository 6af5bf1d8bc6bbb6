"""Sorts plugins by what they do, and keeps their faults from spreading."""

from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar

import msgspec
import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import ArrayLike

from wikibridge.model import Job, Request
from wikibridge.scheduler import interfaces
from wikibridge.scheduler.arrays import FOREVER, Floats
from wikibridge.scheduler.results import Notice, Refusal
from wikibridge.scheduler.state.queue import JobColumns
from wikibridge.scheduler.state.stored import FinishedJob

P = ParamSpec("P")
T = TypeVar("T")
_MOST_FAULTS = 1000


class Plugins:
    """A plugin that raises or answers nonsense is noted once, and its answer left out."""

    def __init__(self, plugins: Iterable[object], notices: list[Notice]) -> None:
        every = list(plugins)
        self.admissions = [p for p in every if isinstance(p, interfaces.Admission)]
        self.priorities = [p for p in every if isinstance(p, interfaces.Priority)]
        self.rules = [p for p in every if isinstance(p, interfaces.Rule)]
        self.node_choices = [p for p in every if isinstance(p, interfaces.NodeChoice)]
        self.distributions = [p for p in every if isinstance(p, interfaces.Distribution)]
        self.backfills = [p for p in every if isinstance(p, interfaces.Backfill)]
        self.observers = [p for p in every if isinstance(p, interfaces.Observer)]
        self.banks = [p for p in every if isinstance(p, interfaces.Bank)]
        self._notices = notices
        self._faults: set[tuple[str, str]] = set()

    def guarded(
        self, plugin: object, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        try:
            return call(*args, **kwargs)
        except (Exception, SystemExit) as error:
            name = f"{type(plugin).__module__}.{type(plugin).__qualname__}"
            trace = error.__traceback__
            while trace and trace.tb_next:
                trace = trace.tb_next
            place = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else ""
            if (name, place) not in self._faults and len(self._faults) < _MOST_FAULTS:
                self._faults.add((name, place))
                details: dict[str, object] = {"plugin": name, "error": repr(error), "at": place}
                self._notices.append(Notice("error", "plugin failed", details))
            return None

    def admit(self, job: Job) -> tuple[Job, Refusal | None]:
        for plugin in self.admissions:
            answer = self.guarded(plugin, _admit, plugin, job)
            if isinstance(answer, Refusal):
                return job, answer
            job = answer or job
        return job, None

    def prioritize(self, jobs: JobColumns, priority: Floats) -> Floats:
        for plugin in self.priorities:
            answer = self.guarded(plugin, _prioritize, plugin, jobs, priority.copy())
            priority = priority if answer is None else answer
        return priority

    def check(self, job: Job, now: int) -> Refusal | None:
        for plugin in self.rules:
            if refusal := self.guarded(plugin, _check, plugin, job, now):
                return refusal
        return None

    def score_nodes(
        self, plugin: interfaces.NodeChoice, offer: interfaces.NodeOffer
    ) -> Floats | None:
        return self.guarded(plugin, lambda: _numbers(plugin.score_nodes(offer), len(offer.indices)))

    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> list[int] | None:
        plugin = self.distributions[-1]
        return self.guarded(plugin, _distribute, plugin, job, request, tuple(room))

    def backfill(self, jobs: JobColumns, gap: interfaces.Gap) -> JobColumns:
        """The last backfill policy that works decides."""
        for plugin in reversed(self.backfills):
            if (chosen := self.guarded(plugin, _backfill, plugin, jobs, gap)) is not None:
                return chosen
        return jobs

    def job_finished(self, job: FinishedJob, user: int) -> None:
        for plugin in self.observers:
            self.guarded(plugin, plugin.job_finished, job, user)


# Each of these asks a plugin, and raises if the scheduler could not safely use the answer.


def _admit(plugin: interfaces.Admission, job: Job) -> Job | Refusal:
    answer = plugin.admit(job)
    if not isinstance(answer, Job | Refusal):
        raise TypeError("admit must return a Job or a Refusal")
    if isinstance(answer, Refusal):
        return _in_words(answer)
    if answer is job:
        return job
    amended = msgspec.convert(msgspec.to_builtins(answer), Job)
    if len(amended.requests) != len(job.requests):
        raise ValueError("admit may not change the number of requests")
    changed = [new for old, new in zip(astuple(job), astuple(amended), strict=True) if new != old]
    if not all(0 <= figure < FOREVER for figure in _figures(tuple(changed))):
        raise ValueError("admit gave a negative or huge number")
    # What the job is and where it runs remain the manager's word.
    return replace(amended, id=job.id, state=job.state, placement=job.placement)


def _prioritize(plugin: interfaces.Priority, jobs: JobColumns, priority: Floats) -> Floats:
    return _numbers(plugin.prioritize(jobs, priority), len(jobs))


def _check(plugin: interfaces.Rule, job: Job, now: int) -> Refusal | None:
    if not isinstance(answer := plugin.check(job, now), Refusal | None):
        raise TypeError("check must return a Refusal or None")
    return answer and _in_words(answer)


def _distribute(
    plugin: interfaces.Distribution, job: Job, request: Request, room: Sequence[int]
) -> list[int]:
    counts = [int(count) for count in plugin.distribute(job, request, room)]
    fits = all(1 <= count <= most for count, most in zip(counts, room, strict=True))
    if not fits or sum(counts) != request.tasks:
        raise ValueError(f"{counts} does not share {request.tasks} tasks within {room}")
    return counts


def _backfill(plugin: interfaces.Backfill, jobs: JobColumns, gap: interfaces.Gap) -> JobColumns:
    return jobs.subset(np.asarray(plugin.backfill(jobs, gap), np.int64).ravel())


def _numbers(answer: ArrayLike, count: int) -> Floats:
    numbers = np.asarray(answer, np.float64)
    if numbers.shape != (count,) or np.isnan(numbers).any():
        raise ValueError(f"expected {count} numbers")
    return numbers


def _in_words(refusal: Refusal) -> Refusal:
    if not (isinstance(refusal.rule, str) and isinstance(refusal.text, str)):
        raise TypeError("a Refusal's rule and text are strings")
    return refusal


def _figures(value: object) -> set[int]:
    """Every whole number in it, however deep."""
    if isinstance(value, msgspec.Struct):
        value = astuple(value)
    if isinstance(value, tuple):
        return set().union(*map(_figures, value))
    return {value} if isinstance(value, int) else set()
