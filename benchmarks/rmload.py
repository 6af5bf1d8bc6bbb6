"""Load any Wiki scheduler with a synthetic cluster and report what it costs.

    rmload.py churn --nodes 1000 --jobs 3000 --run 'wikibridge serve --config {config}'

The scheduler is a black box: it gets a maui.cfg, polls a resource manager on
loopback, and is judged by its commands and its CPU time. Workloads:

  churn  a full cluster with a deep queue; at each poll 1% of the running jobs
         end and the queue is topped up
  burst  an idle cluster and a queue of one-task jobs that all fit

The last line is JSON. Any start that overcommits a node, repeats, or breaks a
job's requirements is a violation, and makes the exit status 1.
"""

import argparse
import binascii
import itertools
import json
import os
import random
import re
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

KEY = 42
PROCS, MEMORY = 16, 64_000
WARM_UP_POLLS = 3
ROUNDS = (
    (0xCBA4E531, 0x12BE4590),
    (0x537158EB, 0xAB54CE58),
    (0x145CDC3C, 0x6954C7A6),
    (0x0D3FDEB2, 0x15A2CA46),
)
CONFIG = """\
SERVERHOST localhost
SERVERPORT {admin_port}
ADMIN1 {user}
RMCFG[base] TYPE=WIKI HOST=127.0.0.1 PORT={port} AUTHTYPE=CHECKSUM TIMEOUT=120
RMPOLLINTERVAL 00:00:01
LOGLEVEL 0
QUEUETIMEWEIGHT 1
XFACTORWEIGHT 100
FSPOLICY DEDICATEDPS
FSUSERWEIGHT 10
USERCFG[DEFAULT] FSTARGET=2 MAXJOB=100000
BACKFILLPOLICY FIRSTFIT
RESERVATIONPOLICY CURRENTHIGHEST
RESERVATIONDEPTH {depth}
NODEALLOCATIONPOLICY MINRESOURCE
"""


def frame(payload: str) -> bytes:
    """Wrap a payload in the length header and the signed envelope."""
    signed = f"TS={int(time.time())} AUTH=root DT={payload}".encode()
    left, right = binascii.crc_hqx(signed, 0), KEY
    for first, second in ROUNDS:
        high, low = divmod(right ^ first, 1 << 16)
        square = (low * low + ~(high * high)) & 0xFFFFFFFF
        turned = square >> 16 | (square & 0xFFFF) << 16
        left, right = right, left ^ ((turned ^ second) + low * high) & 0xFFFFFFFF
    body = b"CK=%08x%08x %s" % (left, right, signed)
    return b"%08d\n%s" % (len(body), body)


@dataclass
class Job:
    name: str
    tasks: int
    memory: int
    limit: int
    user: int
    feature: str
    queued: int
    started: int = 0
    placed: Counter[str] = field(default_factory=Counter)
    updated: int = 0
    record: str = ""

    def enter(self, state: str) -> None:
        self.updated = int(time.time())
        parts = [
            f"{self.name}:UPDATETIME={self.updated};STATE={state};WCLIMIT={self.limit}",
            f"TASKS={self.tasks};QUEUETIME={self.queued};STARTTIME={self.started}",
            f"UNAME=u{self.user};GNAME=g{self.user % 8};RCLASS=[batch:1];DMEM={self.memory}",
        ]
        if self.feature:
            parts.append(f"RFEATURES={self.feature}")
        if self.placed:
            parts.append("TASKLIST=" + ":".join(self.placed.elements()))
        if state == "Completed":
            parts.append(f"COMPLETETIME={self.updated}")
        self.record = ";".join(parts) + ";"


