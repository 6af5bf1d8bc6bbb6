"""Times trivial jobs as `sbatch` jobs, and through a pilot pool, on one private Slurm cluster.

As root, from the repository:  python -m benchmarks.pilots [--jobs 2000]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import slurm
from tests.support.pilots import PoolDaemon

SITE = "SITECFG[hpc] PROVIDER=slurm JOBSPERNODE=4"
JOB = "echo >>{log}"
SUBMIT_EACH = """
for _ in $(seq "$1"); do sbatch --quiet --output=/dev/null --wrap "$2" || exit; done
while [ -n "$(squeue --noheader)" ]; do sleep 0.5; done
"""


def through_sbatch(cluster, jobs, log):
    began = time.monotonic()
    script = ["sh", "-c", SUBMIT_EACH, "sh", str(jobs), JOB.format(log=log)]
    subprocess.run([*cluster.prefix, *script], check=True)
    return time.monotonic() - began


def through_pilots(cluster, jobs, log):
    """The time includes queueing the blocks and starting their workers."""
    with PoolDaemon(log.parent, SITE, cluster.prefix) as daemon:
        began = time.monotonic()
        daemon.succeeds(daemon.submit(JOB.format(log=log), f"--count={jobs}"), timeout=None)
        return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=2000)
    jobs = parser.parse_args().jobs
    if problem := slurm.missing():
        sys.exit(problem)
    seconds = []
    with slurm.private_cluster(gate=False) as cluster, tempfile.TemporaryDirectory() as folder:
        # A Slurm that has just booted takes seconds over its first job, whichever way it comes.
        through_sbatch(cluster, 1, Path(folder, "first"))
        for way in (through_pilots, through_sbatch):
            log = Path(folder, way.__name__)
            seconds.append(way(cluster, jobs, log))
            if (runs := len(log.read_bytes())) != jobs:
                sys.exit(f"{way.__name__}: {runs} runs of {jobs} jobs")
            print(f"{jobs} jobs {way.__name__.replace('_', ' ')}: {seconds[-1]:.1f} s", flush=True)
    print(f"pilots finish {seconds[1] / seconds[0]:.1f} times sooner")


if __name__ == "__main__":
    main()
