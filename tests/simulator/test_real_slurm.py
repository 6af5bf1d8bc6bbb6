"""The one command, on a real Slurm with slurmdbd."""

import csv
import sys

from tests.support.daemon import eventually
from tests.support.slurm import THOROUGH, private_cluster

pytestmark = THOROUGH


def test_finished_jobs_become_a_report():
    lines = "AccountingStorageTRES=gres/gpu\n"
    with private_cluster(gate=False, database=True, varied=True, lines=lines) as slurm:
        slurm.sbatch("-N4", "-pwhole", script="sleep 4")
        slurm.sbatch("--array=1-3", "-n8", "-t5", user="bob", script="sleep 1")
        gpu_job = slurm.sbatch("-pgpu", "--gres=gpu:a100:2", "--mem=3G", script="sleep 1")
        slurm.run("scancel", slurm.sbatch("--hold"))

        def recorded():
            states = slurm.run("sacct", "-a", "-X", "-n", "-o", "State").stdout.split()
            return states.count("COMPLETED") == 5

        eventually(recorded, "five finished jobs in slurmdbd")
        command = "simulate --from slurm --since 90d --html report.html --csv jobs.csv"
        slurm.run(sys.executable, "-m", "wikibridge", *command.split())
        rows = list(csv.DictReader((slurm.work / "jobs.csv").read_text().splitlines()))
        assert "what really happened" in (slurm.work / "report.html").read_text()
    easy = {row["job"]: row for row in rows if row["policy"] == "easy"}
    assert len(easy) == 5
    assert not any(row["never_ran"] for row in rows)
    held = [easy[gpu_job][key] for key in ("gpus", "memory_mb", "class", "account")]
    assert held == ["2", "3072", "gpu", "proj"]
    assert easy[gpu_job]["nodes"].startswith("g")
