"""Turns a listing of Slurm's jobs into `Job`s, with what depends on other jobs and on nodes."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Raw, Struct
from msgspec.structs import replace

from wikibridge.adapters.slurm.arrays import first_tasks, window
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.jobs import Rules, to_job
from wikibridge.adapters.slurm.original_request import own_wishes
from wikibridge.adapters.slurm.records import (
    JobName,
    JobRecord,
    Unreadable,
    number,
    read_each,
    words,
)
from wikibridge.adapters.slurm.site import read_licences
from wikibridge.adapters.slurm.starts import Starts
from wikibridge.model import Job, JobState, Node, Request

_ACTIVE = (JobState.RUNNING, JobState.SUSPENDED)


class Entry(Struct, gc=False):
    """A record, and what follows from it alone."""

    record: JobRecord
    job: Job
    licences: dict[str, int]
    """Those that its owner asked for."""
    partitions: tuple[str, ...]
    """Those that it may start in."""
    tasks: list[Job]
    """The first of an array's waiting tasks."""


class Queue:
    """Translates only the records that have changed."""

    def __init__(self, gate: Gate, starts: Starts) -> None:
        self._gate = gate
        self._starts = starts
        self._rules = Rules()
        self._window = 0
        self._by_number: dict[int, Entry] = {}
        self.entries: dict[str, Entry] = {}
        self.jobs: dict[str, Job] = {}
        self.free_licences: Counter[str] = Counter()
        self.unreadable = 0

    def read(
        self, raws: list[Raw], rules: Rules, nodes: Mapping[str, Node], licences: Mapping[str, int]
    ) -> None:
        """Take a whole listing. `licences` says how many of each are free."""
        known = self._by_number if rules == self._rules else {}
        before, self._rules = self.jobs, rules
        self._by_number, self.entries, self.jobs = {}, {}, {}
        self.unreadable = 0
        self._starts.new_listing()
        arrays = []
        for record in read_each(raws, JobRecord):
            if isinstance(record, Unreadable):
                self._keep_unreadable(record, before)
                continue
            entry = known.get(record.job_id)
            if entry is None or entry.record != record:
                entry = self._translate(record, entry)
            self._by_number[record.job_id] = entry
            job = self._starts.review(record, entry.job)
            if not record.array_task_string:
                self.entries[job.id], self.jobs[job.id] = entry, job
            elif not job.state.finished:
                arrays.append((entry, job))
        self._starts.end_listing(self.jobs)
        self._list_tasks(arrays)
        self._apply_limits(licences, nodes)

    def _translate(self, record: JobRecord, old: Entry | None) -> Entry:
        if old and old.job.state in _ACTIVE and "COMPLETING" in record.states:
            # Slurm has begun to take the record apart, but the nodes are not free yet.
            return replace(old, record=record)
        job = to_job(record, self._rules)
        licences = read_licences(self._gate.own_licences(record))
        partitions = words(own_wishes(record).partition)
        stopped = self._rules.stopped_partitions
        return Entry(record, job, licences, tuple(p for p in partitions if p not in stopped), [])

    def _keep_unreadable(self, record: Unreadable, before: Mapping[str, Job]) -> None:
        self.unreadable += 1
        if name := record.as_(JobName):
            job = before.get(name.id, Job(name.id))
            if job.state not in _ACTIVE:
                problem = f"its record in Slurm cannot be read: {record.problem}"
                job = replace(job, state=JobState.HOLD, blocked=problem)
            self.jobs[job.id] = job

    def _list_tasks(self, arrays: list[tuple[Entry, Job]]) -> None:
        shown, before = window(len(arrays)), self._window
        self._window = shown
        for entry, job in arrays:
            tasks = entry.tasks
            if not tasks or shown != before or job is not entry.job:
                array = number(entry.record.array_job_id)
                indices = first_tasks(entry.record.array_task_string, shown)
                tasks = [replace(job, id=f"{array}_{index}") for index in indices]
                entry.tasks = tasks if job is entry.job else []
            for task in tasks:
                self.entries[task.id], self.jobs[task.id] = entry, task

    def _apply_limits(self, licences: Mapping[str, int], nodes: Mapping[str, Node]) -> None:
        self.free_licences = Counter(licences)
        for job_id in self._starts.placements():
            if entry := self.entries.get(job_id):
                self.free_licences.subtract(entry.licences)
        throttled: dict[int, list[str]] = {}
        chosen: dict[tuple[tuple[str, ...], Request], str] = {}
        for job_id, entry in self.entries.items():
            if entry.record.array_max_tasks and number(entry.record.array_max_tasks):
                throttled.setdefault(number(entry.record.array_job_id), []).append(job_id)
            if not entry.licences and len(entry.partitions) < 2:
                continue
            job = self.jobs[job_id]
            if job.state is not JobState.IDLE or job.blocked:
                continue
            if lack := self.lacks_licence(entry):
                self.jobs[job_id] = replace(job, blocked=lack)
            elif len(entry.partitions) > 1:
                key = (entry.partitions, job.requests[0])
                chosen[key] = chosen.get(key) or _choose_partition(*key, nodes.values())
                self.jobs[job_id] = replace(job, job_class=chosen[key])
        for tasks in throttled.values():
            self._throttle(tasks)

    def lacks_licence(self, entry: Entry) -> str:
        for name, count in entry.licences.items():
            free = max(self.free_licences[name], 0)
            # A reservation may keep licences for its jobs, which only Slurm can count.
            if count > free and not entry.record.resv_name:
                return f"it needs {count} of the licence {name}, and {free} are free"
        return ""

    def _throttle(self, tasks: list[str]) -> None:
        """Offer only as many tasks as the array's `%` limit has room for."""
        limit = number(self.entries[tasks[0]].record.array_max_tasks)
        room = limit - sum(self.jobs[task].state in _ACTIVE for task in tasks)
        reason = f"its array runs at most {limit} tasks at once"
        for task in sorted(tasks, key=lambda task: (len(task), task)):
            job = self.jobs[task]
            if job.state is JobState.IDLE and not job.blocked:
                room -= 1
                if room < 0:
                    self.jobs[task] = replace(job, state=JobState.HOLD, blocked=reason)


def _choose_partition(partitions: tuple[str, ...], request: Request, nodes: Iterable[Node]) -> str:
    """A job has one class: the first that has room for it now, or else that ever could."""
    now: Counter[str] = Counter()
    ever: Counter[str] = Counter()
    for node in nodes:
        if node.state.usable and _suits(node, request):
            for name, _ in node.classes:
                now[name] += (node.free_procs or 0) // request.procs
                ever[name] += node.procs // request.procs
    roomy = (name for room in (now, ever) for name in partitions if room[name] >= request.tasks)
    return next(roomy, partitions[0])


def _suits(node: Node, request: Request) -> bool:
    gres = dict(node.gres)
    return (
        node.name not in request.excluded_hosts
        and (not request.hosts or request.other_hosts or node.name in dict(request.hosts))
        and node.memory >= request.memory + request.node_memory
        and all(gres.get(name, 0) >= count for name, count in request.gres + request.node_gres)
        and (not request.features or any(each <= node.features for each in request.features))
    )
