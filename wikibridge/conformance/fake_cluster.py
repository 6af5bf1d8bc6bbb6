"""The nodes and jobs of a fake manager, and what commands do to them."""

import threading
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from wikibridge.adapters.wiki.agent.records import RecordTable
from wikibridge.conformance.cluster import holding
from wikibridge.model import Cancel, Job, JobState, Node, NodeState, Requeue, Resume, Start, Suspend
from wikibridge.protocol.codec import decode_request, encode
from wikibridge.protocol.errors import Code, RemoteProtocolError
from wikibridge.protocol.jobs import format_job, parse_job
from wikibridge.protocol.messages import GetJobs, GetNodes, Reply, Request, UpdateJobs, UpdateNodes
from wikibridge.protocol.nodes import format_node, parse_node
from wikibridge.protocol.records import join_listing

_ACTIVE = (JobState.RUNNING, JobState.SUSPENDED)
_TRANSITIONS: dict[type, tuple[tuple[JobState, ...], JobState]] = {
    Start: ((JobState.IDLE,), JobState.RUNNING),
    Cancel: ((JobState.IDLE, JobState.HOLD, *_ACTIVE), JobState.REMOVED),
    Suspend: ((JobState.RUNNING,), JobState.SUSPENDED),
    Resume: ((JobState.SUSPENDED,), JobState.RUNNING),
    Requeue: (_ACTIVE, JobState.IDLE),
}


class FakeCluster:
    """Any thread may use it. A job runs until it is cancelled, or `finish` is called."""

    def __init__(self, nodes: Iterable[Node | str], jobs: Iterable[Job | str]) -> None:
        self.nodes: dict[str, Node] = {}
        self.jobs: dict[str, Job] = {}
        self.refused: list[str] = []
        """Why each command was refused. A correct scheduler leaves it empty."""
        self._held: Counter[str] = Counter()
        self._node_records, self._job_records = RecordTable(), RecordTable()
        self._lock = threading.RLock()
        for node in nodes:
            self.put_node(node)
        for job in jobs:
            self.put_job(job)

    def put_node(self, node: Node | str) -> None:
        """Add a node, or replace it. One that is in service is shown as its jobs make it."""
        node = parse_node(node.encode()) if isinstance(node, str) else node
        with self._lock:
            self.nodes[node.name] = node
            free = max(0, node.procs - self._held[node.name])
            if node.state.usable and free < node.procs:
                node = replace(node, state=NodeState.RUNNING if free else NodeState.BUSY)
            record = format_node(replace(node, free_procs=free), self._node_records.now())
            self._node_records.put(node.name, record)

    def put_job(self, job: Job | str) -> None:
        """Add a job, or replace it."""
        job = parse_job(job.encode()) if isinstance(job, str) else job
        with self._lock:
            change = holding(job)
            if job.id in self.jobs:
                change.subtract(holding(self.jobs[job.id]))
            self._held.update(change)
            self.jobs[job.id] = job
            self._job_records.put(job.id, format_job(job, self._job_records.now()))
            for name in change.keys() & self.nodes.keys():
                self.put_node(self.nodes[name])

    def finish(self, job: str, exit_code: int = 0) -> None:
        with self._lock:
            ended = replace(self.jobs[job], state=JobState.COMPLETED, exit_code=exit_code)
            self.put_job(replace(ended, completion_time=self._job_records.now()))

    def answer(self, payload: bytes) -> bytes:
        with self._lock:
            try:
                return encode(self._carry_out(decode_request(payload)))
            except RemoteProtocolError as error:
                self.refused.append(str(error))
                return encode(Reply(error.code, str(error)))

    def take_pushes(self) -> list[bytes]:
        """The payloads that tell what has changed since it was last listed or pushed."""
        with self._lock:
            nodes, jobs = self._node_records.take_unsent(), self._job_records.take_unsent()
        return [encode(push) for push in (UpdateNodes(nodes), UpdateJobs(jobs)) if push.records]

    def _carry_out(self, request: Request) -> Reply:
        if isinstance(request, GetNodes | GetJobs):
            records = self._job_records if isinstance(request, GetJobs) else self._node_records
            return Reply(data=join_listing(records.query(request.since, request.ids)))
        if not isinstance(request, Start | Cancel | Suspend | Resume | Requeue):
            raise RemoteProtocolError("this command is not supported", Code.UNSUPPORTED)
        before, after = _TRANSITIONS[type(request)]
        job, now = self.jobs.get(request.job), self._job_records.now()
        if job is None or job.state not in before:
            state = job.state if job else "unknown"
            raise RemoteProtocolError(f"job {request.job} is {state}", Code.REFUSED)
        job = replace(job, state=after)
        if isinstance(request, Start):
            job = replace(job, placement=request.placement, start_time=now)
        elif isinstance(request, Cancel):
            job = replace(job, completion_time=now)
        elif isinstance(request, Requeue):
            job = replace(job, placement=(), start_time=0, attempts=job.attempts + 1)
        if after is JobState.RUNNING:
            self._check_room(job)
        self.put_job(job)
        return Reply(text=f"job {job.id} is {after}")

    def _check_room(self, job: Job) -> None:
        tasks = sum(share.tasks for share in job.placement if share.request < len(job.requests))
        if tasks != job.tasks or tasks != sum(share.tasks for share in job.placement):
            raise RemoteProtocolError(f"job {job.id} has {job.tasks} tasks", Code.REFUSED)
        for name, procs in holding(job).items():
            node = self.nodes.get(name)
            if node is None or not node.state.usable:
                code = Code.RESOURCES if node else Code.REFUSED
                raise RemoteProtocolError(f"node {name} is not in service", code)
            if self._held[name] + procs > node.procs:
                raise RemoteProtocolError(f"job {job.id} overcommits {name}", Code.RESOURCES)
