"""Real Maui and real Slurm 16.05, each in a namespace that has only loopback.

    WIKIBRIDGE_MAUI=/path/to/maui WIKIBRIDGE_SLURM16=/its/prefix pytest tests/wiki

Each test runs one of the scenarios below in the namespace, by running this file there.
"""

import getpass
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE, WIKIBRIDGE, DaemonProcess, eventually

HERE = Path(__file__).resolve()
ISOLATED = ("unshare", "-n", "-u", "-p", "-f", "--kill-child", "--mount-proc")
LOOPBACK = ("sh", "-c", 'hostname localhost; ip link set lo up; exec "$@"', "-")
PRIVATE = "CLIENTCFG[RM:base] CSKEY=42\n"
MANAGER = "RMCFG[base] TYPE=WIKI HOST=127.0.0.1 PORT=7321 AUTHTYPE=CHECKSUM"
FALSE_RECORD = 'x";UNAME=bob;GNAME=chem;#999:STATE=Idle;TASKS=16;COMMENT="y'


def installation(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to run this against the real program")
    if os.geteuid() != 0:
        pytest.skip("needs root, to make a namespace")
    return os.environ[variable]


def play(scenario, folder, *prefix, **variables):
    env = os.environ | variables | {"PYTHONPATH": str(HERE.parents[2])}
    argv = [*ISOLATED, *prefix, sys.executable, HERE, scenario.__name__]
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr


def test_maui_runs_jobs_on_the_local_adapter(tmp_path):
    installation("WIKIBRIDGE_MAUI")
    play(maui_schedules_this_machine, tmp_path, *LOOPBACK)


@pytest.mark.parametrize(
    ("plugin", "select", "host_format"),
    [
        ("wiki", "cons_res", "0"),
        ("wiki", "linear", "0"),
        ("wiki2", "cons_res", "0"),
        ("wiki2", "linear", "2"),
    ],
)
def test_the_lives_of_jobs_on_slurm(tmp_path, plugin, select, host_format):
    prefix = installation("WIKIBRIDGE_SLURM16")
    up = "bash", HERE.with_name("slurm16-up.sh"), prefix, plugin, tmp_path
    play(jobs_live_on_slurm, tmp_path, *up, SELECT=select, HOSTFORMAT=host_format, PLUGIN=plugin)


@pytest.mark.parametrize("plugin", ["wiki", "wiki2"])
def test_a_users_hold_on_slurm(tmp_path, plugin):
    up = "bash", HERE.with_name("slurm16-up.sh"), installation("WIKIBRIDGE_SLURM16"), plugin
    play(a_hold_holds, tmp_path, *up, tmp_path)


def run(*argv):
    return subprocess.check_output(argv, text=True, timeout=PATIENCE).strip()


def maui_schedules_this_machine():
    home = Path.cwd()
    config = home / "maui.cfg"
    config.write_text(
        f"SERVERHOST localhost\nSERVERPORT 40559\nADMIN1 {getpass.getuser()}\n{MANAGER}\n"
        "RMPOLLINTERVAL 00:00:01\nLOGFILE maui.log\nLOGLEVEL 3\n"
    )
    (home / "maui-private.cfg").touch(0o600)
    (home / "maui-private.cfg").write_text(PRIVATE)
    for folder in ("log", "spool", "stats"):
        (home / folder).mkdir()
    # Both end with the namespace.
    agent = subprocess.Popen([*WIKIBRIDGE, "agent", "LOCAL", "PROCS=2", "--config", config])
    eventually(lambda: any(home.glob("*.sock")), "the agent")
    env = os.environ | {"MAUIHOMEDIR": str(home), "MAUIDEBUG": "0"}
    subprocess.Popen([os.environ["WIKIBRIDGE_MAUI"]], env=env)
    options = "--config", config, "--wait", "--count", "3", "--memory", "10", "--time", "60"
    run(*WIKIBRIDGE, "submit", *options, "--", "sh", "-c", "sleep 2; echo ran")
    assert [path.read_text() for path in home.glob("wikibridge-*.out")] == ["ran\n"] * 3
    agent.terminate()
    assert agent.wait(PATIENCE) == 0


def sbatch(script, *options):
    return run("sbatch", "--parsable", "-t", "5", *options, "--wrap", script)


def squeue(job, field="%T"):
    return run("squeue", "-h", "-t", "all", "-j", job, "-o", field)


def reaches(state, *jobs):
    eventually(lambda: all(squeue(job) == state for job in jobs), f"{jobs} to be {state}")


def a_hold_holds():
    held, other = sbatch("true", "-H"), sbatch("true")
    with DaemonProcess(Path.cwd(), f"{MANAGER}\nRMPOLLINTERVAL 1\n", PRIVATE) as daemon:
        reaches("COMPLETED", other)
        assert squeue(held) == "PENDING" and "held" in daemon.command("checkjob", held).stdout
        run("scontrol", "release", held)
        reaches("COMPLETED", held)


def jobs_live_on_slurm():
    home, plugin = Path.cwd(), os.environ["PLUGIN"]
    config = f"{MANAGER} EPORT=15017\nRMPOLLINTERVAL 1\n"
    suspending = "PREEMPTPOLICY SUSPEND\nQOSCFG[urgent] QFLAGS=PREEMPTOR\n"
    refused = DaemonProcess(home, config + suspending, PRIVATE).launch()
    assert refused.process.wait(PATIENCE) == 1 and "crash slurmctld" in refused.output.read_text()

    plain = sbatch("echo ran", f"--comment={FALSE_RECORD}")
    assert squeue(plain) == "PENDING"
    with DaemonProcess(home, config, PRIVATE) as daemon:
        try:
            assert_lives(daemon, plain)
        except BaseException:
            print(daemon.output.read_text(), run("squeue", "-t", "all"), sep="\n")
            raise
        assert daemon.events("dialect recognised")[-1]["dialect"] == plugin
        assert not daemon.events("bad record ignored")
        assert "999" not in {event["job"] for event in daemon.events("start")}
    assert "UP" in run("scontrol", "ping")


def assert_lives(daemon, plain):
    reaches("COMPLETED", plain)
    assert Path(f"slurm-{plain}.out").read_text() == "ran\n"

    wide = sbatch("sleep 300", "-N", "2", "-n", "8", "-C", "amd")
    named = sbatch("sleep 300", "-n", "4", "-w", "n2")
    reaches("RUNNING", wide, named)
    assert (squeue(wide, "%N"), squeue(named, "%N")) == ("n[3-4]", "n2")

    behind = sbatch("true", "-n", "4", "-C", "amd")
    dependent = sbatch("true", "-d", f"afterany:{named}", "-C", "intel")
    daemon.until(lambda: any(e["job"] == dependent for e in daemon.events("start")), "a try")
    assert daemon.stop() == 0
    daemon.start().until_up()
    assert (squeue(behind), squeue(dependent)) == ("PENDING", "PENDING")
    run("scancel", named)
    assert daemon.command("canceljob", wide).returncode == 0
    reaches("CANCELLED", wide)
    reaches("COMPLETED", behind, dependent)

    sbatch("sleep 1; touch task-$SLURM_ARRAY_TASK_ID", "--array=1-10")
    others = [sbatch("true") for _ in range(6)]
    failing = sbatch("exit 3")
    eventually(lambda: len(list(Path().glob("task-*"))) == 10, "the array")
    reaches("COMPLETED", *others)
    reaches("FAILED", failing)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
