"""Calls plugins, and keeps their faults from spreading."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import msgspec
import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import ArrayLike

from wikibridge.model import Counts, Job, Request
from wikibridge.scheduler import interfaces
from wikibridge.scheduler.arrays import FOREVER, Floats, Ints
from wikibridge.scheduler.interfaces import JobColumns, NodeOffer, Running
from wikibridge.scheduler.results import Notice, Refusal
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.stored import FinishedJob

P = ParamSpec("P")
T = TypeVar("T")
FAILED = "plugin failed"
"""The event in the log, and the rule of a job that waits for that reason."""
_MOST_FAULTS = 1000
_read_job = msgspec.msgpack.Decoder(Job).decode
"""A round trip checks the type of every field."""
_LONGEST_CAUSE = 200
_OUR_CODE = f"{Path(__file__).parents[2]}/"


class PluginInterrupted(BaseException):
    """Raised inside a plugin that hangs. It is no Exception, so that the plugin lets it pass."""


@dataclass(slots=True)
class Fault:
    """Stands for the answer of a plugin that raised, or that answered nonsense."""

    plugin: str
    error: str

    def refusal(self) -> Refusal:
        return Refusal(FAILED, f"plugin {self.plugin} failed: {self.error[:_LONGEST_CAUSE]}")


def plugin_name(plugin: object) -> str:
    return f"{type(plugin).__module__}.{type(plugin).__qualname__}"


class PluginCalls:
    """Every call of a plugin goes through here, where another thread can see one that hangs."""

    def __init__(self) -> None:
        self.current: tuple[object] | None = None
        """The plugin that is being called, in a new tuple for each call."""
        self.suspended: set[int] = set()
        """The ids of plugins that have hung. Calls of them fail at once."""
        self.notices: list[Notice] = []
        self._faults: set[tuple[str, str, str]] = set()

    def is_suspended(self, plugin: object) -> bool:
        return id(plugin) in self.suspended

    def failures(self, plugins: Iterable[object]) -> list[str]:
        """The hooks that have ever failed. Anyone may ask, so errors stay in the log."""
        names = set(map(plugin_name, plugins))
        return [
            f"plugin {name} has failed in {hook} since the daemon started; the log has the error"
            for name, hook in sorted({fault[:2] for fault in self._faults})
            if name in names
        ]

    def call(
        self, plugin: object, hook: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | Fault:
        if self.suspended and self.is_suspended(plugin):
            return Fault(plugin_name(plugin), "it hung, and is not called for a while")
        try:
            try:
                self.current = (plugin,)
                return hook(*args, **kwargs)
            finally:
                self.current = None
        except (Exception, SystemExit, PluginInterrupted) as error:
            self.current = None
            return self._note(plugin_name(plugin), getattr(hook, "__name__", "").lstrip("_"), error)

    def _note(self, name: str, hook: str, error: BaseException) -> Fault:
        """Log each place of failure once. A wrong answer has no place in the plugin."""
        frames = traceback.walk_tb(error.__traceback__)
        places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
        place = next((each for each in reversed(places) if not each.startswith(_OUR_CODE)), "")
        if (name, hook, place) not in self._faults and len(self._faults) < _MOST_FAULTS:
            self._faults.add((name, hook, place))
            details: dict[str, object] = {"plugin": name, "hook": hook, "error": repr(error)}
            self.notices.append(Notice("error", FAILED, details | {"at": place or "its answer"}))
        return Fault(name, repr(error))


class Plugins:
    """A hook that guards a start makes its job wait if it fails. Other failures are left out."""

    def __init__(self, plugins: Iterable[object], calls: PluginCalls) -> None:
        every, self.call, self.is_suspended = list(plugins), calls.call, calls.is_suspended
        self.admissions = [p for p in every if isinstance(p, interfaces.Admission)]
        self.durations = [p for p in every if isinstance(p, interfaces.Duration)]
        self.priorities = [p for p in every if isinstance(p, interfaces.Priority)]
        self.rules = [(p, _wants_running(p)) for p in every if isinstance(p, interfaces.Rule)]
        self.node_scores = [p for p in every if isinstance(p, interfaces.NodeChoice)]
        self.node_sets = [p for p in every if isinstance(p, interfaces.NodeSetChoice)]
        self.choose_nodes = bool(self.node_scores or self.node_sets)
        self.distributions = [p for p in every if isinstance(p, interfaces.Distribution)]
        self.backfills = [p for p in every if isinstance(p, interfaces.Backfill)]
        self.start_observers = [p for p in every if isinstance(p, interfaces.StartObserver)]
        self.observers = [p for p in every if isinstance(p, interfaces.Observer)]
        self.banks = [p for p in every if isinstance(p, interfaces.Bank)]

    def admit(self, job: Job) -> tuple[Job, Refusal | None]:
        for plugin in self.admissions:
            answer = self.call(plugin, _admit, plugin, job)
            if not isinstance(answer, Job):
                return job, answer.refusal() if isinstance(answer, Fault) else answer
            job = answer
        return job, None

    def plan_duration(self, job: Job, wclimit: int) -> int:
        """The last plugin that has an answer decides."""
        for plugin in reversed(self.durations):
            if isinstance(seconds := self.call(plugin, _plan_duration, plugin, job), int):
                return min(max(seconds, 1), wclimit)
        return wclimit

    def prioritize(self, jobs: Jobs, priority: Floats, running: Running) -> Floats:
        for plugin in self.priorities:
            answer = self.call(plugin, _prioritize, plugin, jobs, priority.copy(), running)
            priority = priority if isinstance(answer, Fault) else answer
        return priority

    def check(self, job: Job, now: int, running: Running) -> Refusal | None:
        for plugin, wants_running in self.rules:
            more = {"running": running} if wants_running else {}
            if answer := self.call(plugin, _check, plugin, job, now, more):
                return answer.refusal() if isinstance(answer, Fault) else answer
        return None

    def rank_nodes(self, plugin: interfaces.NodeChoice, offer: NodeOffer) -> Ints | Fault:
        return self.call(plugin, score_nodes, plugin, offer)

    def choose_node_set(self, plugin: interfaces.NodeSetChoice, offer: NodeOffer) -> Ints | Fault:
        return self.call(plugin, _choose_nodes, plugin, offer)

    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> list[int] | None:
        plugin = self.distributions[-1]
        answer = self.call(plugin, _distribute, plugin, job, request, tuple(room))
        return None if isinstance(answer, Fault) else answer

    def backfill(self, jobs: Jobs, gap: interfaces.Gap, running: Running) -> Jobs:
        """The last backfill policy that works decides."""
        for plugin in reversed(self.backfills):
            if isinstance(chosen := self.call(plugin, _backfill, plugin, jobs, gap, running), Jobs):
                return chosen
        return jobs

    def job_started(self, job: interfaces.RunningJob) -> None:
        for plugin in self.start_observers:
            self.call(plugin, plugin.job_started, job)

    def job_finished(self, job: FinishedJob, user: int) -> None:
        for plugin in self.observers:
            self.call(plugin, plugin.job_finished, job, user)


def _wants_running(rule: interfaces.Rule) -> bool:
    return callable(rule.check) and "running" in inspect.signature(rule.check).parameters


# Each of these asks a plugin, and raises if the scheduler could not safely use the answer.


def _admit(plugin: interfaces.Admission, job: Job) -> Job | Refusal:
    answer = plugin.admit(job)
    if not isinstance(answer, Job | Refusal):
        raise TypeError("admit must return a Job or a Refusal")
    if isinstance(answer, Refusal):
        return _checked(answer)
    if answer is job:
        return job
    amended = _read_job(msgspec.msgpack.encode(answer))
    if len(amended.requests) != len(job.requests):
        raise ValueError("admit may not change the number of requests")
    changed = [new for old, new in zip(astuple(job), astuple(amended), strict=True) if new != old]
    if not all(0 <= figure < FOREVER for figure in _figures(tuple(changed))):
        raise ValueError("admit gave a negative or huge number")
    requests = job.requests
    if amended.requests != requests:
        requests = tuple(map(_no_smaller, amended.requests, requests))
    # What the job is and where it runs remain the manager's word.
    return replace(amended, id=job.id, state=job.state, placement=job.placement, requests=requests)


def _no_smaller(amended: Request, reported: Request) -> Request:
    """A task takes what its manager gives it, so booking less would overcommit the node."""

    def most(new: Counts, old: Counts) -> Counts:
        return tuple(dict(sorted(new + old)).items())

    amounts = ("procs", "memory", "disk", "swap", "node_memory", "all_memory")
    return replace(
        amended,
        gres=most(amended.gres, reported.gres),
        node_gres=most(amended.node_gres, reported.node_gres),
        **{name: max(getattr(amended, name), getattr(reported, name)) for name in amounts},
    )


def _plan_duration(plugin: interfaces.Duration, job: Job) -> int | None:
    return None if (seconds := plugin.plan_duration(job)) is None else int(min(seconds, FOREVER))


def _prioritize(
    plugin: interfaces.Priority, jobs: Jobs, priority: Floats, running: Running
) -> Floats:
    return _numbers(plugin.prioritize(JobColumns(jobs, running), priority), len(jobs))


def _check(plugin: Any, job: Job, now: int, more: dict[str, Running]) -> Refusal | None:
    if not isinstance(answer := plugin.check(job, now, **more), Refusal | None):
        raise TypeError("check must return a Refusal or None")
    return answer and _checked(answer)


def score_nodes(plugin: interfaces.NodeChoice, offer: NodeOffer) -> Ints:
    """Return the positions of the nodes that may be used, the best first."""
    count = len(offer.indices)
    scores = _numbers(plugin.score_nodes(offer), count)
    return (-scores).argsort(kind="stable")[: np.count_nonzero(scores > -np.inf)]


def _choose_nodes(plugin: interfaces.NodeSetChoice, offer: NodeOffer) -> Ints:
    offered = np.arange(len(offer.indices))
    if (answer := plugin.choose_nodes(offer)) is None:
        return offered
    positions = np.asarray(answer)
    if not positions.size:
        return offered[:0]
    # Indexing takes a mask too, and refuses anything that is out of range or not whole.
    chosen: Ints = offered[positions]
    if chosen.ndim != 1 or len(np.unique(chosen)) < len(chosen):
        raise ValueError("choose_nodes must return a list of positions, each only once")
    return chosen


def _distribute(
    plugin: interfaces.Distribution, job: Job, request: Request, room: Sequence[int]
) -> list[int]:
    counts = [int(count) for count in plugin.distribute(job, request, room)]
    fits = all(1 <= count <= most for count, most in zip(counts, room, strict=True))
    if not fits or sum(counts) != request.tasks:
        raise ValueError(
            f"{counts} must sum to {request.tasks}, each from 1 to its entry in {room}"
        )
    return counts


def _backfill(
    plugin: interfaces.Backfill, jobs: Jobs, gap: interfaces.Gap, running: Running
) -> Jobs:
    positions = plugin.backfill(JobColumns(jobs, running), gap)
    return jobs.subset(np.asarray(positions, np.int64).ravel())


def _numbers(answer: ArrayLike, count: int) -> Floats:
    numbers = np.array(answer, np.float64)
    if numbers.shape != (count,) or np.isnan(numbers).any():
        raise ValueError(f"it must return an array of {count} numbers, with no NaN")
    return numbers


def _checked(refusal: Refusal) -> Refusal:
    if not (isinstance(refusal.rule, str) and isinstance(refusal.text, str)):
        raise TypeError("a Refusal's rule and text are strings")
    return replace(refusal, never=bool(refusal.never), retry_at=int(min(refusal.retry_at, FOREVER)))


def _figures(value: object) -> set[int]:
    """Every whole number in it, however deep."""
    if isinstance(value, msgspec.Struct):
        value = astuple(value)
    if isinstance(value, tuple):
        return set().union(*map(_figures, value))
    return {value} if isinstance(value, int) else set()
