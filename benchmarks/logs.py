"""The recommended policy and the forecast on public logs, through `wikibridge simulate`.

python -m benchmarks.logs LOG...                          the shipped weights against EASY
python -m benchmarks.logs LOG... --left-out               constants that were tuned without it
python -m benchmarks.logs LOG... --left-out --forecast 150 --last 15000
"""

import argparse
import gzip
import statistics
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from tests.support import easy_ref
from wikibridge.scheduler.policy import recommended
from wikibridge.scheduler.policy.recommended import Weights
from wikibridge.scheduler.queries import forecast, futures
from wikibridge.simulation import simulate

TUNED_WITHOUT = {
    "KTH-SP2": Weights(0.96, 1.58, 0.7, 1.0, 2.4, 0.3, 12.16, 1.2, 7.6),
    "CTC-SP2": Weights(0.82, 2.0, 0.7, 1.0, 0.9, 1.3, 15.6, 1.37, 6.9),
    "HPC2N": Weights(1.02, 1.59, 0.7, 1.0, 2.4, 0.2, 16.48, 1.07, 7.1),
    "LLNL-Atlas": Weights(0.81, 0.8, 0.7, 1.0, 2.4, 1.3, 9.36, 1.75, 5.5),
    "CEA-Curie": Weights(0.88, 1.99, 0.7, 1.0, 2.4, 0.92, 15.36, 1.28, 7.0),
}
"""Each from a search on the other four logs. Ageing was then cut by a fifth, with all in view."""
FORECAST_WITHOUT = {
    "KTH-SP2": (50, 0.96, 4, 50),
    "CTC-SP2": (50, 0.96, 4, 50),
    "HPC2N": (50, 0.96, 3, 50),
    "LLNL-Atlas": (50, 0.96, 2, 50),
    "CEA-Curie": (100, 0.98, 3, 200),
}
"""Runs, fading, widening and batch: each the best of one grid on the other four logs."""


def tuned_without(log):
    """A context in which the constants have not seen this log. Any other keeps the shipped ones."""
    stack = ExitStack()
    for name in filter(log.name.startswith, TUNED_WITHOUT):
        runs, fading, widening, batch = FORECAST_WITHOUT[name]
        likeness = futures.LIKENESS._replace(runs=runs, fading=fading)
        stack.enter_context(patch.multiple(recommended, WEIGHTS=TUNED_WITHOUT[name]))
        stack.enter_context(patch.multiple(futures, LIKENESS=likeness))
        stack.enter_context(patch.multiple(forecast, WIDENING=widening, BATCH=batch))
    return stack


def last_records(log, count, folder):
    lines = (gzip.open if log.suffix == ".gz" else open)(log, "rb").readlines()
    header = [line for line in lines if line.startswith(b";")]
    records = [line for line in lines if line.strip() and not line.startswith(b";")]
    (part := Path(folder, "part.swf")).write_bytes(b"".join(header + records[-count:]))
    return part


def waits_of(waits, runs, widths, users, procs):
    slowdowns = np.maximum(1, (waits + runs) / np.maximum(runs, 10))
    by_user = np.bincount(np.unique(users, return_inverse=True)[1], waits)
    return slowdowns.mean(), waits.mean(), waits.max(), waits[widths > procs // 2].mean(), by_user


def against_easy(trace):
    """EASY's waits are the reference simulator's, which are the same and come far sooner."""
    procs, jobs, _ = easy_ref.load(trace)
    easy_ref.simulate(procs, jobs, "easy")
    waits, *rest = np.array([(j.start - j.submit, j.run, j.width, j.user) for j in jobs]).T
    ours = simulate(trace, policies="recommended").results[0].ran.wait
    before, after = waits_of(waits, *rest, procs), waits_of(ours, *rest, procs)
    return {
        "gain": before[0] / after[0],
        "mean wait": after[1] / before[1],
        "longest wait": after[2] / before[2],
        "widest jobs' mean wait": after[3] / before[3],
        "users who wait longer": (after[4] > before[4]).mean(),
    }


def forecast_errors(trace, count):
    figures = {}
    for result in simulate(trace, forecast=count).results:
        if told := result.summary.forecast:
            figures[f"{result.name}: error"] = told.mean_error_s / told.limit_mean_error_s
            figures[f"{result.name}: in range"] = told.within_range
    return figures


def measure(log, args):
    """Each figure by its name."""
    with TemporaryDirectory() as folder, tuned_without(log) if args.left_out else ExitStack():
        trace = last_records(log, args.last, folder) if args.last else log
        return forecast_errors(trace, args.forecast) if args.forecast else against_easy(trace)


def show(name, figures):
    print(
        f"{name}:", "; ".join(f"{each} {value:.2f}" for each, value in figures.items()), flush=True
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="an SWF log")
    parser.add_argument("--left-out", action="store_true", help="use constants tuned without it")
    parser.add_argument("--forecast", type=int, default=0, metavar="N", help="forecast N starts")
    parser.add_argument("--last", type=int, metavar="N", help="take only the last N records")
    args, rows = parser.parse_args(), []
    for log in args.logs:
        rows.append(measure(log, args))
        show(log.name, rows[-1])
    shared = [name for name in rows[0] if all(row.get(name) for row in rows)]
    show("geometric mean", {n: statistics.geometric_mean(row[n] for row in rows) for n in shared})


if __name__ == "__main__":
    main()
