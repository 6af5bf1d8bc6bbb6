"""Keeps the reason why each job waits, and its expected start, in its manager's own listing."""

import math
import re
import time
from collections import deque
from typing import NamedTuple

import trio

from wikibridge.daemon.core import Core
from wikibridge.daemon.guard import Guard
from wikibridge.model import Annotate, JobState, Report, Status
from wikibridge.scheduler import FOREVER, RoughStarts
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
_FROM_NOW = re.compile(r"\b(in|for another|from|date is) ((?:\d+:){2,3}\d\d)(?: ahead| away)?")
_AT = {"in": "at", "for another": "until", "from": "from", "date is": "date is"}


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


def _near(moment: int, before: int, now: int) -> bool:
    return abs(moment - before) <= max(DRIFT * (moment - now), _MINUTE)


class _Note(NamedTuple):
    said: str
    """The scheduler's own words."""
    reason: str
    gist: tuple[str, str]
    named_time: int
    start: int
    written: float

    @property
    def text(self) -> str:
        return (
            f"{self.reason}; expected to start by {_date(self.start)}"
            if self.start
            else self.reason
        )


class Annotator:
    """Sweeps over the waiting jobs after a cycle, in slices so short that no start waits long."""

    def __init__(self, core: Core, name: str) -> None:
        self.due = math.inf
        self._core, self._name = core, name
        self._notes: dict[str, _Note | None] = {}
        self._unswept: deque[str] = deque()
        self._starts: RoughStarts | None = None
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
        if self._stale and not self._unswept:
            self.due = min(self.due, max(trio.current_time() + SETTLE_SECONDS, self._rested))

    async def step(self, adapter: Guard) -> None:
        if not adapter.annotates:
            self._notes.clear()
        if not self._unswept:
            self._begin_sweep()
        began = trio.current_time()
        if notes := self._next_slice(began):
            outcomes = await adapter.execute([Annotate(job, notes[job].text) for job in notes])
            for (job, note), outcome in zip(notes.items(), outcomes, strict=True):
                # A refused note is not tried again: the manager would only refuse it again.
                if outcome.status is Status.DONE or outcome.status is Status.REFUSED:
                    self._notes[job] = note
                else:
                    self._unswept.clear()
        ended = trio.current_time()
        self.due = ended + max((ended - began) * IDLE_FACTOR, SLICE_SECONDS)
        if not self._unswept:
            self._rested = max(self.due, ended + SWEEP_GAP)
            self.due = self._rested if self._stale else math.inf
            if not self._reported:
                self.due = max(self.due, self._whole_at)

    def _begin_sweep(self) -> None:
        jobs, now = self._reported.intersection(self._notes), trio.current_time()
        self._reported, self._starts = set(), None
        if now < self._whole_at:
            self._unswept.extend(sorted(jobs))
            return
        # Jobs that have no note yet go first.
        self._unswept.extend(sorted(self._notes, key=lambda job: bool(self._notes[job])))
        self._stale = False
        self._whole_at = now + min(len(self._notes) / JOBS_A_SECOND, LONGEST_GAP)

    def _next_slice(self, moment: float) -> dict[str, _Note]:
        notes: dict[str, _Note] = {}
        questions = self._core.scheduler.questions
        now, deadline = self._core.now(), time.perf_counter() + SLICE_SECONDS
        while self._unswept and len(notes) < SLICE_COMMANDS and time.perf_counter() < deadline:
            job = self._unswept.popleft()
            glance = questions.glance(self._name, job)
            if job not in self._notes or not glance or glance.started:
                continue
            reason, old = questions.reason(self._name, job, now), self._notes[job]
            fresh = old and moment - old.written < REFRESH_SECONDS
            if not reason or (old and fresh and old.said == reason.text):
                continue
            gist = (reason.rule, without_figures(reason.text))
            named_time = _time_in(reason.text, now)
            if old and fresh and old.gist == gist and _near(named_time, old.named_time, now):
                self._notes[job] = old._replace(said=reason.text)
                continue
            self._starts = self._starts or questions.rough_starts(self._name, now)
            if (start := self._starts.of(job, reason)) is None:
                self._unswept.appendleft(job)
                continue
            if old and start and _near(start, old.start, now):
                start = old.start
            note = _Note(reason.text, _dated(reason.text, now), gist, named_time, start, moment)
            if old and old.text == note.text:
                self._notes[job] = note
            else:
                notes[job] = note
        return notes
