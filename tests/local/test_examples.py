"""The examples in docs/sweeps.md, run as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import DaemonProcess
from tests.support.pilots import PoolDaemon
from tests.support.queues import lines

GUIDE = (Path(__file__).parents[2] / "docs/sweeps.md").read_text()
SNAKEFILE = """
rule all:
    input: expand("{part}.txt", part=["a", "b", "c"])
    output: "all.txt"
    shell: "cat {input} >{output}"

rule part:
    output: "{part,[abc]}.txt"
    threads: 2
    shell: "echo {wildcards.part} $WIKIBRIDGE_PROCS >{output}"
"""


def run(daemon, *argv):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"MAUIHOMEDIR": str(daemon.home), "PATH": path}
    done = subprocess.run(argv, cwd=daemon.home, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_python_example(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    (tmp_path / "a.txt").touch()
    with DaemonProcess(tmp_path, "RMCFG[here] TYPE=LOCAL") as daemon:
        assert run(daemon, sys.executable, "-c", example).startswith("1 missing.txt 1\n")
    assert (tmp_path / "a.txt.gz").exists()


@pytest.mark.skipif(not shutil.which("snakemake"), reason="needs Snakemake on the PATH")
def test_snakemake_on_a_pilot_pool(tmp_path):
    [command] = re.findall(r"^    (snakemake .*)", GUIDE, re.MULTILINE)
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    with PoolDaemon(tmp_path, "SITECFG[here] PROVIDER=local JOBSPERNODE=4") as daemon:
        run(daemon, "sh", "-c", command)
    assert lines(tmp_path / "all.txt") == ["a 2", "b 2", "c 2"]
