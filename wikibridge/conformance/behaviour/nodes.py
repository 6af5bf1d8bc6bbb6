"""The model of the nodes: what each had free before the run, less what the named jobs hold."""

from collections import Counter
from collections.abc import Collection, Iterator

import trio

from wikibridge.conformance.behaviour.history import History
from wikibridge.conformance.behaviour.jobs import Blame, Subject
from wikibridge.conformance.behaviour.placement import takes_whole_nodes
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import (
    ALL_JOBS,
    ALL_NODES,
    OF_RUNNING_JOBS,
    STARTED,
    Poll,
    holding,
)
from wikibridge.conformance.records import Problem
from wikibridge.model import Job, Node, NodeState, Placement


class NodeJudge:
    """A node may show a change later than its job does, so a conflict must last for `patience`."""

    def __init__(
        self, history: History, first: Poll, subjects: Collection[Subject], patience: float
    ) -> None:
        self._history, self._first, self._subjects = history, first, subjects
        self._patience = patience
        self._named = {subject.job.id for subject in subjects}
        self._users: dict[str, Job] = {}
        """The named job that was last sent to each node."""
        self._unknown: set[str] = set()
        """Nodes on which something has happened that the model does not follow."""
        self._excused: set[str] = set()
        self._since: dict[tuple[Check, str], tuple[float, Blame | None]] = {}
        """When each conflict was first seen, and the step that came just before."""
        self._known = first.broken()
        self._failed: set[Check] = set()

    @property
    def settled(self) -> bool:
        return not self._since

    def use(self, job: Job, placement: Placement) -> None:
        self._users.update((share.node, job) for share in placement)

    def excuse(self, job: str, placement: Placement) -> None:
        """Judge no more a job that has been started wrongly, nor its nodes."""
        self._excused.update([job, *(share.node for share in placement)])

    def overbook(self, nodes: Collection[str]) -> None:
        """Allow that a resume which should be refused leaves these nodes with too many tasks."""
        self._known |= {(Check.CLUSTER_CAPACITY, name) for name in nodes}

    def judge(self, poll: Poll, blame: Blame | None) -> None:
        now, since = trio.current_time(), {}
        for check, name, message, record in self._conflicts(poll):
            if check in self._failed or (check, name) in self._known:
                continue
            began, cause = since[check, name] = self._since.get((check, name), (now, blame))
            if now - began >= self._patience:
                self._failed.add(check)
                job = name
                step = cause.step if cause else None
                if cause and not cause.step.effective:
                    if name in self._users or name.encode() in cause.step.request:
                        check, job = cause.check, cause.step.job
                query = ALL_JOBS if name in self._named else ALL_NODES
                self._history.fail(check, message, job, culprit=step, query=query, record=record)
        self._since = since
        if self._users and not since:
            if any(subject.job.state in STARTED for subject in self._subjects):
                self._history.findings.ran(Check.LIFE_NODES, *OF_RUNNING_JOBS)
            elif any(subject.job.state.finished and subject.made for subject in self._subjects):
                self._history.findings.ran(Check.LIFE_RELEASE)

    def _conflicts(self, poll: Poll) -> Iterator[tuple[Check, str, str, bytes]]:
        moving: set[str] = set()
        occupied: dict[str, list[Job]] = {}
        for subject in self._subjects:
            job = subject.job
            placement = job.placement + (subject.pending.placement if subject.pending else ())
            nodes = {share.node for share in placement}
            if subject.lost:
                self._unknown |= nodes
            elif subject.pending or (job.state in STARTED and not nodes):
                moving |= {job.id, *nodes, *(n for n, j in self._users.items() if j.id == job.id)}
            elif job.state in STARTED:
                for name in nodes:
                    occupied.setdefault(name, []).append(job)
        for conflict in poll.conflicts():
            if conflict[1] not in moving and conflict[1] not in self._excused:
                if conflict[1] in self._users or conflict[1] in self._named:
                    yield conflict
        for name, node in poll.nodes.items():
            if {*poll.holders.get(name, ())} - self._named != {*self._first.holders.get(name, ())}:
                self._unknown.add(name)
            before = self._first.nodes.get(name)
            emptied = (
                name in self._first.holders and not poll.held[name] and name not in self._users
            )
            if before and emptied and _no_freer(before, node):
                message = f"node {name} is {node.state} and no freer, though its jobs have ended"
                yield Check.LIFE_NODES, name, message, poll.node_listing[name].raw
            if before and not (name in moving or name in self._unknown or name in self._excused):
                for check, message in self._of_node(before, node, occupied.get(name, [])):
                    yield check, name, f"node {name} {message}", poll.node_listing[name].raw

    def _of_node(self, before: Node, node: Node, jobs: list[Job]) -> Iterator[Problem]:
        user = self._users.get(node.name)
        # What happens on a node that no command named may have another cause.
        grave = Check.LIFE_RELEASE if user else Check.LIFE_NODES
        if user and node.state.usable != before.state.usable:
            yield Check.LIFE_NODES, f"is {node.state}, and was {before.state}"
        if not (node.state.usable and before.state.usable):
            return
        if node.procs != before.procs:
            yield grave, f"has CPROC={node.procs}, and had {before.procs}"
        if (node.memory, node.features) != (before.memory, before.features):
            yield Check.LIFE_NODES, "has another CMEMORY or FEATURE than it had"
        held = sum((holding(job) for job in jobs), Counter())[node.name]
        whole = any(map(takes_whole_nodes, jobs))
        situation = f"named jobs hold {held} processors" if jobs else "no named job is on it"
        if before.free_procs is not None and node.free_procs is not None:
            due = max(0, before.free_procs - held)
            if node.free_procs > due or (node.free_procs < due and not whole):
                leaked = node.free_procs < due and not jobs
                check = grave if leaked or node.free_procs > node.procs else Check.LIFE_NODES
                yield check, f"has APROC={node.free_procs}, not {due}: {situation}"
        full = whole or self._first.held[node.name] + held >= node.procs
        if node.state is NodeState.BUSY and before.state is not NodeState.BUSY and not full:
            yield Check.LIFE_NODES if jobs else grave, f"is Busy, though {situation}"
        if node.state is NodeState.RUNNING and before.state is NodeState.IDLE and not jobs:
            yield Check.LIFE_NODES, f"is Running, though {situation}"
        if user and not jobs and node.free_gres != before.free_gres:
            yield Check.LIFE_NODES, f"has another ARES than it had: {situation}"
        # Free memory may be measured, so only the loss of all that a job asked for counts.
        if user and not jobs and before.free_memory and node.free_memory is not None:
            if 0 < user.requests[0].memory <= before.free_memory - node.free_memory:
                message = f"has AMEMORY={node.free_memory}, and had {before.free_memory}"
                yield Check.LIFE_NODES, f"{message}: {situation}"


def _no_freer(before: Node, node: Node) -> bool:
    if before.free_procs is None or node.free_procs is None:
        return node.state is NodeState.BUSY
    return node.state.usable and node.free_procs <= before.free_procs < node.procs
