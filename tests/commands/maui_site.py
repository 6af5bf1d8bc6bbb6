"""A site on which both Maui and wikibridge run, and a recorder of what Maui's commands print there.

    python -m tests.commands.maui_site /usr/local/maui/bin

records `tests/data/maui-commands.json` anew. That needs a Maui built `--with-key=42`, and root,
for a namespace with only loopback.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import office
from tests.support.daemon import PATIENCE, ScriptedManager, eventually

RECORDING = Path(__file__).parents[1] / "data" / "maui-commands.json"
ISOLATED = (
    *("unshare", "-n", "-u", "-p", "-f", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'hostname localhost; ip link set lo up; "$@"', "-"),
)
POLICY = f"""{office.POLICY}
GROUPCFG[users] MAXJOB=20,30 MAXPROC=200 PRIORITY=5
GROUPCFG[atlas] MAXJOB=7 FSTARGET=10+ QDEF=high QLIST=high:low
ACCOUNTCFG[physics] MAXPROC=40,48 MAXNODE=6 FSTARGET=30
CLASSCFG[batch] PRIORITY=3 MAXJOB=50
QOSCFG[low] PRIORITY=-5 QFLAGS=PREEMPTEE MAXJOB=9 XFWEIGHT=2 QTWEIGHT=3
SRCFG[ops] PERIOD=INFINITY HOSTLIST=n9 RESOURCES=PROCS:2 DEPTH=1 USERLIST=ops1,ops2
SRCFG[ops] GROUPLIST=atlas CLASSLIST=debug,ops ACCOUNTLIST=physics QOSLIST=low
SRCFG[night] PERIOD=DAY DEPTH=2 STARTTIME=00:00:00 ENDTIME=23:59:59 HOSTLIST=n10 USERLIST=ops1
"""
NODES = [*office.NODES, "n9:STATE=Idle;CPROC=2;CMEMORY=4000;CCLASS=[debug:2];"]
NODES += ["n10:STATE=Idle;CPROC=2;CMEMORY=4000;CCLASS=[debug:2];"]
JOBS = [
    *(job for job in office.JOBS if job[:3] not in ("206", "211")),
    office.waiting(214, "heidi", 2, 600, 60, STATE="Hold", GNAME="atlas", ACCOUNT="physics"),
]
"""Maui lists 206 and 211, which can never run, as idle until they reach the top of the queue."""
ENDING = office.waiting(7, "bob", 10, 600, 60, ACCOUNT="physics", DMEM=100, RFEATURES="gpu")
ENDING_POLICY = "USERCFG[bob] QDEF=high\nQOSCFG[high] PRIORITY=5\n"
SETRES = "setres -n maint -u ops1 -s +2:00:00:00 -d 1:00:00 n4"
COMMANDS = f"""
    {SETRES}; showq; showq -r; showq -i; showq -b; showq -u carol
    showbf; showbf -u bob; showbf -u alice; showbf -c debug; showbf -S; showstart 201
    showres; showres -n; showres -s; showres -v; showres -n -v; showres -n -v -g
    checkjob -A 101; checkjob -A 201; checkjob -A 214; showstate
    showstats; showstats -S; showstats -n; showstats -n -S
    diagnose -r; diagnose -g; diagnose -g atlas; diagnose -u; diagnose -a; diagnose -c; diagnose -Q
    diagnose -t; diagnose -m; diagnose -j; diagnose -j 201; diagnose -f; mdiag -S; mdiag -n
"""


@contextlib.contextmanager
def real_maui(programs, home, manager, policy):
    """Yield a function that runs one of Maui's commands. Call it inside ISOLATED."""
    head = "SERVERHOST localhost\nSERVERPORT 40559\nADMIN1 root\nLOGFILE maui.log\nLOGLEVEL 3\n"
    (home / "maui.cfg").write_text(head + manager.config + policy)
    for folder in ("log", "spool", "stats"):
        (home / folder).mkdir(exist_ok=True)
    env = os.environ | {"MAUIHOMEDIR": str(home)}

    def run(line):
        name, *words = shlex.split(line)
        argv = [programs / name, *words]
        return subprocess.run(
            argv, env=env, capture_output=True, text=True, errors="replace", timeout=PATIENCE
        )

    polls = len(manager.requests)
    argv = [programs / "maui", "-d", "-C", home / "maui.cfg"]
    with subprocess.Popen(argv, env=env, cwd=home) as daemon:
        try:
            eventually(lambda: len(manager.requests) > polls + 8, "Maui's first cycles", 20)
            yield run
        finally:
            daemon.kill()


def record_ending(programs):
    """Return the workload line of ENDING, and the arguments that FEEDBACKPROGRAM gets for it."""
    with tempfile.TemporaryDirectory() as folder, ScriptedManager(NODES, [ENDING]) as manager:
        home, calls = Path(folder), Path(folder, "calls")
        (home / "feedback").write_text(f'#!/bin/sh\necho "$@" >{calls}\n')
        (home / "feedback").chmod(0o755)
        with real_maui(
            programs, home, manager, f"{ENDING_POLICY}FEEDBACKPROGRAM {home}/feedback\n"
        ):
            manager.finish("7")
            arguments = eventually(lambda: calls.exists() and calls.read_text())
        line = next((home / "stats").glob("???_*")).read_text().splitlines()[-1]
    return {"line": line, "arguments": arguments.split()}


def record(programs):
    recorded = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        ScriptedManager(NODES, JOBS) as manager,
        real_maui(programs, Path(folder), manager, POLICY) as run,
    ):
        for line in filter(None, map(str.strip, COMMANDS.replace("\n", ";").split(";"))):
            done = run(line)
            out, err = done.stdout.split("\n"), done.stderr.split("\n")
            recorded[line] = {"status": done.returncode, "out": out, "err": err}
    recorded["an ending"] = record_ending(programs)
    RECORDING.write_text(json.dumps(recorded, indent=1).replace(folder, "/var/maui") + "\n")


if __name__ == "__main__":
    if os.environ.get("ISOLATED"):
        record(Path(sys.argv[1]))
    else:
        again = [*ISOLATED, sys.executable, "-m", "tests.commands.maui_site", *sys.argv[1:]]
        sys.exit(subprocess.call(again, env=os.environ | {"ISOLATED": "1"}))
