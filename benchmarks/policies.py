"""The scheduling core under demanding policies, at a usual size and ten times that."""

import gc
import random
import time
from collections import Counter

import numpy as np
from msgspec.structs import replace

from wikibridge.config import parse_settings
from wikibridge.model import (
    DONE,
    Bound,
    Job,
    JobState,
    Node,
    Report,
    Request,
    Requeue,
    Share,
    Start,
)
from wikibridge.scheduler import Scheduler

BEGINNING = 1_799_064_000
POLLS = 10
EVERY_POLICY = """
XFACTORWEIGHT 100\nUSERWEIGHT 1\nQOSWEIGHT 1\nPEWEIGHT 1\nBYPASSWEIGHT 1\nSPVIOLATIONWEIGHT -1
FSPOLICY DEDICATEDPES\nFSUSERWEIGHT 10\nFSGROUPWEIGHT 5\nJOBPRIOACCRUALPOLICY FULLPOLICY
USERCFG[DEFAULT] FSTARGET=2 MAXJOB=20,400 MAXIJOB=20 MAXPS=900000000
GROUPCFG[DEFAULT] FSTARGET=12 MAXPROC=90000\nCLASSCFG[batch] MAXNODE[USER]=900
QOSCFG[high] PRIORITY=9000 QFLAGS=PREEMPTOR\nQOSCFG[low] QFLAGS=PREEMPTEE
USERCFG[u1] QDEF=high\nGROUPCFG[g2] QDEF=low
BACKFILLPOLICY BESTFIT\nRESERVATIONDEPTH 5\nQUEUEPOLICY RECOMMENDED
NODEALLOCATIONPOLICY PRIORITY\nNODECFG[DEFAULT] PRIORITYF='-APROCS - LOAD' MAXJOB=12
NODESETPOLICY ONEOF\nNODESETATTRIBUTE FEATURE
SRCFG[debug] STARTTIME=8:00:00 ENDTIME=17:00:00 TASKCOUNT=20 TIMELIMIT=1:00:00
AMCFG[bank] TYPE=BUILTIN
"""
PREEMPTION = """
QOSWEIGHT 1\nQOSCFG[high] PRIORITY=9000 QFLAGS=PREEMPTOR\nQOSCFG[DEFAULT] QFLAGS=PREEMPTEE
GROUPCFG[g1] QDEF=high
"""


class SitePlugin:
    def admit(self, job):
        return replace(job, account=job.group)

    def prioritize(self, jobs, priority):
        return priority + np.log(jobs.wclimit)

    def check(self, job, now):
        return None

    def score_nodes(self, offer):
        return -offer.room


