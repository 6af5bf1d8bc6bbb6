"""A seeded workload on a cluster with GPU nodes and switches, and how well it is placed.

    python -m benchmarks.gpus [--config LINES] [--before PYTHON] [--keep FOLDER] SEED ...

It writes an accounting log and a file of nodes, and reads the CSV of `wikibridge simulate`.
`--before` gives the same jobs to release 0.1 instead.
"""

import argparse
import csv
import json
import math
import os
import random
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import gmtime, strftime

BEGINNING = 1_799_064_000
DAYS = 14
NODES, LEAF = 96, 12
CORES, GPUS = 32, 4
GPU_NODES = range(0, NODES, 6)
"""Two in each rack."""
CPU_LOAD, GPU_LOAD = 0.75, 0.65
"""The work that arrives: of the cores of all other nodes, and of the GPUs."""
LIMITS = [hours * 3600 for hours in (1, 2, 4, 8, 12, 24, 48)]


@dataclass
class Work:
    submit: int
    user: str
    nodes: int
    cores: int
    memory: int
    gpus: int
    runtime: int
    limit: int


def machines():
    """Each node's name, cores, MB, GPUs and switch."""
    for number in range(NODES):
        memory, gpus = (256000, GPUS) if number in GPU_NODES else (128000, 0)
        yield f"n{number:02}", CORES, memory, gpus, f"s{number // LEAF}"


def node_file():
    for name, cores, memory, gpus, switch in machines():
        gres = f" Gres=gpu:a100:{gpus}" if gpus else ""
        yield f"NodeName={name} CPUs={cores} RealMemory={memory}{gres} Switch={switch}\n"


def cpu_job(rng):
    """Nodes, and the cores, MB and GPUs on each."""
    if rng.random() < 0.2:
        return rng.choice([2, 2, 4, 4, 8, 16]), CORES, CORES * rng.choice([1000, 2000, 3500]), 0
    cores = rng.choice([1, 1, 2, 4, 8, 16, 32])
    return 1, cores, cores * rng.choice([1000, 2000, 4000]), 0


def gpu_job(rng):
    nodes, gpus = rng.choices([(1, 1), (1, 2), (1, 4), (2, 4), (4, 4)], [60, 18, 15, 5, 2])[0]
    return nodes, gpus * rng.choice([4, 8]), gpus * rng.choice([16000, 32000, 60000]), gpus


def workload(seed, cpu_load=CPU_LOAD, gpu_load=GPU_LOAD):
    """Jobs arrive at random, three times as often at noon as at midnight."""
    rng, jobs = random.Random(seed), []
    for draw, size, capacity in (
        (cpu_job, lambda job: job.cores, cpu_load * CORES * (NODES - len(GPU_NODES))),
        (gpu_job, lambda job: job.gpus, gpu_load * GPUS * len(GPU_NODES)),
    ):
        left = capacity * DAYS * 86400
        while left > 0:
            submit = rng.randrange(DAYS * 86400)
            if 3 * rng.random() > 2 + math.cos(2 * math.pi * submit / 86400):
                continue
            nodes, *each = draw(rng)
            runtime = int(min(max(rng.lognormvariate(math.log(7200), 1.2), 60), LIMITS[-1]))
            guess = min(runtime * rng.uniform(1, 3), LIMITS[-1])
            limit = next(limit for limit in LIMITS if limit >= guess)
            user = f"u{int(40 * rng.random() ** 2)}"
            jobs.append(Work(submit, user, nodes, *(n * nodes for n in each), runtime, limit))
            left -= size(jobs[-1]) * runtime
    return sorted(jobs, key=lambda job: job.submit)


def accounting_log(jobs):
    def date(seconds):
        return strftime("%Y-%m-%dT%H:%M:%S", gmtime(BEGINNING + seconds))

    yield "JobID|User|Partition|Submit|Start|End|Timelimit|State|AllocTRES\n"
    for number, job in enumerate(jobs, 1):
        held = f"cpu={job.cores},mem={job.memory}M,node={job.nodes}"
        held += f",gres/gpu={job.gpus}" if job.gpus else ""
        times = "|".join(map(date, (job.submit, job.submit, job.submit + job.runtime)))
        owner = f"{job.user}|{'gpu' if job.gpus else 'cpu'}"
        yield f"{number}|{owner}|{times}|{job.limit // 3600}:00:00|COMPLETED|{held}\n"


