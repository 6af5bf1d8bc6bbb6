"""A real Torque cluster, in namespaces of its own with only loopback.

TORQUE_PREFIX names the installation. The users alice, bob, carol, dave and erin exist only
inside the cluster, and nothing of it outlasts `private_cluster`.
"""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree as ET

import pytest

from tests.support.daemon import DaemonProcess, eventually, wait_for_state

NODES = "node01 np=4 fast\nnode02 np=4 fast\nnode03 np=4 bigmem\nnode04 np=4 gpus=2"


class Cluster:
    """It has the queue `batch`. A program reaches it by running behind `prefix`."""

    def __init__(self, first_pid, path):
        self.prefix = ["nsenter", "-t", str(first_pid), "-n", "-u", "-m", "-p", "--wd=/tmp"]
        self.prefix += ["env", f"PATH={path}"]

    def run(self, line, *, user=None, check=True, stdin=None):
        argv = [*self.prefix, *(["as", user] if user else []), *shlex.split(line)]
        done = subprocess.run(argv, capture_output=True, input=stdin, errors="replace", timeout=120)
        assert not (check and done.returncode), f"{line}: {done.stderr}"
        return done

    def qmgr(self, *directives):
        self.run("qmgr", stdin="\n".join(directives) + "\n")

    def qsub(self, options="", *, user="alice", script="sleep 600"):
        """Submit a job and return its id."""
        return self.run(f"qsub {options}", user=user, stdin=script).stdout.strip()

    def field(self, job, name):
        listing = self.run(f"qstat -x -t {job}").stdout
        return ET.fromstring(listing).findtext(f"Job/{name}", "")

    def states(self):
        rows = (line.split() for line in self.run("qstat -t").stdout.splitlines()[2:])
        return {row[0]: row[4] for row in rows}

    def wait_for(self, state, *jobs):
        wait_for_state(self.states, state, jobs)

    def stop_server(self):
        self.run("qterm -t quick")
        eventually(
            lambda: not self.run("pgrep -x -r RSD pbs_server", check=False).stdout, "its end"
        )

    def start_server(self):
        self.run("sh -c 'pbs_server >/dev/null 2>&1'")
        eventually(lambda: self.run("qstat -B", check=False).returncode == 0, "pbs_server")


class DaemonInside(DaemonProcess):
    """wikibridge on the server's host, where it finds the commands and hears the server call."""

    def __init__(self, cluster, home, config, private=""):
        super().__init__(home, config, private, prefix=cluster.prefix)

    def stop(self, number=signal.SIGTERM):
        # nsenter passes no signal on to its child.
        if self.process.poll() is None:
            for child in _children(self.process):
                os.kill(child, number)
        return self.process.wait(60)


def _children(process):
    listing = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return [int(pid) for pid in listing.split()]


@contextlib.contextmanager
def private_cluster(nodes=NODES):
    """Start a cluster that has no scheduler, or skip the test if that cannot be done."""
    if "TORQUE_PREFIX" not in os.environ:
        pytest.skip("needs Torque: set TORQUE_PREFIX to an installation")
    if os.geteuid() != 0:
        pytest.skip("needs root, to start a private Torque cluster")
    script = Path(__file__).resolve().with_name("torque-up.sh")
    with subprocess.Popen(
        ["bash", script, "bash", "-c", 'echo "$PATH"; read -r || :'],
        env=os.environ | {"TORQUE_NODES": nodes},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as host:
        path = host.stdout.readline().strip()
        assert path, "Torque did not start"
        yield Cluster(_children(host)[0], path)
