"""The checks that a poll's jobs agree with its nodes."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import Findings
from wikibridge.conformance.listings import Listing
from wikibridge.model import Job, JobState, Node, NodeState
from wikibridge.protocol.codec import encode
from wikibridge.protocol.messages import GetJobs, GetNodes

_Conflict = tuple[Check, str, str, bytes]
"""The rule, the id of the job or node that breaks it, a message, and the records."""

ALL_NODES, ALL_JOBS = encode(GetNodes()), encode(GetJobs())
OF_RUNNING_JOBS = (
    Check.CLUSTER_KNOWN_NODES,
    Check.CLUSTER_CAPACITY,
    Check.CLUSTER_TASK_LISTS,
    Check.CLUSTER_NODE_STATES,
    Check.CLUSTER_TIMES,
)
STARTED = (JobState.RUNNING, JobState.SUSPENDED)
_QUOTED_JOBS = 4


def holding(job: Job) -> Counter[str]:
    """The processors that a job keeps from others, on each node."""
    held: Counter[str] = Counter()
    for share in job.placement if job.state is JobState.RUNNING else ():
        held[share.node] += share.procs or share.tasks * job.requests[share.request].procs
    return held


class Poll:
    def __init__(self, nodes: Listing, jobs: Listing) -> None:
        self.node_listing, self.job_listing = nodes, jobs
        self.listings = nodes, jobs
        self.nodes = {name: e.value for name, e in nodes.items() if isinstance(e.value, Node)}
        self.jobs = {name: e.value for name, e in jobs.items() if isinstance(e.value, Job)}
        self.held: Counter[str] = Counter()
        """The processors that running jobs hold on each node."""
        self._memory: Counter[str] = Counter()
        self.holders: dict[str, list[str]] = {}
        """The running jobs on each node."""
        started = [job for job in self.jobs.values() if job.state in STARTED]
        self._occupied = {share.node for job in started for share in job.placement}
        self._all_placed = len(self.jobs) == len(jobs) and all(job.placement for job in started)
        for job in self.jobs.values():
            for node, procs in holding(job).items():
                self.held[node] += procs
                self.holders.setdefault(node, []).append(job.id)
            for share in job.placement if job.state is JobState.RUNNING else ():
                memory = share.memory or share.tasks * job.requests[share.request].memory
                self._memory[share.node] += memory

    def conflicts(self) -> Iterator[_Conflict]:
        for job in self.jobs.values():
            for check, message in self._of_job(job):
                yield check, job.id, f"job {job.id} {message}", self.job_listing[job.id].raw
        for name, node in self.nodes.items():
            for check, message in self._of_node(node):
                jobs = self.holders.get(name, [])[:_QUOTED_JOBS]
                records = [self.node_listing[name].raw, *(self.job_listing[j].raw for j in jobs)]
                yield check, name, f"node {name} {message}", b" ".join(records)

    def broken(self) -> set[tuple[Check, str]]:
        return {(check, name) for check, name, _, _ in self.conflicts()}

    def _of_job(self, job: Job) -> Iterator[tuple[Check, str]]:
        if job.state in STARTED:
            if unknown := [s.node for s in job.placement if s.node not in self.node_listing]:
                yield Check.CLUSTER_KNOWN_NODES, f"is on {unknown[0]}, which is not listed"
        if job.state is JobState.RUNNING and not job.completion_time:
            listed = sum(share.tasks for share in job.placement)
            if listed != job.tasks:
                yield Check.CLUSTER_TASK_LISTS, f"has TASKS={job.tasks}, and {listed} in TASKLIST"
        # The STARTTIME of a job that waits, or never ran, may be a forecast.
        start = job.start_time if job.placement else 0
        times = [time for time in (job.queue_time, start, job.completion_time) if time]
        if any(later < earlier - 1 for earlier, later in pairwise(times)):
            yield Check.CLUSTER_TIMES, f"has the times {', '.join(map(str, times))}"

    def _of_node(self, node: Node) -> Iterator[tuple[Check, str]]:
        held = self.held[node.name]
        # A node that is out of service may no longer say what it has.
        if held > node.procs and node.state.usable:
            yield Check.CLUSTER_CAPACITY, f"has CPROC={node.procs}, and its jobs hold {held}"
        if held and node.state is NodeState.IDLE and b"=Idle" in self.node_listing[node.name].raw:
            yield Check.CLUSTER_NODE_STATES, f"is Idle, and runs job {self.holders[node.name][0]}"
        if self._all_placed and node.name not in self._occupied:
            if node.state in (NodeState.RUNNING, NodeState.BUSY):
                yield Check.CLUSTER_NODE_STATES, f"is {node.state}, and no job is on it"
            elif node.state is NodeState.IDLE and node.free_procs is not None:
                if node.free_procs < node.procs:
                    message = f"has APROC={node.free_procs} of {node.procs}, and no job is on it"
                    yield Check.CLUSTER_AMOUNTS, message
        if held and (free := node.free_procs) and free + held > node.procs >= free:
            yield Check.CLUSTER_AMOUNTS, f"has APROC={free}, and jobs hold {held} of {node.procs}"
        if (memory := self._memory[node.name]) > node.memory > 0:
            yield Check.CLUSTER_AMOUNTS, f"has CMEMORY={node.memory}, and its jobs hold {memory}"
        for name, free, configured in (
            ("PROC", node.free_procs, node.procs),
            ("MEMORY", node.free_memory, node.memory),
            ("DISK", node.free_disk, node.disk),
            ("SWAP", node.free_swap, node.swap),
        ):
            if free and configured and free > configured:
                yield Check.CLUSTER_AMOUNTS, f"has A{name}={free} and C{name}={configured}"


def check_cluster(first: Poll, second: Poll, findings: Findings) -> None:
    """A live cluster changes between two queries, so only a conflict that lasts is a breach."""
    if any(job.state in STARTED for job in second.jobs.values()):
        findings.ran(*OF_RUNNING_JOBS)
    findings.skip("no job is running", *OF_RUNNING_JOBS)
    if second.nodes:
        findings.ran(Check.CLUSTER_AMOUNTS)
    findings.skip("no node is listed", Check.CLUSTER_AMOUNTS)
    earlier = first.broken()
    for check, name, message, records in second.conflicts():
        if (check, name) in earlier:
            findings.fail(check, message, b"", records)
