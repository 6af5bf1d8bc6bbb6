"""What takes more than one reply to get right on Slurm's sched/wiki and sched/wiki2."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.registry import Context
from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki.slurm.holds import UserHolds
from wikibridge.adapters.wiki.slurm.original_request import OriginalRequests
from wikibridge.config import ManagerSettings, Settings
from wikibridge.model import (
    Cancel,
    Command,
    Job,
    JobState,
    NodeState,
    Outcome,
    Start,
    Status,
    Suspend,
)
from wikibridge.protocol import slurm_listing
from wikibridge.protocol.dialects import Dialect
from wikibridge.protocol.errors import Code, ProtocolError
from wikibridge.protocol.messages import GetJobs, Reply, outcome_of

Query = Callable[[GetJobs], Awaitable[bytes]]
"""Returns the listing that answers a query."""

_LOOK_FIRST = Outcome(
    Status.UNSENT, "Slurm may have given an earlier job more than was planned; polling first"
)


def check_policy(dialect: Dialect, settings: Settings) -> None:
    """Raises UnfitManagerError if the settings ask for what a manager of this dialect cannot do."""
    hazard = dialect.hazard(Suspend(""))
    if hazard and settings.suspend_parameter:
        raise UnfitManagerError(
            f"the policy suspends jobs, but {hazard}: use REQUEUE or CANCEL in place of"
            " SUSPEND in PREEMPTPOLICY and RESOURCELIMITPOLICY"
        )


class SlurmQuirks:
    def __init__(
        self, manager: ManagerSettings, context: Context, tracker: Tracker, query: Query
    ) -> None:
        self._tracker, self._query = tracker, query
        self._partitions = {node.partition for node in context.settings.nodes.named.values()}
        self._originals = OriginalRequests(manager.name, context.state)
        self.holds = UserHolds(manager.timeout)
        self._arrays: set[str] = set()
        self._expired: set[str] = set()
        self._whole_nodes = False
        self._used: set[str] = set()
        """The nodes of the starts since the last poll."""
        self._unsure: set[str] = set()
        """Those of them that may hold more than the scheduler has booked."""

    async def split_jobs(self, data: bytes) -> list[bytes]:
        """The true records of a listing, asking again if users' text has added false ones."""
        try:
            return slurm_listing.split_jobs(data)
        except slurm_listing.AmbiguousListingError:
            questions = slurm_listing.untangle(data, self._tracker.jobs)
        try:
            question = next(questions)
            while True:
                question = questions.send(await self._query(question))
        except StopIteration as answered:
            records: list[bytes] = answered.value
            return records

    def amend(self, job: Job) -> Job:
        """Put back what Slurm has forgotten of a job, and drop what no node can match."""
        if not self._partitions.issuperset(job.partitions):
            # sched/wiki does not say which partition a node is in; only NODECFG can.
            job = replace(
                job, partitions=(), extra=(*job.extra, ("PARTITIONMASK", *job.partitions[:1]))
            )
        if self._whole_nodes:
            job = replace(job, node_access="SINGLEJOB")
        if job.state is JobState.IDLE and (job.id, job.user) in self.holds.held:
            job = replace(job, state=JobState.HOLD, blocked="its owner has held it in Slurm")
        if earlier := self._tracker.jobs.get(job.id):
            # A requeue stamps the job anew, with an earlier time if the clock was set back.
            requeued = job.state is JobState.IDLE and 0 < earlier.queue_time != job.queue_time > 0
            job = replace(job, attempts=earlier.attempts + requeued)
        return self._originals.restore(job)

    def polled(self) -> None:
        self._used.clear()
        self._unsure.clear()
        for job_id in [*self._originals, *self._arrays, *self._expired]:
            job = self._tracker.jobs.get(job_id)
            if job is None or job.state.finished:
                self._originals.forget(job_id)
                self._arrays.discard(job_id)
                self._expired.discard(job_id)

    def learn_sharing(self) -> bool:
        """Tell select/linear, which sched/wiki shows only in states. Return True if it is news.

        Under it a node with a running job is Busy; otherwise it is Running, even when full.
        """
        nodes, was = self._tracker.nodes, self._whole_nodes
        if any(node.state is NodeState.RUNNING for node in nodes.values()):
            self._whole_nodes = False
        elif not was:
            busy = {name for name, node in nodes.items() if node.state is NodeState.BUSY}
            running = (job for job in self._tracker.jobs.values() if job.state is JobState.RUNNING)
            self._whole_nodes = any(
                share.node in busy for job in running for share in job.placement
            )
        return self._whole_nodes != was

    def prepare(self, command: Command) -> Command | Outcome:
        """Return what to send for a command, or its outcome if it must wait for a poll."""
        job = self._tracker.jobs.get(command.job)
        if isinstance(command, Cancel) and command.wallclock:
            # TYPE=WALLCLOCK only expires the limit, which Slurm checks now and then.
            if job is None or job.state is not JobState.RUNNING or job.id in self._expired:
                return Cancel(command.job)
            self._expired.add(job.id)
        elif isinstance(command, Start):
            if any(share.node in self._unsure for share in command.placement):
                return _LOOK_FIRST
            if job and (job.requests[0].hosts or job.requests[0].excluded_hosts):
                self._originals.remember(job)
        return command

    async def judge(self, start: Start, reply: Reply) -> Outcome:
        """The outcome of a start. After UNSENT no other may go out before a poll."""
        nodes = {share.node for share in start.placement}
        crowded = not self._used.isdisjoint(nodes)
        job = self._tracker.jobs.get(start.job)
        # An array starts as many tasks as fit. Until then its only sign is a missing STARTDATE.
        if job and not job.start_date:
            self._arrays.add(job.id)
        if reply.ok:
            self._used |= nodes
        if reply.code == Code.RESOURCES or (reply.ok and start.job in self._arrays):
            self._unsure |= nodes
        if reply.code == Code.RESOURCES:
            if crowded:
                return _LOOK_FIRST
            if await self._tasks_appeared():
                self._arrays.add(start.job)
                return Outcome(
                    Status.UNSENT, f"Slurm started part of array {start.job}; polling first"
                )
        if reply.code == Code.NODE_UNAVAILABLE and job:
            # A job of two partitions now shows the second, and still starts only in the first.
            self._originals.remember(job, pinned=True)
        return outcome_of(reply)

    async def _tasks_appeared(self) -> bool:
        """Nothing but a start makes a running job, so an unknown one is a task of an array."""
        try:
            records = slurm_listing.split_jobs(await self._query(slurm_listing.IDS_ONLY))
        except (ManagerError, ProtocolError):
            return False
        return any(
            state.startswith((b"Running", b"Completed"))
            and job_id.decode() not in self._tracker.jobs
            for job_id, _, state in (record.partition(b":STATE=") for record in records)
        )
