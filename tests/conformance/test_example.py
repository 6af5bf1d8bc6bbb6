"""The manager of the guide, through `conform` and under the real daemon."""

import contextlib
import os
import sys
from pathlib import Path

from tests.support.conform import KEY, failures, inbound_report, result, running
from tests.support.daemon import DaemonProcess, free_port

EXAMPLE = Path(__file__).parents[2] / "examples/resource_manager.py"


def example(folder, port, *commands):
    argv = [sys.executable, "-IS", EXAMPLE, port, *commands]
    return running(argv, cwd=folder, env=os.environ | {"WIKIBRIDGE_KEY": KEY})


def test_it_conforms(tmp_path):
    with contextlib.ExitStack() as stack:

        def dial(port):
            stack.enter_context(example(tmp_path, port, *["sleep 120"] * 4, r"echo 'a;b#c:d\'"))

        report = inbound_report(dial, name="example", jobs=tuple("1234"))
    assert not failures(report)
    assert result(report, "life.cancel").status == "passed"


def test_the_daemon_runs_its_jobs(tmp_path):
    port = free_port()
    config = f"SERVERPORT {port}\nRMCFG[example] TYPE=WIKI DIRECTION=IN\nRMPOLLINTERVAL 1:00:00\n"
    daemon = DaemonProcess(tmp_path, config, f'CLIENTCFG[RM:example] CSKEY="{KEY}"\n')
    with daemon, example(tmp_path, port, *(f"echo a; echo b >>done.{n}" for n in range(5))):
        # It has two processors and is polled once an hour, so only its pushes get all five run.
        daemon.until(lambda: len(daemon.events("start")) == 5)
        daemon.until(lambda: daemon.command("showq", "--json").stdout.strip() == "[]")
    assert [path.read_text() for path in tmp_path.glob("done.*")] == ["b\n"] * 5
