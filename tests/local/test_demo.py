import os
import signal
import subprocess

from tests.support.daemon import WIKIBRIDGE
from tests.support.queues import processes_in


def demo(folder):
    environment = os.environ | {"TMPDIR": str(folder), "HOME": str(folder)}
    return subprocess.Popen(
        [*WIKIBRIDGE, "demo"],
        env=environment,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_one_job_is_backfilled_and_nothing_is_left(tmp_path):
    with demo(tmp_path) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    running = [line.split()[2] for line in output.splitlines() if " Running " in line]
    assert running.index("quick-check") < running.index("render") < running.index("archive")
    assert "\nquick-check jumped the queue" in output and "\x1b" not in output
    assert '"event"' not in output
    assert not list(tmp_path.iterdir())


def test_an_interrupt_ends_its_jobs(tmp_path):
    with demo(tmp_path) as process:
        next(line for line in process.stdout if "Running" in line)
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    assert process.returncode == 130
    assert not list(tmp_path.iterdir()) and not processes_in(tmp_path)
