"""A real Slurm cluster of four nodes, in namespaces of its own with only loopback.

The users alice and bob exist only inside it, and nothing of it outlasts `private_cluster`.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import wikibridge
from tests.support.daemon import eventually, wait_for_state

USERS = {"alice": 61001, "bob": 61002}
CLIENTS = ("sbatch", "scancel", "scontrol", "sdiag", "sinfo", "squeue", "srun")
NEEDED = (*CLIENTS, "slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", "setpriv")
LUA = Path(wikibridge.__file__).parent / "adapters/slurm/job_submit.lua"
LOCK_GATE = (
    "create reservation ReservationName=gate Users=root StartTime=now Duration=infinite"
    " Licenses=gate:1 Flags=LICENSE_ONLY"
)
CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/log/ctld
SlurmdLogFile={folder}/log/%n
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
MailProg=/bin/true
PriorityType=priority/multifactor
SchedulerParameters=batch_sched_delay=0,default_queue_depth=100000,bf_interval=-1
MaxArraySize=1000001
MaxJobCount=2000000
GresTypes=widget
Licenses=gate:1,lic:2
NodeName=DEFAULT CPUs={cpus} RealMemory={memory} Gres=widget:2
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] Features=x86
NodeName=n[3-4] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17003-17004] Features=x86,fast
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=n[3-4]
"""


def missing():
    """Say what keeps a cluster from starting here, if anything does."""
    if absent := [name for name in NEEDED if not shutil.which(name)]:
        return f"needs Slurm, munge and iproute2: {', '.join(absent)} not found"
    if os.geteuid() != 0:
        return "needs root, to start a private Slurm cluster"
    if subprocess.run(["unshare", "-n", "-u", "-m", "true"], capture_output=True).returncode:
        return "needs leave to create namespaces, to start a private Slurm cluster"
    return ""


class Cluster:
    """Nodes n1 to n4 in the partition `main`; n3 and n4 are `fast`, and in `other` too.

    A program reaches it by running behind `prefix`, or from outside with `path` as its PATH.
    """

    def __init__(self, folder, host):
        self.folder = folder
        self.work = folder / "work"
        self.conf = folder / "slurm.conf"
        self._host = host
        enter = [shutil.which("nsenter"), "-t", str(host.pid), "-n", "-u", "-m"]
        self.prefix = [*enter, f"--wd={self.work}", shutil.which("env"), f"SLURM_CONF={self.conf}"]
        self.path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self._programs = {name: shutil.which(name) for name in CLIENTS}
        for name, program in self._programs.items():
            wrapper = folder / "bin" / name
            wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*self.prefix, program])} "$@"\n')
            wrapper.chmod(0o755)

    def run(self, program, *arguments, user=None, check=True, stdin=None):
        become = []
        if user:
            uid = USERS[user]
            become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        argv = [*self.prefix, *become, self._programs.get(program, program), *arguments]
        done = subprocess.run(argv, capture_output=True, input=stdin, errors="replace", timeout=120)
        assert not (check and done.returncode), f"{program} {arguments}: {done.stderr}"
        return done

    def scontrol(self, line, **how):
        return self.run("scontrol", *line.split(), **how)

    def sbatch(self, *options, user="alice", script="sleep 600"):
        """Submit a job and return its id."""
        done = self.run("sbatch", "--parsable", *options, "--wrap", script, user=user)
        return done.stdout.strip()

    def show(self, job):
        """The fields of `scontrol show job`, for a job whose texts hold no spaces."""
        words = self.scontrol(f"-o show job {job}").stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def states(self):
        listing = self.run("squeue", "-h", "-r", "-t", "all", "-o", "%i %T").stdout
        return dict(line.split() for line in listing.splitlines())

    def wait_for(self, state, *jobs):
        wait_for_state(self.states, state, jobs)

    def clear(self):
        """Cancel every job, and wait until every node is idle and in service."""
        for user in ("root", *USERS):
            self.run("scancel", f"--user={user}", check=False)
        eventually(lambda: not self.run("squeue", "-h").stdout, "an empty queue")
        self.scontrol("update NodeName=n[1-4] State=RESUME", check=False)
        self.wait_for_nodes()

    def stop_controller(self):
        self._shell("p=$(cat ctld.pid); kill $p; while [ -e /proc/$p ]; do sleep 0.05; done")

    def start_controller(self, options=""):
        self._shell(f"slurmctld {options}")
        eventually(lambda: self.scontrol("ping", check=False).returncode == 0, "slurmctld")

    def boot(self, gate):
        self._shell(
            "munged -f --key-file=$PWD/munge.key --socket=$PWD/munge.sock"
            " --pid-file=$PWD/munge.pid --log-file=$PWD/log/munge --seed-file=$PWD/munge.seed"
        )
        self._shell(f"export SLURM_CONF={shlex.quote(str(self.conf))}")
        self.start_controller("-c")
        if gate:
            self.scontrol(LOCK_GATE)
        self._shell("for n in n1 n2 n3 n4; do mkdir spool/$n; slurmd -N $n; done")
        self.wait_for_nodes()

    def wait_for_nodes(self):
        idle = ("sinfo", "-h", "-p", "main", "-o", "%D %t")
        eventually(lambda: self.run(*idle).stdout.split() == ["4", "idle"], "four idle nodes")

    def _shell(self, line):
        print(line, file=self._host.stdin, flush=True)
        status = self._host.stdout.readline().strip()
        assert status == "0", f"{line}: {(self.folder / 'log/shell').read_text()}"


@contextlib.contextmanager
def private_cluster(*, gate=True, cpus=4, memory=4000, edits=()):
    """Start a cluster, which schedules by itself unless it has the gate.

    `edits` are pairs of a text in slurm.conf and its replacement.
    Skips the test where that cannot be done, or fails it if WIKIBRIDGE_REQUIRE_PEERS=1.
    """
    if problem := missing():
        (pytest.fail if os.environ.get("WIKIBRIDGE_REQUIRE_PEERS") == "1" else pytest.skip)(problem)
    # Not under tmp_path: the cluster's users must be able to enter it.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        _lay_out(folder, gate, cpus, memory, edits)
        script = Path(__file__).resolve().with_name("slurm-up.sh")
        with subprocess.Popen(
            ["unshare", "-n", "-u", "-m", "bash", script, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as host:
            cluster = Cluster(folder, host)
            cluster.boot(gate)
            yield cluster


def _lay_out(folder, gate, cpus, memory, edits):
    folder.chmod(0o755)
    for name in ("bin", "log", "spool", "state", "work"):
        (folder / name).mkdir()
    (folder / "work").chmod(0o1777)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    users = [f"{name}:x:{uid}:{uid}::{folder}/work:/bin/sh\n" for name, uid in USERS.items()]
    groups = [f"{name}:x:{uid}:\n" for name, uid in USERS.items()]
    (folder / "passwd").write_text("".join(users) + Path("/etc/passwd").read_text())
    (folder / "group").write_text("".join(groups) + Path("/etc/group").read_text())
    conf = CONF.format(folder=folder, cpus=cpus, memory=memory)
    for old, new in edits:
        conf = conf.replace(old, new)
    (folder / "slurm.conf").write_text(conf + ("JobSubmitPlugins=lua\n" if gate else ""))
    (folder / "gres.conf").write_text("Name=widget Count=2 Flags=CountOnly\n")
    shutil.copy(LUA, folder)
