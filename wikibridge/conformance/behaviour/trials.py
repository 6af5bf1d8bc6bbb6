"""The commands that must change nothing: those that cannot be right, and the harmless ones."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from wikibridge.conformance.behaviour.jobs import Blame, Subject
from wikibridge.conformance.behaviour.moves import SPREAD, TRUSTING, WAITING, Move
from wikibridge.conformance.behaviour.placement import allowed_nodes, shared_nodes
from wikibridge.conformance.behaviour.sender import Sender
from wikibridge.conformance.behaviour.views import unknown_id
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import Poll
from wikibridge.conformance.options import Options
from wikibridge.model import Job, JobState, Node, Placement, Share, Start
from wikibridge.protocol.messages import Notify, Request, Signal, WillRun

NO_SUCH_NODE = "no-such-node"


class Trial(NamedTuple):
    """A command that must leave every job as it is."""

    request: Request
    job: str
    move: Move | None
    """What it would be if it were allowed; None for one that may succeed."""
    check: Check
    """What a success breaks."""
    fault: str = ""
    """Why it cannot be right."""
    forged: bool = False
    """It is signed with another key."""


class Trials:
    """Tries each state on the first job that is in it, and every job once it has finished."""

    def __init__(self, sender: Sender, options: Options) -> None:
        self._sender, self._options = sender, options
        self._tried: set[JobState] = set()
        self._visited: set[tuple[str, int]] = set()
        self._wary = False
        """The manager has refused every unfit start of one job, so others can be risked."""

    async def run(self, subject: Subject, free: Placement) -> None:
        """`free` is where the job could start now. It stops if the job changes after all."""
        state, visit = subject.job.state, (subject.job.id, len(subject.made))
        if visit in self._visited:
            return
        self._visited.add(visit)
        for trial in self._due(subject, free):
            if subject.pending or subject.lost or subject.job.state is not state:
                return
            feared = self._sender.feared
            # To Slurm that is a feature: it runs the finished job again.
            revives = feared.slurm and state.finished and trial.move is Move.REQUEUE
            if not (revives or feared.hazard(trial.request)):
                await self._try(subject, trial)
        if subject.route is TRUSTING and state is JobState.IDLE:
            self._wary = not self._sender.history.findings.has_failed(Check.LIFE_UNFIT_START)

    def _due(self, subject: Subject, free: Placement) -> Iterator[Trial]:
        job, poll, probes = subject.job, self._sender.observer.poll, self._options.probes
        if not (tasks := job.placement or free):
            return
        if not self._tried:
            yield from unknown_job(unknown_id(poll.job_listing), tasks)
        if job.state not in self._tried or job.state.finished:
            self._tried.add(job.state)
            yield from wrong_state(job, tasks)
            if free and {*free} != {*tasks}:
                yield from (trial for trial in wrong_state(job, free) if trial.move is Move.START)
            if probes:
                yield from harmless(job, tasks)
        if job.state is not JobState.IDLE:
            return
        if subject.route in (SPREAD, TRUSTING):
            yield from astray(job, tasks, NO_SUCH_NODE, Check.LIFE_BAD_TASK_LIST, "does not exist")
        if subject.route is TRUSTING or self._wary:
            reason = "the job has one task, and no node is full or out of service"
            self._sender.history.findings.skip(reason, Check.LIFE_UNFIT_START)
            yield from unfit(job, tasks, poll, self._options)
        if subject.route is TRUSTING:
            # Slurm chooses the nodes then, and so may others.
            if not (self._options.nodes or self._sender.feared.slurm):
                yield _start(job, (), Check.LIFE_UNFIT_START, "its task list is empty")
            if probes and self._sender.peer.can_forge:
                fault = "it is signed with another key"
                yield _start(job, tasks, Check.SIGNATURE_VERIFIED, fault)._replace(forged=True)

    async def _try(self, subject: Subject, trial: Trial) -> None:
        sender, request = self._sender, trial.request
        history, earliest = sender.history, sender.observer.earliest()
        starts = isinstance(request, Start) and subject.job.state is JobState.IDLE
        starts = starts and trial.job == subject.job.id
        step = await sender.send(trial.job, request, trial.check, starts, forged=trial.forged)
        if trial.move and step.reply and step.reply.ok:
            history.fail(trial.check, f"it reports success, though {trial.fault}", culprit=step)
        if step.effective and isinstance(request, Start):
            # The job goes on along its route, as if this had been its start.
            self._wary = False
            sender.observer.nodes.excuse(trial.job, request.placement)
            sender.expect(subject, Move.START, request.placement, earliest, mistaken=True)
        harm = Check.LIFE_REFUSAL if trial.move else Check.LIFE_OPTIONAL
        await sender.look(Blame(step, trial.move, harm))
        history.findings.ran(trial.check, harm)


def wrong_state(job: Job, placement: Placement) -> Iterator[Trial]:
    """Every command that the job's state does not allow."""
    for move in (Move.START, Move.SUSPEND, Move.RESUME, Move.REQUEUE, Move.CANCEL):
        if job.state not in move.before:
            check = Check.LIFE_WRONG_STATE
            if move is Move.START and job.state is JobState.RUNNING:
                check = Check.LIFE_SECOND_START
            elif _stage(job.state) is _stage(move.after):
                check = Check.LIFE_REPEAT
            fault = f"job {job.id} is {job.state}"
            yield Trial(move.request(job, placement), job.id, move, check, fault)


