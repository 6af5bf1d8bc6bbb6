"""No node is overcommitted, no job starts twice or too early, backfill delays no reservation.

Every cycle also starts just the jobs that their reasons call ready, with or without its shortcuts,
and the history has each job that has ended, once. WIKIBRIDGE_FAULT_SEEDS sets the number of runs.
"""

import os
from collections import Counter
from unittest.mock import DEFAULT, patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from tests.support.bench import MANAGER, NOON, Bench, job
from wikibridge.model import DONE, Dependency, JobState, Node, NodeState, Outcome, Start, Status
from wikibridge.scheduler.cycle.pruning import Pruner
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.queries.explanation import Explainer

EXTRAS = [
    "USERCFG[bob] MAXJOB=1,2",
    "USERCFG[alice] MAXNODE=2",
    "GROUPCFG[users] MAXIJOB=4",
    "SRCFG[lab] PERIOD=INFINITY HOSTLIST=n0 USERLIST=bob",
    "SRCFG[part] STARTTIME=12:30:00 ENDTIME=14:00:00 HOSTLIST=n RESOURCES=PROCS:1 TIMELIMIT=900",
    "AMCFG[bank] TYPE=BUILTIN FALLBACKACCOUNT=spare",
    "NODESETPOLICY ONEOF\nNODESETATTRIBUTE FEATURE",
]
POLICIES = st.tuples(
    st.sampled_from(["FIRSTFIT", "BESTFIT", "GREEDY", "NONE"]).map("BACKFILLPOLICY {}".format),
    st.sampled_from([1, 1, 2, 5]).map("RESERVATIONDEPTH {}".format),
    st.sampled_from(["LASTAVAILABLE", "MINRESOURCE", "CPULOAD", "CONTIGUOUS", "MAXBALANCE"]).map(
        "NODEALLOCATIONPOLICY {}".format
    ),
    st.sampled_from(["SHARED", "SHARED", "SINGLEJOB", "SINGLEUSER"]).map(
        "NODEACCESSPOLICY {}".format
    ),
    st.lists(st.sampled_from(EXTRAS), max_size=3, unique=True).map("\n".join),
).map("\n".join)
KINDS = st.sampled_from(["after", "afterany", "afterok", "afternotok"])
JOBS = st.fixed_dictionaries(
    {
        "tasks": st.integers(1, 8),
        "wclimit": st.sampled_from([60, 600, 3600, 7200]),
        "user": st.sampled_from(["alice", "bob"]),
        "account": st.just("lab"),
    },
    optional={
        "memory": st.sampled_from([500, 1500]),
        "procs": st.just(2),
        "nodes": st.integers(1, 2),
        "depends": st.lists(st.tuples(KINDS, st.integers(1, 6)), min_size=1, max_size=2),
        "gres": st.just((("gpu", 1),)),
        "features": st.just((frozenset({"fast"}),)),
    },
)
FATES = st.lists(
    st.sampled_from(["done"] * 4 + ["refused", "lost answer", "lost", "slow", "held", "cancelled"])
    | st.sampled_from(["done"] * 9 + ["paused"])
)
DAY = 86400


