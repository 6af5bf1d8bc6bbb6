"""Strikes a leader, its standby and their PostgreSQL under load, and times the take-overs.

python -m benchmarks.failover --rounds 100
"""

import argparse
import random
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support.pair import FAULTS, run_rounds
from tests.support.postgres import PostgresServer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--config", default="", help="a line such as 'TAKEOVERTIME 5'")
    args = parser.parse_args()
    faults = [args.faults[number % len(args.faults)] for number in range(args.rounds)]
    random.Random(args.seed).shuffle(faults)
    folder, times = Path(tempfile.mkdtemp(prefix="wikibridge-failover-")), defaultdict(list)
    print(f"The daemons' logs are in {folder}.")
    with PostgresServer() as server:
        for fault, seconds in run_rounds(folder, server, faults, args.config, args.seed):
            print(f"{fault:8} {seconds:5.1f} s", flush=True)
            times[fault].append(seconds)
    print("Nothing was lost or done twice.")
    for fault, each in times.items():
        print(f"{fault}: {len(each)} rounds, median {statistics.median(each):.1f} s,", end=" ")
        print(f"longest {max(each):.1f} s")


if __name__ == "__main__":
    main()
