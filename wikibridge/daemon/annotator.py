"""Keeps the reason why each job waits, and its expected start, in its manager's own listing."""

import math
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import trio

from wikibridge.daemon.core import Core
from wikibridge.daemon.forecasting import brief
from wikibridge.daemon.guard import Guard
from wikibridge.model import Annotate, JobState, Report, Status
from wikibridge.scheduler import FOREVER, Refusal, Steps, Survey
from wikibridge.text import parse_duration

SETTLE_SECONDS = 1
"""A job that starts within this time is not worth a note."""
SWEEP_GAP = 5
JOBS_A_SECOND = 100
LONGEST_GAP = 120
"""A long queue is swept whole less often. In between, only the jobs that were reported are."""
REFRESH_SECONDS = 600
"""How long a note stands if only the figures in its reason have changed."""
DRIFT = 0.1
"""An expected start stands until it is out by this share of the wait."""
SLICE_COMMANDS = 8
SLICE_SECONDS = 0.003
IDLE_FACTOR = 4
"""After each slice the manager is left alone for this many times as long."""

_MINUTE = 60
_FIGURES = re.compile(r"\b\d[\d:.,-]*")
_FROM_NOW = re.compile(r"\b(in|for another|date is) ((?:\d+:){2,3}\d\d)(?: away)?")
_AT = {"in": "at", "for another": "until", "date is": "date is"}


def without_figures(text: str) -> str:
    """A message is not news merely because a time or a count in it has moved on."""
    return _FIGURES.sub("", text)


def _date(moment: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(min(moment, FOREVER)))


def _dated(text: str, now: int) -> str:
    """A note is read long after it is written, so it gives dates and not times from now."""
    return _FROM_NOW.sub(lambda at: f"{_AT[at[1]]} {_date(now + parse_duration(at[2]))}", text)


def _time_in(text: str, now: int) -> int:
    """The first time that a reason names, or 0."""
    return now + parse_duration(at[2]) if (at := _FROM_NOW.search(text)) else 0


def _gist(reason: Refusal) -> tuple[str, str]:
    return reason.rule, without_figures(reason.text)


def _near(moment: int, before: int, now: int) -> bool:
    return abs(moment - before) <= max(DRIFT * (moment - now), _MINUTE)


class _Note(NamedTuple):
    said: str
    """The scheduler's own words."""
    reason: str
    gist: tuple[str, str]
    named_time: int
    start: int
    """On limits. It and the next are 0 if they cannot be known."""
    likely: int
    written: float

    @property
    def text(self) -> str:
        if not self.start:
            return self.reason
        if not self.likely or _date(self.likely) == _date(self.start):
            return f"{self.reason}; expected to start by {_date(self.start)}"
        if self.likely > self.start:
            return f"{self.reason}; expected to start about {_date(self.likely)}"
        expected = f"expected to start by {_date(self.start)}, likely about {_date(self.likely)}"
        return f"{self.reason}; {expected}"


