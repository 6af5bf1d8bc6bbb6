"""What a real daemon costs on the mixed cluster, and the longest that it answers nobody.

    python -m benchmarks.mixed_daemon [--nodes 10000] [--program /path/to/another/wikibridge]

Ten jobs wait for each node. All figures but the last column are the daemon's CPU time, which other
work on the machine changes little. A stall is what it spends while a request for its health waits.
"""

import argparse
import contextlib
import multiprocessing
import socket
import statistics
import subprocess
import threading
import time
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

from msgspec.structs import replace

from benchmarks import inbound, mixed, rmload
from wikibridge.model import Job, JobState, Node, Request, Share
from wikibridge.protocol.jobs import format_job
from wikibridge.protocol.nodes import format_node

POLLS = 7
SPARE = Node("spare", procs=4, memory=100, features=frozenset({"spare"}))
POLICY = """
RMPOLLINTERVAL 00:00:02\nCLIENTTIMEOUT 00:10:00
SRCFG[spare] HOSTLIST=^spare$ USERLIST=lone PERIOD=INFINITY
"""


class Served:
    """The mixed workload in the form that `inbound.Manager` serves. It checks every start."""

    def __init__(self, nodes):
        load = self.load = mixed.Mixed(nodes, 10 * nodes)
        load.now = self.began = int(time.time())
        load.fill()
        self.free = {each.name: Counter(self._has(each)) for each in [*load.nodes, SPARE]}
        self.listed, self.running, self.violations = {}, {}, []
        self.on_poll = None
        for job in (*load.running.values(), *load.top_up()):
            self.enter(job)

    @staticmethod
    def _has(each):
        return {"procs": each.procs, "memory": each.memory, **dict(each.gres)}

    def enter(self, job):
        now = self.load.now = int(time.time())
        entry = SimpleNamespace(job=job, updated=now, record=format_job(job, now).decode())
        self.listed[job.id] = entry
        if job.state is JobState.RUNNING:
            self.running[job.id] = entry
        sign = {JobState.RUNNING: 1, JobState.COMPLETED: -1}.get(job.state, 0)
        for share in job.placement:
            for name, amount in self._has(job.requests[0]).items():
                self.free[share.node][name] -= sign * share.tasks * amount
            if min(self.free[share.node].values()) < 0:
                self.violations.append(f"job {job.id} overcommits {share.node}")
        return entry

    def start(self, name, tasks):
        shares = tuple(Share(*each) for each in Counter(tasks).items())
        self.enter(self.load.run(self.load.pending.pop(name), shares))
        return "SC=0 RESPONSE=started"

    def cancel(self, name):
        self.enter(replace(self.load.pending.pop(name), state=JobState.REMOVED))
        return "SC=0 RESPONSE=cancelled"

    def turn_over(self):
        for job in self.load.turn_over([]).jobs:
            self.enter(job)

    def nodes(self, since):
        if self.on_poll:
            self.on_poll()
        every = [*self.load.nodes, SPARE] if since < self.began else ()
        return [format_node(each, self.began).decode() for each in every]

    def jobs(self, since):
        return [each.record for each in self.listed.values() if each.updated >= since]


def cpu(daemon):
    with open(f"/proc/{daemon.pid}/schedstat") as figures:
        return int(figures.read().split()[0]) / 1e6


def watch_stalls(daemon, path, longest):
    while True:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
            before = cpu(daemon)
            link.connect(str(path))
            link.sendall(b'{"request":"Health"}\n')
            link.recv(65536)
            longest.value = max(longest.value, cpu(daemon) - before)
        time.sleep(0.1)


