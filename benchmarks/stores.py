"""Times SQLite and a PostgreSQL on this machine: a burst of starts, and single ones.

python -m benchmarks.stores
"""

from benchmarks import inbound
from tests.support.postgres import PASSWORD, PostgresServer

RUNS = 3


def main():
    with PostgresServer() as server:
        stores = {
            "SQLite": lambda: "",
            "PostgreSQL": lambda: f"STATEDB {server.database()}&password={PASSWORD}\n",
        }
        for name, line in stores.items():
            # Each daemon needs a database of its own, or it would wait as the last one's standby.
            bursts = inbound.describe_bursts(RUNS, line)
            median, slow = inbound.latency(policy=line())
            print(f"{name}: {bursts}; one start {median:.1f} ms, p99 {slow:.1f} ms")


if __name__ == "__main__":
    main()
