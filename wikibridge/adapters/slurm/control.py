"""Carries out the scheduler's commands. Slurm takes nearly any, so they are checked here."""

from collections import Counter
from collections.abc import Iterable, Sequence

import trio
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.allocation import procs_by_node
from wikibridge.adapters.slurm.client import Client, Update
from wikibridge.adapters.slurm.cluster import Cluster
from wikibridge.adapters.slurm.gate import Destination, Gate
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.nodes import with_busy
from wikibridge.adapters.slurm.original_request import change, keep_queue_time, original_request
from wikibridge.adapters.slurm.queue import Queue
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.starts import REFUSAL_STANDS, Starts
from wikibridge.adapters.tracker import Tracker
from wikibridge.model import Job, JobState, Node, Outcome, Requeue, Resume, Start, Status, Suspend

_MOVES = {
    Suspend: ("RUNNING",),
    Resume: ("SUSPENDED",),
    Requeue: ("RUNNING", "CONFIGURING", "SUSPENDED"),
}
"""The states of Slurm's from which each may be made."""


def refusal(message: str, *, passing: bool = False) -> Outcome:
    return Outcome(Status.REFUSED, message, passing)


class Control:
    def __init__(
        self,
        client: Client,
        gate: Gate,
        cluster: Cluster,
        listing: Listing,
        queue: Queue,
        starts: Starts,
        tracker: Tracker,
    ) -> None:
        self._client, self._gate, self._cluster, self._listing = client, gate, cluster, listing
        self._queue, self._starts, self._tracker = queue, starts, tracker
        self.leaving: set[str] = set()
        """The jobs told to give up their CPUs since the last poll, which clears this."""

    def nodes(self) -> Iterable[Node]:
        """The nodes, with at least the CPUs in use that the jobs reported as running hold.

        Slurm shows too few until it has made a start, and after it has resumed a job on the very
        CPUs that another has been given.
        """
        busy = self._busy_procs()
        return (with_busy(node, busy[node.name]) for node in self._cluster.nodes.values())

    async def start(self, starts: Sequence[Start], *, recheck: bool) -> list[Outcome]:
        """`recheck` is for when somebody may have changed a job since it was read."""
        entries = filter(None, (self._queue.entries.get(start.job) for start in starts))
        try:
            if recheck:
                await self._listing.doubt({entry.record.number for entry in entries})
        except ManagerError as error:
            return [Outcome(Status.UNSENT, str(error))] * len(starts)
        outcomes: dict[int, Outcome] = {}
        places: dict[int, Destination] = {}
        taken: set[str] = set()
        busy = self._busy_procs()
        for index, start in enumerate(starts):
            twice = start.job in taken
            plan = refusal("it is being started") if twice else self._plan(start, busy)
            if isinstance(plan, Destination):
                places[index] = plan
                taken.add(start.job)
            else:
                outcomes[index] = plan
        updates: dict[int, Update] = {}
        # In the order in which Slurm is to try them, since its scheduler may run between any two.
        for index in sorted(places, key=lambda index: -places[index].precedence):
            entry = self._queue.entries[starts[index].job]
            updates[index] = self._gate.start(starts[index].job, entry.record, places[index], index)
        notes = []
        sent = await self._client.update(list(updates.values()))
        for (index, update), outcome in zip(updates.items(), sent, strict=True):
            start, outcomes[index] = starts[index], outcome
            record = self._queue.entries[start.job].record
            if outcome.status in (Status.DONE, Status.UNKNOWN):
                job = self._starts.begin(self._tracker.jobs[start.job], record, start.placement)
                self._tracker.put_job(job)
            elif outcome.status is Status.REFUSED:
                # Slurm may have taken the nodes before it refused. The note has them put back.
                note = (field for field in update.fields if field.startswith("AdminComment="))
                notes.append(change(record, *note, job=update.job))
                self._listing.stale.add(record.number)
                self._starts.wake_at(trio.current_time())
                if not (outcome.passing or self._starts.misses(start.job)[1]):
                    self._starts.refused(start.job)
                    outcomes[index] = replace(outcome, passing=True)
        await self._client.update(notes)
        return [outcomes[index] for index in range(len(starts))]

    async def cancel(self, jobs: Sequence[str]) -> list[Outcome]:
        # scancel of an unknown job succeeds, and of a bare number may end a whole array.
        # That of a job that has ended succeeds too.
        entries = {job: entry for job in jobs if (entry := self._queue.entries.get(job))}
        live = [job for job, entry in entries.items() if not entry.job.state.finished]
        outcomes = dict.fromkeys(entries, refusal("the job has ended"))
        running = [job for job in live if not entries[job].record.waits]
        self.leaving.update(running)
        worth_fetching = live if self._listing.are_few(len(live)) else running
        self._listing.stale.update(entries[job].record.number for job in worth_fetching)
        outcomes.update(zip(live, await self._client.cancel(live), strict=True))
        return [outcomes.get(job) or refusal(f"Slurm lists no job {job}") for job in jobs]

    async def move(self, command: Suspend | Resume | Requeue) -> Outcome:
        if command.job not in self._queue.entries:
            return refusal(f"Slurm lists no job {command.job}")
        try:
            record = await self._settled_record(command.job)
        except ManagerError as error:
            return Outcome(Status.UNSENT, str(error))
        # Slurm would requeue a job that has just ended, and so run it twice.
        state = record.state if record else ""
        if record is None or state not in _MOVES[type(command)]:
            return refusal(f"the job is {state.lower() or 'gone'}", passing=state == "PENDING")
        if isinstance(command, Resume) and (problem := await self._check_room(command.job)):
            return problem
        if not isinstance(command, Resume):
            self.leaving.add(command.job)
        self._listing.stale.add(record.number)
        if isinstance(command, Requeue):
            await self._client.update([keep_queue_time(record)])
        outcome = await self._client.control(type(command).__name__.lower(), command.job)
        if isinstance(command, Requeue) and state == "SUSPENDED" and outcome.status is Status.DONE:
            # Suspending it made its priority 0, which would now be a hold.
            await self._client.update([Update(command.job)])
        return outcome

    async def _settled_record(self, job: str) -> JobRecord | None:
        """Read it now. A job is reported as running up to a second or so before Slurm agrees."""
        deadline = trio.current_time() + (REFUSAL_STANDS if job in self._starts.flights else 0)
        while True:
            record = await self._listing.peek(job, self._queue.entries[job].record.details)
            if not (record and record.state == "PENDING") or trio.current_time() >= deadline:
                return record
            await trio.sleep(0.1)

    def _busy_procs(self) -> Counter[str]:
        """What the jobs that are to go on running hold of each node."""
        busy = self._queue.busy.copy()
        for job_id in self._starts.flights.keys() - self.leaving:
            busy.update(procs_by_node(self._starts.flights[job_id].job))
        for entry in filter(None, map(self._queue.entries.get, self.leaving)):
            busy.subtract(self._queue.running.get(entry.record.number, {}))
        return busy

    def _plan(self, start: Start, busy: Counter[str]) -> Destination | Outcome:
        """Adds what the job takes to `busy`."""
        job, entry = self._tracker.jobs.get(start.job), self._queue.entries.get(start.job)
        if job is None or entry is None:
            return refusal(f"Slurm lists no job {start.job}")
        if entry.record.number in self._listing.edited:
            self._starts.wake_at(trio.current_time())
            return refusal("it has just been changed", passing=True)
        choice = self._queue.choice(start.job)
        if job.state is not JobState.IDLE or job.blocked or choice is None:
            return refusal(job.blocked or f"the job is {job.state.lower()}", passing=True)
        nodes = list(dict.fromkeys(share.node for share in start.placement))
        partitions = [job.job_class, *(each.partition for each in entry.choices)]
        for name in nodes:
            node = self._cluster.nodes.get(name)
            if node is None:
                return refusal(f"Slurm lists no node {name}")
            if not node.state.usable:
                return refusal(f"node {name} is {node.state.lower()}", passing=True)
            partitions = [each for each in partitions if each in dict(node.classes)]
        if not partitions:
            return refusal("no partition of the job has all of these nodes")
        if (tasks := sum(share.tasks for share in start.placement)) != job.tasks:
            return refusal(f"the job has {job.tasks} tasks, not {tasks}")
        own, record = original_request(entry.record), entry.record
        if choice.approximate:
            return Destination(own.partition, choice.licences, ())
        if problem := _misfit(job, nodes, own.fewest, own.most):
            return refusal(problem)
        # Slurm would keep such a start waiting, and make it when the CPUs came free.
        needs = procs_by_node(replace(job, placement=start.placement))
        for name, procs in needs.items():
            if busy[name] + procs > self._cluster.nodes[name].procs:
                return refusal(f"node {name} has too few free CPUs", passing=True)
        busy.update(needs)
        others: list[str] = []
        if len(nodes) < (own.most or job.tasks + bool(record.ask.tres_per_job)):
            chosen = set(nodes)
            members = self._cluster.rules().hardware[partitions[0]]
            others = [node.name for node in members if node.name not in chosen]
        return Destination(partitions[0], choice.licences, nodes, others)

    async def _check_room(self, job_id: str) -> Outcome | None:
        """Slurm would resume a job on CPUs that others are using."""
        try:
            await self._cluster.read_nodes()
        except ManagerError as error:
            return Outcome(Status.UNSENT, str(error))
        free = Counter({node.name: node.free_procs or 0 for node in self._cluster.nodes.values()})
        for starting in self._starts.flights.keys() - {job_id}:
            free.subtract(procs_by_node(self._starts.flights[starting].job))
        for name, procs in procs_by_node(self._tracker.jobs[job_id]).items():
            if free[name] < procs:
                return refusal(f"its CPUs on {name} are in use", passing=True)
        return None


def _misfit(job: Job, nodes: list[str], fewest: int, most: int) -> str:
    request = job.requests[0]
    if not fewest <= len(nodes) <= min(most or job.tasks, job.tasks):
        return f"the job's request does not allow {len(nodes)} nodes"
    if request.excluded_hosts.intersection(nodes) or dict(request.hosts).keys() - nodes:
        return "these nodes go against the job's --nodelist or --exclude"
    return ""
