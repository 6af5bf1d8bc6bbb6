"""Sorts plugins by what they do, and keeps their faults from spreading."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from wikibridge.model import Job, Request
from wikibridge.scheduler import interfaces
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.queue import JobColumns
from wikibridge.scheduler.records import FinishedJob
from wikibridge.scheduler.verdicts import Notice, Refusal

T = TypeVar("T")
_MOST_FAULTS = 1000


def _numbers(answer: ArrayLike, count: int) -> Floats:
    numbers = np.asarray(answer, np.float64)
    if numbers.shape != (count,) or np.isnan(numbers).any():
        raise ValueError(f"expected {count} numbers")
    return numbers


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

    def guarded(self, plugin: object, call: Callable[[], T]) -> T | None:
        try:
            return call()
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
        def ask(plugin: interfaces.Admission) -> Job | Refusal:
            answer = plugin.admit(job)
            if not isinstance(answer, Job | Refusal):
                raise TypeError("admit must return a Job or a Refusal")
            return answer if isinstance(answer, Refusal) else _checked(answer, job)

        for plugin in self.admissions:
            answer = self.guarded(plugin, lambda: ask(plugin))  # noqa: B023
            if isinstance(answer, Refusal):
                return job, answer
            job = answer or job
        return job, None

    def prioritize(self, jobs: JobColumns, priority: Floats) -> Floats:
        for plugin in self.priorities:
            answer = self.guarded(
                plugin,
                lambda: _numbers(plugin.prioritize(jobs, priority.copy()), len(jobs)),  # noqa: B023
            )
            priority = priority if answer is None else answer
        return priority

    def check(self, job: Job, now: int) -> Refusal | None:
        def ask(plugin: interfaces.Rule) -> Refusal | None:
            if not isinstance(answer := plugin.check(job, now), Refusal | None):
                raise TypeError("check must return a Refusal or None")
            return answer

        for plugin in self.rules:
            if refusal := self.guarded(plugin, lambda: ask(plugin)):  # noqa: B023
                return refusal
        return None

    def score_nodes(
        self, plugin: interfaces.NodeChoice, offer: interfaces.NodeOffer
    ) -> Floats | None:
        return self.guarded(plugin, lambda: _numbers(plugin.score_nodes(offer), len(offer.indices)))

    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> list[int] | None:
        def ask() -> list[int]:
            counts = [int(count) for count in plugin.distribute(job, request, tuple(room))]
            fits = all(1 <= count <= most for count, most in zip(counts, room, strict=True))
            if not fits or sum(counts) != request.tasks:
                raise ValueError(f"{counts} does not share {request.tasks} tasks within {room}")
            return counts

        plugin = self.distributions[-1]
        return self.guarded(plugin, ask)

    def backfill(self, jobs: JobColumns, gap: interfaces.Gap) -> JobColumns:
        """The last backfill policy that works decides."""
        for plugin in reversed(self.backfills):
            chosen = self.guarded(
                plugin,
                lambda: jobs.subset(_positions(plugin.backfill(jobs, gap))),  # noqa: B023
            )
            if chosen is not None:
                return chosen
        return jobs

    def job_finished(self, job: FinishedJob, user: int) -> None:
        for plugin in self.observers:
            self.guarded(plugin, lambda: plugin.job_finished(job, user))  # noqa: B023


def _positions(answer: ArrayLike) -> Ints:
    return np.asarray(answer, np.int64).ravel()


def _checked(amended: Job, job: Job) -> Job:
    """What the job is and where it runs remain the manager's word."""
    if amended is job:
        return job
    amended = msgspec.convert(msgspec.to_builtins(amended), Job)
    if len(amended.requests) != len(job.requests):
        raise ValueError("admit may not change the number of requests")
    return replace(amended, id=job.id, state=job.state, placement=job.placement)
