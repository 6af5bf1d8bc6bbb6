"""A resource manager that dials a real daemon, and the figures of the inbound channel."""

import contextlib
import hmac
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import rmload

KEY = "a key for the benchmarks"
WIKIBRIDGE = str(Path(sys.executable).with_name("wikibridge"))


class Manager:
    """Serves an `rmload.Cluster`, and pushes the record of each job that it starts."""

    def __init__(self, cluster, port):
        self.cluster, self.buffer = cluster, b""
        self.polled = 0.0
        for _ in range(200):
            with contextlib.suppress(ConnectionRefusedError):
                self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
                break
            time.sleep(0.05)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        theirs, ours = self.receive(1)[0].rpartition("=")[2], os.urandom(16).hex()
        proof = hmac.digest(KEY.encode(), f"manager:base:{theirs}:{ours}".encode(), "sha256").hex()
        self.send([f"CMD=REGISTER ARG=base NONCE={ours} PROOF={proof}"])
        assert self.receive(1)[0].startswith("SC=0")

    def send(self, payloads):
        self.socket.sendall("".join(f"{len(p):08}\n{p}" for p in payloads).encode())

    def push(self, jobs):
        self.send([f"CMD=UPDATEJOBS ARG={len(jobs)}#" + "#".join(job.record for job in jobs)])

    def receive(self, most=sys.maxsize):
        frames, at = [], 0
        while True:
            while len(frames) < most and len(self.buffer) >= at + 9:
                if (end := at + 9 + int(self.buffer[at : at + 8])) > len(self.buffer):
                    break
                frames.append(self.buffer[at + 9 : end].decode())
                at = end
            if frames:
                self.buffer = self.buffer[at:]
                return frames
            if not (data := self.socket.recv(1 << 20)):
                raise ConnectionError("the daemon hung up")
            self.buffer += data

    def answer(self):
        """Answer what has arrived. Return when it did, and the jobs that were started."""
        requests, arrived = self.receive(), time.perf_counter()
        replies, started = [], []
        for request in requests:
            words = dict(word.split("=", 1) for word in request.split())
            if words["CMD"] == "STARTJOB":
                replies.append(self.cluster.start(words["ARG"], words["TASKLIST"].split(":")))
                started.append(self.cluster.running[words["ARG"]])
            elif words["CMD"] == "CANCELJOB":
                replies.append(self.cluster.cancel(words["ARG"]))
            else:
                since = int(words["ARG"].split(":")[0])
                records = (self.cluster.nodes if "NODES" in request else self.cluster.jobs)(since)
                replies.append(f"SC=0 ARG={len(records)}#" + "#".join(records))
                self.polled = time.perf_counter() if "JOBS" in request else self.polled
        self.send(replies)
        if started:
            self.push(started)
        return arrived, started

    def finish(self, jobs):
        for job in jobs:
            job.enter("Completed")
            self.cluster.book(self.cluster.running.pop(job.name), +1)
        self.push(jobs)

    def await_start(self, job):
        while job.name in self.cluster.pending:
            arrived, _ = self.answer()
        return arrived


@contextlib.contextmanager
def connected(cluster, policy="", depth=1, program=WIKIBRIDGE, polled=True):
    """Yield a manager that has dialled a new daemon, the daemon's process, and its config."""
    with tempfile.TemporaryDirectory() as home:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        text = rmload.CONFIG.format(admin_port=port, user="root", port=0, depth=depth)
        text = re.sub(r"RMCFG.*\nRMPOLL.*", "RMCFG[base] TYPE=WIKI DIRECTION=IN TIMEOUT=120", text)
        config = Path(home, "maui.cfg")
        config.write_text(text + policy)
        Path(home, "maui-private.cfg").touch(0o600)
        Path(home, "maui-private.cfg").write_text(f'CLIENTCFG[RM:base] CSKEY="{KEY}"\n')
        with Path(home, "output").open("wb") as log:
            daemon = subprocess.Popen(
                [program, "serve", "--config", config], stderr=log, start_new_session=True
            )
        try:
            manager = Manager(cluster, port)
            while polled and not manager.polled:
                manager.answer()
            yield manager, daemon, config
            assert not cluster.violations, cluster.violations[:3]
        finally:
            daemon.kill()
            daemon.wait()


