"""Maui's workload traces, which are also its daily statistics files, and its resource traces."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from wikibridge.model import Bound, Counts, Job, Node, NodeState, Request
from wikibridge.simulator.workload import MAX_NUMBER, Workload

JOB_FIELDS = 44
"""Maui also reads a line without the last, which is reserved."""
NODE_FIELDS = 21
IGNORABLE = frozenset({"IGNHOSTLIST", "IGNCLASS", "IGNQOS", "IGNMODE", "IGNFEATURES"})

_COMPARISONS: dict[str, Literal[">=", ">", "==", "!=", "<", "<="]] = {
    ">=": ">=",
    ">": ">",
    "=": "==",
    "==": "==",
    "<>": "!=",
    "!=": "!=",
    "<": "<",
    "<=": "<=",
}
_STATES = {"AVAILABLE": NodeState.IDLE, "DEFINED": NodeState.DOWN, "DRAINED": NodeState.DRAINED}
_MEGABYTES = {"B": 2**-20, "W": 2**-17, "K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}
_REQUESTED_FLAGS = frozenset({"RESTARTABLE", "PREEMPTEE", "PREEMPTOR", "DEDICATED"})
"""Other flags, such as BACKFILL, only record what happened to the job."""


def is_workload_line(line: str) -> bool:
    fields = line.split()
    return len(fields) >= JOB_FIELDS - 1 and line[0] not in ";#" and fields[8].isdigit()


def add_jobs(workload: Workload, lines: Iterable[str], ignore: frozenset[str]) -> None:
    """Take the jobs of a workload trace. `ignore` holds the words of SIMFLAGS."""
    for fields in records(lines):
        try:
            job = _read_job(fields, ignore)
            start, end = max(_number(fields[9]), _number(fields[10])), _number(fields[11])
        except ValueError:
            workload.drop("malformed")
            continue
        ran = fields[6].lower() != "notrun" and end >= start and end > 0
        # Maui writes a start of 0 for a job that was cancelled while it waited.
        ran = ran and (start > 0 or job.queue_time == 0)
        workload.add(job, max(end - start, 1) if ran else 0, start)


def read_nodes(lines: Iterable[str], ignore: frozenset[str]) -> tuple[list[Node], int]:
    """Return the nodes of a resource trace, and how many lines could not be used."""
    nodes: dict[str, Node] = {}
    unusable = 0
    for fields in records(line.replace(";", " ") for line in lines):
        try:
            node = _read_node(fields, ignore)
        except ValueError:
            unusable += 1
        else:
            nodes[node.name] = node
    return list(nodes.values()), unusable


def records(lines: Iterable[str]) -> Iterator[list[str]]:
    """Split each line, leaving out comments and version marks. [NONE] becomes empty."""
    for line in lines:
        fields = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].split()
        if fields and not (fields[0].upper() == "VERSION" and len(fields) <= 2):
            yield ["" if field.upper() == "[NONE]" else field for field in fields]


def _read_job(fields: list[str], ignore: frozenset[str]) -> Job:
    if len(fields) not in (JOB_FIELDS - 1, JOB_FIELDS):
        raise ValueError("wrong number of fields")
    classes = () if "IGNCLASS" in ignore else _classes(fields[7])
    flags = frozenset() if "IGNMODE" in ignore else _REQUESTED_FLAGS & {*_list(fields[24].upper())}
    return Job(
        id=fields[0],
        user=fields[3],
        group=fields[4],
        wclimit=_number(fields[5]),
        queue_time=_number(fields[8]),
        requests=(_read_request(fields, ignore),),
        account=_name(fields[25]),
        job_class=classes[0][0] if classes else "",
        qos="" if "IGNQOS" in ignore else _name(fields[23].partition(":")[0]),
        name=fields[26],
        start_date=max(_number(fields[35]), 0),
        node_access="SINGLEJOB" if "DEDICATED" in flags else "",
        flags=flags,
    )


def _read_request(fields: list[str], ignore: frozenset[str]) -> Request:
    tasks = _number(fields[2]) or _number(fields[21]) or _number(fields[1])
    features = frozenset(() if "IGNFEATURES" in ignore else _list(fields[19]))
    hosts = [] if "IGNHOSTLIST" in ignore else _list(fields[39].replace(":", "]"))
    tasks_per_node = max(_number(fields[22]), 0)
    return Request(
        tasks=tasks,
        procs=max(_number(fields[31]), 1),
        memory=_megabytes(fields[32]),
        disk=_megabytes(fields[33]),
        swap=_megabytes(fields[34]),
        tasks_per_node=min(tasks_per_node, tasks),
        features=(features,) if features else (),
        bounds=_bound("memory", fields[15], fields[16]) + _bound("disk", fields[17], fields[18]),
        network=fields[12],
        arch=fields[13],
        os=fields[14],
        hosts=tuple((host, 1) for host in dict.fromkeys(hosts))[: max(tasks, 0)],
    )


def _read_node(fields: list[str], ignore: frozenset[str]) -> Node:
    if len(fields) != NODE_FIELDS or fields[0].upper() != "COMPUTENODE":
        raise ValueError("not a compute node")
    if fields[1].upper() not in _STATES or _number(fields[8]) <= 0:
        raise ValueError("no state, or no processors")
    return Node(
        name=fields[3],
        state=_STATES[fields[1].upper()],
        swap=_megabytes(fields[5]),
        memory=_megabytes(fields[6]),
        disk=_megabytes(fields[7]),
        procs=_number(fields[8]),
        os=fields[12],
        arch=fields[13],
        features=frozenset(_list(fields[14])),
        classes=() if "IGNCLASS" in ignore else _classes(fields[15]),
        networks=frozenset(_list(fields[16])),
        speed=float(fields[17]) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", fields[17]) else 1.0,
    )


def _bound(resource: Literal["memory", "disk"], comparison: str, size: str) -> tuple[Bound, ...]:
    amount = _megabytes(size)
    return (Bound(resource, _COMPARISONS.get(comparison, ">="), amount),) if amount else ()


def _classes(text: str) -> Counts:
    entries = (entry.partition(":") for entry in _list(text))
    return tuple({name: _number(slots or "1") for name, _, slots in entries}.items())


def _list(text: str) -> list[str]:
    return re.findall(r"[^\[\]]+", text)


def _name(text: str) -> str:
    return "" if text.upper() in ("0", "[NONE]") else text


def _number(text: str) -> int:
    if abs(number := int(text or "0")) >= MAX_NUMBER:
        raise ValueError("out of range")
    return number


def _megabytes(text: str) -> int:
    if not (size := re.fullmatch(r"(-?[0-9]*)(?:([BWKMGT])B?)?", text.upper())):
        raise ValueError("not a size")
    return max(int(_number(size[1]) * _MEGABYTES[size[2] or "M"]), 0)
