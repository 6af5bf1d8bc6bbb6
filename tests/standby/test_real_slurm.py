"""A leader and a standby on one real Slurm, with the gate."""

import signal

from tests.slurm.conftest import new_slurm  # noqa: F401
from tests.support.pair import pair, thorough


@thorough
def test_slurms_jobs_run_once_through_a_freeze_and_a_kill(server, new_slurm, tmp_path):  # noqa: F811
    slurm = new_slurm()
    script = f"echo $SLURM_JOB_ID >> {slurm.work}/runs; sleep 2"
    jobs = [slurm.sbatch("-t5", "-N1", "--exclusive", script=script) for _ in range(24)]
    held = jobs.pop()
    with pair(tmp_path, server, "RMCFG[x] TYPE=SLURM\nTAKEOVERTIME 5") as (_, first, second):
        assert first.until_up().command("sethold", held).returncode == 0
        first.process.send_signal(signal.SIGSTOP)
        second.until(second.starts, "the standby to start a job")
        first.process.send_signal(signal.SIGCONT)
        first.becomes("standby")
        second.kill()
        first.becomes("leader")
        slurm.wait_for("COMPLETED", *jobs)
        assert slurm.states()[held] == "PENDING"
        assert not first.events("a job started without the scheduler")
    assert sorted((slurm.work / "runs").read_text().split()) == sorted(jobs)
