"""The accounting logs of Torque and OpenPBS: a file for each day, and a line for each event."""

import re
from collections.abc import Iterable, Mapping

from wikibridge.adapters.pbs.values import MB, count_slots, size
from wikibridge.model import Job
from wikibridge.model.allocation import Allocation
from wikibridge.simulator.workload import Workload
from wikibridge.text import parse_duration

_EVENT = re.compile(r"\s*\d\d/\d\d/\d{4} \d\d:\d\d:\d\d(?:\.\d+)?;(\w);([^;]*);(.*)")
_NEXT_FIELD = r"\s(?:(?:qtime|start|end)=\d|Resource_List\.)"
_ATTRIBUTE = re.compile(rf"""(?<!\S)([\w.]+)=((["'])(?:(?!\3|{_NEXT_FIELD}).)*\3(?!\S)|\S*)""")
"""A quote that a user left open, as in a job's name, must not pair with one in a later field."""
_ASKED = "Resource_List."


def is_event(line: str) -> bool:
    return bool(_EVENT.match(line))


def add_jobs(workload: Workload, lines: Iterable[str]) -> None:
    """Only the record of a job's end is used: it tells all."""
    for line in lines:
        try:
            if not (event := _EVENT.match(line)):
                if not line.lstrip().startswith("#"):
                    raise ValueError("a line is not DATE TIME;TYPE;JOB;ATTRIBUTES")
            elif event[1] == "R":
                workload.drop("requeued")
            elif event[1] == "E" and "[]" not in event[2]:
                pairs = _ATTRIBUTE.findall(event[3])
                _add(workload, event[2], {key: value.strip("\"'") for key, value, _ in pairs})
        except ValueError as error:
            workload.reject(error)
        except KeyError as error:
            workload.reject(ValueError(f"an end record has no {error.args[0]}"))


def _add(workload: Workload, name: str, record: Mapping[str, str]) -> None:
    get, start = record.get, int(record.get("start", 0))
    if start <= 0:
        workload.drop("runtime")
        return
    ran = int(record["end"]) - start
    # The time used leaves out suspensions. Some servers write 0 there, or a time since 1970.
    walltime = get("resources_used.walltime") or "0"
    used = 0 if "-" in walltime else parse_duration(walltime)
    procs, nodes = _held(record)
    memory = size(get(f"{_ASKED}mem", "")) or size(get(f"{_ASKED}pmem", "")) * procs
    eligible = int(get("etime", 0))
    job = Job(
        name,
        user=record["user"],
        group=get("group", ""),
        account=get("account") or get("project", "").removeprefix("_pbs_project_default"),
        job_class=get("queue", ""),
        wclimit=parse_duration(get(f"{_ASKED}walltime", "0")),
        queue_time=eligible if 0 < eligible <= start else int(get("qtime") or record["ctime"]),
    )
    if ran < 0:
        raise ValueError("a job ends before it starts")
    held = Allocation(procs, nodes, memory // MB, _gpus(record))
    workload.add_accounted(job, held, start, used if 0 < used < ran else ran)


def _held(record: Mapping[str, str]) -> tuple[int, int]:
    """Processors and hosts, from `n1/0*4+n2/0*4` (OpenPBS) or `n1/0-3,6+n2/0` (Torque)."""
    hosts, slots = set(), 0
    for part in filter(None, record.get("exec_host", "").split("+")):
        host, _, places = part.partition("/")
        indices, star, each = places.partition("*")
        hosts.add(host)
        slots += int(each) if star else count_slots(indices or "0")
    # Torque gives `-l ncpus=4` one slot.
    return max(slots, int(record.get(f"{_ASKED}ncpus", 0))), len(hosts)


def _gpus(record: Mapping[str, str]) -> int:
    if given := record.get("exec_gpus"):
        return given.count("+") + 1
    if asked := record.get(f"{_ASKED}ngpus"):
        return int(asked)
    total = 0
    for part in record.get(f"{_ASKED}nodes", "").split("+"):
        if each := re.search(r":gpus=(\d+)", part):
            first = part.partition(":")[0]
            total += int(each[1]) * (int(first) if first.isdigit() else 1)
    return total
