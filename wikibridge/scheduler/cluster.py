"""One manager's nodes and jobs, and the parts that keep track of them."""

from collections.abc import Mapping

from msgspec.structs import replace

from wikibridge.model import ClassLimits, Job
from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.lifecycle.accounting import Books
from wikibridge.scheduler.lifecycle.dependencies import Dependencies, dependency_name
from wikibridge.scheduler.placement.placer import Placer
from wikibridge.scheduler.planner.planner import Planner
from wikibridge.scheduler.policy.barriers import standing_barrier
from wikibridge.scheduler.policy.intake import Intake
from wikibridge.scheduler.policy.priority import MauiPriority
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state import queue as columns
from wikibridge.scheduler.state.jobs import Entry, Plan
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.queue import JobColumns, Queue
from wikibridge.scheduler.state.reservations import Calendar
from wikibridge.scheduler.state.stored import Marks

_DEFAULT_TIMEOUT = 9
_STALEST = 3


class Cluster:
    def __init__(self, name: str, site: Site, now: int) -> None:
        self.name, self.site, self.now = name, site, now
        self.planner = Planner()
        self.table = NodeTable(site.settings, self.planner)
        self.calendar = Calendar(self.table)
        self.books = Books(name, site, self.table)
        self.queue = Queue()
        self.dependencies = Dependencies()
        self.entries: dict[str, Entry] = {}
        self.started: dict[str, Entry] = {}
        """The entries that have an activity."""
        self.suspended: dict[str, Entry] = {}
        self.marks: dict[str, Marks] = {}
        self.class_limits: Mapping[str, ClassLimits] = {}
        self.claims: dict[Entry, int] = {}
        """Jobs that have preempted others, and until when they go first."""
        self.keep_reserving: dict[Entry, None] = {}
        """Under RESERVATIONPOLICY HIGHEST, the jobs that have had a reservation."""
        self.impatient: dict[Entry, None] = {}
        """The waiting jobs with the NOQUEUE flag."""
        self.plan = Plan()
        self.throttled = False
        """Whether the last pass left a job waiting for a limit or for funds."""
        self.problem = ""
        """Why the manager cannot be reached, if it cannot."""
        self.reported = False
        self.changes = 0
        """Rises whenever an earlier explanation may have stopped being true."""
        self.accrued_at = self.charged_at = now
        self.intake = self._new_intake(by_user=False)
        self.configure()

    def _new_intake(self, by_user: bool) -> Intake:
        return Intake(self.name, self.site, self.table, self.calendar, self.class_limits, by_user)

    def configure(self) -> None:
        settings = self.site.settings
        own = [manager for manager in settings.managers if manager.name == self.name]
        self.timeout = own[0].timeout if own else _DEFAULT_TIMEOUT
        self.staleness = min(self.timeout, _STALEST) if own and own[0].type == "WIKI" else 0
        """How old a listing may be. The built-in adapters ask the manager itself."""
        self.elastic = bool(own) and own[0].type == "PILOT"
        """Whether nodes are added to suit the queue, so that too few is no lasting obstacle."""
        self.planner.outside_lasts = max(settings.nodes.sync_time, 1)
        self.table.configure(settings)
        # A reservation that floats would be taken once from each manager: the first provides it.
        first = not own or own[0] is settings.managers[0]
        self.calendar.configure([s for s in settings.standing if first or s.hosts or not s.tasks])
        self.rebuild()
        self.table.measure(range(len(self.table.nodes)))

    def advance(self, now: int) -> None:
        """Move to `now`, before anything is changed."""
        self.now = self.planner.now = now
        self.changes += 1
        self.site.fairshare.advance(now)
        if self.planner.holds:
            self.planner.drop_holds()

    def refresh(self) -> None:
        """Bring reservations, and all that follows from them, up to date."""
        if self.now >= self.calendar.valid_until:
            for name in [n for n, r in self.calendar.administrative.items() if r.end <= self.now]:
                del self.calendar.administrative[name]
                self.site.journal.records[f"reservation {name}"] = None
        if self.calendar.refresh(self.now):
            self.intake.check_terms()
        while self.intake.outdated:
            self.rebuild()
        self.placer.refresh()

    def rebuild(self) -> None:
        """Work out every job again, after a change to what that depends on."""
        site = self.site
        self.intake = self._new_intake(self.intake.by_user)
        self.priority = MauiPriority(site.settings, self.intake.profiles.all, site.fairshare)
        self.placer = Placer(self.table, site.plugins)
        for entry in list(self.entries.values()):
            self.revise(entry, entry.reported)

    def admit(self, reported: Job) -> Entry:
        """Work out what a job is entitled to and needs. This books nothing."""
        return self.intake.admit(reported, self.marks.get(reported.id), self.now)

    def revise(self, entry: Entry, reported: Job) -> None:
        """Take a new report of a job, or new settings for it, and correct the books."""
        attached = entry.activity and entry.activity.booking
        if attached:
            self.books.detach(entry, self.now)
        self.dependencies.forget(entry.job)
        new = self.admit(reported)
        entry.reported, entry.job, entry.standing = reported, new.job, new.standing
        entry.shape, entry.wclimit, entry.rejection = new.shape, new.wclimit, new.rejection
        if attached:
            self.books.attach(entry, self.now)
        elif entry.row >= 0 and not entry.activity:
            self.enqueue(entry)

    def enqueue(self, entry: Entry) -> None:
        """Put a waiting job in the queue, or bring its row up to date."""
        job = entry.job
        barrier = standing_barrier(entry, self.marks.get(job.id), self.site.settings)
        if job.depends:
            self.dependencies.watch(job)
            unmet = self._unmet_dependency(entry)
            barrier = barrier or unmet
        if "NOQUEUE" in job.flags:
            self.impatient[entry] = None
        entry.barrier = barrier
        since, marks = self._counts_from(entry), self.marks.get(job.id)
        ready_at = max(job.start_date, entry.not_before, marks.deferred_until if marks else 0)
        self.queue.put(entry, marks, FOREVER if barrier else min(ready_at, FOREVER - 1), since)

    def keep_out(self, entry: Entry, until: int) -> None:
        """Offer a waiting job to no pass before then: it may have ended, or be about to."""
        entry.not_before = until
        self.enqueue(entry)

    def _counts_from(self, entry: Entry) -> int:
        """When the job's wait began, moved on by the time that it has spent barred."""
        job, now, new = entry.job, self.now, entry.row < 0
        if new:
            marks = self.marks.get(job.id)
            stored, entry.barred_since = (
                (marks.counts_from, marks.barred_since) if marks else (0, 0)
            )
            since = min(max(job.queue_time or now, stored), now)
        else:
            since = self.queue.get(entry, columns.SINCE)
        if self.site.settings.priority.accrual == "ALWAYS":
            return since
        if new and entry.barrier:
            entry.barred_since = entry.barred_since or since
        elif bool(entry.barrier) != bool(entry.barred_since):
            if entry.barred_since:
                since += max(0, now - max(entry.barred_since, since))
            entry.barred_since = now if entry.barrier else 0
            marks = self.marks_of(entry)
            self.store_marks(replace(marks, counts_from=since, barred_since=entry.barred_since))
        return max(since, job.start_date) if job.start_date > now else min(since, now)

    def _unmet_dependency(self, entry: Entry) -> Refusal | None:
        def has_started(job: str) -> bool | None:
            other = self.entries.get(job)
            return None if other is None else bool(other.activity and other.activity.run.confirmed)

        marks = self.marks_of(entry)
        verdicts = {
            name: self.dependencies.refusal(dependency, has_started)
            for dependency in entry.job.depends
            if (name := dependency_name(dependency)) not in marks.met_dependencies
        }
        met = marks.met_dependencies.union(name for name, wait in verdicts.items() if not wait)
        vanished = self.dependencies.vanished(entry.job)
        if (met, vanished) != (marks.met_dependencies, marks.vanished_dependencies):
            self.store_marks(replace(marks, met_dependencies=met, vanished_dependencies=vanished))
        return max(filter(None, verdicts.values()), key=lambda refusal: refusal.never, default=None)

    def marks_of(self, entry: Entry) -> Marks:
        return self.marks.get(entry.job.id) or Marks(self.name, entry.job.id, entry.reported.user)

    def store_marks(self, marks: Marks) -> None:
        self.marks[marks.job] = self.site.journal.records[f"marks {self.name} {marks.job}"] = marks

    def drop_marks(self, job: str) -> None:
        if self.marks.pop(job, None):
            self.site.journal.records[f"marks {self.name} {job}"] = None

    def mark(self, entry: Entry, **changes: object) -> None:
        self.store_marks(replace(self.marks_of(entry), **changes))
        self.revise(entry, entry.reported)

    def columns(self, rows: Ints) -> JobColumns:
        return JobColumns(self.queue.table, self.queue.entries, rows, self.now, self.table)