class Cluster(RuleBasedStateMachine):
    @initialize(policy=POLICIES, sizes=st.lists(st.integers(2, 6), min_size=2, max_size=4))
    def open(self, policy, sizes):
        nodes = [
            Node(
                f"n{i}",
                procs=procs,
                memory=4000,
                gres=(("gpu", i),),
                features=frozenset({"fast"} if i % 2 else ()),
            )
            for i, procs in enumerate(sizes)
        ]
        self.bench = Bench(
            f"{policy}\nJOBMAXOVERRUN 9:00:00:00\nFSPOLICY DEDICATEDPS\nDEFERTIME 60", nodes
        )
        for account in ("lab", "spare"):
            self.bench.operations.deposit(account, 50_000)
        self.running = {}
        self.ever_started = set()
        self.unreported = {}
        self.succeeded = {}
        self.held = set()

    @rule(requests=st.lists(JOBS, min_size=1, max_size=5))
    def submit(self, requests):
        bench = self.bench
        bench.now += 61
        jobs = []
        for number, request in enumerate(requests, len(bench.jobs)):
            wanted = request.get("depends", ())
            depends = tuple(Dependency(kind, f"j{number - back}") for kind, back in wanted)
            jobs.append(
                job(f"j{number}", waited=NOON - bench.now, **request | {"depends": depends})
            )
        bench.report(jobs=jobs)

    @rule(fates=FATES)
    def schedule(self, fates):
        bench = self.bench
        explainer = bench.explainer()
        promised = bench.reservations()
        reasons = dict(bench.questions.reasons(MANAGER, bench.now))
        ready = {record.job.id for record in explainer.dry_run.started}
        assert self.unpruned_starts() == ready
        decisions = bench.scheduler.decide(MANAGER, bench.now)
        starts = [decision.command for decision in decisions]
        assert {start.job for start in starts} == ready
        assert ready == {name for name, reason in reasons.items() if reason.rule == "ready"}
        assert not any(reason.rule == "plugin" for reason in reasons.values())
        self.check_promises(promised, decisions)
        stopped = False
        for start, fate in zip(starts, fates + ["done"] * len(starts), strict=False):
            assert isinstance(start, Start)
            stopped |= fate == "paused"
            if self.interrupt(start, fate) or stopped:
                assert not bench.send(start)
                bench.settle(start, Outcome(Status.UNSENT))
            else:
                self.carry_out(start, fate)

    def interrupt(self, start, fate):
        """Give a command between the decision and the sending. Return whether there was one."""
        operations = self.bench.operations
        if fate == "held":
            operations.hold(start.job, ["user"])
            self.held.add(start.job)
        elif fate == "cancelled":
            self.bench.obey(operations.control(start.job, "cancel"))
            self.succeeded[start.job] = False
        elif fate == "paused":
            operations.pause(True)
            operations.pause(False)
        return fate in ("held", "cancelled", "paused")

    def check_dependencies(self, name):
        for dependency in self.bench.jobs[name].depends:
            kind, other = dependency.kind, dependency.job
            if kind == "after":
                assert other in self.ever_started or other in self.succeeded
            else:
                assert other in self.succeeded
                assert kind == "afterany" or self.succeeded[other] == (kind == "afterok")

    def unpruned_starts(self):
        """What a cycle would start if it tried every job, skipping none as alike."""
        with patch.multiple(Pruner, drop_like=DEFAULT, over_limit=DEFAULT, drop=DEFAULT):
            return {record.job.id for record in Explainer(self.bench.cluster, None).dry_run.started}

    def check_promises(self, promised, decisions):
        """With this cycle's starts booked, the first reservation is no later than was planned."""
        bench = self.bench
        if promised and any(decision.why == "backfill" for decision in decisions):
            name, delay = next(iter(promised.items()))
            cluster = bench.cluster.snapshot()
            found = earliest(cluster.placer, cluster.jobs[name], bench.now + 1)
            assert found.start <= bench.now + delay

    def carry_out(self, start, fate):
        bench = self.bench
        outcome = {"refused": Status.REFUSED, "lost": Status.UNKNOWN, "lost answer": Status.UNKNOWN}
        assert bench.send(start)
        assert start.job not in self.held
        self.check_dependencies(start.job)
        bench.settle(start, Outcome(outcome[fate]) if fate in outcome else DONE)
        if fate not in ("refused", "lost"):
            assert start.job not in self.running
            assert start.job not in self.succeeded
            assert sum(share.tasks for share in start.placement) >= bench.jobs[start.job].tasks
            self.ever_started.add(start.job)
            self.running[start.job] = self.unreported[start.job] = replace(
                bench.jobs[start.job],
                state=JobState.RUNNING,
                start_time=bench.now,
                placement=start.placement,
            )
        if fate == "done":
            bench.report(jobs=[self.unreported.pop(start.job)])

    @rule(seconds=st.sampled_from([1, 30, 700]))
    def poll(self, seconds):
        self.bench.now += seconds
        self.bench.report(jobs=list(self.unreported.values()), full=True)
        self.unreported = {}

    @precondition(lambda self: self.running)
    @rule(data=st.data(), exit_code=st.integers(0, 1))
    def finish(self, data, exit_code):
        name = data.draw(st.sampled_from(sorted(self.running)))
        self.unreported.pop(name, None)
        self.bench.jobs[name] = self.running.pop(name)
        self.bench.finish(name, exit_code)
        self.succeeded[name] = not exit_code

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def send_back(self, data):
        name = data.draw(st.sampled_from(sorted(self.running)))
        self.unreported.pop(name, None)
        attempts = self.running.pop(name).attempts + 1
        self.bench.change(name, state=JobState.IDLE, placement=(), start_time=0, attempts=attempts)

    def unfinished(self):
        return sorted(self.bench.jobs.keys() - self.succeeded.keys())

    @precondition(unfinished)
    @rule(
        data=st.data(),
        change=st.sampled_from(
            [
                {"depends": ()},
                {"depends": (Dependency("afterany", "j0"),)},
                {"wclimit": 900},
                {"account": "spare"},
                {"extra": (("NOTE", "changed"),)},
            ]
        ),
    )
    def change_record(self, data, change):
        name = data.draw(st.sampled_from(self.unfinished()))
        for truth in (self.running, self.unreported):
            if name in truth:
                truth[name] = replace(truth[name], **change)
        self.bench.change(name, **change)

    @precondition(unfinished)
    @rule(data=st.data(), meanwhile=st.sampled_from(["cycle", "restart", "believe"]))
    def omit(self, data, meanwhile):
        """One listing leaves jobs out. Or two do, and nothing is started meanwhile."""
        bench = self.bench
        omitted = data.draw(st.sets(st.sampled_from(self.unfinished()), min_size=1))
        self.poll(1)
        records = [bench.jobs.pop(name) for name in sorted(omitted)]
        bench.poll(gone_jobs=sorted(omitted))
        if meanwhile == "restart":
            bench.restart()
        if meanwhile == "believe":
            bench.poll(5)
        else:
            bench.jobs |= {record.id: record for record in records}
            self.schedule([])
        bench.poll(1, jobs=records)

    @rule()
    def release_holds(self):
        while self.held:
            self.bench.operations.release(self.held.pop(), ["user"], deferral=False)

    @rule(seconds=st.sampled_from([30, -30, 20 * DAY, -20 * DAY]))
    def step_clock(self, seconds):
        self.bench.step_clock(seconds)

    @rule()
    def rebuild(self):
        self.bench.scheduler.rebuild(MANAGER, ZeroDivisionError(), self.bench.now)
        self.poll(1)

    @rule(index=st.integers(0, 1), state=st.sampled_from([NodeState.IDLE, NodeState.DRAINING]))
    def change_node(self, index, state):
        self.bench.report(nodes=[replace(self.bench.nodes[f"n{index}"], state=state)])

    @rule(index=st.integers(0, 1))
    def lose_node_for_a_cycle(self, index):
        node = self.bench.nodes[f"n{index}"]
        self.bench.report(gone_nodes=[node.name])
        self.schedule([])
        self.bench.report(nodes=[node])

    @rule()
    def restart(self):
        self.bench.restart()

    @invariant()
    def the_history_has_each_job_that_ended_once(self):
        ended = [row.id for row in self.bench.store() if row.state != "Requeued"]
        assert sorted(ended) == sorted(self.succeeded)

    @invariant()
    def no_node_is_overcommitted(self):
        used = Counter()
        for running in self.running.values():
            request = running.requests[0]
            for share in running.placement:
                used[share.node, "procs"] += share.tasks * request.procs
                used[share.node, "memory"] += share.tasks * request.memory
                used[share.node, "gpu"] += share.tasks * len(request.gres)
                assert all(
                    wanted <= self.bench.nodes[share.node].features for wanted in request.features
                )
        for name, node in self.bench.nodes.items():
            assert used[name, "procs"] <= node.procs
            assert used[name, "memory"] <= node.memory
            assert used[name, "gpu"] <= node.gres[0][1]


TestCluster = Cluster.TestCase
RUNS = int(os.environ.get("WIKIBRIDGE_FAULT_SEEDS", 50))
TestCluster.settings = settings(max_examples=RUNS, stateful_step_count=40)
