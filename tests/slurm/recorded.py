"""A stand-in for Slurm's commands that serves what a real release printed. See record.py."""

import json
import re
from pathlib import Path

import trio

from wikibridge.adapters.process import Finished
from wikibridge.adapters.slurm import SlurmAdapter
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.gate import Gate

RECORDINGS = Path(__file__).parents[1] / "data/slurm"
RELEASES = ("22.05", "23.11", "24.11", "25.11", "26.05")
_SUBJECTS = ("config", "partition", "reservation", "licenses", "nodes")


class RecordedSlurm(Client):
    """Tests edit `records` and `texts`. It obeys no command, but notes each in `sent`.

    A record holds squeue's columns by name, and scontrol's line as `details`.
    `answers` maps a program to what it gives instead: an exception, or a status and its outputs.
    Its counters say that somebody has edited a job before each look, unless it is `calm`.
    """

    def __init__(self, release="22.05"):
        super().__init__(9)
        folder = RECORDINGS / release
        jobs = map(json.loads, (folder / "jobs.jsonl").read_text().splitlines())
        self.records = {job["Name"]: job for job in jobs}
        self.texts = {name: (folder / f"{name}.txt").read_text() for name in (*_SUBJECTS, "sdiag")}
        self.answers, self.sent, self.calls = {}, [], []
        self.calm = False
        self.counters = {"REQUEST_UPDATE_JOB": 0}

    def adapter(self, uid=0, mode="GATE", partitions=()):
        return SlurmAdapter(self, Gate("gate", partitions), uid, mode)

    def only(self, *names):
        self.records = {name: self.records[name] for name in names}
        return self

    def id(self, name):
        return self.records[name]["JobID"]

    def edit(self, subject, old, new, count=-1):
        assert old in self.texts[subject]
        self.texts[subject] = self.texts[subject].replace(old, new, count)

    def set_node(self, name, **fields):
        line = re.search(rf"NodeName={name} .*", self.texts["nodes"])[0]
        self.edit("nodes", line, _with_fields(line, fields))

    def set_details(self, name, **fields):
        self.records[name]["details"] = _with_fields(self.records[name]["details"], fields)

    def copy(self, name, number, **columns):
        """Add a job like a recorded one, and return its record."""
        old = self.records[name]
        details = old["details"].replace(f"JobId={old['JobID']} ", f"JobId={number} ")
        new = {"JobID": str(number), "ArrayJobID": str(number), "details": details}
        return self.records.setdefault(str(number), old | new | columns)

    async def run(self, argv, stdin, timeout, **env):
        await trio.lowlevel.checkpoint()
        self.calls.append((argv, timeout))
        reading = stdin.startswith("show") or argv[0] not in ("scontrol", "scancel")
        if not reading:
            lines = stdin.splitlines() or [" ".join(argv[argv[0] == "scontrol" :])]
            self.sent += lines
            self.counters["REQUEST_UPDATE_JOB"] += len(lines)
        answer = self.answers.get(argv[0] if reading else "change")
        if isinstance(answer, Exception):
            raise answer
        printed = self._print(argv, stdin, env) if reading and not answer else ""
        return Finished(argv[0], *(answer or (0, printed.encode(), b"")))

    def _print(self, argv, stdin, env):
        if argv[0] == "sdiag":
            self.counters["REQUEST_UPDATE_JOB"] += not self.calm
            lines = (f"\t{name} ( 1) count:{count}\n" for name, count in self.counters.items())
            return "".join(lines) + self.texts["sdiag"]
        if argv[0] == "squeue":
            return self._squeue(argv, env.get("SQUEUE_FORMAT2"))
        if argv[0] == "sacctmgr":
            return self.texts.get("qos", "")
        details = {job["JobID"]: job["details"] for job in self.records.values()}
        shown = []
        for _, subject, *job in map(str.split, stdin.splitlines()):
            if subject != "job":
                shown.append(self.texts.get(subject, ""))
            else:
                shown += [details.get(job[0], "")] if job else details.values()
        return "".join(shown)

    def _squeue(self, argv, layout):
        named = [word.removeprefix("--jobs=").split(",") for word in argv if "--jobs=" in word]
        jobs = [job for job in self.records.values() if not named or job["JobID"] in named[0]]
        if not layout:
            lists = (re.search(r"ExcNodeList=(\S*)", job["details"])[1] for job in jobs)
            rows = zip(jobs, lists, strict=True)
            return "".join(f"{job['JobID']} {nodes.replace('(null)', '')}\n" for job, nodes in rows)
        columns = [item.partition(":")[0] for item in layout.split(",")]
        rows = [["JOBID"], *([job[column] for column in columns] for job in jobs)]
        return "".join(self.separator.join([*row, "$\n"]) for row in rows)


def _with_fields(line, fields):
    for name, value in fields.items():
        line, found = re.subn(rf"(?<= ){name}=\S*", f"{name}={value}", line, count=1)
        assert found, name
    return line
