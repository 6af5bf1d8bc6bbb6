"""What the fields of a job mean on Slurm's sched/wiki and sched/wiki2."""

import re
from functools import lru_cache
from sys import intern
from typing import Any

from msgspec.structs import replace

from wikibridge.model import Bound, Job, JobState, Request
from wikibridge.protocol import slurm_layout, values
from wikibridge.protocol.errors import RecordError, RemoteProtocolError, excerpt
from wikibridge.protocol.hosts import expand_hosts
from wikibridge.protocol.jobs import read_placement
from wikibridge.protocol.limits import MAX_COUNT, MAX_DURATION, MAX_HOSTS, MAX_SIZE
from wikibridge.protocol.shapes import check_size
from wikibridge.protocol.slurm_layout import Fields
from wikibridge.protocol.slurm_nodes import read_gres

AMBIGUOUS = (
    "its record is ambiguous: its directory or comment imitates Slurm's own fields, so its size "
    "and time limit cannot be known; change the comment, or submit it from another directory"
)
INCOMPLETE = "Slurm's record of it is incomplete"

_KEPT = ("IWD", "REJMESSAGE", "SUBMITHOST", "WCKEY", "COMMENT")
_COMMENT = re.compile(
    r"(?:DEPEND=(?>[\w:,+.]++(?:\?(?:after|singleton|expand)[\w:,+.]*+)*)(?:\?|\Z))?"
    r"(?P<shared>NACCESSPOLICY:shared(?:\?|\Z))?"
    r"(?:TPN:(?P<tasks_per_node>[0-9]{1,5})(?:\?|\Z))?"
    r"(?P<restartable>JOBFLAGS:RESTARTABLE(?:\?|\Z))?"
)


def parse_job(record: bytes, wiki2: bool) -> Job:
    """Read a record that was asked for with time 0. Raises RecordError."""
    fields, middle = slurm_layout.read_start(record.decode(errors="replace"))
    if not fields:
        raise RecordError(f"the record {excerpt(record)} does not begin with <id>:STATE=")
    try:
        if not middle:
            return replace(_identity(fields), blocked=INCOMPLETE)
        if wiki2:
            found = slurm_layout.read_wiki2(middle, fields["STATE"])
            readings = [found] if found else []
        else:
            readings = slurm_layout.read_wiki(middle)
        if not readings:
            raise ValueError(f"its fields are not those of sched/wiki{'2' * wiki2}")
        if len(readings) > 1:
            return _ambiguous(_identity(fields), readings)
        return _read_job(fields | readings[0], wiki2)
    except (ValueError, RemoteProtocolError) as error:
        raise RecordError(str(error), fields["id"]) from None


def _identity(fields: Fields) -> Job:
    return Job(
        fields["id"],
        values.JOB_STATE.read(fields["STATE"]),
        intern(fields.get("UNAME", "")),
        intern(fields.get("GNAME", "")),
        exit_code=values.SIGNED.read(fields["EXITCODE"]) if "EXITCODE" in fields else None,
    )


def _ambiguous(job: Job, readings: list[Fields]) -> Job:
    """Block a waiting job. Give a started one whole nodes, and the latest end that it may have."""
    if job.state is JobState.IDLE:
        return replace(job, blocked=AMBIGUOUS, queue_time=int(readings[0].get("STARTDATE", 0)))
    placement = read_placement(readings[0].get("TASKLIST", ""))
    return replace(
        job,
        requests=(Request(tasks=sum(share.tasks for share in placement) or 1),),
        placement=placement,
        node_access="SINGLEJOB",
        wclimit=min(max(int(reading["WCLIMIT"]) for reading in readings), MAX_DURATION),
        start_time=max(int(reading["STARTTIME"]) for reading in readings),
    )


