"""One manager's nodes and jobs, with the books that are kept on them."""

from collections.abc import Mapping

from msgspec.structs import replace

from wikibridge.model import ClassLimits, Job
from wikibridge.scheduler import queue as columns
from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.barriers import standing_barrier
from wikibridge.scheduler.demand import PROCS
from wikibridge.scheduler.dependencies import Dependencies, dependency_name
from wikibridge.scheduler.entries import Allocation, Entry, Lane, Plan, Standing
from wikibridge.scheduler.fences import Access
from wikibridge.scheduler.nodes import NodeTable
from wikibridge.scheduler.placement import Placer
from wikibridge.scheduler.planner import Booking, Pieces, Planner
from wikibridge.scheduler.priority import MauiPriority
from wikibridge.scheduler.profiles import Profile, Profiles
from wikibridge.scheduler.queue import JobColumns, Queue
from wikibridge.scheduler.records import Marks
from wikibridge.scheduler.reservations import Calendar
from wikibridge.scheduler.shapes import Shapes
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.verdicts import Refusal

_DEFAULT_TIMEOUT = 9
_STALEST = 3
_LONGEST_JOB = FOREVER >> 6


class Cluster:
    def __init__(self, name: str, site: Site, now: int) -> None:
        self.name, self.site, self.now = name, site, now
        self.planner = Planner()
        self.table = NodeTable(site.settings, self.planner)
        self.calendar = Calendar(self.table)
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
        self.plan = Plan()
        self.problem = ""
        """Why the manager cannot be reached, if it cannot."""
        self.reported = False
        self.changes = 0
        """Rises whenever an earlier explanation may have stopped being true."""
        self.next_deadline = FOREVER
        self.accrued_at = self.charged_at = now
        self.needs_rebuild = False
        self._by_user = False
        self.configure()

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
            self.needs_rebuild |= any(
                self._standing(*key).kind != standing.kind
                for key, standing in self._standings.items()
            )
        while self.needs_rebuild:
            self.rebuild()
        self.placer.refresh()

    def rebuild(self) -> None:
        """Work out every job again, after a change to what that depends on."""
        site = self.site
        self.needs_rebuild = False
        self._by_user |= self.table.vocabulary.by_user or site.settings.nodes.access == "SINGLEUSER"
        self.profiles = Profiles(
            self.name, site.settings, site.throttle, self.class_limits, site.user_numbers
        )
        self.priority = MauiPriority(site.settings, self.profiles.all, site.fairshare)
        self.placer = Placer(self.table, site.plugins)
        self.lanes: dict[Lane, int] = {}
        self.has_privileged = False
        """Whether any job may preempt, or reserve out of turn."""
        self._shapes = Shapes(site.settings, self.table)
        self._standings: dict[tuple[Profile, str, bool], Standing] = {}
        for entry in list(self.entries.values()):
            self.revise(entry, entry.reported)

    def admit(self, reported: Job) -> Entry:
        """Work out what a job is entitled to and needs. This books nothing."""
        site, job, rejection = self.site, reported, None
        if site.plugins.admissions:
            job, rejection = site.plugins.admit(reported)
        profile = self.profiles.of(job, self.marks.get(job.id))
        shape = self._shapes.of(job, "DEDICATED" in profile.flags)
        key = (profile, job.reservation, shape.private)
        if (standing := self._standings.get(key)) is None:
            standing = self._standings[key] = self._standing(*key)
        wclimit = job.wclimit or profile.default_wclimit or site.settings.jobs.default_wclimit
        return Entry(
            reported, job, standing, shape, min(max(wclimit, 1), _LONGEST_JOB), rejection, self.now
        )

    def _standing(self, profile: Profile, reservation: str, private: bool) -> Standing:
        flags, buckets = profile.flags, self.site.settings.queue.buckets
        if private and not self._by_user:
            self._by_user = self.needs_rebuild = True
        asked_for = self.calendar.full_name(reservation or profile.only_reservation)
        grants = self.calendar.grants(profile, asked_for)
        access = Access(grants, profile.user_number if self._by_user else 0, private)
        confined_to = asked_for if asked_for or flags & {"USERESERVED", "ADVRES"} else None
        takers = (i for i, b in enumerate(buckets) if not b.qos or profile.names["qos"] in b.qos)
        lane = Lane(
            profile.partitions,
            profile.first_partition,
            spans="SPAN" in flags,
            bucket=None if "NORESERVATION" in flags else next(takers, None),
            always_reserves="RESERVEALWAYS" in flags,
            preempts="PREEMPTOR" in flags or "RESTARTPREEMPT" in flags,
            backfills="NOBF" not in flags,
        )
        self.has_privileged |= lane.preempts or lane.always_reserves
        kind = hash((access, confined_to, lane.partitions, lane.spans))
        return Standing(
            profile, access, confined_to, lane, self.lanes.setdefault(lane, len(self.lanes)), kind
        )

    def revise(self, entry: Entry, reported: Job) -> None:
        """Take a new report of a job, or new settings for it, and correct the books."""
        attached = entry.activity and entry.activity.booking
        if attached:
            self.detach(entry, self.now)
        self.dependencies.forget(entry.job)
        new = self.admit(reported)
        entry.reported, entry.job, entry.standing = reported, new.job, new.standing
        entry.shape, entry.wclimit, entry.rejection = new.shape, new.wclimit, new.rejection
        if attached:
            self.attach(entry, self.now)
        elif entry.row >= 0 and not entry.activity:
            self.enqueue(entry)

    def enqueue(self, entry: Entry, not_before: int = 0) -> None:
        """Put a waiting job in the queue, or bring its row up to date."""
        job, now, settings = entry.job, self.now, self.site.settings
        barrier = standing_barrier(entry, self.marks.get(job.id), settings)
        if job.depends:
            self.dependencies.watch(job)
            unmet = self._unmet_dependency(entry)
            barrier = barrier or unmet
        marks = self.marks.get(job.id)
        new = entry.row < 0
        since = min(job.queue_time or now, now) if new else self.queue.get(entry, columns.SINCE)
        if settings.priority.accrual != "ALWAYS":
            if barrier and not entry.barred_since:
                entry.barred_since = since if new and not (marks and marks.holds) else now
            elif entry.barred_since and not barrier:
                since, entry.barred_since = since + now - entry.barred_since, 0
            since = max(since, job.start_date) if job.start_date > now else min(since, now)
        entry.barrier = barrier
        ready_at = max(job.start_date, not_before, marks.deferred_until if marks else 0)
        self.queue.put(entry, marks, FOREVER if barrier else min(ready_at, FOREVER - 1), since)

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
        if met := {name for name, refusal in verdicts.items() if not refusal}:
            self.store_marks(replace(marks, met_dependencies=marks.met_dependencies | met))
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

    def allocation_of(self, entry: Entry) -> Allocation:
        assert entry.activity
        index, last = self.table.index, len(entry.shape.needs) - 1
        placement = entry.activity.run.placement
        return [
            (min(s.request, last), index[s.node], s.tasks) for s in placement if s.node in index
        ]

    def pieces_of(self, entry: Entry) -> Pieces:
        """What a started job takes while it runs."""
        assert entry.activity
        pieces = self.placer.pieces(entry, self.allocation_of(entry))
        for share in entry.activity.run.placement:
            if (share.procs or share.memory) and (
                node := self.table.index.get(share.node)
            ) is not None:
                pieces[node][PROCS] = max(pieces[node][PROCS], share.procs)
                if share.memory:
                    pieces[node][self.table.row("memory")] = share.memory
        return pieces

    def split_by_suspension(self, pieces: Pieces) -> tuple[Pieces, Pieces]:
        """What a suspended job keeps, and what it gives up."""
        stays = ("memory", "disk", "swap", "gres:")
        rows = {row for name, row in self.table.resources.items() if name.startswith(stays)}
        kept, freed = (
            {
                n: {r: a for r, a in amounts.items() if (r in rows) == keep}
                for n, amounts in pieces.items()
            }
            for keep in (True, False)
        )
        return kept, freed

    def attach(self, entry: Entry, since: int) -> None:
        """Enter a started job in the planner, the meters and fairshare."""
        activity, site, profile = entry.activity, self.site, entry.standing.profile
        assert activity
        pieces, end, run = self.pieces_of(entry), entry.end, activity.run
        procs = activity.procs = (
            sum([amounts[PROCS] for amounts in pieces.values()]) or entry.shape.procs
        )
        if run.suspended_since:
            pieces = self.split_by_suspension(pieces)[0]
        until = FOREVER if run.suspended_since else end
        activity.booking = Booking(entry.job.id, run.start, until, pieces, entry.standing.access)
        self.planner.book(activity.booking)
        self.next_deadline = min(self.next_deadline, end)
        if profile.limits.meters:
            asked, nodes, memory, _, _ = entry.shape.totals
            sums = (1, asked, nodes, asked * end, self.equivalents(entry), end, memory)
            activity.counted = sums, [] if nodes else [(self.name, node) for node in pieces]
            profile.limits.count(*activity.counted, 1)
        policy = site.settings.fairshare.policy
        if policy.startswith("DEDICATED") and not (run.suspended_since or activity.charged):
            activity.rate = (
                procs if policy == "DEDICATEDPS" else max(procs, self.equivalents(entry))
            )
            site.fairshare.change(profile, activity.rate, since)

    def detach(self, entry: Entry, until: int) -> None:
        activity, profile = entry.activity, entry.standing.profile
        assert activity
        if activity.booking:
            self.planner.release(activity.booking)
        if activity.counted:
            profile.limits.count(*activity.counted, -1)
        if activity.rate:
            self.site.fairshare.change(profile, -activity.rate, until)
        activity.booking, activity.counted, activity.rate = None, None, 0

    def equivalents(self, entry: Entry) -> float:
        procs, _, memory, disk, swap = entry.shape.totals
        per_memory, per_disk, per_swap = self.table.procs_per_unit
        return max(procs, memory * per_memory, disk * per_disk, swap * per_swap)

    def amounts(self, entry: Entry) -> tuple[float, ...]:
        """What starting a job would add to each metric of a limit."""
        procs, nodes, memory, _, _ = entry.shape.totals
        return (
            1,
            procs,
            nodes,
            procs * entry.wclimit,
            self.equivalents(entry),
            entry.wclimit,
            memory,
        )

    def columns(self, rows: Ints) -> JobColumns:
        return JobColumns(self.queue.table, self.queue.entries, rows, self.now, self.table)