class Annotator:
    """Sweeps over the waiting jobs after a cycle, in slices so short that no start waits long."""

    def __init__(self, core: Core, name: str) -> None:
        self.due = math.inf
        self._core, self._name = core, name
        self._notes: dict[str, _Note | None] = {}
        self._sweeping: Iterator[tuple[str, _Note] | None] | None = None
        self._reported: set[str] = set()
        self._stale = False
        self._rested = self._whole_at = -math.inf

    def follow(self, report: Report) -> None:
        for job in report.jobs:
            if job.state is JobState.IDLE or job.state is JobState.HOLD:
                self._notes.setdefault(job.id, None)
                self._reported.add(job.id)
            else:
                self._notes.pop(job.id, None)
        for gone in report.gone_jobs:
            self._notes.pop(gone, None)

    def cycle_ran(self) -> None:
        """Reasons may have changed."""
        self._stale = bool(self._notes)
        if self._stale and not self._sweeping:
            self.due = min(self.due, max(trio.current_time() + SETTLE_SECONDS, self._rested))

    async def step(self, adapter: Guard) -> None:
        if not adapter.annotates:
            self._notes.clear()
        self._sweeping = self._sweeping or self._begin_sweep()
        began = trio.current_time()
        if notes := self._next_slice(self._sweeping):
            outcomes = await adapter.execute([Annotate(job, notes[job].text) for job in notes])
            for (job, note), outcome in zip(notes.items(), outcomes, strict=True):
                # A refused note is not tried again: the manager would only refuse it again.
                if outcome.status is Status.DONE or outcome.status is Status.REFUSED:
                    self._notes[job] = note
                else:
                    self._sweeping = None
        ended = trio.current_time()
        self.due = ended + max((ended - began) * IDLE_FACTOR, SLICE_SECONDS)
        if not self._sweeping:
            self._rested = max(self.due, ended + SWEEP_GAP)
            self.due = self._rested if self._stale else math.inf
            if not self._reported:
                self.due = max(self.due, self._whole_at)

    def _begin_sweep(self) -> Iterator[tuple[str, _Note] | None]:
        reported, now = self._take_reported(), trio.current_time()
        if now < self._whole_at or not self._notes:
            return self._sweep(reported)
        self._stale = False
        self._whole_at = now + min(len(self._notes) / JOBS_A_SECOND, LONGEST_GAP)
        # Jobs that have no note yet go first, and the front of the queue before the back.
        by_priority = self._core.scheduler.questions.order(self._name, self._core.now())
        jobs = dict.fromkeys([*by_priority, *self._notes])
        return self._with_reported(
            self._sweep(sorted(jobs, key=lambda j: bool(self._notes.get(j))))
        )

    def _take_reported(self) -> list[str]:
        jobs, self._reported = self._reported.intersection(self._notes), set()
        return sorted(jobs)

    def _with_reported(
        self, sweep: Iterator[tuple[str, _Note] | None]
    ) -> Iterator[tuple[str, _Note] | None]:
        """Break off a long sweep now and then, so that new jobs do not wait for its end."""
        break_at = trio.current_time() + SWEEP_GAP
        for step in sweep:
            yield step
            if self._reported and trio.current_time() >= break_at:
                yield from self._sweep(self._take_reported())
                break_at = trio.current_time() + SWEEP_GAP

    def _next_slice(self, sweeping: Iterator[tuple[str, _Note] | None]) -> dict[str, _Note]:
        notes: dict[str, _Note] = {}
        deadline = time.perf_counter() + SLICE_SECONDS
        for new in sweeping:
            notes.update([new] if new else [])
            if len(notes) == SLICE_COMMANDS or time.perf_counter() > deadline:
                return notes
        self._sweeping = None
        return notes

    def _sweep(self, jobs: list[str]) -> Iterator[tuple[str, _Note] | None]:
        """Each job with a note that must be written, and None for each pause."""
        survey = self._core.scheduler.questions.forecasts.survey(brief(len(jobs)))
        for job in jobs:
            if not (reason := self._news(job)):
                yield None
                continue
            note = yield from self._note(job, reason, survey)
            if not self._waits(job):
                continue
            if (old := self._notes[job]) and old.text == note.text:
                self._notes[job] = note
            else:
                yield job, note

    def _waits(self, job: str) -> bool:
        glance = self._core.scheduler.questions.glance(self._name, job)
        return bool(job in self._notes and glance and not glance.started)

    def _news(self, job: str) -> Refusal | None:
        """Why the job waits, unless its note says so well enough."""
        if not self._waits(job):
            return None
        now, old = self._core.now(), self._notes[job]
        reason = self._core.scheduler.questions.reason(self._name, job, now)
        if not reason or not old or trio.current_time() - old.written >= REFRESH_SECONDS:
            return reason
        if old.said == reason.text:
            return None
        if old.gist != _gist(reason) or not _near(_time_in(reason.text, now), old.named_time, now):
            return reason
        self._notes[job] = old._replace(said=reason.text)
        return None

    def _note(self, job: str, reason: Refusal, survey: Survey) -> Steps[_Note]:
        now, text, old = self._core.now(), reason.text, self._notes[job]
        found = yield from survey.of(self._name, job, reason.rule, text, reason.never)
        start = found.start if found.start and found.start > now else 0
        likely = found.likely.start if start and found.likely else 0
        if old and start and _near(start, old.start, now):
            start = old.start
        # A likely start is redrawn each time, and stands while it is within the new range.
        if old and likely and found.likely and found.likely.low <= old.likely <= found.likely.high:
            likely = old.likely
        named_time, written = _time_in(text, now), trio.current_time()
        return _Note(text, _dated(text, now), _gist(reason), named_time, start, likely, written)
