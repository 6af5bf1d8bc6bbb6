"""OpenPBS's listings, requests and host lists."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from wikibridge.adapters.pbs.flavour import Flavour, Site
from wikibridge.adapters.pbs.nodes import node_state
from wikibridge.adapters.pbs.placement import MEMORY, PROCS, usage
from wikibridge.adapters.pbs.values import (
    MB,
    Attributes,
    count,
    flag,
    group,
    megabytes,
    size,
    words,
)
from wikibridge.model import Job, Node, NodeState, Placement, Request

_DATES = {
    "qtime": "qtime",
    "etime": "etime",
    "mtime": "mtime",
    "stime": "start_time",
    "obittime": "comp_time",
    "Execution_Time": "Execution_Time",
}
_RENAMED = {"Exit_status": "exit_status", "run_count": "start_count"}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_NOT_RESOURCES = ("mpiprocs", "ompthreads")
_RECORD_START = b'\n        "'
_RECORD_END = b"\n        }"
_LINE = re.compile(r'^( *")(.*?)":(.*?)(,?)$', re.MULTILINE)


class OpenPbs(Flavour):
    name = "OpenPBS"
    list_jobs = ("qstat", "-f", "-t", "-F", "json")
    list_nodes = ("pbsnodes", "-av", "-F", "json")
    list_queues = ("qstat", "-Q", "-f", "-F", "json")
    suspends = False
    checks_starts = False
    calls_scheduler = False

    def split_jobs(self, output: bytes) -> Iterator[bytes]:
        return _records(output, "Jobs")

    def split_nodes(self, output: bytes) -> Iterator[bytes]:
        return _records(output, "nodes")

    def record_name(self, record: bytes) -> str:
        return record[1 : record.find(b'"', 1)].decode(errors="replace")

    def queues(self, output: bytes) -> Iterable[tuple[str, Attributes]]:
        return [
            (self.record_name(queue), _attributes(queue)) for queue in _records(output, "Queue")
        ]

    def node(self, record: bytes) -> Node:
        attributes = _attributes(record)
        has = group(attributes, "resources_available")
        used = group(attributes, "resources_assigned")
        state = node_state(attributes.get("state", ""), has_jobs=bool(attributes.get("jobs")))
        procs, memory = count(has.pop("ncpus", "0")), size(has.pop("mem", ""))
        free_procs = max(0, procs - count(used.get("ncpus", "0")))
        swap, arch = size(has.pop("vmem", "")), has.pop("arch", "")
        has.pop("vnode", None)
        gres = {name: count(value) for name, value in has.items() if value.isdigit()}
        return Node(
            self.record_name(record),
            state,
            procs=procs,
            memory=memory // MB,
            swap=swap // MB,
            gres=tuple(gres.items()),
            classes=((attributes["queue"], procs),) if "queue" in attributes else (),
            features=frozenset(
                _feature(name, word)
                for name, value in has.items()
                if name not in gres and value != "False"
                for word in words(value)
            ),
            arch=arch,
            free_procs=0 if state is NodeState.BUSY else free_procs,
            free_memory=max(0, memory - size(used.get("mem", ""))) // MB if memory else None,
            free_gres=tuple((n, max(0, k - int(used.get(n, 0)))) for n, k in gres.items()),
            note=attributes.get("comment", ""),
        )

    def job_attributes(self, record: bytes) -> Attributes:
        attributes = _attributes(record)
        attributes |= {new: attributes[old] for old, new in _RENAMED.items() if old in attributes}
        dates = {new: _epoch(attributes[old]) for old, new in _DATES.items() if old in attributes}
        return attributes | dates

    def with_request(self, job: Job, attributes: Attributes, site: Site) -> Job:
        select = attributes.get("schedselect") or attributes.get("Resource_List.select", "1")
        place = attributes.get("Resource_List.place", "free").split(":")
        requests = [_chunks(text) for text in select.split("+")]
        if any(word.startswith("group=") for word in place):
            raise ValueError("place=group is not supported")
        if "pack" in place and len(requests) > 1:
            raise ValueError("place=pack is not supported with chunks that differ")
        if "pack" in place and requests[0].tasks > 1:
            requests = [replace(requests[0], nodes=1, tasks_per_node=requests[0].tasks)]
        elif "scatter" in place or "vscatter" in place:
            requests = [replace(each, nodes=each.tasks, tasks_per_node=1) for each in requests]
        alone = "excl" in place or "exclhost" in place
        return replace(job, requests=tuple(requests), node_access="SINGLEJOB" if alone else "")

    def allocation(self, attributes: Attributes) -> dict[str, int]:
        procs: Counter[str] = Counter()
        for part in filter(None, attributes.get("exec_vnode", "").split("+")):
            node, *items = part.strip("()").split(":")
            procs[node] += sum(count(item[6:]) for item in items if item.startswith("ncpus="))
        return procs

    def host_list(self, job: Job, placement: Placement) -> str:
        # One entry for each chunk, naming all that it uses: the server counts nothing else.
        chunks = []
        for share in sorted(placement, key=lambda share: share.request):
            taken = usage(job, (replace(share, tasks=1, procs=0),))[share.node]
            items = [share.node, f"ncpus={taken.pop(PROCS)}"]
            if memory := taken.pop(MEMORY):
                items.append(f"mem={memory}mb")
            items += [f"{name}={amount}" for name, amount in taken.items()]
            chunks += [f"({':'.join(items)})"] * share.tasks
        return "+".join(chunks)


def _chunks(text: str) -> Request:
    """Read one part of a select statement, such as `2:ncpus=4:mem=1gb:fast=True`."""
    items = text.split(":")
    tasks = 1 if "=" in items[0] else count(items.pop(0))
    pairs = (item.partition("=") for item in items)
    wants = {name: value for name, _, value in pairs if name not in _NOT_RESOURCES}
    procs = count(wants.pop("ncpus", "1"))
    if not (tasks and procs):
        raise ValueError(f"{text} asks for no processors")
    memory, swap = (megabytes(size(wants.pop(name, ""))) for name in ("mem", "vmem"))
    vnode, arch = wants.pop("vnode", ""), wants.pop("arch", "")
    if refused := [name for name, value in wants.items() if value == "False"]:
        raise ValueError(f"{refused[0]}=False is not supported")
    features = frozenset(_feature(n, value) for n, value in wants.items() if not value.isdigit())
    amounts = ((name, count(value)) for name, value in wants.items() if value.isdigit())
    return Request(
        tasks,
        procs,
        memory=memory,
        swap=swap,
        gres=tuple((name, amount) for name, amount in amounts if amount),
        features=(features,) if features else (),
        arch=arch,
        hosts=((vnode, tasks),) if vnode else (),
    )


def _feature(name: str, value: str) -> str:
    return name if flag(value) else f"{name}={value}"


def _epoch(date: str) -> str:
    """Read `Sat Jan  2 09:47:49 2027`. The commands run with their time zone set to UTC."""
    _, month, day, clock, year = date.split()
    hour, minute, second = map(int, clock.split(":"))
    moment = datetime(int(year), _MONTHS.index(month) + 1, int(day), hour, minute, second, 0, UTC)
    return str(int(moment.timestamp()))


def _records(output: bytes, section: str) -> Iterator[bytes]:
    """Cut out each `"name":{...}` of a section, which is missing if there are none."""
    try:
        document = msgspec.json.decode(output, type=dict[str, msgspec.Raw])
        records = msgspec.json.decode(document.get(section, b"{}"), type=dict[str, msgspec.Raw])
    except ValueError:
        yield from _records_by_layout(output)
        return
    if section not in document and "pbs_version" not in document:
        raise ValueError("it is not a listing")
    for name, body in records.items():
        yield b'"%b":%b' % (name.encode(), body)


def _records_by_layout(output: bytes) -> Iterator[bytes]:
    """A job named `1.` or `nan` makes the JSON invalid, but its lines and indents still hold."""
    if not output[-100:].rstrip().endswith(_RECORD_END + b"\n    }\n}"):
        raise ValueError("it is not a whole JSON document")
    end = 0
    while (start := output.find(_RECORD_START, end)) >= 0:
        end = output.index(_RECORD_END, start) + len(_RECORD_END)
        yield output[start:end].lstrip()


def _attributes(record: bytes) -> dict[str, str]:
    body = record.decode(errors="replace").partition('":')[2]
    try:
        tree = _load(body)
    except ValueError:
        tree = _load(_LINE.sub(_mend, body))
    attributes = {}
    for name, value in tree.items():
        if not isinstance(value, dict):
            attributes[name] = ",".join(value) if isinstance(value, list) else str(value)
        elif name != "Variable_List":
            attributes |= {f"{name}.{key}": str(item) for key, item in value.items()}
    return attributes


def _load(text: str) -> Any:
    """Numbers stay text, since a job named `1e5` is printed as one."""
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=str, strict=False)


def _mend(line: re.Match[str]) -> str:
    """Quote a name or value afresh, taking it literally if it is not JSON."""
    indent, name, value, comma = line.groups()
    if value not in ("{", "["):
        try:
            _load(value)
        except ValueError:
            value = json.dumps(value.removeprefix('"').removesuffix('"'))
    return f"{indent[:-1]}{json.dumps(name)}:{value}{comma}"