class Run:
    def __init__(self, cluster, manager, daemon, config, program):
        self.cluster, self.manager, self.daemon = cluster, manager, daemon
        self._config, self._program = config, program
        self._longest = multiprocessing.Value("d")
        path = config.with_name("wikibridge.sock")
        watcher = multiprocessing.Process(target=watch_stalls, args=(daemon, path, self._longest))
        watcher.daemon = True
        watcher.start()
        manager.socket.settimeout(None)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                self.manager.answer()

    def stall(self):
        time.sleep(0.2)
        longest, self._longest.value = self._longest.value, 0
        return f"stall {longest:4.0f} ms"

    def await_rest(self):
        before = -100
        while (now := cpu(self.daemon)) > before + 20:
            before = now
            time.sleep(0.5)

    def polls(self, count, change):
        """The CPU of each, from the beginning of one to that of the next."""
        marks = []
        self.cluster.on_poll = lambda: (marks.append(cpu(self.daemon)), change())
        while len(marks) <= count:
            time.sleep(0.1)
        self.cluster.on_poll = None
        return [later - earlier for earlier, later in pairwise(marks)]

    def full_poll(self):
        """A push that cannot be read makes the daemon ask for everything."""
        before, polled = cpu(self.daemon), self.manager.polled
        self.manager.send(["CMD=UPDATEJOBS ARG=2#"])
        while self.manager.polled == polled:
            time.sleep(0.01)
        self.await_rest()
        return cpu(self.daemon) - before

    def lone_job(self, number):
        """From a pushed job that has a node to itself, to its start."""
        wanted = Request(features=(SPARE.features,))
        job = Job(f"lone{number}", JobState.IDLE, "lone", "g", 60, int(time.time()), (wanted,))
        self.cluster.load.pending[job.id] = job
        before = cpu(self.daemon)
        self.manager.push([self.cluster.enter(job)])
        while job.id not in self.cluster.running:
            time.sleep(0.0005)
        spent = cpu(self.daemon) - before
        ended = replace(self.cluster.load.running.pop(job.id), state=JobState.COMPLETED)
        self.manager.push([self.cluster.enter(ended)])
        self.await_rest()
        return spent

    def command(self, *words):
        before, began = cpu(self.daemon), time.perf_counter()
        argv = [self._program, *words, "--config", self._config]
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
        taken, spent = time.perf_counter() - began, cpu(self.daemon) - before
        self.await_rest()
        return f"{spent:6.0f} ms, {self.stall()}, {taken:4.1f} s in all"

    def figures(self):
        self.polls(2, lambda: None)
        yield "start-up", f"{cpu(self.daemon):6.0f} ms, {self.stall()}"
        spent = statistics.median(self.polls(POLLS, self.cluster.turn_over))
        yield "a poll in which 1% of the jobs end", f"{spent:6.0f} ms, {self.stall()}"
        yield "one in which none does", f"{min(self.polls(4, lambda: None)):6.0f} ms"
        free = sum(each["procs"] for each in self.cluster.free.values())
        busy = 1 - free / sum(each.procs for each in self.cluster.load.nodes)
        yield "memory", f"{rmload.usage(self.daemon.pid)[1]:6.0f} MiB, {busy:.1%} busy"
        yield "changeparam", self.command("changeparam", "RMPOLLINTERVAL", "01:00:00")
        spent = statistics.median(self.full_poll() for _ in range(3))
        yield "a full listing with no change", f"{spent:6.0f} ms, {self.stall()}"
        spent = statistics.median(map(self.lone_job, range(5)))
        yield "from a pushed job to its start", f"{spent:6.0f} ms"
        waiting, node = list(self.cluster.load.pending), self.cluster.load.nodes[0].name
        for words in (
            ["checkjob", waiting[-1]],
            ["checknode", node],
            ["showbf"],
            ["showstart", waiting[-1]],
            ["showstats", "-u"],
            ["showq"],
            ["setres", "-u", "u3", "-s", "+1:00:00:00", "-d", "1:00:00", node],
            ["canceljob", *waiting[: len(waiting) // 10]],
            ["sethold", "ALL"],
            ["releasehold", "ALL"],
        ):
            yield words[0], self.command(*words)
        yield "memory after those", f"{rmload.usage(self.daemon.pid)[1]:6.0f} MiB"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--program", default=inbound.WIKIBRIDGE, help="the wikibridge to measure")
    args = parser.parse_args()
    cluster, policy = Served(args.nodes), mixed.policy_for(args.nodes) + POLICY
    with inbound.connected(cluster, policy, program=args.program, polled=False) as parts:
        for work, result in Run(cluster, *parts, args.program).figures():
            print(f"{work:36}{result}", flush=True)


if __name__ == "__main__":
    main()
