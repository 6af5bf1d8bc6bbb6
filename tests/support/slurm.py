"""A real Slurm cluster, in namespaces of its own with only loopback.

It is of whichever release comes first on PATH. The users alice and bob exist only inside it, and
nothing of it outlasts `private_cluster`.
"""

import contextlib
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import eventually, wait_for_state
from wikibridge.adapters.slurm.checks import lua_script, prolog_script
from wikibridge.adapters.slurm.gate import Gate

USERS = {"alice": 61001, "bob": 61002, "warden": 61003}
"""The last may be made SlurmUser."""
CLIENTS = (
    "sacctmgr",
    "sbatch",
    "scancel",
    "scrontab",
    "scontrol",
    "sdiag",
    "sinfo",
    "squeue",
    "srun",
)
NEEDED = (
    *(set(CLIENTS) - {"scrontab"}),
    "slurmctld",
    "slurmd",
    "munged",
    "ip",
    "unshare",
    "nsenter",
    "setpriv",
)
_PATH = os.environ["PATH"]
DATABASE = ("slurmdbd", "mariadbd", "mariadb-install-db")
LOCK_GATE = (
    "create reservation ReservationName=gate Users=root StartTime=now Duration=infinite"
    " Licenses=gate:1 Flags=LICENSE_ONLY"
)
CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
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
MpiDefault=none
PriorityType=priority/multifactor
SchedulerParameters=batch_sched_delay=0,default_queue_depth=100000,bf_interval=-1
MaxArraySize=1000001
MaxJobCount=2000000
Licenses=gate:1,lic:2,lic2:2
"""
PLAIN = """\
GresTypes=widget
NodeName=DEFAULT CPUs={cpus} RealMemory={memory} Gres=widget:2
NodeName=n[1-2] NodeAddr=127.0.0.1,127.0.0.1 Port=[17001-17002] Features=x86
NodeName=n[3-4] NodeAddr=127.0.0.1,127.0.0.1 Port=[17003-17004] Features=x86,fast
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=n[3-4]
"""
VARIED = """\
GresTypes=gpu
NodeName=DEFAULT Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=8000
NodeName=n1 NodeAddr=127.0.0.1 Port=17001 Features=intel,ib
NodeName=n2 NodeAddr=127.0.0.1 Port=17002 Features=intel
NodeName=n3 NodeAddr=127.0.0.1 Port=17003 Features=amd,ib
NodeName=n4 NodeAddr=127.0.0.1 Port=17004 Features=amd
NodeName=g1 NodeAddr=127.0.0.1 Port=17005 Gres=gpu:a100:2
NodeName=g2 NodeAddr=127.0.0.1 Port=17006 Gres=gpu:v100:2
PartitionName=main Nodes=n[1-4] Default=YES DefaultTime=10 MaxTime=1-0
PartitionName=debug Nodes=n[3-4] DefaultTime=5 MaxTime=10
PartitionName=whole Nodes=n[1-4] DefaultTime=10 OverSubscribe=EXCLUSIVE
PartitionName=gpu Nodes=g[1-2] DefaultTime=10
"""
GPUS = "".join(
    f"NodeName={node} Name=gpu Type={kind} File=/dev/{device}\n"
    for node, kind in (("g1", "a100"), ("g2", "v100"))
    for device in ("null", "zero")
)
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.sock
AccountingStorageEnforce=associations,limits,qos
"""
DATABASE_CONF = """\
AuthInfo=socket={folder}/munge.sock
DbdHost=localhost
SlurmUser={user}
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
LogFile={folder}/log/dbd
PidFile={folder}/dbd.pid
"""
BACKFILL = ("bf_interval=-1", "bf_interval=1")
"""An edit that turns Slurm's backfill on."""


THOROUGH = pytest.mark.skipif(
    os.environ.get("WIKIBRIDGE_THOROUGH") != "1", reason="takes minutes: set WIKIBRIDGE_THOROUGH=1"
)


