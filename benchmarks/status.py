"""What the status page costs a daemon."""

import os
import socket
import statistics
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.inbound import connected, crowded, time_one_start

PANELS = ("overview", "timeline", "jobs?only=waiting", "nodes", "reservations", "fairshare")
REFRESH = 3
WATCHED = 15
FLOODERS = 8


def fetch(port, path):
    """Milliseconds until it is answered with data."""
    began, opener = (
        time.perf_counter(),
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    while True:
        try:
            with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=60) as answer:
                answer.read()
                return 1e3 * (time.perf_counter() - began)
        except urllib.error.HTTPError as error:
            if b"still being read" not in error.read():
                raise


def load_page(port):
    with ThreadPoolExecutor(len(PANELS)) as pool:
        return max(pool.map(lambda panel: fetch(port, f"api/{panel}"), PANELS))


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mib(process):
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") >> 20


def starts_during(manager, work, clients=1, seconds=5):
    """The median and the slowest start while clients repeat `work`."""
    stop, times = threading.Event(), []

    def repeat():
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(repeat) for _ in range(clients)]
        deadline = time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                times.append(time_one_start(manager))
        finally:
            stop.set()
    for client in running:
        client.result()
    return f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"


def measure(nodes, waiting):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    policy = f"STATUSPORT {port}\nRMPOLLINTERVAL 3600\n"
    with connected(crowded(nodes, waiting), policy) as (manager, daemon, _):
        wide = manager.cluster.submit(tasks=256)
        manager.push([wide])
        details = f"api/details?job={wide.name}"
        time_one_start(manager)
        yield "start, page closed", starts_during(manager, lambda: time.sleep(0.1))
        before, small = cpu_seconds(daemon), resident_mib(daemon)
        taken = load_page(port)
        yield "first load", f"{taken:.0f} ms, {1e3 * (cpu_seconds(daemon) - before):.0f} ms of CPU"
        for name, path in (
            ("last page of the queue", f"api/jobs?offset={10 * waiting}"),
            ("search of the queue", "api/jobs?search=77"),
            ("details of a waiting job", details),
            ("details of a node", "api/details?node=spare"),
            ("metrics", "metrics"),
        ):
            yield name, f"{statistics.median(fetch(port, path) for _ in range(5)):.0f} ms"
        before, began = cpu_seconds(daemon), time.monotonic()
        while time.monotonic() < began + WATCHED:
            time.sleep(REFRESH)
            load_page(port)
        share = (cpu_seconds(daemon) - before) / (time.monotonic() - began)
        yield "an open page", f"{share:.1%} of a core"
        yield "memory", f"{resident_mib(daemon)} MiB, from {small}"
        watching = starts_during(manager, lambda: (load_page(port), time.sleep(1)), seconds=WATCHED)
        yield "start, page open", watching
        for work, path in (("searching", "api/jobs?search=77"), ("asking for a job", details)):
            flooded = starts_during(manager, partial(fetch, port, path), FLOODERS)
            yield f"start, {FLOODERS} clients {work}", flooded


def status_page(args):
    for nodes, jobs in ((1000, 1000), (10_000, 100_000)):
        for work, result in measure(nodes, jobs):
            yield f"status, {jobs:,} jobs: {work}", result