def _stage(state: JobState) -> JobState:
    """Waiting is one stage, held or not, and so is having finished."""
    return JobState.IDLE if state in WAITING else JobState.REMOVED if state.finished else state


def unknown_job(name: str, placement: Placement) -> Iterator[Trial]:
    for move in (Move.START, Move.SUSPEND, Move.RESUME, Move.REQUEUE, Move.CANCEL, Move.EXPIRE):
        request = move.request(Job(name), placement)
        yield Trial(request, name, move, Check.LIFE_UNKNOWN_JOB, f"there is no job {name}")


def harmless(job: Job, placement: Placement) -> Iterator[Trial]:
    """The optional commands that change no record."""
    requests: tuple[Request, ...] = ()
    if job.state is JobState.IDLE:
        requests = (WillRun(job.id, tuple(dict.fromkeys(share.node for share in placement))),)
    elif job.state is JobState.RUNNING:
        requests = Notify(job.id, "wikibridge conform is using this job"), Signal(job.id, "CONT")
    return (Trial(request, job.id, None, Check.LIFE_OPTIONAL) for request in requests)


def astray(job: Job, good: Placement, node: str, check: Check, fault: str) -> Iterator[Trial]:
    """Starts with every task on a node that can take none, and with only the last or the first."""
    others, one = _one_fewer(good), Share(node, 1)
    for tasks in dict.fromkeys(((Share(node, job.tasks),), (*others, one), (one, *others))):
        yield _start(job, tasks, check, f"node {node} {fault}")


def unfit(job: Job, good: Placement, poll: Poll, options: Options) -> Iterator[Trial]:
    """Starts that a trusting manager carries out. None crowds a job that was not named."""
    check, nodes = Check.LIFE_UNFIT_START, allowed_nodes(poll, options)
    if job.tasks > 1:
        yield _start(job, _one_fewer(good), check, f"the job has {job.tasks} tasks")
    shared = shared_nodes(poll, options)
    nodes = [node for node in nodes if node.name not in shared]
    usable, each = [node for node in nodes if node.state.usable], job.requests[0].procs
    for node in [node for node in usable if _free(node, poll) >= job.procs + each][:1]:
        longer = (Share(node.name, job.tasks + 1),)
        yield _start(job, longer, check, f"the job has {job.tasks} tasks, not one more")
    for node in {node.state: node for node in nodes if not node.state.usable}.values():
        yield from astray(job, good, node.name, check, f"is {node.state}")
    # Too small, too full for the job, too full for a task: a manager may test only some of that.
    crowded = (node for node in usable if _free(node, poll) < job.procs)
    for node in {(n.procs < job.procs, _free(n, poll) < each): n for n in crowded}.values():
        trials = astray(job, good, node.name, check, f"has {_free(node, poll)} free processors")
        yield from islice(trials, None if _free(node, poll) < each else 1)


def _free(node: Node, poll: Poll) -> int:
    return node.procs - poll.held[node.name]


def _start(job: Job, placement: Placement, check: Check, fault: str) -> Trial:
    return Trial(Start(job.id, placement), job.id, Move.START, check, fault)


def _one_fewer(placement: Placement) -> Placement:
    *others, last = placement
    return (*others, replace(last, tasks=last.tasks - 1)) if last.tasks > 1 else tuple(others)
