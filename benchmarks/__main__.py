"""Measure wikibridge, and Maui beside it.

    python -m benchmarks --maui /path/to/maui [PART ...]

Maui listens on every address, so with --maui everything runs in a namespace that has only
loopback. That needs `unshare` and `ip`, and root or unprivileged user namespaces.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import time

from benchmarks import forecasts, history, inbound, policies, readers, rmload, status

INSIDE = "WIKIBRIDGE_BENCHMARK_NAMESPACE"
OURS = f"{shlex.quote(inbound.WIKIBRIDGE)} serve --config {{config}}"
SMALL = "churn --nodes 1000 --jobs 2000"
LARGE = "churn --nodes 10000 --jobs 100000"


def load(workload, command, runs):
    """The median of each figure that rmload reports."""
    argv = [sys.executable, rmload.__file__, *workload.split(), "--run", command]
    results = [subprocess.run(argv, capture_output=True, check=True) for _ in range(runs)]
    figures = [json.loads(result.stdout.splitlines()[-1]) for result in results]
    return {name: statistics.median(run[name] for run in figures) for name in figures[0]}


def describe(figures):
    if "starts_per_s" in figures:
        return "{starts_per_s:,.0f} starts/s, {cpu_us_per_start:.0f} µs of CPU each".format(
            **figures
        )
    return "{cpu_ms_per_poll:.1f} ms a poll, busy {busy:.3f}, {peak_mib:.0f} MiB".format(**figures)


def classic(args):
    workloads = (SMALL, f"{SMALL} --full", f"{SMALL} --depth 50", "burst --nodes 250 --jobs 3000")
    for workload in workloads:
        ours = load(workload, OURS, args.runs)
        yield workload, describe(ours)
        if args.maui:
            command = f"env MAUIDEBUG=0 MAUIHOMEDIR={{dir}} {shlex.quote(args.maui)}"
            maui = load(workload, command, args.runs)
            if "starts_per_s" in ours:
                gain = ours["starts_per_s"] / maui["starts_per_s"]
            else:
                gain = maui["cpu_ms_per_poll"] / ours["cpu_ms_per_poll"]
            yield "  Maui", f"{describe(maui)} ({gain:.1f}x)"


def large(args):
    for workload in (LARGE, f"{LARGE} --full"):
        yield workload, describe(load(workload, OURS, args.runs))
    cluster = inbound.crowded(10_000, 100_000)
    job, began = cluster.submit(tasks=1), time.perf_counter()
    job.limit = 1
    job.enter("Idle")
    with inbound.connected(cluster) as (manager, _, _):
        yield "  from start-up to the first start", f"{manager.await_start(job) - began:.1f} s"


def channel(args):
    yield "inbound, 15,000 jobs on 1,000 nodes", inbound.describe_bursts(args.runs)
    yield "inbound, push to STARTJOB", "median {:.1f} ms, 99% {:.1f} ms".format(*inbound.latency())


def commands(args):
    for nodes, jobs in ((1000, 1000), (10_000, 100_000)):
        for name, (taken, start) in inbound.commands(nodes, jobs).items():
            yield (
                f"{name}, {jobs:,} jobs",
                f"{taken:.0f} ms; slowest start meanwhile {start:.0f} ms",
            )


def scaling(args):
    for name, measure in policies.WORKLOADS.items():
        yield name, f"{measure(1000):.1f} ms at 1,000 nodes, {measure(10_000):.1f} ms at 10,000"


def restart(args):
    for jobs in (100_000, 1_000_000):
        yield f"start-up with {jobs:,} jobs in a year of history", f"{history.start_up(jobs):.2f} s"


def soak(args):
    yield "MiB after each 100,000 job lives", " ".join(map(str, inbound.soak()))


PARTS = {
    part.__name__: part
    for part in (
        classic,
        large,
        channel,
        commands,
        forecasts.forecasts,
        readers.readers,
        status.status_page,
        scaling,
        restart,
        soak,
    )
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--maui", metavar="PATH", help="a Maui daemon built for Wiki, with key 42")
    parser.add_argument("--runs", type=int, default=3, help="runs of which to take the median (3)")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    if args.maui and INSIDE not in os.environ:
        script = 'hostname localhost; ip link set lo up; exec "$@"'
        unshare = ["unshare", *["-r"] * bool(os.geteuid()), "-n", "-u", "-p", "-f", "--mount-proc"]
        argv = [
            *unshare,
            "sh",
            "-c",
            script,
            "-",
            sys.executable,
            "-m",
            "benchmarks",
            *sys.argv[1:],
        ]
        os.execvpe("unshare", argv, os.environ | {INSIDE: "1"})
    for part in args.parts or PARTS:
        for work, result in PARTS[part](args):
            print(f"{work:52} {result}", flush=True)


if __name__ == "__main__":
    main()
