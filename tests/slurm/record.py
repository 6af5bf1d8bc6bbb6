"""Records what a real Slurm prints. As root: python -m tests.slurm.record FOLDER"""

import re
import sys
from pathlib import Path

from tests.support.daemon import eventually
from tests.support.slurm import private_cluster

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
    "counted": "-C x86*1",
    "once": "--no-requeue",
    "reserved": "--reservation=course",
}
STARTED = {
    "wide": ("-n6", "sleep 600", "ReqNodeList=n1,n3 NumNodes=2-2"),
    "suspended": ("", "sleep 600", "ReqNodeList=n3"),
    "failed": ("", "exit 3", "ReqNodeList=n3"),
    "killed": ("", "kill -9 $$", "ReqNodeList=n3"),
}
FORGED = b'x\nJobId=999 JobState=RUNNING \xff\xfe"}]'


def record(folder):
    with private_cluster() as slurm:
        slurm.scontrol(
            "create reservation ReservationName=course Users=alice Nodes=n2"
            " StartTime=now+3600 Duration=60"
        )
        ids = {}
        for name, (options, script, start) in STARTED.items():
            ids[name] = slurm.sbatch("-J", name, "-t10", *options.split(), script=script)
            slurm.scontrol(f"update JobId={ids[name]} {start} Licenses=")
        slurm.wait_for("FAILED", ids["failed"], ids["killed"])
        slurm.scontrol(f"suspend {ids['suspended']}")
        slurm.scontrol("update NodeName=n4 State=DRAIN Reason=disk")
        for name, options in WAITING.items():
            slurm.sbatch("-J", name, *options.split())
        slurm.run("scancel", slurm.sbatch("-J", "cancelled"))
        slurm.run("sbatch", "-J", "hetero", "--wrap=true", "-n1", ":", "-n1", user="bob")
        last = slurm.sbatch("-J", FORGED, "--comment", FORGED, user="bob")
        eventually(lambda: slurm.run("squeue", "-h", "-j", last, "-o%r").stdout != "None\n")

        def save(name, *argv, stdin=None):
            env = ("SLURM_BITSTR_LEN=0", "SLURM_TIME_FORMAT=%s")
            slurm.run("sh", "-c", '"$@" >out', "-", "env", *env, *argv, stdin=stdin)
            scratch = rb"tmp(\\?/)" + slurm.folder.name.encode()
            output = re.sub(scratch, rb"srv\1slurm", (slurm.work / "out").read_bytes())
            (folder / name).write_bytes(re.sub(rb'"Linux [^"]*"', b'"Linux"', output))

        save("squeue.json", "squeue", "--json")
        save("sinfo.json", "sinfo", "--json")
        save("config.txt", "scontrol", "show", "config")
        save("sdiag.txt", "sdiag")
        lines = "show partition\nshow reservation\nshow licenses\n"
        save("site.txt", "scontrol", "--all", "--oneliner", stdin=lines)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
