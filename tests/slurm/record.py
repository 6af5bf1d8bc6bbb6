"""Records what the Slurm on PATH prints. As root: python -m tests.slurm.record tests/data/slurm"""

import json
import re
import sys
from pathlib import Path

from tests.support.daemon import eventually
from tests.support.slurm import private_cluster, release
from wikibridge.adapters.slurm.records import COLUMNS

WAITING = {
    "plain": "",
    "tasks": "-n6 -t10",
    "cpus": "-n2 -c2",
    "range": "-N1-3 -n6 -c2 --mem=500",
    "nodes": "-N2",
    "one-node": "-N1 -n3",
    "bare-range": "-N2-3 -c2",
    "per-node": "-N2 --ntasks-per-node=3 --mem-per-cpu=200",
    "mincpus": "--mincpus=3",
    "overcommit": "-N1 -n8 -O",
    "all-memory": "--mem=0",
    "exclusive": "--exclusive",
    "exclusive-user": "--exclusive=user",
    "hosts": "-w n[1-2] -x n4",
    "more-hosts": "-w n1 -n6",
    "features": "-C x86&fast",
    "either": "-C [x86|fast] -N2",
    "gres": "--gres=widget:2 -N2",
    "partitions": "-p other,main",
    "licence": "-L lic:2",
    "held": "-H",
    "later": "--begin=now+1000 --deadline=now+9000 -t5",
    "dependent": "-d afterok:1",
    "array": "-a 1-9:2%2",
    "contiguous": "--contiguous -N2",
    "counted": "-C [x86*1&fast*1] -N2",
    "once": "--no-requeue --nice=50",
    "reserved": "--reservation=course",
}
STARTED = {
    "wide": ("-n6 -N2 -w n1,n3", "sleep 600"),
    "suspended": ("-w n3 --gres=widget:1", "sleep 600"),
    "failed": ("-w n3", "exit 3"),
    "killed": ("-w n3", "kill -9 $$"),
}
FORGED = b'x\nJobId=999 JobState=RUNNING \xff\xfe"}]'
_SEPARATOR = "~@~"


def _submit(slurm):
    slurm.scontrol(
        "create reservation ReservationName=course Users=alice Nodes=n2"
        " StartTime=now+3600 Duration=60"
    )
    for name, (options, script) in STARTED.items():
        job = slurm.sbatch("-J", name, "-t10", *options.split(), script=script)
        slurm.scontrol(f"update JobId={job} Licenses=")
        slurm.wait_for("RUNNING" if "sleep" in script else "FAILED", job)
        if name == "suspended":
            slurm.scontrol(f"suspend {job}")
    slurm.scontrol("update NodeName=n4 State=DRAIN Reason=disk")
    for name, options in WAITING.items():
        slurm.sbatch("-J", name, *options.split())
    slurm.run("scancel", slurm.sbatch("-J", "cancelled"))
    slurm.sbatch("-J", FORGED, "--comment", FORGED, user="bob")
    slurm.run("sbatch", "-J", "hetero", "--wrap=true", "-n1", ":", "-J", "part", "-n1", user="bob")
    eventually(lambda: slurm.run("squeue", "-h", "-n", "reserved", "-o%r").stdout != "None\n")


def record(folder):
    with private_cluster() as slurm:
        _submit(slurm)

        def output(*argv, stdin=None):
            env = ("SLURM_BITSTR_LEN=0", "SLURM_TIME_FORMAT=%s", "TZ=UTC0")
            text = slurm.run("env", *env, *argv, stdin=stdin).stdout
            text = text.replace(str(slurm.folder), "/srv/slurm")
            return re.sub(
                r"OS=Linux .*?  ", "OS=Linux  ", re.sub(r"/\S*/slurm-[\d.]+", "/usr", text)
            )

        def show(subject):
            return output(
                "scontrol", "--all", "--details", "--oneliner", *f"show {subject}".split()
            )

        layout = ",".join(f"{column}:0{_SEPARATOR}" for column in COLUMNS) + "$"
        listing = output("squeue", "-h", "--states=all", "--sort=i", "--noconvert", "-O", layout)
        rows = [row.split(_SEPARATOR) for row in listing.split(f"{_SEPARATOR}$\n")[:-1]]
        jobs = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
        for job in jobs:
            shown = show(f"job {job['JobID']}")
            # The number of a heterogeneous job's leader names all its components.
            job["details"] = re.split(r"(?m)^(?=JobId=\d+ HetJobId)", shown)[
                int("HetJobId" in shown)
            ]
        folder = folder / "{}.{:02}".format(*release())
        folder.mkdir(exist_ok=True)
        (folder / "jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
        for subject in ("config", "partition", "reservation", "licenses", "nodes"):
            (folder / f"{subject}.txt").write_text(show(subject))
        (folder / "sdiag.txt").write_text(output("sdiag"))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
