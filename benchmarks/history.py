"""How long the daemon takes to start on a year of finished jobs."""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.inbound import WIKIBRIDGE
from wikibridge.cli.client import listens
from wikibridge.control.messages import daemon_socket
from wikibridge.daemon.store import open_store
from wikibridge.scheduler.state.stored import Changes, FinishedJob

YEAR = 365 * 86400


def finished(number, end):
    names = (
        "local",
        str(number),
        "Completed",
        f"u{number % 500}",
        "users",
        "lab",
        "batch",
        "DEFAULT",
    )
    return FinishedJob(*names, 4, 1, 4000, 3600, end - 900, end - 600, end, 0)


def start_up(jobs):
    """Seconds from starting the process until it takes commands."""
    with tempfile.TemporaryDirectory() as folder:
        home, first = Path(folder), int(time.time()) - YEAR
        (home / "maui.cfg").write_text("RMCFG[local] TYPE=LOCAL\nQUEUEPOLICY RECOMMENDED\n")
        with open_store(home) as store:
            store.write(Changes({}, [finished(n, first + n * YEAR // jobs) for n in range(jobs)]))
        began = time.perf_counter()
        argv = [WIKIBRIDGE, "serve", "--config", home / "maui.cfg"]
        with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as daemon:
            while daemon.poll() is None and not listens(daemon_socket(home)):
                time.sleep(0.01)
            assert daemon.poll() is None
            daemon.terminate()
            return time.perf_counter() - began