class Workload:
    """A full cluster of 16-processor nodes. At each poll 1% of the running jobs end."""

    def __init__(self, nodes, waiting, policy="", users=50, unique=False, plugins=()):
        self.random, self.now, self.count = random.Random(7), BEGINNING, 0
        self.users, self.unique, self.waiting = users, unique, waiting
        settings = parse_settings(f"RMCFG[rm] TYPE=LOCAL\nTIMEZONE UTC\n{policy}")
        self.scheduler = Scheduler(settings, self.now, plugins=plugins)
        self.scheduler.operations(self.now).deposit("lab", 1e15)
        kinds = (frozenset({"fast"}), *[frozenset({"plain"})] * 3)
        self.nodes = [
            Node(f"n{i}", procs=16, memory=64_000, classes=(("batch", 16),), features=kinds[i % 4])
            for i in range(nodes)
        ]
        self.running, self.pending = {}, {}

    def job(self):
        pick = self.random
        self.count += 1
        request = Request(
            pick.choice((1, 1, 2, 4, 8, 16, 16, 32, 64)), memory=pick.choice((500, 4000))
        )
        if self.unique:
            least = (Bound("memory", ">=", self.count % 60_000),)
            request = Request(pick.randint(1, 64), memory=pick.randint(1, 4000), bounds=least)
        user = pick.randrange(self.users)
        limit, queued = pick.randrange(600, 86400), self.now - pick.randrange(3600)
        names = (str(self.count), JobState.IDLE, f"u{user}", f"g{user % 8}")
        return Job(*names, limit, queued, (request,), account="lab", job_class="batch")

    def run(self, job, placement):
        self.running[job.id] = replace(
            job, state=JobState.RUNNING, start_time=self.now, placement=placement
        )
        return self.running[job.id]

    def fill(self):
        slots = [node.name for node in self.nodes for _ in range(16)]
        while slots:
            job = self.job()
            shares = Counter(slots.pop() for _ in range(min(job.tasks, len(slots))))
            self.run(job, tuple(Share(*share) for share in shares.items()))

    def top_up(self):
        new = [self.job() for _ in range(self.waiting - len(self.pending))]
        self.pending |= {job.id: job for job in new}
        return new

    def poll(self, report):
        """Return the CPU seconds of one report and pass, and what follows from its decisions."""
        began = time.process_time()
        self.scheduler.apply("rm", report, self.now)
        decisions = self.scheduler.decide("rm", self.now)
        commands = [decision.command for decision in decisions]
        self.scheduler.dispatch("rm", decisions, self.now)
        self.scheduler.settle("rm", [(command, DONE) for command in commands], self.now)
        self.scheduler.take_changes()
        spent, news = time.process_time() - began, []
        for command in commands:
            if isinstance(command, Start):
                news.append(self.run(self.pending.pop(command.job), command.placement))
            elif isinstance(command, Requeue):
                job = replace(
                    self.running.pop(command.job), state=JobState.IDLE, placement=(), start_time=0
                )
                news.append(self.pending.setdefault(job.id, job))
        return spent, news

    def turn_over(self, news, share=1):
        """The next report: 30 s later, this percentage has ended and the queue is full again."""
        self.now += 30
        ended = self.random.sample(sorted(self.running), len(self.running) * share // 100)
        ends = [replace(self.running.pop(name), state=JobState.COMPLETED) for name in ended]
        return Report(jobs=[*news, *ends, *self.top_up()])

    def churn(self):
        """Milliseconds of CPU a poll."""
        self.fill()
        _, news = self.poll(Report(self.nodes, [*self.running.values(), *self.top_up()]))
        gc.freeze()
        total = 0
        for _ in range(POLLS):
            spent, news = self.poll(self.turn_over(news))
            total += spent
        gc.unfreeze()
        return 1e3 * total / POLLS


def widest_job(nodes):
    """Milliseconds to start, confirm and end one job on every node."""
    load = Workload(nodes, 0)
    load.poll(Report(load.nodes))
    job = load.pending["1"] = replace(load.job(), requests=(Request(16 * nodes, nodes=nodes),))
    starting, [running] = load.poll(Report(jobs=[job]))
    later = (
        load.poll(Report(jobs=[j]))[0]
        for j in (running, replace(running, state=JobState.COMPLETED))
    )
    return 1e3 * (starting + sum(later))


def standing(count):
    line = "SRCFG[r{0}] HOSTLIST=n{0} STARTTIME={1}:00:00 ENDTIME={2}:00:00 USERLIST=u{3}"
    return "\n".join(line.format(i, i % 20, i % 20 + 4, i % 50) for i in range(count))


WORKLOADS = {
    "default policy": lambda n: Workload(n, 2 * n).churn(),
    "every policy at once": lambda n: Workload(n, 2 * n, EVERY_POLICY, n // 20).churn(),
    "a user with limits for every two nodes": lambda n: Workload(
        n, 2 * n, "USERCFG[DEFAULT] MAXJOB=2 MAXIJOB=3 MAXPROC=64", n // 2
    ).churn(),
    "no two jobs of one shape": lambda n: Workload(n, 2 * n, unique=True).churn(),
    "a queue blocked wholly by limits": lambda n: Workload(
        n, 2 * n, "USERCFG[DEFAULT] MAXJOB=1", n // 20
    ).churn(),
    "a standing reservation for every 20 nodes": lambda n: Workload(
        n, 2 * n, standing(n // 20)
    ).churn(),
    "one job on every node": widest_job,
    "preemption": lambda n: Workload(n, 2 * n, PREEMPTION).churn(),
    "a plugin with four hooks": lambda n: Workload(n, 2 * n, plugins=[SitePlugin()]).churn(),
}
"""Each takes a number of nodes, has twice that many jobs waiting, and gives milliseconds of CPU."""