def burst(nodes=1000, jobs=15_000, policy=""):
    """From the answer that lists the jobs to the last STARTJOB: starts a second, and µs of CPU."""
    cluster = rmload.Cluster(nodes, seed=1)
    for _ in range(jobs):
        cluster.submit(tasks=1)
    with connected(cluster, policy) as (manager, daemon, _):
        listed, before = manager.polled, rmload.usage(daemon.pid)[0]
        while cluster.pending:
            last, _ = manager.answer()
        return jobs / (last - listed), 1e6 * (rmload.usage(daemon.pid)[0] - before) / jobs


def describe_bursts(runs, new_policy=str):
    rate, cpu = map(
        statistics.median, zip(*(burst(policy=new_policy()) for _ in range(runs)), strict=True)
    )
    return f"{rate:,.0f} starts/s, {cpu:.0f} µs of CPU each"


def crowded(nodes, waiting):
    """A full cluster but for one node, with a queue of jobs that are too wide for that."""
    cluster = rmload.Cluster(nodes - 1, seed=1)
    cluster.fill()
    cluster.feature["spare"], cluster.procs["spare"] = "plain", rmload.PROCS
    cluster.memory["spare"], cluster.node_updated["spare"] = rmload.MEMORY, int(time.time())
    for _ in range(waiting):
        cluster.submit(tasks=cluster.random.choice((32, 64, 256)))
    return cluster


def time_one_start(manager):
    """Milliseconds from pushing a short job to its STARTJOB."""
    job = manager.cluster.submit(tasks=1)
    job.limit = 1
    job.enter("Idle")
    pushed = time.perf_counter()
    manager.push([job])
    taken = manager.await_start(job) - pushed
    manager.finish([job])
    time.sleep(0.01)
    return 1e3 * taken


def latency(nodes=1000, waiting=2000, samples=1000, policy=""):
    """The median and the 99th percentile, for a job that backfills past the whole queue."""
    with connected(crowded(nodes, waiting), policy) as (manager, _, _):
        time_one_start(manager)
        times = [time_one_start(manager) for _ in range(samples)]
    return statistics.median(times), statistics.quantiles(times, n=100)[98]


def commands(nodes, waiting):
    """For each client command: its median milliseconds, and the slowest start meanwhile."""
    figures = {}
    with connected(crowded(nodes, waiting)) as (manager, _, config):
        youngest = max(manager.cluster.pending.values(), key=lambda job: job.queued).name
        time_one_start(manager)
        for command in (["showq"], ["checkjob", youngest], ["showstart", youngest]):
            argv, times, starts = [WIKIBRIDGE, *command, "--config", config], [], []
            for _ in range(5):
                began = time.perf_counter()
                subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
                times.append(1e3 * (time.perf_counter() - began))
                # This answers the daemon's polls, and outdates what it has worked out.
                time_one_start(manager)
            with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as client:
                while client.poll() is None:
                    starts.append(time_one_start(manager))
            figures[command[0]] = statistics.median(times), max(starts)
    return figures


def soak(lives=1_000_000, nodes=100):
    """The daemon's resident MiB after each tenth of the jobs."""
    cluster, sizes = rmload.Cluster(nodes, seed=1), []
    with connected(cluster) as (manager, daemon, _):
        while len(sizes) < 10:
            jobs = [cluster.submit(tasks=1) for _ in range(1000)]
            manager.push(jobs)
            while cluster.pending:
                manager.answer()
            manager.finish(jobs)
            if cluster.submitted % (lives // 10) == 0:
                status = Path(f"/proc/{daemon.pid}/status").read_text()
                sizes.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024)
    return sizes
