"""The life cycle. It starts and cancels the jobs that the caller names, and no others."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection

import trio

from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import Poll, check_cluster
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.model import (
    Cancel,
    Command,
    Job,
    JobState,
    Node,
    NodeState,
    Placement,
    Request,
    Resume,
    Share,
    Start,
    Suspend,
)
from wikibridge.protocol.codec import encode

CHECKS = tuple(one for one in Check if one.group == "life")
NO_SUCH_NODE = "no-such-node"
TIMEOUTS_TO_SETTLE = 5
"""A change has this many timeouts to show: Slurm can take 40 s to end a job."""


class LifeCycle:
    def __init__(
        self,
        peer: Peer,
        poll: Callable[[], Awaitable[Poll]],
        findings: Findings,
        nodes: Collection[str],
        no_suspend: str,
    ) -> None:
        """`nodes` may be used, or all if empty. `no_suspend` is a reason not to suspend."""
        self._peer, self._poll, self._findings = peer, poll, findings
        self._nodes, self._no_suspend = nodes, no_suspend

    async def run(self, name: str) -> None:
        try:
            poll = await self._poll()
            job = poll.jobs.get(name)
            if job is None or job.state is not JobState.IDLE:
                state = job.state if job else "not listed"
                raise BreachError(Check.LIFE_START, f"job {name} must be Idle, and is {state}")
            start = Start(name, place(job, poll, self._nodes))
        except BreachError as breach:
            self._findings.fail(Check.LIFE_START, str(breach), breach.sent, breach.received)
            return
        if await self._start_nowhere(job):
            if not await self._start(start):
                return
            await self._while_running(start, poll)
        with self._findings.trying(Check.LIFE_CANCEL):
            if not await self._ended(name, Check.LIFE_CANCEL):
                answer = await self._order(Cancel(name))
                await self._until(answer, name, JobState.REMOVED, JobState.COMPLETED, None)

    async def _start_nowhere(self, job: Job) -> bool:
        """Return False if the job may have been started by that."""
        answer = None
        with self._findings.trying(Check.LIFE_BAD_TASK_LIST):
            answer = await self._peer.ask(encode(Start(job.id, (Share(NO_SUCH_NODE, job.tasks),))))
            if answer.reply.ok:
                raise answer.breach(Check.LIFE_BAD_TASK_LIST, "it reports success")
            await self._until(answer, job.id, JobState.IDLE)
        if answer and answer.reply.ok:
            self._findings.skip("a bad task list had started the job", *CHECKS[:-1])
            return False
        return True

    async def _start(self, start: Start) -> bool:
        """Return whether the manager took the job, which must then be cancelled."""
        answer = None
        with self._findings.trying(Check.LIFE_START):
            answer = await self._order(start)
            job = await self._until(answer, start.job, JobState.RUNNING, JobState.COMPLETED)
            nodes = {share.node for share in job.placement} if job else set()
            if nodes and nodes != {share.node for share in start.placement}:
                raise answer.breach(Check.LIFE_START, f"it runs on {':'.join(sorted(nodes))}")
        return answer is not None

    async def _while_running(self, start: Start, before: Poll) -> None:
        findings, name = self._findings, start.job
        with findings.trying(Check.LIFE_SECOND_START):
            if await self._ended(name, Check.LIFE_SECOND_START):
                return
            check_cluster(await self._settled(before), await self._poll(), findings)
            answer = await self._peer.ask(encode(start))
            if answer.reply.ok:
                raise answer.breach(Check.LIFE_SECOND_START, "it reports success again")
        if self._no_suspend:
            findings.skip(self._no_suspend, Check.LIFE_SUSPEND, Check.LIFE_RESUME)
            return
        suspended = None
        with findings.trying(Check.LIFE_SUSPEND):
            answer = await self._peer.ask(encode(Suspend(name)))
            if not answer.reply.ok:
                reason = f"it refuses to suspend: {answer.reply.text}"
                findings.skip(reason, Check.LIFE_SUSPEND, Check.LIFE_RESUME)
                return
            suspended = await self._until(answer, name, JobState.SUSPENDED)
        if suspended:
            with findings.trying(Check.LIFE_RESUME):
                answer = await self._order(Resume(name))
                await self._until(answer, name, JobState.RUNNING, JobState.COMPLETED)

    async def _settled(self, before: Poll) -> Poll:
        """A job may show as running a moment before its nodes do."""
        deadline, known = trio.current_time() + self._peer.timeout, before.broken()
        while (poll := await self._poll()).broken() - known and trio.current_time() < deadline:
            await trio.sleep(0.25)
        return poll

    async def _ended(self, name: str, check: Check) -> bool:
        job = (await self._poll()).jobs.get(name)
        if ended := job is None or job.state.finished:
            self._findings.skip(f"job {name} ended too soon", *CHECKS[CHECKS.index(check) :])
        return ended

    async def _order(self, command: Command) -> Answer:
        answer = await self._peer.ask(encode(command))
        if not answer.reply.ok:
            raise answer.breach(Check.REPLY_STATUS, f"it refuses: {answer.reply.text}")
        return answer

    async def _until(self, answer: Answer, name: str, *states: JobState | None) -> Job | None:
        """Wait for a job to be in one of the states; None is not to be listed."""
        patience, pause = TIMEOUTS_TO_SETTLE * self._peer.timeout, 0.05
        deadline = trio.current_time() + patience
        while True:
            job = (await self._poll()).jobs.get(name)
            state = job.state if job else None
            if state in states:
                return job
            if trio.current_time() > deadline:
                message = f"{patience:g} s later job {name} is {state or 'gone'}, not {states[0]}"
                raise answer.breach(Check.REPLY_STATUS, message)
            await trio.sleep(pause)
            pause = min(2 * pause, 1)


def place(job: Job, poll: Poll, allowed: Collection[str]) -> Placement:
    """Put a job on free processors, the emptiest nodes first. Raises BreachError."""
    held, shares = Counter(poll.held), []
    nodes = [node for node in poll.nodes.values() if not allowed or node.name in allowed]
    for index, request in enumerate(job.requests):
        left = request.tasks
        most = request.tasks_per_node or -(-left // (request.nodes or 1))
        for node in sorted(nodes, key=lambda node: held[node.name]):
            tasks = min(left, most, (node.procs - held[node.name]) // request.procs)
            if tasks > 0 and _suits(node, job, request):
                shares.append(Share(node.name, tasks, index))
                held[node.name] += tasks * request.procs
                left -= tasks
        if left:
            raise BreachError(Check.LIFE_START, f"no free nodes suit job {job.id}: name another")
    return tuple(shares)


def _suits(node: Node, job: Job, request: Request) -> bool:
    return (
        node.state in (NodeState.IDLE, NodeState.RUNNING)
        and (not request.features or any(wanted <= node.features for wanted in request.features))
        and (not (node.classes and job.job_class) or job.job_class in dict(node.classes))
        and (not request.hosts or request.other_hosts or node.name in dict(request.hosts))
        and node.name not in request.excluded_hosts
    )