def simulated(config, jobs, folder):
    """Each job's wait and nodes."""
    log, nodes, site, result = (folder / n for n in ("jobs.txt", "nodes.conf", "maui.cfg", "o.csv"))
    log.write_text("".join(accounting_log(jobs)))
    nodes.write_text("".join(node_file()))
    site.write_text(f"RMCFG[rm] TYPE=WIKI PORT=1\n{config}\n")
    arguments = ["simulate", log, "--resources", nodes, "--config", site, "--csv", result]
    command = [sys.executable, "-m", "wikibridge", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"TZ": "UTC"})
    with result.open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["job"]))
    if len(rows) != len(jobs) or any(row["never_ran"] for row in rows):
        raise SystemExit("some jobs did not run")
    return [(int(row["wait_s"]), re.findall(r"(\S+):", row["nodes"])) for row in rows]


def before(python, config, jobs):
    """As `simulated`, by release 0.1."""
    works = [asdict(job) | {"submit": BEGINNING + job.submit} for job in jobs]
    command = [python, "-I", Path(__file__).with_name("gpus_before.py")]
    output = subprocess.check_output(
        command, input=json.dumps([config, [*machines()], works]).encode()
    )
    starts = zip(works, json.loads(output), strict=True)
    return [(start - work["submit"], nodes) for work, (start, nodes) in starts]


def idle_gpu_hours(waits):
    """GPU-hours for which GPUs stood idle while some job that needs them waited."""
    events = []
    for job, wait in waits:
        start = job.submit + wait
        events += (job.submit, 1, 0), (start, -1, job.gpus), (start + job.runtime, 0, -job.gpus)
    idle = waiting = used = last = 0
    for moment, queued, taken in sorted(events):
        idle += (moment - last) * (GPUS * len(GPU_NODES) - used) * (waiting > 0)
        last, waiting, used = moment, waiting + queued, used + taken
    return idle / 3600


def measure(jobs, outcomes):
    waits = [(job, wait) for job, (wait, _) in zip(jobs, outcomes, strict=True)]
    with_gpus = [(job, wait) for job, wait in waits if job.gpus]
    switch = {name: switch for name, *_, switch in machines()}
    return {
        "idle GPU-hours": idle_gpu_hours(with_gpus),
        "GPU jobs' wait, min": mean(wait for _, wait in with_gpus) / 60,
        "others' wait, min": mean(wait for job, wait in waits if not job.gpus) / 60,
        "longest wait, h": max(wait for _, wait in waits) / 3600,
        "switches a wide job": mean(len({*map(switch.get, on)}) for _, on in outcomes if on[1:]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--config", default="QUEUEPOLICY RECOMMENDED", help="lines of a maui.cfg")
    parser.add_argument("--before", metavar="PYTHON", help="a Python that has release 0.1")
    parser.add_argument("--cpu-load", type=float, default=CPU_LOAD)
    parser.add_argument("--gpu-load", type=float, default=GPU_LOAD)
    parser.add_argument("--keep", type=Path, help="leave the last seed's files in this folder")
    args, results = parser.parse_args(), []

    def show(label, figures):
        cells = (f"{name} {figure:,.2f}" for name, figure in figures.items())
        print(f"{label:>5}", *cells, sep="   ", flush=True)

    with TemporaryDirectory() as scratch:
        for seed in args.seeds:
            jobs = workload(seed, args.cpu_load, args.gpu_load)
            if args.before:
                outcomes = before(args.before, args.config, jobs)
            else:
                outcomes = simulated(args.config, jobs, args.keep or Path(scratch))
            results.append(measure(jobs, outcomes))
            show(seed, results[-1])
    show("mean", {name: mean(each[name] for each in results) for name in results[0]})


if __name__ == "__main__":
    main()
