"""What wikibridge adds to Torque's own cost.

    python -m benchmarks.torque listing                     # needs no Torque
    TORQUE_PREFIX=/usr/local python -m benchmarks.torque starts latency     # as root

The last two run on a private cluster that has only loopback.
"""

import itertools
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

from benchmarks.choice import run_chosen
from tests.support.contract import reach
from tests.support.daemon import DaemonProcess, eventually
from tests.support.pbs import OpenPbsStandIn, TorqueStandIn, recorded

ROOT = Path(__file__).resolve().parent.parent
CONFIG = "RMCFG[base] TYPE=PBS\n"
NODES = [f"node0{number}" for number in range(1, 5)]
PROCS = 64
STARTS = 200


def run(*argv, stdin=None):
    return subprocess.check_output(argv, input=stdin, text=True)


def qsub(resources, script="sleep 600"):
    return run("as", "alice", "qsub", "-l", f"{resources},walltime=600", stdin=script).strip()


def queue_started(started):
    run("qmgr", "-c", f"set queue batch started = {started}")


def call_scheduler():
    with socket.create_connection(("127.0.0.1", 15004)) as call:
        call.sendall((1).to_bytes(4))


def on_a_new_cluster(measure):
    """Call a function of this module beside a private Torque, and return its result."""
    code = f"from benchmarks.torque import *; print({measure.__name__}())"
    nodes = "TORQUE_NODES=" + "\n".join(f"{name} np={PROCS}" for name in NODES)
    up = ROOT / "tests/support/torque-up.sh"
    return json.loads(run("env", nodes, "bash", up, "env", "-C", ROOT, sys.executable, "-c", code))


def bare_rate():
    jobs = [qsub("nodes=1") for _ in range(STARTS)]
    began = time.monotonic()
    for number, job in enumerate(jobs):
        run("qrun", "-H", f"{NODES[number // PROCS]}:ppn=1", job)
    return STARTS / (time.monotonic() - began)


def daemon_rate():
    """From the call that announces the jobs: the poll, the pass and the store are included."""
    queue_started(False)
    for _ in range(STARTS):
        qsub("nodes=1")
    with tempfile.TemporaryDirectory() as home, DaemonProcess(home, CONFIG) as daemon:
        daemon.until_up()
        queue_started(True)
        began = time.monotonic()
        call_scheduler()
        while daemon.health().managers[0].starts < STARTS:
            time.sleep(0.05)
        return STARTS / (time.monotonic() - began)


def starts():
    rates = {bare_rate: [], daemon_rate: []}
    for _, measure in itertools.product(range(3), rates):
        rates[measure].append(on_a_new_cluster(measure))
    for name, each in zip(("bare qrun", "wikibridge"), rates.values(), strict=True):
        print(f"{name}: {statistics.median(each):.0f} starts/s (runs: {[round(r) for r in each]})")


def gaps_between_jobs():
    """Each job takes the whole of one node, so it can start only when the one before has ended."""
    stamps = Path("/var/spool/home/alice/stamps")
    run("qmgr", "-c", "set server scheduling = True")
    pauses = random.Random(1)
    for _ in range(21):
        script = f"date +%s.%N >> stamps; sleep {1 + pauses.random():.2f}; date +%s.%N >> stamps"
        qsub(f"nodes={NODES[0]}:ppn={PROCS}", script)
    with tempfile.TemporaryDirectory() as home, DaemonProcess(home, CONFIG):
        eventually(lambda: stamps.exists() and len(stamps.read_text().split()) == 42, timeout=600)
    times = [float(stamp) for stamp in stamps.read_text().split()]
    return [start - end for end, start in zip(times[1:-1:2], times[2::2], strict=True)]


def latency():
    gaps = on_a_new_cluster(gaps_between_jobs)
    median = statistics.median(gaps)
    print(f"a script's end to the next one's start: median {median:.2f} s, most {max(gaps):.2f} s")


def torque_jobs(count):
    job = re.search(rb"<Job><Job_Id>15\..*?</Job>", recorded("torque/qstat-x-t.xml"))[0]
    jobs = (job.replace(b">15.", b">%d." % number) for number in range(count))
    return b"<Data>%b</Data>\n" % b"".join(jobs)


def openpbs_jobs(count):
    output = recorded("openpbs/qstat-f-t-json.json")
    job = re.search(rb'\n {8}"1\.localhost".*?\n {8}}', output, re.DOTALL)[0]
    jobs = (job.replace(b'"1.', b'"%d.' % number) for number in range(count))
    return b'{\n    "Jobs":{%b\n    }\n}\n' % b",".join(jobs)


class Stalls(trio.abc.Instrument):
    longest = 0.0

    def before_task_step(self, task):
        self.began = time.thread_time()

    def after_task_step(self, task):
        self.longest = max(self.longest, time.thread_time() - self.began)


async def time_polls(stand_in):
    seconds = []
    async with reach(stand_in.adapter(attributes="TIMEOUT=600 EPORT=0"), "in-process") as watcher:
        for _ in range(2):
            began = time.process_time()
            await watcher.adapter.poll()
            seconds.append(time.process_time() - began)
    return seconds


def listing():
    kinds = [("Torque", TorqueStandIn, torque_jobs), ("OpenPBS", OpenPbsStandIn, openpbs_jobs)]
    for (name, stand_in_type, jobs), count in itertools.product(kinds, (2_000, 20_000)):
        with tempfile.TemporaryDirectory() as folder:
            stand_in, stalls = stand_in_type(Path(folder)), Stalls()
            stand_in.show(jobs=jobs(count))
            first, again = trio.run(time_polls, stand_in, instruments=[stalls])
        print(
            f"{name}, {count} jobs, CPU: first poll {first:.2f} s, unchanged {again:.3f} s, "
            f"longest stall {stalls.longest:.3f} s"
        )


if __name__ == "__main__":
    run_chosen(__doc__, listing, starts, latency)
