"""One manager's nodes and jobs, and the parts that keep track of them."""

import contextlib
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from wikibridge.model import Capabilities, ClassLimits, Job
from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.placement.placer import Placer
from wikibridge.scheduler.planner.planner import Booking, Pieces, Planner
from wikibridge.scheduler.policy.accounting import Accounting
from wikibridge.scheduler.policy.intake import Intake
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.policy.priority import MauiPriority
from wikibridge.scheduler.results import NoSuchJobError, SchedulerError
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.credentials import JobContext
from wikibridge.scheduler.state.endings import Dependents, Endings
from wikibridge.scheduler.state.jobs import JobRecord, Run, RunState
from wikibridge.scheduler.state.misfits import Misfits
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.queue import Jobs, Queue
from wikibridge.scheduler.state.requests import Shape
from wikibridge.scheduler.state.reservations import Calendar
from wikibridge.scheduler.state.stored import Overrides
from wikibridge.score import Score

_DEFAULT_TIMEOUT = 9


class Plan(NamedTuple):
    """The job reservations of a cycle, in order, and the planner's stamp at its end."""

    stamp: tuple[int, ...] = ()
    reservations: tuple[tuple[JobRecord, Shape, JobContext, Booking], ...] = ()


class Claim(NamedTuple):
    """The room that a preemptor has cleared, and until when it goes first for that."""

    until: int
    shape: Shape
    pieces: Pieces


@dataclass(slots=True)
class Promises:
    """What one cycle leaves for the next to honour. Snapshots share the dicts: replace them."""

    claims: dict[JobRecord, Claim] = field(default_factory=dict)
    keep_reserving: dict[JobRecord, None] = field(default_factory=dict)
    """Under RESERVATIONPOLICY HIGHEST, the jobs that have had a reservation."""
    plan: Plan = field(default_factory=Plan)
    reserved_for: dict[JobRecord, int] = field(default_factory=dict)
    """When the latest job reservations begin. Mostly the next cycle's will too."""
    misfits: tuple[object, Misfits] | None = None
    """The state in which the last backfill began, and what it found not to fit."""
    throttled: bool = False
    """A job was left waiting for a limit or for funds."""
    retry_at: int = 0
    """The first time at which a plugin wants to be asked about a job again; 0 for none."""


class Omission(NamedTuple):
    since: int
    believed_from: int
    """A full poll begun at this time or later that also omits the job is a second opinion."""


@dataclass(slots=True)
class Pending:
    """What waits for a later poll or a later time. All but the last are by job id."""

    missing: dict[str, Omission] = field(default_factory=dict)
    revived: dict[str, int] = field(default_factory=dict)
    """Jobs shown waiting just after they ended, and from when a full poll is believed."""
    unlisted: dict[str, int] = field(default_factory=dict)
    """Awaited jobs that the first listing left out, and from when a full poll is believed."""
    unanswered: list[Run] = field(default_factory=list)
    """Starts that got no answer, from a manager that has not answered a poll since."""
    orphaned_overrides: dict[str, int] = field(default_factory=dict)
    """Since when the job of each has been gone. It may yet be listed again."""
    readmissions: dict[str, tuple[int, int]] = field(default_factory=dict)
    """When to ask admission plugins again, and how often they have failed on the job."""
    usage_changed: set[str] = field(default_factory=set)
    """The running jobs whose use of resources is yet to be checked."""
    impatient: set[str] = field(default_factory=set)
    """The waiting jobs with the NOQUEUE flag."""
    down_since: dict[str, int] = field(default_factory=dict)
    """By node, when it was first reported down."""


@dataclass(slots=True)
class FailedStarts:
    scores: dict[str, Score] = field(default_factory=dict)
    """Of the nodes on which starts have lately failed."""
    bouncing: set[str] = field(default_factory=set)
    """The nodes that accept a job and then send it back, so that accepting one proves nothing."""
    deferred_on: dict[str, set[str]] = field(default_factory=dict)
    """By node, the jobs that may be deferred because of it."""
    in_a_row: set[str] = field(default_factory=set)
    """The jobs that were refused since the last start that succeeded."""


