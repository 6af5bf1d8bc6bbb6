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
from tests.support.real_cluster import ENDED, RUNNING, WAITING, Site

NODES = "node01 np=4 fast\nnode02 np=4 fast\nnode03 np=4 bigmem\nnode04 np=4 gpus=2"


class Cluster:
    """It has the queue `batch`. A program reaches it by running behind `prefix`."""

    def __init__(self, first_pid, path):
        self.prefix = ["nsenter", "-t", str(first_pid), "-n", "-u", "-m", "-p", "--wd=/tmp"]
        self.prefix += ["env", "-u", "PBS_HOME", "-u", "PBS_EXEC", f"PATH={path}"]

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


class RealPbs(Site):
    """On Torque, unless a subclass says otherwise."""

    config = (Path(__file__).parent.parent / "data/pbs/maui.cfg").read_text()
    whole_nodes = "nodes={}:ppn=4"
    array_option = "-t"
    start_count = "start_count"

    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home
        self.stop_server, self.start_server = cluster.stop_server, cluster.start_server

    def daemon(self, lines=""):
        daemon = DaemonInside(self.cluster, self.home, self.config + lines)
        daemon.output = self.home / "log/maui.log"
        daemon.output.parent.mkdir()
        return daemon

    def submit(self, *, nodes=1, minutes=60, user="alice", held=False, after=None, script=None):
        options = f"-l {self.whole_nodes.format(nodes)},walltime={minutes}:00" + " -h" * held
        options += f" -W depend=afterok:{after}" if after else ""
        return self.cluster.qsub(options, user=user, script=script or "sleep 600")

    def submit_array(self, size, at_once):
        parent = self.cluster.qsub(f"{self.array_option} 1-{size}%{at_once} -l walltime=600")
        return [parent.replace("[]", f"[{index + 1}]") for index in range(size)]

    def states(self):
        meaning = {"R": RUNNING, "E": RUNNING, "C": ENDED, "X": ENDED}
        return {job: meaning.get(state, WAITING) for job, state in self.cluster.states().items()}

    def nodes_of(self, job):
        return {part.partition("/")[0] for part in self.cluster.field(job, "exec_host").split("+")}

    def starts_of(self, job):
        return int(self.cluster.field(job, self.start_count))

    def release(self, job):
        self.cluster.run(f"qrls {job}", user="alice")

    def cancel(self, job):
        self.cluster.run(f"qdel {job}")

    def requeue(self, job):
        self.cluster.run(f"qrerun {job}")


def _children(process):
    listing = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return [int(pid) for pid in listing.split()]


@contextlib.contextmanager
def hosted(product, script, settings):
    """Run a script that starts a cluster, and yield its first process and its PATH."""
    prefix = f"{product.upper()}_PREFIX"
    if prefix not in os.environ:
        pytest.skip(f"needs {product}: set {prefix} to an installation")
    if os.geteuid() != 0:
        pytest.skip(f"needs root, to start a private {product} cluster")
    with subprocess.Popen(
        [
            "bash",
            Path(__file__).resolve().with_name(script),
            "bash",
            "-c",
            'echo "PATH=$PATH"; read -r || :',
        ],
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as host:
        path = next((line for line in host.stdout if line.startswith("PATH=")), "")
        assert path, f"{product} did not start"
        yield _children(host)[0], path.removeprefix("PATH=").strip()


@contextlib.contextmanager
def private_cluster(nodes=NODES):
    """Start a cluster that has no scheduler, or skip the test if that cannot be done."""
    with hosted("Torque", "torque-up.sh", {"TORQUE_NODES": nodes}) as (first_pid, path):
        yield Cluster(first_pid, path)
