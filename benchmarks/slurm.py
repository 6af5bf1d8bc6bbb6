"""What wikibridge adds to Slurm's own cost.

    python -m benchmarks.slurm listing              # needs no Slurm
    python -m benchmarks.slurm starts latency       # as root

The last two run on a private cluster that has only loopback.
"""

import itertools
import json
import os
import random
import statistics
import tempfile
import time

import trio

from benchmarks.choice import run_chosen
from tests.slurm.recorded import RecordedSlurm, reshape_job
from tests.support.daemon import DaemonProcess, eventually
from tests.support.slurm import private_cluster

CONFIG = "RMCFG[x] TYPE=SLURM GATE=gate\n"
CPUS = 64
STARTS = 200
RUNS = 5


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


async def time_polls(shape, count):
    """Slurm stamps every waiting job at each of its passes, so no record repeats exactly."""
    slurm = RecordedSlurm(shape)
    kinds = [reshape_job(slurm.records[name], shape) for name in ("plain", "range", "gres", "wide")]
    adapter, seconds = slurm.adapter(), []
    for stamp in range(2):
        jobs = [
            kind | {"job_id": number, "licenses": "gate", "last_sched_evaluation": stamp}
            for number, kind in zip(range(count), itertools.cycle(kinds))
        ]
        output = json.dumps({"jobs": jobs}, indent=2).encode()
        slurm.answers["squeue"] = (0, output, b"")
        del jobs
        began = time.process_time()
        await adapter.poll()
        seconds.append(time.process_time() - began)
    return len(output), *seconds


def listing():
    for shape, count in itertools.product(("22.05", "24.05"), (2_000, 20_000)):
        size, first, again = trio.run(time_polls, shape, count)
        print(
            f"{count} jobs as in {shape} ({size / 1e6:.0f} MB), CPU: "
            f"first poll {first:.2f} s, unchanged {again:.3f} s"
        )


if __name__ == "__main__":
    run_chosen(__doc__, listing, starts, latency)