class Cluster:
    def __init__(self, name: str, site: Site, now: int, endings: Endings) -> None:
        self.name, self.site, self.now = name, site, now
        self.capabilities, self.timeout = Capabilities(), _DEFAULT_TIMEOUT
        self.problem = ""
        """Why the manager cannot be reached, if it cannot."""
        self.reported, self.reported_at = False, now
        """Whether the manager has reported yet, and when it last did."""
        self.earliest_start = 0
        """After a step of the clock: no job that is new to us can have started before this."""
        self.changes = 0
        """Rises whenever an earlier explanation may have stopped being true."""
        self.accrued_at = self.charged_at = now
        self.search_effort = 1.0
        """The part of the usual search for cheaper victims that a cycle may make."""

        self.planner = Planner()
        self.planner.now = now
        self.table = NodeTable(site.settings, self.planner)
        self.calendar = Calendar(self.table, site.journal)
        self.class_limits: Mapping[str, ClassLimits] = {}
        self.accounting = Accounting(name, self.table, site.fairshare, site.accounting)
        site.accounting[name] = self.accounting

        self.jobs: dict[str, JobRecord] = {}
        self.queue = Queue()
        self.started: dict[str, JobRecord] = {}
        """The jobs that have a run."""
        self.in_state: dict[RunState, dict[str, JobRecord]] = {state: {} for state in RunState}
        self.overrides: dict[str, Overrides] = {}
        self.endings, self.dependents = endings, Dependents()
        self.promises, self.pending, self.failed_starts = Promises(), Pending(), FailedStarts()
        self.configure()
        self.renew_policy()

    def configure(self) -> None:
        """Take up the site's settings. Every job must then be worked out again."""
        settings = self.site.settings
        self.policy: Policy = self.site.policy
        own = [manager for manager in settings.managers if manager.name == self.name]
        self.timeout = own[0].timeout if own else _DEFAULT_TIMEOUT
        self.planner.outside_lasts = max(settings.nodes.sync_time, 1)
        self.planner.quotas.relist(self.planner.quotas.reported, self.policy.floating)
        self.table.configure(settings)
        # A reservation that floats would be taken once from each manager: the first provides it.
        first = not own or own[0] is settings.managers[0]
        self.calendar.configure([s for s in settings.standing if first or s.hosts or not s.tasks])

    def renew_policy(self) -> None:
        """Forget all that was worked out from the settings, the nodes and the reservations."""
        site, table = self.site, self.table
        self.intake = Intake(
            self.name, site.policy, table, self.calendar, self.class_limits, site.user_number
        )
        self.priority = MauiPriority(site.settings, self.intake.profiles.all, site.fairshare)
        self.placer = Placer(table, site.policy.plugins, self.accounting.running)

    def advance(self, now: int) -> None:
        """Move to `now`, before anything is changed."""
        self.now = self.planner.now = now
        self.changes += 1
        self.site.fairshare.advance(now)
        if self.planner.job_reservations:
            self.planner.drop_job_reservations()

    def check_booked(self) -> None:
        """A command or question that failed half way may have left a run without its nodes."""
        if len(self.accounting.runs) != len(self.started):
            raise AssertionError("a started job is not booked")

    def plausible(self, moment: int) -> int:
        """A time in a run that is taken up now. It may date from before a step of the clock."""
        return min(max(moment, self.earliest_start), self.now)

    def snapshot(self) -> "Cluster":
        """Return a copy on which a question can book and reserve, with no effect on this one.

        It shares the job records and the queue, which a question only reads.
        """
        twin = copy(self)
        twin.table = self.table.snapshot()
        twin.planner, twin.promises = twin.table.planner, copy(self.promises)
        twin.accounting = self.accounting.snapshot(twin.table)
        twin.placer = self.placer.snapshot(twin.table, twin.accounting.running)
        return twin

    @cached_property
    def trial_intake(self) -> Intake:
        """For a snapshot: an intake for jobs that do not exist, which leaves no trace of them."""
        return Intake(
            *(self.name, self.policy, self.table, self.calendar, self.class_limits),
            *(self.site.peek_user_number, self.intake.private_users),
        )

    def admit(self, reported: Job) -> JobRecord:
        return self.intake.admit(reported, self.overrides.get(reported.id), self.now)

    def overrides_of(self, record: JobRecord) -> Overrides:
        job = record.reported
        return self.overrides.get(job.id) or Overrides(self.name, job.id, job.user)

    def settles_at(self, record: JobRecord) -> int:
        """Until then the job may have ended, or be about to."""
        if record.in_doubt:
            return FOREVER
        return overrides.cancelled_until if (overrides := self.overrides.get(record.job.id)) else 0

    def store_overrides(self, record: JobRecord, **changes: object) -> None:
        self.put_overrides(replace(self.overrides_of(record), **changes))

    def put_overrides(self, overrides: Overrides) -> None:
        job = overrides.job
        self.overrides[job] = self.site.journal.records[f"marks {self.name} {job}"] = overrides

    def drop_overrides(self, job: str) -> None:
        if self.overrides.pop(job, None):
            self.site.journal.records[f"marks {self.name} {job}"] = None

    def ready_jobs(self, by: int = 0) -> Jobs:
        """The waiting jobs that nothing bars now, or by a later time."""
        return self.jobs_in(self.queue.ready(by or self.now))

    def jobs_in(self, rows: Ints) -> Jobs:
        return Jobs(self.queue.table, self.queue.records, rows, self.now, self.table)


def find_job(clusters: Mapping[str, Cluster], job: str) -> tuple[Cluster, JobRecord]:
    """Look up an unfinished job by its id, or by ID@MANAGER where managers share ids."""
    name, _, manager = job.rpartition("@")
    every = clusters.values()
    found = [(c, c.jobs[job]) for c in every if job in c.jobs]
    if not found and manager in clusters:
        if (record := clusters[manager].jobs.get(name)) is not None:
            return clusters[manager], record
        with contextlib.suppress(NoSuchJobError):
            return find_job({manager: clusters[manager]}, name)
    if not found or job.isdecimal():
        # PBS users leave off the server's name. So does showq, where another manager has that id.
        stem, others = f"{job}.", [c for c in every if job not in c.jobs]
        found += [(c, r) for c in others for i, r in c.jobs.items() if i.startswith(stem)]
    if not found:
        raise NoSuchJobError(f"no unfinished job {job}")
    if len(found) > 1:
        choices = " or ".join(f"{record.job.id}@{cluster.name}" for cluster, record in found[:5])
        raise SchedulerError(f"job {job} is ambiguous: write {choices}")
    return found[0]