class Cluster:
    """The resource manager's truth: nodes, jobs, and the checks on each start."""

    def __init__(self, nodes: int, seed: int) -> None:
        self.random = random.Random(seed)
        self.feature = {f"n{i:05}": "fast" if i % 4 == 0 else "plain" for i in range(nodes)}
        self.procs = dict.fromkeys(self.feature, PROCS)
        self.memory = dict.fromkeys(self.feature, MEMORY)
        self.node_updated = dict.fromkeys(self.feature, int(time.time()))
        self.pending: dict[str, Job] = {}
        self.running: dict[str, Job] = {}
        self.ended: list[Job] = []
        self.submitted = 0
        self.violations: list[str] = []

    def submit(self, tasks: int = 0) -> Job:
        pick = self.random
        self.submitted += 1
        job = Job(
            name=str(self.submitted),
            tasks=tasks
            or pick.choices((1, 2, 4, 8, 16, 32, 64, 256), (8, 6, 8, 8, 12, 6, 3, 1))[0],
            memory=pick.choice((500, 1000, 2000, 4000)),
            limit=pick.randrange(10, 1440) * 60,
            user=pick.randrange(50),
            feature="fast" if not tasks and pick.random() < 0.1 else "",
            queued=int(time.time()) - pick.randrange(3600),
        )
        job.enter("Idle")
        self.pending[job.name] = job
        return job

    def fill(self) -> None:
        """Pack the whole cluster with jobs that are already running."""
        slots = [node for node in self.feature for _ in range(PROCS)]
        while slots:
            job = self.submit()
            job.feature, job.tasks = "", min(job.tasks, len(slots))
            self.start(job.name, [slots.pop() for _ in range(job.tasks)])

    def start(self, name: str, tasks: list[str]) -> str:
        job, placed = self.pending.get(name), Counter(tasks)
        if job is None:
            return self.refuse(f"job {name} is not pending")
        if len(tasks) != job.tasks:
            return self.refuse(f"job {name} got {len(tasks)} of {job.tasks} tasks")
        for node, count in placed.items():
            if self.procs.get(node, 0) < count or self.memory[node] < count * job.memory:
                return self.refuse(f"job {name} overcommits {node}")
            if job.feature not in ("", self.feature[node]):
                return self.refuse(f"job {name} needs {job.feature}, which {node} lacks")
        job.placed, job.started = placed, int(time.time())
        job.enter("Running")
        self.running[name] = self.pending.pop(name)
        self.book(job, -1)
        return "SC=0 RESPONSE=started"

    def refuse(self, why: str) -> str:
        self.violations.append(why)
        return f"SC=-1 RESPONSE={why}"

    def book(self, job: Job, sign: int) -> None:
        for node, count in job.placed.items():
            self.procs[node] += sign * count
            self.memory[node] += sign * count * job.memory
            self.node_updated[node] = job.updated

    def churn(self, queue: int) -> None:
        self.ended = [job for job in self.ended if job.updated > time.time() - 60]
        for name in self.random.sample(list(self.running), max(1, len(self.running) // 100)):
            job = self.running.pop(name)
            job.enter("Completed")
            self.book(job, +1)
            self.ended.append(job)
        while len(self.pending) < queue:
            self.submit()

    def nodes(self, since: int) -> list[str]:
        states = {PROCS: "Idle", 0: "Busy"}
        return [
            f"{node}:UPDATETIME={updated};STATE={states.get(self.procs[node], 'Running')};"
            f"CPROC={PROCS};APROC={self.procs[node]};CMEMORY={MEMORY};"
            f"AMEMORY={self.memory[node]};CCLASS=[batch:{PROCS}];ACLASS=[batch:{self.procs[node]}];"
            f"FEATURE={self.feature[node]};"
            for node, updated in self.node_updated.items()
            if updated > since
        ]

    def jobs(self, since: int) -> list[str]:
        everything = (*self.running.values(), *self.ended, *self.pending.values())
        return [job.record for job in everything if job.updated > since]


def usage(session: int) -> tuple[float, float]:
    """CPU seconds and peak resident MiB of the live processes in a session."""
    cpu = memory = 0.0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.getsid(int(process.name)) == session:
                threads = process.glob("task/*/schedstat")
                cpu += sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
                peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())
                memory += int(peak[1]) / 1024 if peak else 0
        except OSError:
            continue
    return cpu, memory


@dataclass
class Poll:
    cpu: float
    busy: float
    answered: float = 0.0
    starts: list[float] = field(default_factory=list)


def serve(
    listener: socket.socket, cluster: Cluster, session: int, args: argparse.Namespace
) -> list[Poll]:
    """Answer the scheduler until the workload is over. A poll is one GETNODES and one GETJOBS."""
    polls: list[Poll] = []
    asked: set[str] = set()
    deadline = time.monotonic() + args.timeout
    while len(polls) <= WARM_UP_POLLS + args.polls and (
        cluster.pending or args.workload == "churn"
    ):
        listener.settimeout(max(0.01, deadline - time.monotonic()))
        connection = listener.accept()[0]
        connection.settimeout(10)
        with connection, connection.makefile("rb") as stream:
            request = stream.read(int(stream.read(9))).decode().rstrip("\0")
            words = dict(word.split("=", 1) for word in request[request.index("CMD=") :].split())
            command = words["CMD"]
            if command in ("GETNODES", "GETJOBS"):
                if not polls or command in asked:
                    asked.clear()
                    busy = 1 - sum(cluster.procs.values()) / (PROCS * len(cluster.procs))
                    polls.append(Poll(usage(session)[0], busy))
                    if args.workload == "churn":
                        cluster.churn(args.jobs)
                asked.add(command)
                since = 0 if args.full else int(words["ARG"].split(":")[0])
                records = cluster.nodes(since) if command == "GETNODES" else cluster.jobs(since)
                connection.sendall(frame(f"SC=0 ARG={len(records)}#" + "#".join(records)))
                polls[-1].answered = time.monotonic()
            elif command == "STARTJOB":
                connection.sendall(frame(cluster.start(words["ARG"], words["TASKLIST"].split(":"))))
                polls[-1].starts.append(time.monotonic())
            else:
                connection.sendall(frame(f"SC=-1 RESPONSE={command} is not supported"))
    return polls


def summarize(polls: list[Poll], cluster: Cluster, workload: str, cpu: float) -> dict[str, float]:
    if workload == "burst":
        starts = [moment for poll in polls for moment in poll.starts]
        rate = len(starts) / (starts[-1] - polls[0].answered) if starts else 0
        return {
            "started": len(starts),
            "left": len(cluster.pending),
            "starts_per_s": rate,
            "cpu_us_per_start": 1e6 * (cpu - polls[0].cpu) / max(len(starts), 1),
        }
    pairs = list(itertools.pairwise(polls[WARM_UP_POLLS:]))
    decided = [poll.starts[-1] - poll.answered for poll, _ in pairs if poll.starts]
    return {
        "cpu_ms_per_poll": 1e3 * statistics.mean(after.cpu - poll.cpu for poll, after in pairs),
        "poll_to_last_start_ms": 1e3 * statistics.median(decided or [0]),
        "started": sum(len(poll.starts) for poll, _ in pairs),
        "busy": statistics.mean(after.busy for _, after in pairs),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=("churn", "burst"))
    parser.add_argument(
        "--run", required=True, help="foreground command; {config} and {dir} expand"
    )
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=2000, help="pending jobs")
    parser.add_argument("--polls", type=int, default=10, help="polls measured after the warm-up")
    parser.add_argument("--depth", type=int, default=1, help="RESERVATIONDEPTH")
    parser.add_argument(
        "--full", action="store_true", help="ignore UPDATETIME: always send everything"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for the whole run")
    args = parser.parse_args()

    cluster = Cluster(args.nodes, args.seed)
    if args.workload == "churn":
        cluster.fill()
    for _ in range(args.jobs):
        cluster.submit(tasks=1 if args.workload == "burst" else 0)

    with tempfile.TemporaryDirectory() as home, socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            admin_port = probe.getsockname()[1]
        config = Path(home, "maui.cfg")
        user = subprocess.check_output(["id", "-un"], text=True).strip()
        port = listener.getsockname()[1]
        config.write_text(
            CONFIG.format(port=port, admin_port=admin_port, user=user, depth=args.depth)
        )
        Path(home, "maui-private.cfg").touch(0o600)
        Path(home, "maui-private.cfg").write_text(f"CLIENTCFG[RM:base] CSKEY={KEY}\n")
        for folder in ("log", "stats", "spool"):
            Path(home, folder).mkdir()
        command = [word.format(config=config, dir=home) for word in shlex.split(args.run)]
        with Path(home, "output").open("wb") as output:
            scheduler = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True
            )
        try:
            polls = serve(listener, cluster, scheduler.pid, args)
            cpu, memory = usage(scheduler.pid)
            figures = summarize(polls, cluster, args.workload, cpu) | {"peak_mib": memory}
        except (TimeoutError, ConnectionError) as error:
            print(Path(home, "output").read_text(errors="replace")[-2000:])
            print(json.dumps({"error": repr(error), "exit_status": scheduler.poll()}))
            return 1
        finally:
            if scheduler.poll() is None:
                os.killpg(scheduler.pid, signal.SIGKILL)
            scheduler.wait()

    for violation in cluster.violations[:5]:
        print("violation:", violation)
    rounded = {name: round(value, 3) for name, value in figures.items()}
    print(json.dumps(rounded | {"violations": len(cluster.violations)}))
    return bool(cluster.violations)


if __name__ == "__main__":
    sys.exit(main())
