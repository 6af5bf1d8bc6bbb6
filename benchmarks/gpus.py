"""A seeded workload on a cluster with GPU nodes and switches, and how well it is placed.

    python -m benchmarks.gpus [--command WIKIBRIDGE] [--policy NAME] [--keep FOLDER] SEED ...

It writes an accounting log and a file of nodes, and reads the CSV of `wikibridge simulate`. So
`--command` can be any release that has a simulator with typed nodes.
"""

import argparse
import csv
import math
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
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


def node_file():
    for number in range(NODES):
        kind = (
            f"RealMemory=256000 Gres=gpu:a100:{GPUS}"
            if number in GPU_NODES
            else "RealMemory=128000"
        )
        yield f"NodeName=n{number:02} CPUs={CORES} {kind} Switch=s{number // LEAF}\n"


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


def idle_gpu_hours(rows):
    """GPU-hours for which GPUs stood idle while some job that needs them waited."""
    events = []
    for row in rows:
        submit, start, end, gpus = (int(row[key]) for key in ("submit", "start", "end", "gpus"))
        events += (submit, 1, 0), (start, -1, gpus), (end, 0, -gpus)
    idle = waiting = used = last = 0
    for moment, queued, taken in sorted(events):
        idle += (moment - last) * (GPUS * len(GPU_NODES) - used) * (waiting > 0)
        last, waiting, used = moment, waiting + queued, used + taken
    return idle / 3600


def measure(command, policy, jobs, folder):
    (folder / "nodes.conf").write_text("".join(node_file()))
    (folder / "jobs.txt").write_text("".join(accounting_log(jobs)))
    choice = "--config" if Path(policy).is_file() else "--policy"
    arguments = [folder / "jobs.txt", "--resources", folder / "nodes.conf", choice, policy]
    result = folder / "rows.csv"
    subprocess.run(
        [*command, "simulate", *arguments, "--csv", result], check=True, stdout=subprocess.DEVNULL
    )
    with result.open() as file:
        rows = list(csv.DictReader(file))
    if len(rows) != len(jobs) or any(row["never_ran"] for row in rows):
        raise SystemExit("some jobs did not run")
    with_gpus = [row for row in rows if int(row["gpus"])]
    wide = [row for row in rows if " " in row["nodes"]]
    return {
        "idle GPU-hours": idle_gpu_hours(with_gpus),
        "GPU jobs' wait, min": statistics.mean(int(row["wait_s"]) for row in with_gpus) / 60,
        "others' wait, min": statistics.mean(int(r["wait_s"]) for r in rows if r["gpus"] == "0")
        / 60,
        "switches a wide job": statistics.mean(len(row["switches"].split()) for row in wide),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--command", help="another release's wikibridge")
    parser.add_argument("--policy", default="recommended", help="a name, or a config's path")
    parser.add_argument("--cpu-load", type=float, default=CPU_LOAD)
    parser.add_argument("--gpu-load", type=float, default=GPU_LOAD)
    parser.add_argument("--keep", type=Path, help="leave the last seed's files in this folder")
    args = parser.parse_args()
    command = [args.command] if args.command else [sys.executable, "-m", "wikibridge"]
    results = {}
    with TemporaryDirectory() as scratch:
        for seed in args.seeds:
            jobs = workload(seed, args.cpu_load, args.gpu_load)
            results[seed] = measure(command, args.policy, jobs, args.keep or Path(scratch))
    figures = list(results.values())
    results["mean"] = {name: statistics.mean(f[name] for f in figures) for name in figures[0]}
    for seed, each in results.items():
        print(f"{seed:>5}", *(f"{name} {figure:,.2f}" for name, figure in each.items()), sep="   ")


if __name__ == "__main__":
    main()
