"""The commands that must change nothing: those that cannot be right, and the harmless ones."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from wikibridge.conformance.behaviour.jobs import Blame, Subject
from wikibridge.conformance.behaviour.moves import (
    ACCOUNT,
    SPARE,
    TRUSTING,
    UNFIT_STARTS,
    WAITING,
    WITNESS,
    Move,
)
from wikibridge.conformance.behaviour.placement import allowed_nodes, place, shared_nodes
from wikibridge.conformance.behaviour.sender import Sender
from wikibridge.conformance.behaviour.views import unknown_id
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import Poll
from wikibridge.conformance.options import Options
from wikibridge.conformance.peer import FORGERIES
from wikibridge.model import Job, JobState, Node, Placement, Resume, Share, Start, Status
from wikibridge.protocol.codec import encode
from wikibridge.protocol.messages import (
    AddTasks,
    Modify,
    Notify,
    ReleaseTasks,
    Reply,
    Request,
    Signal,
    WillRun,
    outcome_of,
)

NO_SUCH_NODE = "no-such-node"


class Trial(NamedTuple):
    """A command that must leave every job as it is."""

    request: Request | bytes
    job: str
    move: Move | None
    """What it would be if it were allowed; None for an optional command."""
    check: Check
    """What a success breaks."""
    fault: str = ""
    """Why it cannot be right; empty if it may succeed."""
    forged: str = ""
    """Which of the peer's `FORGERIES` it is."""
    later: bool | None = None
    """Whether its refusal should say to try later or elsewhere; None if it may say either."""


