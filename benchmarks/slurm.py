"""What wikibridge adds to Slurm's own cost, and what it does to waits. As root:

    python -m benchmarks.slurm starts latency cost deep
    TRACE=KTH-SP2-1996-2.1-cln.swf.gz python -m benchmarks.slurm replay

Each runs on a private cluster of the Slurm on PATH, which has only loopback. `cost` also measures
another installation if BASELINE names its `wikibridge` command. `deep` takes a quarter of an hour.
"""

import gzip
import itertools
import os
import random
import re
import resource
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks.choice import run_chosen
from tests.support.daemon import WIKIBRIDGE, DaemonProcess, eventually
from tests.support.slurm import BACKFILL, private_cluster

CONFIG = "RMCFG[x] TYPE=SLURM GATE=gate\n"
CPUS = 64
STARTS = 200
RUNS = 5
SPEED = 600
"""Seconds of a replayed log that pass in one."""


def daemon_on(slurm, home):
    return DaemonProcess(home, CONFIG, env=os.environ | {"PATH": slurm.path})


def stamps(slurm):
    path = slurm.work / "stamps"
    return [float(stamp) for stamp in path.read_text().split()] if path.exists() else []


def start_bare(slurm, jobs):
    lines = (
        f"update JobId={job} ReqNodeList=n{index // CPUS + 1} Priority=1000000 Licenses=\n"
        for index, job in enumerate(jobs)
    )
    slurm.run("scontrol", stdin="".join(lines))


def rate(with_daemon):
    """From the moment that the jobs may start until the last one's script runs."""
    with (
        private_cluster(cpus=CPUS, memory=100 * CPUS) as slurm,
        tempfile.TemporaryDirectory() as home,
    ):
        script = "date +%s.%N >> stamps; exec sleep 600"
        jobs = [slurm.sbatch("-t10", "-o/dev/null", script=script) for _ in range(STARTS)]

        def timed(begin):
            time.sleep(1 + random.random())  # Slurm starts jobs once a second.
            began = time.time()
            begin()
            eventually(lambda: len(stamps(slurm)) == STARTS)
            return STARTS / (max(stamps(slurm)) - began)

        if not with_daemon:
            return timed(lambda: start_bare(slurm, jobs))
        slurm.scontrol("update PartitionName=main State=DOWN")
        with daemon_on(slurm, home) as daemon:
            daemon.until_up()
            return timed(lambda: slurm.scontrol("update PartitionName=main State=UP"))


def starts():
    rates = {False: [], True: []}
    for _, with_daemon in itertools.product(range(RUNS), rates):
        rates[with_daemon].append(rate(with_daemon))
    for name, each in zip(("bare scontrol", "wikibridge"), rates.values(), strict=True):
        print(f"{name}: {statistics.median(each):.0f} starts/s (runs: {[round(r) for r in each]})")


def latency():
    """Each job takes the whole of one node, so it can start only when the one before has ended."""
    with private_cluster() as slurm, tempfile.TemporaryDirectory() as home:
        pauses = random.Random(1)
        for _ in range(21):
            script = (
                f"date +%s.%N >> stamps; sleep {1 + pauses.random():.2f}; date +%s.%N >> stamps"
            )
            slurm.sbatch("-t10", "-n4", "-N1", "-wn1", script=script)
        with daemon_on(slurm, home):
            eventually(lambda: len(stamps(slurm)) == 42, timeout=600)
        times = stamps(slurm)
    gaps = [start - end for end, start in zip(times[1:-1:2], times[2::2], strict=True)]
    median = statistics.median(gaps)
    print(f"a script's end to the next one's start: median {median:.2f} s, most {max(gaps):.2f} s")


@contextmanager
def serving(slurm, command=WIKIBRIDGE, config=CONFIG):
    """Run a daemon inside the cluster's namespaces, so that no wrapper adds to its cost."""
    with tempfile.TemporaryDirectory() as home, open(Path(home, "log"), "w") as log:
        Path(home, "maui.cfg").write_text(config)
        argv = [*slurm.prefix, *command, "serve", "--config", f"{home}/maui.cfg"]
        with subprocess.Popen(argv, stderr=log, stdout=log) as daemon:
            try:
                eventually(lambda: "manager up" in Path(log.name).read_text(), timeout=600)
                yield daemon
            finally:
                daemon.terminate()