def _read_job(fields: Fields, wiki2: bool) -> Job:
    details = _wiki2_details(fields) if wiki2 else _wiki_details(fields)
    request = _read_request(fields, details.pop("tasks_per_node"))
    placement = read_placement(fields.get("TASKLIST", ""))
    if placement and sum(share.tasks for share in placement) < request.tasks:
        # An exclusive job lists the tasks that it asked for, but counts the CPUs that it holds.
        details["node_access"] = "SINGLEJOB"
        if len(placement) == 1:
            placement = (replace(placement[0], procs=request.tasks * request.procs),)
    return replace(
        _identity(fields),
        wclimit=values.DURATION.read(fields["WCLIMIT"]),
        queue_time=int(fields["QUEUETIME"]),
        requests=(request,),
        account=fields.get("ACCOUNT", ""),
        start_date=int(fields.get("STARTDATE", 0)),
        start_time=int(fields["STARTTIME"]),
        placement=placement,
        suspended_for=values.DURATION.read(fields.get("SUSPENDTIME", "0")),
        completion_time=int(fields.get("COMPLETETIME", 0)),
        blocked="" if "UNAME" in fields else INCOMPLETE,
        extra=tuple((name, fields[name]) for name in _KEPT if fields.get(name)),
        **details,
    )


def _wiki_details(fields: Fields) -> dict[str, Any]:
    # RCLASS is left out: it is the user's own word, and a class decides which limits apply.
    partition = fields["PARTITIONMASK"]
    return {
        "tasks_per_node": int(fields.get("TASKPERNODE", 0)),
        "partitions": (intern(partition),) if partition else (),
        "qos": fields.get("QOS", ""),
    }


def _wiki2_details(fields: Fields) -> dict[str, Any]:
    items = _comment_items(fields["COMMENT"])
    return {
        "tasks_per_node": int(items["tasks_per_node"] or 0),
        "job_class": intern(fields["RCLASS"]),
        "name": fields["NAME"],
        "node_access": "" if items["shared"] else "SINGLEJOB",
        "flags": _flags(bool(items["restartable"]), "FLAGS" in fields),
    }


def _comment_items(comment: str) -> re.Match[str]:
    items = _COMMENT.match(comment)
    assert items is not None  # Each item is optional.
    return items


@lru_cache(maxsize=4)
def _flags(restartable: bool, interactive: bool) -> frozenset[str]:
    return frozenset(["RESTARTABLE"] * restartable + ["INTERACTIVE"] * interactive)


def _read_request(fields: Fields, tasks_per_node: int) -> Request:
    procs = values.read_count(fields["DPROCS"]) or 1
    least = values.read_count(fields.get("NODES", "0"))
    most = min(int(fields.get("MAXNODES", 0)), MAX_COUNT)
    tasks = max(values.read_count(fields["TASKS"]), least, 1)
    if tasks_per_node * max(least, 1) > tasks:
        # Slurm counts a binding number into TASKS. This is a mere ceiling, or a user's comment.
        tasks_per_node = 0
    if "TASKLIST" in fields:
        most = least
    elif not most and least <= 1:
        least = 0
    disk = int(fields["RDISK"])
    # A count, as in `bigmem*1`, asks for the feature on some nodes; having it on all will do.
    features = frozenset(values.read_names(re.sub(r"\*[0-9]+", "", fields.get("RFEATURES", ""))))
    hosts = dict.fromkeys(expand_hosts(fields.get("HOSTLIST", "")), 1)
    request = Request(
        tasks=tasks,
        procs=procs,
        # DMEM is for each CPU, and makes RMEM a flagged copy of itself. sched/wiki2 gives both
        # kinds of memory as RMEM, and for each node is the reading that rules out no true fit.
        memory=min(int(fields.get("DMEM", 0)) * procs, MAX_SIZE),
        node_memory=0 if "DMEM" in fields else int(fields["RMEM"]),
        node_gres=read_gres(fields["GRES"]) if "GRES" in fields else (),
        nodes=least,
        more_nodes=max(most or MAX_HOSTS, least) if least else 0,
        tasks_per_node=tasks_per_node,
        features=(features,) if features else (),
        bounds=(Bound("disk", ">=", disk),) if disk else (),
        hosts=tuple(hosts.items()),
        other_hosts=bool(hosts),
        excluded_hosts=frozenset(expand_hosts(fields.get("EXCLUDE_HOSTLIST", ""))),
    )
    check_size((request,))
    return request if hosts or request.excluded_hosts else _shared(request)


@lru_cache(maxsize=1024)
def _shared(request: Request) -> Request:
    return request
