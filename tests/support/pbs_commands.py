"""What the stand-in qrun, qdel, qrerun, qsig and qalter do to the recorded Torque listings.

The refusals, and the checks that are missing, are those seen on Torque 6.1.3.
"""

import fcntl
import os
import sys
import time
from contextlib import contextmanager
from xml.etree import ElementTree as ET


class Refusal(Exception):
    pass


def put(record, **values):
    for tag, value in values.items():
        if (old := record.find(tag)) is not None:
            record.remove(old)
        if value is not None:
            ET.SubElement(record, tag).text = str(value)


class Listings:
    def __init__(self, jobs, nodes):
        self.jobs = jobs
        self.nodes = {node.findtext("name"): node for node in nodes}

    def job(self, job_id, states):
        for job in self.jobs:
            if job.findtext("Job_Id") == job_id:
                if job.findtext("job_state") not in states:
                    raise Refusal(f"Request invalid for state of job {job_id}")
                return job
        raise Refusal(f"Unknown Job Id Error MSG=cannot locate job {job_id}")

    def slots(self, name):
        """The processors in use on a node, each with its job."""
        for job in self.jobs.iterfind("Job[job_state='R']"):
            for part in job.findtext("exec_host").split("+"):
                host, _, spans = part.partition("/")
                for span in spans.split(",") if host == name else ():
                    first, _, last = span.partition("-")
                    for slot in range(int(first), int(last or first) + 1):
                        yield slot, job.findtext("Job_Id")

    def qrun(self, *arguments):
        hosts, job_id = arguments[-2:]
        job = self.job(job_id, "QH")
        parts = []
        for name, *items in (part.split(":") for part in hosts.split("+")):
            if name not in self.nodes:
                raise Refusal(f"Unknown node in hostlist '{hosts:.16}...' for job {job_id}")
            node = self.nodes[name]
            ppn = int(dict(item.split("=") for item in items).get("ppn", 1))
            free = sorted(set(range(int(node.findtext("np")))) - dict(self.slots(name)).keys())
            if node.findtext("state") != "free" or len(free) < ppn:
                raise Refusal(f"Resource temporarily unavailable {job_id}")
            parts.append(f"{name}/{','.join(map(str, free[:ppn]))}")
        count = int(job.findtext("start_count", "0")) + 1
        now = int(time.time())
        put(job, exec_host="+".join(parts), start_time=now, mtime=now, start_count=count)
        self.move(job, "R")

    def qdel(self, job_id):
        self.end(self.job(job_id, "QHWRS"), 271)

    def end(self, job, status):
        if job.findtext("job_state") in "RS":
            put(job, exit_status=status, comp_time=int(time.time()))
        put(job, mtime=int(time.time()))
        self.move(job, "C")

    def qrerun(self, job_id):
        job = self.job(job_id, "QRS")
        if job.findtext("Rerunable") == "False":
            raise Refusal(f"job is not rerunnable MSG=job {job_id} not rerunnable {job_id}")
        if job.findtext("job_state") == "R":
            self.move(job, "Q")
            put(job, exec_host=None, exit_status=0)

    def qsig(self, _, signal, job_id):
        before, after = "RS" if signal == "suspend" else "SR"
        self.move(self.job(job_id, before), after)

    def qalter(self, _, setting, *job_ids):
        value = setting.removeprefix("comment=")
        if value.startswith('"'):
            value = value[1:].replace('"', " ", 1)
        elif "=" in value:
            raise Refusal("illegal -W value")
        for job_id in job_ids:
            put(self.job(job_id, "QHWRS"), comment=value or None)

    def move(self, job, state):
        put(job, job_state=state)
        for part in filter(None, job.findtext("exec_host", "").split("+")):
            node = self.nodes[name := part.partition("/")[0]]
            used = list(self.slots(name))
            put(node, jobs=",".join(f"{slot}/{owner}" for slot, owner in used) or None)
            if node.findtext("state") in ("free", "job-exclusive"):
                put(
                    node, state="job-exclusive" if len(used) >= int(node.findtext("np")) else "free"
                )


@contextmanager
def editing(folder):
    with open(f"{folder}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        trees = {name: ET.parse(f"{folder}/{name}") for name in ("jobs", "nodes")}
        yield Listings(trees["jobs"].getroot(), trees["nodes"].getroot())
        for name, tree in trees.items():
            tree.write(f"{folder}/{name}.new", encoding="utf-8", short_empty_elements=False)
            os.replace(f"{folder}/{name}.new", f"{folder}/{name}")


if __name__ == "__main__":
    _, folder, command, *arguments = sys.argv
    try:
        with editing(folder) as listings:
            getattr(listings, command)(*arguments)
    except Refusal as refusal:
        print(f"{command}: {refusal}", file=sys.stderr)
        sys.exit(2)