def cpu_seconds(process):
    """Its own, and that of the commands that it has run."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def calls(slurm):
    by_type = slurm.run("sdiag").stdout.partition("by message type")[2].partition("by user")[0]
    return {
        name: int(n) for name, n in re.findall(r"(REQUEST_\w+) +\( *\d+\) count:(\d+)", by_type)
    }


def fill(slurm, count):
    """Queue jobs that need every node, behind one that keeps a node for long."""
    slurm.scontrol("update PartitionName=main State=DOWN")
    limits = "".join(f"-t{60 + n % 50}\n" for n in range(count))
    submit = ("xargs", "-n1", "-P3", slurm.program("sbatch"), "-Q", "-N4", "-n16", "--wrap=true")
    subprocess.run([*slurm.prefix, *submit], input=limits, text=True, check=True)
    slurm.scontrol("update PartitionName=main State=UP")
    occupy(slurm)


def occupy(slurm):
    hog = slurm.sbatch("-t600", "-wn1", "--exclusive", script="sleep 36000")
    slurm.scontrol(f"update JobId={hog} Priority=1000000 Licenses=")
    eventually(lambda: slurm.show(hog)["JobState"] == "RUNNING")


def settle(slurm):
    """Wait until the daemon has written its reasons in the jobs."""
    before = None
    while before != (before := calls(slurm).get("REQUEST_UPDATE_JOB")):
        time.sleep(8)


def small_jobs(slurm, daemon, count=8):
    """Return the CPU that each costs, and the seconds from each submission to its start."""
    used, waits = cpu_seconds(daemon), []
    for _ in range(count):
        done, began = len(stamps(slurm)), time.time()
        slurm.sbatch("-t1", script="date +%s.%N >> stamps; sleep 1")
        eventually(lambda done=done: len(stamps(slurm)) > done)
        waits.append(stamps(slurm)[-1] - began)
        time.sleep(4 + random.random())
    return (cpu_seconds(daemon) - used) / count, waits


def measure(slurm, name, command):
    with serving(slurm, command) as daemon:
        settle(slurm)
        cpu, waits = small_jobs(slurm, daemon)
        settle(slurm)
        before, used = sum(calls(slurm).values()), cpu_seconds(daemon)
        time.sleep(60)
        rate, idle = (
            (sum(calls(slurm).values()) - before - 1) / 60,
            (cpu_seconds(daemon) - used) / 60,
        )
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1])
    print(
        f"{name}: a small job costs {cpu:.2f} s of CPU, and starts in"
        f" {statistics.median(waits):.1f} s"
        f" (most {max(waits):.1f} s); idle, {rate:.2f} calls/s and {idle:.1%} of a core;"
        f" the daemon's peak is {peak >> 10} MB",
        flush=True,
    )


def cost(waiting=3000):
    with private_cluster(prolog=True) as slurm:
        fill(slurm, waiting)
        if baseline := os.environ.get("BASELINE"):
            measure(slurm, "baseline", [baseline])
        measure(slurm, f"beside {waiting} jobs", WIKIBRIDGE)


def deep():
    with private_cluster(prolog=True) as slurm:
        fill(slurm, 50_000)
        measure(slurm, "beside 50,000 jobs", WIKIBRIDGE)
    print(f"largest process: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10} MB")


def read_log(first=8000, count=200):
    """Each job's submission, run time, processors and limit, from a log of 100 processors."""
    with gzip.open(os.environ["TRACE"], "rt") as lines:
        rows = [line.split() for line in lines if not line.startswith(";")][first : first + count]
    begin = int(rows[0][1])
    return [(int(r[1]) - begin, min(int(r[3]), 8 * 3600), int(r[4]), int(r[8])) for r in rows]


def replay_under(mode, jobs):
    """Return each job's wait and run time, in the log's seconds."""
    options = {"gate": mode == "GATE", "prolog": mode == "GATE", "cpus": 25, "edits": [BACKFILL]}
    config = f"RMCFG[x] TYPE=SLURM MODE={mode}\nQUEUEPOLICY RECOMMENDED\n"
    with (
        private_cluster(**options) as slurm,
        serving(slurm, config=config) if mode else nullcontext(),
    ):
        began = time.time()
        for submit, run, procs, limit in jobs:
            time.sleep(max(began + submit / SPEED - time.time(), 0))
            # Slurm counts limits in minutes, so they are shrunk less than the rest.
            ask = (f"-n{procs}", f"-t{-(-limit // 3600)}", "-o/dev/null")
            note = f"echo {time.time()} $(date +%s.%N) {run} >> stamps"
            slurm.sbatch(*ask, script=f"{note}; sleep {run / SPEED:.2f}")
        eventually(lambda: len(stamps(slurm)) == 3 * len(jobs), timeout=3600)
        seen = stamps(slurm)
    return [((seen[at + 1] - seen[at]) * SPEED, seen[at + 2]) for at in range(0, len(seen), 3)]


def replay():
    modes, jobs = ("", "PRIORITY", "GATE"), read_log()
    with ThreadPoolExecutor() as pool:
        for mode, runs in zip(
            modes, pool.map(lambda mode: replay_under(mode, jobs), modes), strict=True
        ):
            waits = [wait / 3600 for wait, _ in runs]
            slowdown = statistics.mean(max((wait + run) / max(run, SPEED), 1) for wait, run in runs)
            print(
                f"{mode or 'Slurm alone'}: hours waited: mean {statistics.mean(waits):.2f},"
                f" median {statistics.median(waits):.2f}, most {max(waits):.1f};"
                f" bounded slowdown {slowdown:.1f}"
            )


if __name__ == "__main__":
    run_chosen(__doc__, starts, latency, cost, deep, replay)
