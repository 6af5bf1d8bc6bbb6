"""`conform` on Slurm 16.05's two plugins, in a namespace that has only loopback.

WIKIBRIDGE_SLURM16=/its/prefix pytest tests/conformance/test_real_slurm16.py
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.conform import conform_command, result
from tests.support.daemon import WIKIBRIDGE
from tests.wiki.test_real_peers import ISOLATED, installation, reaches, run, sbatch
from wikibridge.conformance.output import text_lines

HERE = Path(__file__).resolve()
SLURM = "127.0.0.1:7321", "--key", "42"
OF_BOTH = {
    "field.required",
    "query.new-time",
    "query.unknown-job",
    "view.update-time",
    "life.unfit-start",
    "life.record",
    "signature.refusal",
}
DEPARTURES = {
    "wiki": OF_BOTH | {"signature.verified", "field.values"},
    "wiki2": OF_BOTH | {"field.names", "field.values", "escape.colon"},
}


@pytest.mark.parametrize(("plugin", "host_format"), [("wiki", "0"), ("wiki2", "0"), ("wiki2", "2")])
def test_its_departures_are_reported_and_it_lives(tmp_path, plugin, host_format):
    up = "bash", HERE.parents[1] / "wiki/slurm16-up.sh", installation("WIKIBRIDGE_SLURM16")
    argv = [*ISOLATED, *up, plugin, tmp_path, sys.executable, HERE, plugin]
    env = os.environ | {"PYTHONPATH": str(HERE.parents[2]), "HOSTFORMAT": host_format}
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr


def check_inside(plugin):
    assert conform_command(*SLURM).conforms

    busy = sbatch("sleep 300", "-n", "2")
    run(*WIKIBRIDGE, "wire", "send", *SLURM, "STARTJOB", busy, "TASKLIST=n1:n1")
    reaches("RUNNING", busy)
    sbatch("sleep 300", "--mem-per-cpu=100")
    named = [sbatch("sleep 300", "-N", "2", "-n", "4")]
    named += [sbatch("sleep 300", "-n", "2") for _ in range(3)]
    report = conform_command(*SLURM, *(word for job in named for word in ("--job", job)))
    ranges = {"record.form"} if os.environ["HOSTFORMAT"] == "2" else set()
    assert (report.dialect, report.failed()) == (plugin, []), "\n".join(text_lines(report))
    assert set(report.failed("SHOULD")) == DEPARTURES[plugin] | ranges, "\n".join(
        text_lines(report)
    )
    for name in ("life.bad-task-list", "life.start", "life.second-start", "life.cancel"):
        assert result(report, name).status == "passed"
    assert "crash slurmctld" in result(report, "life.suspend").reason

    argv = [*WIKIBRIDGE, "wire", "send", *SLURM, "SUSPENDJOB", busy]
    assert "not sent" in subprocess.run(argv, capture_output=True, text=True).stderr

    controller = int(Path("../slurmctld.pid").read_text())
    os.kill(controller, signal.SIGSTOP)
    assert conform_command(*SLURM, "--timeout", 0.5).failed() == ["connection.answers"]
    os.kill(controller, signal.SIGCONT)

    sbatch("true", "--comment=take #2; then rest")
    report = conform_command(*SLURM)
    assert report.failed() == ["escape.hash", "escape.semicolon"]
    assert result(report, "error.survives").status == "passed"
    assert "UP" in run("scontrol", "ping")


if __name__ == "__main__":
    check_inside(sys.argv[1])
