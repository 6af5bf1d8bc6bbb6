"""A stand-in for Slurm's commands that serves a recording of 22.05, in any release's shape.

The later shapes are derived from the recording by the rules of Slurm's data_parser plugins.
No real 23.02 or later printed them.
"""

import json
import time
from pathlib import Path

import trio

from wikibridge.adapters.process import Finished
from wikibridge.adapters.slurm import SlurmAdapter
from wikibridge.adapters.slurm.client import Client

RECORDING = Path(__file__).parents[1] / "data/slurm/22.05"
SHAPES = ("22.05", "23.02", "23.11", "24.05")
"""The releases in which a field that is read changed its shape. 26.05 is still as 24.05."""

_NUMBERS = (
    *("array_job_id", "array_task_id", "array_max_tasks", "contiguous", "cpus", "cpus_per_task"),
    *("het_job_id", "het_job_offset", "max_nodes", "memory_per_cpu", "memory_per_node"),
    *("minimum_cpus_per_node", "minimum_tmp_disk_per_node", "node_count", "priority", "tasks"),
    *("tasks_per_core", "tasks_per_node", "threads_per_core", "time_limit"),
)
_TIMES = (
    *("deadline", "eligible_time", "end_time", "pre_sus_time", "start_time", "submit_time"),
    "suspend_time",
)


def _boxed(value, infinite=False):
    return {"set": value is not None, "infinite": infinite, "number": int(value or 0)}


def reshape_job(old, shape):
    if shape == "22.05":
        return old
    job = old | {key: _boxed(old[key]) for key in _NUMBERS}
    job["time_limit"] = _boxed(old["time_limit"], infinite=old["time_limit"] is None)
    job["cpus_per_task"] = _boxed(max((old["cpus"] or 1) // (old["tasks"] or 1), 1))
    if old["memory_per_cpu"] is None:
        job["memory_per_node"] = _boxed(old["memory_per_node"] or 0)
    job["shared"] = [old["shared"]] if old["shared"] else []
    job["exit_code"] = _boxed(status := old["exit_code"])
    job["job_resources"] = old.get("job_resources", {})
    if shape >= "23.11":
        job |= {key: _boxed(old[key]) for key in _TIMES}
        job["contiguous"] = old["contiguous"]
        job["job_state"] = [old["job_state"]]
        job["tres_per_node"] = old["tres_per_node"].replace("gres:", "gres/")
        job["exit_code"] = {
            "status": ["SIGNALED" if status & 127 else "ERROR" if status else "SUCCESS"],
            "return_code": _boxed(None if status & 127 else status >> 8),
            "signal": {"id": _boxed(status & 127 or None), "name": ""},
        }
    if shape >= "24.05" and "job_resources" in old:
        parts = enumerate(old["job_resources"]["allocated_nodes"])
        job["job_resources"] = {
            "select_type": ["CPU", "MEMORY"],
            "cpus": old["cpus"],
            "threads_per_core": _boxed(None),
            "nodes": {"list": old["nodes"], "allocation": [_reshape_part(*p) for p in parts]},
        }
    return job


def _reshape_part(index, part):
    cores = [{"index": 0, "status": ["ALLOCATED"]}]
    return {
        "index": index,
        "name": part["nodename"],
        "cpus": {"count": len(part["sockets"]), "used": 0},
        "memory": {"used": 0, "allocated": part["memory_allocated"]},
        "sockets": [{"index": int(socket), "cores": cores} for socket in part["sockets"]],
    }


def reshape_node(old, shape):
    node = {key: value for key, value in old.items() if key != "state_flags"}
    return node | {
        "state": [old["state"].upper(), *old["state_flags"]],
        "features": old["features"].split(","),
        "effective_cpus": old["cpus"],
        "specialized_memory": 0,
        "cpu_load": _boxed(old["cpu_load"]) if shape == "23.02" else old["cpu_load"],
    }


def _load(name):
    return (RECORDING / name).read_text(errors="replace")


class RecordedSlurm(Client):
    """Tests edit `records` and the texts. It obeys no command, but notes each in `sent`.

    `answers` maps a program to what it gives instead: an exception, or a status and its outputs.
    """

    def __init__(self, shape="22.05"):
        super().__init__(9)
        self.shape = shape
        self.records = {job["name"]: job for job in json.loads(_load("squeue.json"))["jobs"]}
        self.machines = {node["name"]: node for node in json.loads(_load("sinfo.json"))["nodes"]}
        self.settings = _load("config.txt")
        self.counters = _load("sdiag.txt")
        self.layout = _load("site.txt")
        gate = next(line for line in self.layout.split("\n") if "ReservationName=gate" in line)
        now = int(time.time())
        current = (
            f"ReservationName=gate StartTime={now} EndTime={now + 365 * 86400} Licenses=gate:1"
        )
        self.layout = self.layout.replace(gate, current)
        self.answers = {}
        self.sent = []
        self.calls = []

    def adapter(self, uid=0, **options):
        return SlurmAdapter(self, "gate", uid, **options)

    def only(self, *names):
        self.records = {name: self.records[name] for name in names}
        return self

    def id(self, name):
        return str(self.records[name]["job_id"])

    async def run(self, argv, stdin, timeout):
        await trio.lowlevel.checkpoint()
        self.calls.append((argv, timeout))
        reading = (
            "show" in argv or stdin.startswith("show") or argv[0] not in ("scontrol", "scancel")
        )
        if not reading:
            self.sent += stdin.splitlines() or [" ".join(argv[argv[0] == "scontrol" :])]
        answer = self.answers.get(argv[0] if reading else "change")
        if isinstance(answer, Exception):
            raise answer
        return Finished(
            argv[0], *(answer or (0, self._print(argv).encode() if reading else b"", b""))
        )

    def _print(self, argv):
        if argv[0] == "squeue":
            jobs = [reshape_job(job, self.shape) for job in self.records.values()]
            return json.dumps({"errors": [], "jobs": jobs})
        if argv[0] == "sinfo":
            old = self.shape == "22.05"
            return json.dumps({"nodes": list(self.machines.values())} if old else {"sinfo": []})
        if "nodes" in argv:
            return json.dumps(
                {"nodes": [reshape_node(n, self.shape) for n in self.machines.values()]}
            )
        if argv[0] == "sdiag":
            return self.counters
        return self.settings + self.layout
