"""Blocks on real HTCondor, through real OpenSSH, and through a real Globus gatekeeper.

They need root and Debian 13's packages:

    .ci/debian-13 python3 -m pytest tests/pilot/test_real_grid.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

import wikibridge
from tests.support.daemon import eventually
from tests.support.pilots import PoolDaemon
from tests.support.queues import UNTIL_TOLD, lines

NEEDED = ("condor_master", "sshd", "ssh", "globus-gatekeeper", "globusrun", "grid-proxy-init")
SSH = 'PREFIX="ssh -oBatchMode=yes -F/dev/null -i{0}/.ssh/id_ed25519 {1} carol@localhost"'
SUITED = 'REQUIREMENTS=\'OpSys == "LINUX" && Flavour == "plain"\''


class Grid:
    """The site's user is carol, whose wikibridge is in a virtual environment."""

    def __init__(self, folder, host):
        self.home = folder / "carol"
        [inside] = Path(f"/proc/{host.pid}/task/{host.pid}/children").read_text().split()
        self.enter = ["nsenter", "-t", inside, "-n", "-u", "-m", "-r", f"--wd={folder}"]
        self.prefix = [
            "nsenter",
            "-t",
            inside,
            "-n",
            "-u",
            "env",
            f"X509_USER_PROXY={folder}/proxy",
        ]
        self.prefix.append(f"X509_CERT_DIR={folder}/etc/grid-security/certificates")
        self.ssh = SSH.format(self.home, f"-oUserKnownHostsFile={self.home}/.ssh/known_hosts")
        shutil.copyfile(self.home / "proxy", folder / "proxy")
        (folder / "proxy").chmod(0o600)
        venv.create(folder / "venv", symlinks=True)
        [packages] = folder.glob("venv/lib/*/site-packages")
        places = [str(Path(wikibridge.__file__).parents[1]), *sys.path]
        (packages / "wikibridge.pth").write_text("\n".join(places))
        self.worker = f'WORKER="{folder}/venv/bin/python -m wikibridge"'

    def condor(self, *words):
        done = subprocess.run([*self.enter, *words], capture_output=True, text=True, check=True)
        return done.stdout.splitlines()

    def blocks(self, attribute="ClusterId"):
        return self.condor("condor_q", "-allusers", "-autoformat:r", attribute)


@pytest.fixture(scope="module")
def grid():
    if os.geteuid() or not all(map(shutil.which, NEEDED)):
        required = os.environ.get("WIKIBRIDGE_REQUIRE_GRID") == "1"
        (pytest.fail if required else pytest.skip)("needs root, HTCondor, OpenSSH and Globus")
    script = Path(__file__).parents[1] / "support/grid-up.sh"
    # Not in /tmp: HTCondor gives each job one of its own.
    with tempfile.TemporaryDirectory(prefix="grid-", dir="/srv") as name:
        os.chmod(name, 0o755)
        isolated = ["unshare", "-n", "-u", "-m", "-p", "-f", "--kill-child", "--mount-proc"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*isolated, "bash", script, name], **pipes) as host:
            assert host.stdout.readline() == b"ready\n", Path(name, "up.log").read_text()
            yield Grid(Path(name), host)


@pytest.mark.parametrize(
    "site",
    [
        f"PROVIDER=condor MAXNODES=2 JOBSPERNODE=1 {SUITED} {{ssh}}",
        f"PROVIDER=gram GATEKEEPER=localhost/jobmanager-condor JOBSPERNODE=2 {SUITED}",
        "PROVIDER=gram GATEKEEPER=localhost:2119/jobmanager:/O=Test/CN=localhost JOBSPERNODE=2",
    ],
    ids=["condor through ssh", "gram to condor", "gram to fork"],
)
def test_jobs_run_once_through_a_crash_and_nothing_is_left(grid, tmp_path, site):
    work = Path(tempfile.mkdtemp(dir=grid.home.parent))
    work.chmod(0o777)
    site = f"SITECFG[far] {site.format(ssh=grid.ssh)} {grid.worker} IDLETIME=2"
    with PoolDaemon(tmp_path, site, grid.prefix) as daemon:
        text = f"id -un >>users; {UNTIL_TOLD}"
        daemon.command("submit", "--count=2", f"--directory={work}", "--", "sh", "-c", text)
        eventually(lambda: len(list(work.glob("pid.*"))) == 2, timeout=120)
        if "condor" in site:
            assert all('Flavour == "plain"' in line for line in grid.blocks("Requirements"))
            assert grid.blocks()
        for ticket in grid.home.glob(".wikibridge*/*.ticket"):
            assert ticket.parent.stat().st_mode & 0o077 == 0
        daemon.kill()
        for job in "12":
            (work / f"end.{job}").touch()
        daemon.start().command("wait", "s1", check=True)
        eventually(lambda: not list(tmp_path.glob("queue-pool/*/*")), timeout=120)
    assert lines(work / "users") == ["carol"] * 2
    # HTCondor lists a removed job until it has cleared it away.
    eventually(lambda: not grid.blocks(), timeout=120)
    assert not list(grid.home.glob(".wikibridge*/*"))


def test_a_requirement_that_no_machine_meets_keeps_the_block_queued(grid, tmp_path):
    site = f"SITECFG[far] PROVIDER=condor REQUIREMENTS='Flavour == \"rare\"' {grid.ssh}"
    with PoolDaemon(tmp_path, site, grid.prefix) as daemon:
        daemon.command("submit", "--", "true", check=True)
        [block] = eventually(grid.blocks)
        analysis = grid.condor("condor_q", "-allusers", "-better-analyze", block)
        assert any("No machines matched" in line for line in analysis)
    eventually(lambda: not grid.blocks())


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ("PROVIDER=condor WORKER=/no/such {ssh}", "/no/such"),
        ("PROVIDER=gram GATEKEEPER=localhost/jobmanager-fork WORKER=/no/such", "/no/such"),
        ("PROVIDER=gram GATEKEEPER=localhost/jobmanager-none", "service"),
        ('PROVIDER=condor PREFIX="ssh -oBatchMode=yes -F/dev/null localhost"', "Host key"),
    ],
)
def test_a_site_that_fails_says_why(grid, tmp_path, site, cause):
    with PoolDaemon(tmp_path, f"SITECFG[far] {site.format(ssh=grid.ssh)}", grid.prefix) as daemon:
        daemon.command("submit", "--", "true", check=True)
        assert cause in eventually(lambda: daemon.sites()["far"]["last_problem"], timeout=120)
