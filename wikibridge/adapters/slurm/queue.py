"""Turns the records that have changed into `Job`s, with what depends on other jobs and on nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from wikibridge.adapters.slurm.admission import Excuses
from wikibridge.adapters.slurm.allocation import procs_by_node
from wikibridge.adapters.slurm.arrays import first_tasks, window
from wikibridge.adapters.slurm.choices import Choice, Chooser, widen
from wikibridge.adapters.slurm.cluster import Rules
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.jobs import ListedJob, Translator, array_quota, licence_quota
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.starts import Starts
from wikibridge.adapters.slurm.text import read_licences
from wikibridge.adapters.tracker import Tracker
from wikibridge.model import Job, JobState, Node, Quota

_ACTIVE = (JobState.RUNNING, JobState.SUSPENDED)
_STRANDED = "it is still behind the gate: `wikibridge setup slurm --hand-back` frees it"


class Queue:
    """Its work at each poll grows with what has changed, and not with the length of the queue."""

    def __init__(
        self, gate: Gate, starts: Starts, excuses: Excuses, tracker: Tracker, *, orders: bool
    ) -> None:
        self._gate_is_unmanned = orders
        self._gate, self._starts, self._excuses, self._tracker = gate, starts, excuses, tracker
        self._translator = Translator(Rules(), gate)
        self.entries: dict[str, ListedJob] = {}
        """By job id. The waiting tasks of an array share one."""
        self.unsettled: set[int] = set()
        """The waiting records that a pass of Slurm's scheduler may let go."""
        self.in_transit: set[int] = set()
        """Those whose state may change without moving any counter."""
        self.running: dict[int, Counter[str]] = {}
        """The CPUs that each running job holds on each node."""
        self.busy: Counter[str] = Counter()
        """Their sum."""
        self._by_number: dict[int, ListedJob] = {}
        self._ids: dict[int, list[str]] = {}
        self._arrays: set[int] = set()
        self._window = window(0)
        self._throttles: dict[int, Quota] = {}
        self._licensed: dict[int, dict[str, int]] = {}
        self._followers: dict[int, set[int]] = {}
        self._undecided: dict[tuple[Choice, ...], set[int]] = {}
        """The records that have several choices, by those choices."""
        self._picked: dict[tuple[Choice, ...], Choice] = {}

    def update(self, listing: Listing, rules: Rules, nodes: Mapping[str, Node], now: float) -> None:
        changed, listing.changed = listing.changed | self._excuses.take_tested(), set()
        if rules.timeless() != self._translator.rules.timeless():
            self._translator = Translator(rules, self._gate)
            changed.update(listing.records)
        self._translator.rules = rules
        for record in filter(None, map(listing.records.get, list(changed))):
            if record.follows:
                self._followers.setdefault(record.leader, set()).add(record.number)
                changed.add(record.leader)
        for number in changed:
            self._translate(number, listing, now)
        if self._window != window(len(self._arrays)):
            self._window = window(len(self._arrays))
            changed |= self._arrays
        changed |= self._pick(nodes, now)
        watched = filter(None, map(self.entries.get, self._starts.watched()))
        changed.update(entry.record.number for entry in watched)

        before = {job: number for number in changed for job in self._ids.pop(number, ())}
        listed = set()
        for number in sorted(changed):
            for job in self._jobs(number, listing):
                self._tracker.put_job(job)
                self._ids.setdefault(number, []).append(job.id)
                listed.add(job.id)
        for job_id, number in before.items():
            entry = self.entries.get(job_id)
            if job_id not in listed and (entry is None or entry.record.number == number):
                self.entries.pop(job_id, None)
                self._starts.forget(job_id)
                self._tracker.drop_job(job_id)
        self._starts.end_listing()
        self._tracker.list_quotas(self._quotas(now))

    def first_id(self, number: int) -> str:
        return self._ids[number][0]

    def choice(self, job_id: str) -> Choice | None:
        """The choice under which a waiting job is on offer."""
        entry = self.entries[job_id]
        if not entry.choices:
            return None
        choice = self._picked.get(entry.choices, entry.choices[0])
        misses, misjudged = self._starts.misses(job_id)
        if misses and (choice.approximate or misjudged):
            return widen(choice, misses, self._translator.rules)
        # Slurm knows something that we do not.
        return replace(choice, approximate=True) if misjudged or misses >= 2 else choice

    def _translate(self, number: int, listing: Listing, now: float) -> None:
        old, record = self._by_number.pop(number, None), listing.records.get(number)
        if old and (group := self._undecided.get(old.choices)):
            group.discard(number)
        self._arrays.discard(number)
        if procs := self.running.pop(number, None):
            self.busy.subtract(procs)
        self.unsettled.discard(number)
        self.in_transit.discard(number)
        self._throttles.pop(number, None)
        self._licensed.pop(number, None)
        if record is None:
            self._followers.pop(number, None)
            self._excuses.forget(number)
            return
        if old and old.job.state in _ACTIVE and record.state == "COMPLETING":
            # Slurm has begun to take the record apart, but the nodes are not free yet.
            entry = replace(old, record=record)
        else:
            followers = map(listing.records.get, sorted(self._followers.get(number, ())))
            entry = self._read(record, [each for each in followers if each])
        if old and entry.job.state.finished and old.record.restarts == record.restarts:
            entry.job = _with_true_end(entry.job, old.job, now)
        self._by_number[number] = entry
        self._index(record, entry)

    def _read(self, record: JobRecord, followers: list[JobRecord]) -> ListedJob:
        entry = self._translator.entry(record, followers)
        if not (entry.job.blocked and entry.job.state is JobState.IDLE):
            self._excuses.forget(record.number)
        elif self._excuses.excuses(record, entry.job.blocked):
            return self._translator.entry(record, followers, excused=True)
        return entry

    def _index(self, record: JobRecord, entry: ListedJob) -> None:
        number = record.number
        if len(entry.choices) > 1:
            self._undecided.setdefault(entry.choices, set()).add(number)
        if record.waits and record.is_array:
            self._arrays.add(number)
        if record.waits and (limit := record.details.array_limit):
            self._throttles[number] = Quota(array_quota(record), limit, "array_limit")
        # Only a person ends a hold, and the counters show that.
        if record.waits and record.priority and entry.job.blocked:
            self.unsettled.add(number)
        if record.state == "RUNNING":
            self.running[number] = procs_by_node(entry.job)
            self.busy.update(self.running[number])
        if record.state in ("COMPLETING", "CONFIGURING", "STAGE_OUT"):
            self.in_transit.add(number)
        if entry.job.state in _ACTIVE and (held := self._gate.held_licences(record)):
            self._licensed[number] = read_licences(held)

    def _pick(self, nodes: Mapping[str, Node], now: float) -> set[int]:
        """Choose afresh for each group of like jobs. Return those whose choice has changed."""
        self._undecided = {choices: group for choices, group in self._undecided.items() if group}
        before, self._picked = self._picked, {}
        if not self._undecided:
            return set()
        free = Counter(
            {name: self._unreserved(name, now) for name in self._translator.rules.site.licences}
        )
        for held in self._licensed.values():
            free.subtract(held)
        chooser = Chooser(self._translator.rules, nodes, free, now)
        changed: set[int] = set()
        for choices, group in self._undecided.items():
            self._picked[choices] = chooser.pick(choices)
            if self._picked[choices] != before.get(choices):
                changed |= group
        return changed

    def _jobs(self, number: int, listing: Listing) -> Iterator[Job]:
        entry = self._by_number.get(number)
        if problem := listing.unreadable.get(number):
            job_id = entry.job.id if entry else str(number)
            job = self._tracker.jobs.get(job_id, Job(job_id))
            if job.state not in _ACTIVE:
                problem = f"its record in Slurm cannot be read: {problem}"
                job = replace(job, state=JobState.HOLD, blocked=problem)
            yield job
            return
        # The components of a heterogeneous job wait as one, and run as a job each.
        if entry is None or (entry.record.follows and entry.record.waits):
            return
        record, ids, last_shown = entry.record, [entry.job.id], ""
        if record.is_array:
            tasks = first_tasks(record.array_tasks, self._window + 1) if record.waits else []
            ids = [f"{record.array}_{index}" for index in tasks[: self._window]]
            last_shown = ids[-1] if len(tasks) > len(ids) else ""
        offers: dict[Choice | None, Job] = {None: entry.job}
        for job_id in ids:
            self.entries[job_id] = entry
            if (choice := self.choice(job_id)) not in offers:
                assert choice
                offers[choice] = self._translator.offer(entry, choice)
            job = offers[choice]
            if job_id == last_shown:
                # So that a command on the whole array knows that it has not reached them all.
                job = replace(job, extra=(*job.extra, ("MOREELEMENTS", "TRUE")))
            if self._gate_is_unmanned and record.waits and self._gate.holds(record):
                job = replace(job, blocked=job.blocked or _STRANDED)
            yield self._starts.review(record, job if job.id == job_id else replace(job, id=job_id))

    def _unreserved(self, licence: str, now: float) -> int:
        site = self._translator.rules.site
        kept = sum(holder.licences[licence] for holder in site.holders(licence, now))
        return max(site.licences[licence] - kept, 0)

    def _quotas(self, now: float) -> Iterator[Quota]:
        site = self._translator.rules.site
        for name in site.licences.keys() - {self._gate.licence}:
            yield Quota(licence_quota(name), self._unreserved(name, now), "licence", planned=True)
        for reservation, each in site.reservations.items():
            for name in each.licences.keys() - {self._gate.licence}:
                size = each.licences[name]
                yield Quota(licence_quota(name, reservation), size, "licence", planned=True)
        yield from {quota.name: quota for quota in self._throttles.values()}.values()
        yield from self._translator.quotas.values()


def _with_true_end(job: Job, before: Job, now: float) -> Job:
    """To Slurm, a job that is cancelled while suspended ended when it last ran."""
    ended = int(now) if before.state is JobState.SUSPENDED else before.completion_time
    late = ended - job.completion_time
    if late <= 0 or job.state is not JobState.REMOVED:
        return job
    return replace(job, completion_time=ended, suspended_for=job.suspended_for + late)