class Trials:
    """Tries each state on the first job that is in it, and every job once it has finished."""

    def __init__(self, sender: Sender, options: Options) -> None:
        self._sender, self._options = sender, options
        self._tried: set[JobState] = set()
        self._visited: set[tuple[str, int]] = set()
        self._wary = False
        """The manager has refused every unfit start of one job, so others can be risked."""
        self._resumed_without_room = False
        self._crowded: set[tuple[bool, bool]] = set()

    async def run(self, subject: Subject, free: Placement) -> None:
        """`free` is where the job could start now. It stops if the job changes after all."""
        state, visit = subject.job.state, (subject.job.id, len(subject.made))
        # A short job must make its next move before it ends.
        if visit in self._visited or subject.hurried:
            return
        self._visited.add(visit)
        for trial in self._due(subject, free):
            if subject.pending or subject.lost or subject.job.state is not state:
                return
            feared = self._sender.feared
            # To Slurm that is a feature: it runs the finished job again.
            revives = feared.slurm and state.finished and trial.move is Move.REQUEUE
            risky = (
                feared.slurm if isinstance(trial.request, bytes) else feared.hazard(trial.request)
            )
            if not (revives or risky):
                await self._try(subject, trial)
        if subject.route is TRUSTING and state is JobState.IDLE:
            self._wary = not self._sender.history.findings.has_failed(*UNFIT_STARTS)

    async def crowd(self, spare: Subject) -> None:
        """Try the spare job on nodes that the others have filled, once for each kind of those."""
        poll, job = self._sender.observer.poll, spare.job
        if not self._wary or job.state is not JobState.IDLE:
            return
        good = place(job, poll, self._options)
        for kind, trials in crowding(job, good, poll, self._options).items():
            for trial in () if kind in self._crowded else trials:
                if not (spare.pending or spare.lost) and spare.job.state is job.state:
                    await self._try(spare, trial)
            self._crowded.add(kind)

    async def resume_without_room(self, subject: Subject, nodes: set[str]) -> bool:
        """Once in a run, resume a job whose processors named jobs hold. Return whether it did."""
        poll, job = self._sender.observer.poll, subject.job.id
        if self._resumed_without_room or nodes & shared_nodes(poll, self._options):
            return False
        self._resumed_without_room = True
        fault = f"other jobs have its processors on {min(nodes)}"
        trial = Trial(Resume(job), job, Move.RESUME, Check.LIFE_UNFIT_RESUME, fault, later=True)
        self._sender.observer.nodes.overbook(nodes)
        await self._try(subject, trial)
        return True

    def _due(self, subject: Subject, free: Placement) -> Iterator[Trial]:
        job, poll, probes = subject.job, self._sender.observer.poll, self._options.probes
        if not (tasks := job.placement or free):
            return
        # Slurm reads loosely, and chooses the nodes itself if it is given none.
        odd = probes and not self._sender.feared.slurm
        if not self._tried:
            yield from unknown_job(name := unknown_id(poll.job_listing), tasks)
            yield from impossible_options(Job(name)) if odd else ()
        if job.state not in self._tried or job.state.finished:
            self._tried.add(job.state)
            yield from wrong_state(job, tasks)
            if free and {*free} != {*tasks}:
                yield from (trial for trial in wrong_state(job, free) if trial.move is Move.START)
            if probes:
                yield from harmless(job, tasks)
            if odd and job.state is not JobState.IDLE:
                yield from impossible_options(job)
        if job.state is not JobState.IDLE:
            return
        if subject.route in (WITNESS, TRUSTING):
            yield from astray(job, tasks, NO_SUCH_NODE, Check.LIFE_BAD_TASK_LIST, "does not exist")
        if odd and subject.route is SPARE and subject.made:
            for limit in ("soon", "-5"):
                modify = Modify(job.id, (("BANK", f"{ACCOUNT}2"), ("TIMELIMIT", limit)))
                yield Trial(modify, job.id, None, Check.LIFE_OPTIONAL, f"{limit} is no limit")
        if subject.route is TRUSTING or (self._wary and not subject.route.short):
            reason = "it needs a job of several tasks, or a node with room for one more"
            self._sender.history.findings.skip(reason, Check.LIFE_UNFIT_START)
            yield from unfit(job, tasks, poll, self._options)
        if subject.route is TRUSTING:
            if not (self._options.nodes or self._sender.feared.slurm):
                yield _start(job, (), Check.LIFE_UNFIT_START, "its task list is empty")
                bare = encode(Start(job.id, ())).removesuffix(b" TASKLIST=")
                yield Trial(bare, job.id, Move.START, Check.LIFE_UNFIT_START, "it has no task list")
            if odd:
                yield from near_misses(job, tasks, poll)
            for fault, check in FORGERIES.items() if probes and self._sender.peer.can_forge else ():
                yield _start(job, tasks, check, f"it is {fault}")._replace(forged=fault)

    async def _try(self, subject: Subject, trial: Trial) -> None:
        sender, request = self._sender, trial.request
        history, earliest = sender.history, sender.observer.earliest()
        # If such a command is carried out after all, the job goes on along its route.
        carries_on = isinstance(request, Start | Resume) and trial.job == subject.job.id
        carries_on = carries_on and bool(trial.move and subject.job.state in trial.move.before)
        step = await sender.send(trial.job, request, trial.check, carries_on, forged=trial.forged)
        if trial.fault and step.reply and step.reply.ok:
            history.fail(trial.check, f"it reports success, though {trial.fault}", culprit=step)
        elif trial.move and step.reply and not (trial.forged or sender.feared.slurm):
            history.findings.ran(Check.LIFE_CODES)
            if problem := _misleading_code(trial, step.reply):
                history.fail(Check.LIFE_CODES, f"{problem}, though {trial.fault}", culprit=step)
        if step.effective and trial.move:
            tasks = request.placement if isinstance(request, Start) else ()
            if trial.move is Move.START:
                self._wary = False
                sender.observer.nodes.excuse(trial.job, tasks)
            sender.expect(subject, trial.move, tasks, earliest, mistaken=True)
        harm = Check.LIFE_REFUSAL if trial.move else Check.LIFE_OPTIONAL
        await sender.look(Blame(step, trial.move, harm))
        if step.reply:
            history.findings.ran(trial.check, harm)


def _misleading_code(trial: Trial, reply: Reply) -> str:
    outcome = outcome_of(reply)
    if outcome.status is not Status.REFUSED:
        return "its code says that the command was not read, or may have been done"
    if trial.later is None or trial.later == outcome.passing:
        return ""
    return (
        "its code is a final one, and not such as -913"
        if trial.later
        else "its code says to try again"
    )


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
            later = False if job.state.finished else None
            yield Trial(move.request(job, placement), job.id, move, check, fault, later=later)


def _stage(state: JobState) -> JobState:
    """Waiting is one stage, held or not, and so is having finished."""
    return JobState.IDLE if state in WAITING else JobState.REMOVED if state.finished else state


def unknown_job(name: str, placement: Placement) -> Iterator[Trial]:
    for move in (Move.START, Move.SUSPEND, Move.RESUME, Move.REQUEUE, Move.CANCEL, Move.EXPIRE):
        request = move.request(Job(name), placement)
        yield Trial(
            request, name, move, Check.LIFE_UNKNOWN_JOB, f"there is no job {name}", later=False
        )


