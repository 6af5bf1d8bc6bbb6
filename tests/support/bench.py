"""A scheduler with a tiny obedient resource manager, on a clock that tests move by hand."""

from collections import Counter

from msgspec.structs import replace

from tests.support.invariants import check_invariants
from wikibridge.config import parse_settings
from wikibridge.model import (
    DONE,
    Cancel,
    Capabilities,
    Job,
    JobState,
    Node,
    Report,
    Request,
    Requeue,
    Resume,
    Share,
    Start,
    Suspend,
)
from wikibridge.scheduler import ClockReading, Decision, Scheduler
from wikibridge.scheduler.state.stored import Saved

NOON = 1_799_064_000
"""Monday 4 January 2027, 12:00 UTC."""
HOUR = 3600
MANAGER = "rm"
WIKI = Capabilities(lagging=True)


def settings(policy=""):
    return parse_settings(f"RMCFG[{MANAGER}] TYPE=WIKI PORT=1\nTIMEZONE UTC\n{policy}\n")


def nodes(count, procs=4, **fields):
    return [Node(f"n{number}", procs=procs, **fields) for number in range(1, count + 1)]


def job(name, tasks=1, wclimit=HOUR, waited=0, user="alice", on=None, ran=0, **fields):
    """Fields of a Request are told from those of a Job by name. `on` makes it a running job."""
    request = {key: fields.pop(key) for key in Request.__struct_fields__ if key in fields}
    fields = {"group": "users", "requests": (Request(tasks, **request),)} | fields
    if on:
        shares = tuple(Share(node, count) for node, count in on.items())
        fields |= {"state": JobState.RUNNING, "placement": shares, "start_time": NOON - ran}
    return Job(name, user=user, wclimit=wclimit, queue_time=NOON - ran - waited, **fields)


def finished(steps):
    """What a generator returns."""
    try:
        while True:
            next(steps)
    except StopIteration as result:
        return result.value


class Bench:
    def __init__(self, policy="", nodes=(), jobs=(), plugins=(), now=NOON):
        self.now, self.policy, self.plugins = now, policy, plugins
        self.scheduler = Scheduler(settings(policy), now, plugins=plugins)
        self.scheduler.declare(MANAGER, WIKI)
        self.nodes, self.jobs = {}, {}
        self.stored, self.history = {}, []
        self.report(nodes=nodes, jobs=jobs)

    @property
    def operations(self):
        return self.scheduler.operations(self.now)

    @property
    def questions(self):
        return self.scheduler.questions

    @property
    def cluster(self):
        return self.scheduler.clusters[MANAGER]

    @property
    def site(self):
        return self.cluster.site

    def explainer(self):
        return self.questions.dry_runs.of(self.cluster, self.now)

    def report(self, nodes=(), jobs=(), full=False, **more):
        self.nodes |= {node.name: node for node in nodes}
        self.jobs |= {job.id: job for job in jobs}
        report = Report(nodes=nodes, jobs=jobs, **more)
        self.scheduler.apply(MANAGER, report, self.now, self.now if full else None)
        check_invariants(self.scheduler)

    def poll(self, seconds=0, **report):
        """Move the clock, and make a full poll."""
        self.now += seconds
        self.report(full=True, **report)

    def step_clock(self, seconds):
        self.now += seconds
        self.scheduler.step_clock(seconds, ClockReading(stepped=self.site.clock.stepped + seconds))
        check_invariants(self.scheduler)

    def change(self, name, **changes):
        self.report(jobs=[replace(self.jobs[name], **changes)])

    def finish(self, name, exit_code=0, state=JobState.COMPLETED, **more):
        self.change(name, state=state, completion_time=self.now, exit_code=exit_code, **more)

    def decide(self):
        """The commands of one cycle, sent but not yet answered."""
        decisions = self.scheduler.decide(MANAGER, self.now)
        self.scheduler.dispatch(MANAGER, decisions, self.now)
        return [decision.command for decision in decisions]

    def send(self, command):
        """Return whether a command that was decided may still leave."""
        return self.scheduler.dispatch(MANAGER, [Decision(command, "", by_hand=True)], self.now)[0]

    def settle(self, command, outcome=DONE):
        self.scheduler.settle(MANAGER, [(command, outcome)], self.now)
        check_invariants(self.scheduler)

    def step(self, seconds=0):
        """Move the clock, make a cycle and obey it."""
        self.now += seconds
        commands = self.decide()
        for command in commands:
            self.obey(command)
        return commands

    def obey(self, command):
        self.send(command)
        self.settle(command)
        name = command.job
        match command:
            case Start():
                running = {"start_time": self.now, "placement": command.placement}
                self.change(name, state=JobState.RUNNING, **running)
            case Cancel():
                self.finish(name, None, JobState.REMOVED)
            case Suspend():
                self.change(name, state=JobState.SUSPENDED)
            case Resume():
                self.change(name, state=JobState.RUNNING)
            case Requeue():
                self.change(name, state=JobState.IDLE, placement=(), start_time=0)

    def starts(self, seconds=0):
        """Job, then node, then tasks, for the starts of one cycle, in order."""
        started = {}
        for command in self.step(seconds):
            for share in command.placement if isinstance(command, Start) else ():
                started.setdefault(command.job, Counter())[share.node] += share.tasks
        return started

    def reason(self, name):
        return self.questions.reason(MANAGER, name, self.now)

    def priority(self, name):
        return self.explainer().dry_run.eligibility.priority(self.cluster.jobs[name])

    def reservations(self):
        reserved = self.explainer().dry_run.reserved
        return {record.job.id: booking.start - self.now for record, booking in reserved.items()}

    def forecast(self, name):
        return finished(self.questions.start(name, self.now))

    def store(self):
        """Do as the daemon's store does, and return the history."""
        changes = self.scheduler.take_changes()
        self.stored = {
            key: record for key, record in (self.stored | changes.records).items() if record
        }
        for untrue in changes.retracted:
            self.history.remove(untrue)
        self.history += changes.finished
        return self.history

    def restart(self, answers=True):
        self.store()
        saved = Saved(list(self.stored.values()), self.history)
        self.scheduler = Scheduler(settings(self.policy), self.now, saved, self.plugins)
        self.scheduler.declare(MANAGER, WIKI)
        if answers:
            self.report(list(self.nodes.values()), list(self.jobs.values()), full=True)
