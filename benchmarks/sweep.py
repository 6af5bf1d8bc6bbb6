"""Compares the CPU time of trivial tasks through `submit` with that of `xargs -P2`.

Every process counts, from its start to its exit: the daemon, the client, workers and the tasks.
The ways take turns, so that a busy machine weighs on all of them. From the repository:

    python -m benchmarks.sweep [--tasks 5000] [--rounds 3] [--beside OTHER/bin/wikibridge]
"""

import argparse
import compileall
import contextlib
import ctypes
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import wikibridge as package
from tests.support.daemon import WIKIBRIDGE, eventually, free_port

TASK = "/bin/true"
QUEUES = {
    "local": "RMCFG[here] TYPE=LOCAL PROCS=2",
    "pilot": "RMCFG[pool] TYPE=PILOT\nSITECFG[here] PROVIDER=local JOBSPERNODE=2 MAXBLOCKS=1",
}
PR_SET_CHILD_SUBREAPER = 36


def through_xargs(folder, tasks):
    subprocess.run(["xargs", "-P2", "-n1", TASK], input=b"x\n" * tasks, cwd=folder, check=True)


def through_queue(wikibridge, queue, folder, tasks):
    config, log = folder / "maui.cfg", folder / "log"
    config.write_text(f"SERVERPORT {free_port()}\n{queue}\n")
    serve = [*wikibridge, "serve", "--config", config]
    submit = [
        *wikibridge,
        "submit",
        "--config",
        config,
        "--wait",
        "--time=60",
        f"--count={tasks}",
        "--",
        TASK,
    ]
    with log.open("wb") as file, subprocess.Popen(serve, cwd=folder, stderr=file) as daemon:
        try:
            eventually(lambda: b"manager up" in log.read_bytes(), "the daemon")
            subprocess.run(submit, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        finally:
            daemon.terminate()


def cpu_seconds(way, tasks):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as folder:
        way(Path(folder), tasks)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queues", nargs="+", choices=QUEUES, default=list(QUEUES))
    parser.add_argument("--beside", metavar="COMMAND", help="another version's `wikibridge`")
    options = parser.parse_args()
    # An installed package has its bytecode.
    compileall.compile_dir(package.__path__[0], quiet=1)
    # Workers leave the daemon's family, and their time is counted only if we inherit them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ways = {"xargs": through_xargs}
    for name in options.queues:
        ways[name] = partial(through_queue, WIKIBRIDGE, QUEUES[name])
        if options.beside:
            ways[f"{name}, other"] = partial(through_queue, [options.beside], QUEUES[name])
    times = defaultdict(list)
    for turn in range(options.rounds):
        for name, way in ways.items():
            times[name].append(cpu_seconds(way, options.tasks))
            print(f"run {turn + 1}, {name}: {times[name][-1]:.2f} s", file=sys.stderr)
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(
            f"{name:13} {median:6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
            f" {1000 * median / options.tasks:5.2f} ms a task"
            f" {median / statistics.median(times['xargs']):5.2f} times xargs"
        )


if __name__ == "__main__":
    main()