def near_misses(job: Job, good: Placement, poll: Poll) -> Iterator[Trial]:
    """Starts with a name that a lax reader takes for this job's, or for that of its node."""
    if job.id.isdigit() and (name := f"{job.id}x") not in poll.job_listing:
        yield Trial(
            Start(name, good), name, Move.START, Check.LIFE_UNKNOWN_JOB, f"there is no job {name}"
        )
    if (name := f"{job.id} x") not in poll.job_listing:
        fault = "the escaped space is a part of the id"
        yield Trial(Start(name, good), name, Move.START, Check.LIFE_SPELLING, fault)
    if (name := f"{good[-1].node}x") not in poll.node_listing:
        tasks = (*good[:-1], replace(good[-1], node=name))
        yield _start(job, tasks, Check.LIFE_BAD_TASK_LIST, f"node {name} does not exist")


def impossible_options(job: Job) -> Iterator[Trial]:
    """Optional commands that cannot be right for a job that is started, over or unknown."""
    requests: list[Request] = [AddTasks(job.id, (NO_SUCH_NODE,)), ReleaseTasks(job.id, (999_999,))]
    fault = "there is no such node or task"
    if job.state.finished or not job.user:
        requests += Modify(job.id, (("TIMELIMIT", "77"),)), Signal(job.id, "CONT")
        fault = (
            f"job {job.id} is {job.state}" if job.state.finished else f"there is no job {job.id}"
        )
    return (Trial(request, job.id, None, Check.LIFE_OPTIONAL, fault) for request in requests)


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
    others, one = _one_fewer(good or (Share(node, job.tasks),)), Share(node, 1)
    for tasks in dict.fromkeys(((Share(node, job.tasks),), (*others, one), (one, *others))):
        later = None if node == NO_SUCH_NODE else True
        yield _start(job, tasks, check, f"node {node} {fault}")._replace(later=later)


def unfit(job: Job, good: Placement, poll: Poll, options: Options) -> Iterator[Trial]:
    """Starts that a trusting manager carries out. None crowds a job that was not named."""
    check, nodes = Check.LIFE_UNFIT_START, allowed_nodes(poll, options)
    if job.tasks > 1:
        yield _start(job, _one_fewer(good), check, f"the job has {job.tasks} tasks")
    shared = shared_nodes(poll, options)
    # A node that is being drained usually has jobs, and may be tried if there is room beside them.
    roomy = {n.name for n in nodes if not n.state.usable and _free(n, poll) >= job.procs}
    nodes = [node for node in nodes if node.name not in shared - roomy]
    usable, each = [node for node in nodes if node.state.usable], job.requests[0].procs
    for node in [node for node in usable if _free(node, poll) >= job.procs + each][:1]:
        longer = (Share(node.name, job.tasks + 1),)
        yield _start(job, longer, check, f"the job has {job.tasks} tasks, not one more")
    for node in {node.state: node for node in nodes if not node.state.usable}.values():
        yield from astray(job, good, node.name, Check.LIFE_UNUSABLE_NODE, f"is {node.state}")
    for trials in crowding(job, good, poll, options).values():
        yield from trials


def crowding(
    job: Job, good: Placement, poll: Poll, options: Options
) -> dict[tuple[bool, bool], list[Trial]]:
    """Starts on a node that is too small, too full for the job, and too full for one task.

    A manager may test only some of that.
    """
    kinds, shared, each = {}, shared_nodes(poll, options), job.requests[0].procs
    for node in allowed_nodes(poll, options):
        free = _free(node, poll)
        if node.state.usable and node.name not in shared and free < job.procs:
            kinds[node.procs < job.procs, free < each] = node.name, free
    check = Check.LIFE_FULL_NODE
    return {
        kind: [
            *islice(
                astray(job, good, name, check, f"has {free} free processors"), 3 if kind[1] else 1
            )
        ]
        for kind, (name, free) in kinds.items()
    }


def _free(node: Node, poll: Poll) -> int:
    return node.procs - poll.held[node.name]


def _start(job: Job, placement: Placement, check: Check, fault: str) -> Trial:
    return Trial(Start(job.id, placement), job.id, Move.START, check, fault)


def _one_fewer(placement: Placement) -> Placement:
    *others, last = placement
    return (*others, replace(last, tasks=last.tasks - 1)) if last.tasks > 1 else tuple(others)
