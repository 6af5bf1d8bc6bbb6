"""The systemd unit in contrib/."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNIT = Path(__file__).parents[2] / "contrib" / "wikibridge.service"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_finds_no_fault_in_it(tmp_path):
    unit = tmp_path / UNIT.name
    # It checks that the programs exist.
    text = UNIT.read_text().replace("/opt/wikibridge/bin/wikibridge", sys.executable)
    unit.write_text(text.replace("/bin/kill", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr
