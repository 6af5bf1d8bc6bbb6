"""How a manager's latest jobs ended: for their dependents, and in case they are listed again."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from wikibridge.model import Dependency, JobState
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler.state.stored import FinishedJob, Journal, StoredEnding, StoredRun

REMEMBERED_JOBS = 20_000
_STORE_WITHIN, _MOST_NEWS = 60, REMEMBERED_JOBS // 4


class Ending(Struct, gc=False):
    succeeded: bool | None
    """None if nothing tells."""
    queue_time: int
    attempts: int
    noticed: int
    vanished: bool = False
    """It left the listing with no last report, so its end is only a guess."""
    history: FinishedJob | None = None
    """None for a job that had ended before it was first listed."""
    run: StoredRun | None = None
    """Kept only if it vanished."""
    start_time: int = 0
    """As its manager last gave it; 0 if unknown."""

    @property
    def was_seen(self) -> bool:
        """False for a job that went while no daemon ran, and of which only the id is known."""
        return bool(self.queue_time or self.history or not self.vanished)

    @property
    def told_by_history(self) -> bool:
        if self.vanished or self.attempts or self.history is None:
            return False
        # From a manager whose clock is ahead, a stale report would pass for a new run.
        return self.start_time <= self.history.end


def succeeded(state: str, exit_code: int | None) -> bool:
    return state == JobState.COMPLETED and not exit_code


class Endings:
    """A restart finds the same ones: what the history cannot tell is stored beside it."""

    def __init__(
        self,
        manager: str,
        journal: Journal,
        history: Iterable[FinishedJob],
        stored: Sequence[StoredEnding],
    ) -> None:
        self._manager, self._journal = manager, journal
        rows = {job.id: job for job in history if job.manager == manager and job.state != REQUEUED}
        known = {
            name: Ending(
                succeeded(row.state, row.exit_code), row.queue_time, 0, row.end, history=row
            )
            for name, row in rows.items()
        }
        for each in stored:
            row = rows.get(each.job)
            known[each.job] = Ending(
                *(each.succeeded, each.queue_time, each.attempts, each.noticed, each.vanished),
                history=row if row and row.queue_time == each.queue_time else None,
                start_time=each.start_time,
            )
        self.by_job = OrderedDict(sorted(known.items(), key=lambda item: item[1].noticed))
        self.stored = {each.job: each for each in stored}

    def add(self, job: str, ending: Ending) -> None:
        if job in self.by_job:
            self.drop(job)
        self.by_job[job] = ending
        if not ending.told_by_history:
            record = self.stored[job] = StoredEnding(
                *(self._manager, job, ending.succeeded, ending.queue_time),
                *(ending.attempts, ending.noticed, ending.vanished, ending.start_time),
            )
            self._journal.records[f"ending {self._manager} {job}"] = record

    def trim(self) -> None:
        while len(self.by_job) > REMEMBERED_JOBS:
            self.drop(next(iter(self.by_job)))

    def drop(self, job: str) -> None:
        del self.by_job[job]
        if self.stored.pop(job, None):
            self._journal.records[f"ending {self._manager} {job}"] = None


@dataclass(slots=True)
class LongWait:
    """What is left of many dependencies, so that one job's news does not cost them all."""

    unmet: OrderedDict[str, Dependency]
    """By the job that each is on."""
    judged_at: int
    news_before: int
    ticked_off: bool = False
    """Some have been met since the whole list was judged, and that is not stored yet."""


class Dependents:
    """Which waiting jobs depend on which others."""

    def __init__(self) -> None:
        self._awaited_by: dict[str, frozenset[str]] = {}
        self.changed: set[str] = set()
        """The jobs with news that their dependents have not been told yet."""
        self._waiting_for: dict[str, set[str]] = {}
        self.witnesses: dict[Dependency, str | None] = {}
        """For dependencies on arrays, the element that decides each. They last for one report."""
        self.long_waits: dict[str, LongWait] = {}
        self.news = 0
        """How many pieces of news there have been."""

    def watch(self, job: str, awaited: frozenset[str]) -> None:
        """Replace what the job waits for. Nothing forgets it."""
        self.long_waits.pop(job, None)
        before = self._awaited_by.pop(job, frozenset())
        if awaited:
            self._awaited_by[job] = awaited
        for other in awaited - before:
            self._waiting_for.setdefault(other, set()).add(job)
        for other in before - awaited:
            self._waiting_for[other].remove(job)
            if not self._waiting_for[other]:
                del self._waiting_for[other]

    def forget(self, job: str) -> None:
        if job in self._awaited_by:
            self.watch(job, frozenset())

    def of(self, job: str) -> list[str]:
        return list(self._waiting_for.get(job, ()))

    def take_affected(self, now: int) -> list[tuple[str, list[str]]]:
        """Each job that must be told, and those of which there is news for it."""
        changed, self.changed, self.witnesses = self.changed, set(), {}
        if not self._waiting_for:
            return []
        self.news += len(changed)
        affected: dict[str, list[str]] = {}
        for other in changed:
            for job in self._waiting_for.get(other, ()):
                affected.setdefault(job, []).append(other)
        # What is met must be stored well before the endings that show it are forgotten.
        for job, wait in list(self.long_waits.items()):
            late = now > wait.judged_at + _STORE_WITHIN or self.news > wait.news_before + _MOST_NEWS
            if late and (wait.ticked_off or job in affected):
                del self.long_waits[job]
                affected.setdefault(job, [])
        return sorted(affected.items())