@functools.cache
def release():
    """The first three numbers of the release on PATH, or zeros."""
    program = shutil.which("slurmctld")
    text = program and subprocess.run([program, "-V"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", text or "0.0.0")[:3]))


def missing(database=False):
    """Say what keeps a cluster from starting here, if anything does."""
    if absent := [name for name in NEEDED if not shutil.which(name)]:
        return f"needs Slurm, munge and iproute2: {', '.join(absent)} not found"
    if database and (absent := [name for name in DATABASE if not shutil.which(name)]):
        return f"needs slurmdbd and MariaDB: {', '.join(absent)} not found"
    if os.geteuid() != 0:
        return "needs root, to start a private Slurm cluster"
    if subprocess.run(["unshare", "-n", "-u", "-m", "true"], capture_output=True).returncode:
        return "needs leave to create namespaces, to start a private Slurm cluster"
    return ""


def _unwrapped(name):
    """A program itself, even while another cluster's wrappers are on PATH."""
    return shutil.which(name, path=_PATH)


class Cluster:
    """Nodes n1 to n4 in the partition `main`; n3 and n4 are `fast`, and in `other` too.

    A varied cluster is as in VARIED instead.
    A program reaches it by running behind `prefix`, or from outside with `path` as its PATH.
    """

    def __init__(self, folder, host, varied):
        self.folder = folder
        self.work = folder / "work"
        self.conf = folder / "slurm.conf"
        self.nodes = ["n1", "n2", "n3", "n4", *["g1", "g2"] * varied]
        self._host = host
        enter = [shutil.which("nsenter"), "-t", str(host.pid), "-n", "-u", "-m", "-r"]
        self.prefix = [
            *enter,
            shutil.which("env"),
            f"--chdir={self.work}",
            f"SLURM_CONF={self.conf}",
        ]
        self.path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self._programs = {name: path for name in CLIENTS if (path := _unwrapped(name))}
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

    def program(self, name):
        return self._programs[name]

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

    def restart_controller(self, *edits):
        """Restart it with these pairs of a text in slurm.conf and its replacement."""
        self.stop_controller()
        self.conf.write_text(_edited(self.conf.read_text(), edits))
        self.start_controller()

    def sacctmgr(self, line):
        return self.run("sacctmgr", "-i", *line.split())

    def boot(self, gate, database):
        self._shell(
            "munged -f --key-file=$PWD/munge.key --socket=$PWD/munge.sock"
            " --pid-file=$PWD/munge.pid --log-file=$PWD/log/munge --seed-file=$PWD/munge.seed"
        )
        self._shell(f"export SLURM_CONF={shlex.quote(str(self.conf))}")
        if database:
            self._boot_database()
        self.start_controller("-c")
        if gate:
            self.scontrol(LOCK_GATE)
        self._shell(f"for n in {' '.join(self.nodes)}; do mkdir spool/$n; slurmd -N $n; done")
        self.wait_for_nodes()

    def _boot_database(self):
        """alice and bob are in the account `proj`."""
        options = "--no-defaults --user=root --datadir=$PWD/db --innodb-flush-log-at-trx-commit=0"
        # Temporary tables are named by process id, which is the same in every cluster's namespace.
        options += " --tmpdir=$PWD/spool"
        self._shell(f"mariadb-install-db {options} --skip-test-db")
        self._shell(
            f"(mariadbd {options} --socket=$PWD/db.sock --pid-file=$PWD/db.pid"
            " --bind-address=127.0.0.1 --skip-grant-tables &)"
        )
        eventually((self.folder / "db.sock").exists, "MariaDB")
        self._shell("slurmdbd")
        eventually(
            lambda: not self.run("sacctmgr", "show", "qos", check=False).returncode, "slurmdbd"
        )
        self.run("sacctmgr", "-i", "add", "cluster", "test", check=False)
        self.sacctmgr("add account proj")
        self.sacctmgr("add user alice,bob account=proj")

    def wait_for_nodes(self):
        def idle():
            return set(
                self.run("sinfo", "-h", "-N", "-t", "idle", "-o", "%N %t").stdout.splitlines()
            )

        eventually(lambda: idle() >= {f"{node} idle" for node in self.nodes}, "idle nodes")

    def _shell(self, line):
        print(line, file=self._host.stdin, flush=True)
        status = self._host.stdout.readline().strip()
        assert status == "0", f"{line}: {(self.folder / 'log/shell').read_text()}"


@contextlib.contextmanager
def private_cluster(*, gate=True, database=None, varied=False, **layout):
    """Start a cluster, which schedules by itself unless it has the gate. See `_lay_out`.

    23.11 gets a database unless told otherwise, since it is faulty without one.
    Skips the test where that cannot be done, or fails it if WIKIBRIDGE_REQUIRE_PEERS=1.
    """
    database = release()[:2] == (23, 11) if database is None else database
    if database and os.environ.get("WIKIBRIDGE_NO_SLURMDBD") == "1":
        pytest.skip("WIKIBRIDGE_NO_SLURMDBD is set")
    if problem := missing(database):
        (pytest.fail if os.environ.get("WIKIBRIDGE_REQUIRE_PEERS") == "1" else pytest.skip)(problem)
    # Not under tmp_path: the cluster's users must be able to enter it.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        _lay_out(folder, gate, database, varied, **layout)
        script = Path(__file__).resolve().with_name("slurm-up.sh")
        with subprocess.Popen(
            ["unshare", "-n", "-u", "-m", "bash", script, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PATH": _PATH},
        ) as host:
            cluster = Cluster(folder, host, varied)
            cluster.boot(gate, database)
            yield cluster


def _lay_out(
    folder,
    gate,
    database,
    varied,
    *,
    cpus=4,
    memory=4000,
    edits=(),
    lines="",
    files=(),
    partitions=(),
    prolog=False,
    user="root",
):
    """`edits` are pairs of a text in slurm.conf and its replacement, and `lines` are added to it.

    `files` go beside it, by name. `partitions` are those behind the gate, and `user` is SlurmUser.
    """
    folder.chmod(0o755)
    for name in ("bin", "log", "spool", "state", "work"):
        (folder / name).mkdir()
    (folder / "work").chmod(0o1777)
    users = [f"{name}:x:{uid}:{uid}::{folder}/work:/bin/sh\n" for name, uid in USERS.items()]
    groups = [f"{name}:x:{uid}:\n" for name, uid in USERS.items()]
    conf = CONF + (VARIED if varied else PLAIN) + ACCOUNTING * database + lines
    conf += "JobSubmitPlugins=lua\n" * gate + "PrologSlurmctld={folder}/prolog\n" * prolog
    edits = [*edits, *[("CR_CPU_Memory", "CR_Core_Memory")] * varied]
    texts = {
        "munge.key": os.urandom(64).hex(),
        "passwd": "".join(users) + Path("/etc/passwd").read_text(),
        "group": "".join(groups) + Path("/etc/group").read_text(),
        "slurm.conf": _edited(
            conf.format(folder=folder, cpus=cpus, memory=memory, user=user), edits
        ),
        "slurmdbd.conf": DATABASE_CONF.format(folder=folder, user=user),
        "gres.conf": GPUS if varied else "Name=widget Count=2 Flags=CountOnly\n",
        "job_submit.lua": lua_script(Gate("gate", partitions)),
        "prolog": prolog_script(Gate("gate"), f"{folder}/slurm.conf"),
    }
    if release() >= (23,):
        texts["cgroup.conf"] = f"CgroupPlugin={'disabled' if release() >= (24,) else 'cgroup/v1'}\n"
    for name, text in (texts | dict(files)).items():
        (folder / name).write_text(text)
    for name, mode in (("munge.key", 0o600), ("slurmdbd.conf", 0o600), ("prolog", 0o755)):
        (folder / name).chmod(mode)
    for name in ("log", "state", "slurmdbd.conf"):
        os.chown(folder / name, USERS.get(user, 0), USERS.get(user, 0))


def _edited(text, edits):
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    return text
