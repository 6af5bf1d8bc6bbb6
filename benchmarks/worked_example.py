"""Runs the worked example of docs/pilots.md on a private Slurm cluster, and checks it.

One line in twenty fails until it is mended, and the daemon is killed a third of the way through.
As root, from the repository:  python -m benchmarks.worked_example [--tasks 20000]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import slurm
from tests.support.daemon import WIKIBRIDGE, eventually
from tests.support.pilots import PoolDaemon
from tests.support.queues import lines

SITE = "SITECFG[hpc] PROVIDER=slurm JOBSPERNODE=4"
ANALYSE = """#!/bin/sh
echo "$1" >>runs
[ $((${1#input } % 20)) != 7 ] || [ -e mended ] || exit 3
"""


def sweep(daemon, count):
    """Return how often each line has run."""
    folder, began = daemon.home, time.monotonic()

    def command(name, *words, status=0):
        argv = [*WIKIBRIDGE, name, "--config", daemon.config, *words]
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
        print(f"{time.monotonic() - began:6.1f} s  {name}: {done.stderr[:60]!r}", flush=True)
        if done.returncode != status:
            sys.exit(done.stderr)
        return done.stdout

    options = ("--each-line", "inputs.txt", "--time", "5:00", "--output", "logs/%i.out")
    name = command("submit", *options, "--", "./analyse", "{}").strip()
    eventually(lambda: time.sleep(0.5) or len(lines(folder / "runs")) > count / 3, timeout=count)
    daemon.kill()
    time.sleep(5)
    daemon.start()
    command("wait", name, status=1)
    listed = [int(row.split()[0]) for row in command("tasks", "--failed", name).splitlines()[1:]]
    if listed != list(range(7, count, 20)):
        sys.exit("the wrong tasks are listed as failed")
    (folder / "mended").touch()
    command("retry", "--wait", name)
    return Counter(lines(folder / "runs"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=20_000)
    count = parser.parse_args().tasks
    if problem := slurm.missing():
        sys.exit(problem)
    with slurm.private_cluster(gate=False) as cluster, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "inputs.txt").write_text("".join(f"input {n}\n" for n in range(count)))
        (folder / "analyse").write_text(ANALYSE)
        (folder / "analyse").chmod(0o755)
        with PoolDaemon(folder, SITE, cluster.prefix) as daemon:
            runs = sweep(daemon, count)
    wrong = sum(runs[f"input {n}"] != 1 + (n % 20 == 7) for n in range(count))
    print(f"{runs.total()} runs of {count} tasks; {wrong} ran too often or too seldom")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
