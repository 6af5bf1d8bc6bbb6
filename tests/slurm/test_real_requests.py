"""A request that Slurm alone runs, runs under wikibridge with the same tasks and GPUs."""

from pathlib import Path

from tests.support.daemon import DaemonProcess, eventually
from tests.support.slurm import BACKFILL, LOCK_GATE, THOROUGH

pytestmark = THOROUGH
REQUESTS = (Path(__file__).parents[1] / "data/slurm/requests.txt").read_text().splitlines()
SCRIPT = r"""#!/bin/sh
gpus=$(scontrol -d show job $SLURM_JOB_ID | grep -o " GRES=gpu[^ ]*:[0-9]*(" |
    awk -F: '{n += $NF} END {print n + 0}')
echo "tasks=${SLURM_NTASKS:-} gpus=$gpus" >"$1"
"""


def run_all(slurm, name):
    """Map each request that Slurm accepts to what its job saw, or to None if it did not run."""
    accepted = {}
    for number, request in enumerate(REQUESTS):
        output = slurm.work / f"{name}.{number}"
        argv = ["-o/dev/null", *request.split(), "job.sh", output]
        if not slurm.run("sbatch", *argv, user="alice", check=False).returncode:
            accepted[request] = output
    try:
        eventually(lambda: not slurm.run("squeue", "-h").stdout, timeout=150)
    except AssertionError:
        print(slurm.run("squeue", "-O", "JobID,State,Reason,admin_comment:300").stdout)
        slurm.clear()
    return {key: path.read_text() if path.exists() else None for key, path in accepted.items()}


def test_each_request_gets_what_slurm_alone_gives(new_slurm, tmp_path):
    slurm = new_slurm(gate=False, varied=True, edits=[BACKFILL])
    (slurm.work / "job.sh").write_text(SCRIPT.replace("scontrol", slurm.program("scontrol")))
    alone = {request: got for request, got in run_all(slurm, "alone").items() if got}
    print("Slurm alone does not run:", *(each for each in REQUESTS if each not in alone), sep="\n")
    assert alone["-p gpu --gpus=3"].endswith("gpus=3\n")
    assert len(alone) >= len(REQUESTS) - 6

    slurm.restart_controller(("MpiDefault", "JobSubmitPlugins=lua\nMpiDefault"))
    slurm.scontrol(LOCK_GATE)
    with DaemonProcess(tmp_path, "RMCFG[x] TYPE=SLURM\n") as daemon:
        gated = run_all(slurm, "gated")
        print(*daemon.events("undoing a start"), sep="\n")
        assert not daemon.events("a job started without the scheduler")
    assert {request: gated.get(request) for request in alone} == alone
