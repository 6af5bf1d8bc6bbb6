"""Every field of a node or job record: the one table that readers, writers and the docs share.

Maui matches a field by the start of its name, so no extension begins with a standard name.
"""

import re
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from wikibridge.protocol import values as v

Numbering: TypeAlias = Literal["maui", "spec"]
"""Whose table gives `A<n>` its meaning: they differ from node field 15 and job field 31."""


class Place(Enum):
    """Where a field's value goes."""

    RECORD = "an attribute of the node or job"
    REQUEST = "an attribute of one of the job's requests"
    INDIRECT = "gives an attribute together with other fields"
    EXTRA = "kept as text in `extra`"
    NOWHERE = "read, and not kept"


class Field(NamedTuple):
    name: str
    spec: int = 0
    """Its number in the specification, or 0."""
    maui: int = 0
    """Its number in Maui, or 0."""
    format: v.Format = v.TEXT
    attribute: str = ""
    place: Place = Place.EXTRA
    aliases: tuple[str, ...] = ()


class Table:
    def __init__(self, kind: str, *fields: Field) -> None:
        self.kind = kind
        self._fields = fields

    def __iter__(self) -> Iterator[Field]:
        return iter(self._fields)

    @cached_property
    def _by_name(self) -> dict[str, Field]:
        return {name: field for field in self for name in (field.name, *field.aliases)}

    @cached_property
    def standard_names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self if field.maui)

    def __getitem__(self, name: str) -> Field:
        return self._by_name[name]

    def find(self, name: str, numbering: Numbering = "maui") -> Field | None:
        """Look up a name, an alias or `A<n>`, in any letter case."""
        field = self._by_name.get(name) or self._by_name.get(name := name.strip().upper())
        if field is None and re.fullmatch(r"A[1-9][0-9]?", name):
            number = int(name[1:])
            return next((one for one in self if getattr(one, numbering) == number), None)
        return field


_RECORD, _REQUEST, _INDIRECT = Place.RECORD, Place.REQUEST, Place.INDIRECT

NODE_FIELDS = Table(
    "node",
    Field("UPDATETIME", 1, 1, v.TIME, place=Place.NOWHERE),
    Field("STATE", 2, 2, v.NODE_STATE, "state", _RECORD),
    Field("OS", 3, 3, v.TEXT, "os", _RECORD),
    Field("ARCH", 4, 4, v.TEXT, "arch", _RECORD),
    Field("CMEMORY", 5, 5, v.SIZE, "memory", _RECORD),
    Field("AMEMORY", 6, 6, v.FREE, "free_memory", _RECORD),
    Field("CSWAP", 7, 7, v.SIZE, "swap", _RECORD),
    Field("ASWAP", 8, 8, v.FREE, "free_swap", _RECORD),
    Field("CDISK", 9, 9, v.SIZE, "disk", _RECORD),
    Field("ADISK", 10, 10, v.FREE, "free_disk", _RECORD),
    Field("CPROC", 11, 11, v.COUNT, "procs", _RECORD),
    Field("APROC", 12, 12, v.FREE, "free_procs", _RECORD),
    Field("CNET", 13, 13, v.NAME_SET, "networks", _RECORD),
    Field("ANET", 14, 14),
    Field("CPULOAD", 15, 17, v.REAL, "load", _RECORD),
    Field("CCLASS", 16, 18, v.CLASSES, "classes", _RECORD),
    Field("ACLASS", 17, 19, v.CLASSES, place=Place.NOWHERE),
    Field("FEATURE", 18, 20, v.NAME_SET, "features", _RECORD, ("FEATURES",)),
    Field("PARTITION", 19, 21, v.TEXT, "partition", _RECORD),
    Field("EVENT", 20, 22),
    Field("CURRENTTASK", 21, 23),
    Field("MAXTASK", 22, 24, v.COUNT, "max_tasks", _RECORD),
    Field("SPEED", 23, 25, v.REAL, "speed", _RECORD),
    Field("FRAME", 24),
    Field("SLOT", 25),
    Field("CRES", 26, 15, v.RESOURCES, "gres", _RECORD, ("GRES",)),
    Field("ARES", 27, 16, v.FREE_RESOURCES, "free_gres", _RECORD),
    Field("NAME", 0, 26),
    Field("AVAILABLEUNTIL", 0, 0, v.TIME, "available_until", _RECORD),
    Field("SILENT", 0, 0, v.TRUTH, "state", _INDIRECT),
    Field("MESSAGE", 0, 0, v.TEXT, "note", _RECORD, ("CAT",)),
    Field("ONHOST", 0, 0, v.TEXT, "host", _RECORD),
    Field("SHARING", 0, 0, v.SHARING, "sharing", _RECORD),
)

JOB_FIELDS = Table(
    "job",
    Field("UPDATETIME", 1, 1, v.TIME, place=Place.NOWHERE),
    Field("STATE", 2, 2, v.JOB_STATE, "state", _RECORD),
    Field("WCLIMIT", 3, 3, v.DURATION, "wclimit", _RECORD),
    Field("TASKS", 4, 4, v.COUNT, "tasks", _REQUEST),
    Field("NODES", 5, 5, v.COUNT, "nodes", _REQUEST),
    Field("GEOMETRY", 6, 6),
    Field("QUEUETIME", 7, 7, v.TIME, "queue_time", _RECORD),
    Field("STARTDATE", 8, 8, v.TIME, "start_date", _RECORD),
    Field("STARTTIME", 9, 9, v.TIME, "start_time", _RECORD),
    Field("COMPLETETIME", 10, 10, v.TIME, "completion_time", _RECORD, ("COMPLETIONTIME",)),
    Field("UNAME", 11, 11, v.TEXT, "user", _RECORD),
    Field("GNAME", 12, 12, v.TEXT, "group", _RECORD),
    Field("ACCOUNT", 13, 13, v.TEXT, "account", _RECORD),
    Field("RFEATURES", 14, 14, v.NAME_SET, "features", _REQUEST),
    Field("RNETWORK", 15, 15, v.TEXT, "network", _REQUEST),
    Field("DNETWORK", 16, 16),
    Field("RCLASS", 17, 17, v.CLASSES, "job_class", _INDIRECT),
    Field("ROPSYS", 18, 18, v.TEXT, "os", _REQUEST),
    Field("RARCH", 19, 19, v.TEXT, "arch", _REQUEST),
    Field("RMEM", 20, 20, v.SIZE, "bounds", _REQUEST),
    Field("RMEMCMP", 21, 21, v.COMPARISON, "bounds", _REQUEST),
    Field("DMEM", 22, 22, v.SIZE, "memory", _REQUEST),
    Field("RDISK", 23, 23, v.SIZE, "bounds", _REQUEST),
    Field("RDISKCMP", 24, 24, v.COMPARISON, "bounds", _REQUEST),
    Field("DDISK", 25, 25, v.SIZE, "disk", _REQUEST),
    Field("RSWAP", 26, 26, v.SIZE, "bounds", _REQUEST),
    Field("RSWAPCMP", 27, 27, v.COMPARISON, "bounds", _REQUEST),
    Field("DSWAP", 28, 28, v.SIZE, "swap", _REQUEST),
    Field("PARTITIONMASK", 29, 29, v.NAMES, "partitions", _RECORD),
    Field("EXEC", 30, 30),
    Field("ARGS", 0, 31),
    Field("IWD", 31, 32),
    Field("COMMENT", 32, 33, v.TEXT, "extra", _INDIRECT),
    Field("REJCOUNT", 33, 34),
    Field("REJMESSAGE", 34, 35),
    Field("REJCODE", 35, 36),
    Field("EVENT", 36, 37),
    Field("TASKLIST", 37, 38, v.TASKS, "placement", _INDIRECT),
    Field("TASKPERNODE", 38, 39, v.COUNT, "tasks_per_node", _REQUEST),
    Field("QOS", 39, 40, v.TEXT, "qos", _RECORD),
    Field("ENDDATE", 40, 41, v.TIME, "end_date", _RECORD),
    Field("CBSERVER", 41),
    Field("CBTYPE", 42),
    Field("DPROCS", 43, 42, v.COUNT, "procs", _REQUEST),
    Field("HOSTLIST", 0, 43, v.TASKS, "hosts", _REQUEST),
    Field("SUSPENDTIME", 44, 44, v.DURATION, "suspended_for", _RECORD),
    Field("RESERVATION", 45, 0, v.TEXT, "reservation", _RECORD),
    Field("RESACCESS", 0, 45, v.NAMES, "reservation", _INDIRECT),
    Field("NAME", 0, 46, v.TEXT, "name", _INDIRECT),
    Field("ENV", 0, 47),
    Field("INPUT", 0, 48),
    Field("OUTPUT", 0, 49),
    Field("ERROR", 0, 50),
    Field("FLAGS", 0, 51, v.FLAGS, "flags", _RECORD),
    Field("SUBMITSTRING", 0, 52),
    Field("SUBMITRM", 0, 53),
    Field("DGRES", 0, 0, v.RESOURCES, "gres", _REQUEST, ("GRES",)),
    Field("DNODEMEM", 0, 0, v.SIZE, "node_memory", _REQUEST),
    Field("DNODEGRES", 0, 0, v.RESOURCES, "node_gres", _REQUEST),
    Field("DALLMEM", 0, 0, v.TRUTH, "all_memory", _REQUEST),
    Field("MAXNODES", 0, 0, v.COUNT, "more_nodes", _REQUEST),
    Field("ONENODE", 0, 0, v.TRUTH, "nodes", _REQUEST),
    Field("RANYFEATURES", 0, 0, v.ALTERNATIVES, "features", _REQUEST),
    Field("RBOUNDS", 0, 0, v.BOUNDS, "bounds", _REQUEST),
    Field("OTHERHOSTS", 0, 0, v.TRUTH, "other_hosts", _REQUEST),
    Field("EXCLUDE_HOSTLIST", 0, 0, v.HOSTS, "excluded_hosts", _REQUEST),
    Field("TASKGROUP", 0, 0, v.COUNT, "task_group", _REQUEST),
    Field("LAYOUT", 0, 0, v.LAYOUT, "layout", _RECORD),
    Field("SHARES", 0, 0, v.SHARES, "placement", _INDIRECT),
    Field("DEPEND", 0, 0, v.DEPENDENCIES, "depends", _RECORD),
    Field("NACCESSPOLICY", 0, 0, v.ACCESS, "node_access", _RECORD),
    Field("RNODESET", 0, 0, v.NODE_SET, "node_set", _RECORD),
    Field("PREFFEATURES", 0, 0, v.NAMES, "preferred_features", _RECORD),
    Field("ATTEMPTS", 0, 0, v.COUNT, "attempts", _RECORD),
    Field("EXITCODE", 0, 0, v.SIGNED, "exit_code", _RECORD),
    Field("CPUTIME", 0, 0, v.TOTAL, "cpu_seconds", _RECORD),
    Field("UPROCS", 0, 0, v.REAL, "used_procs", _RECORD),
    Field("UMEM", 0, 0, v.SIZE, "used_memory", _RECORD),
    Field("USWAP", 0, 0, v.SIZE, "used_swap", _RECORD),
    Field("UDISK", 0, 0, v.SIZE, "used_disk", _RECORD),
    Field("BLOCKED", 0, 0, v.TEXT, "blocked", _RECORD),
    Field("JOBNAME", 0, 0, v.TEXT, "name", _RECORD),
    Field("QUOTAS", 0, 0, v.RESOURCES, "quotas", _RECORD),
    Field("NICE", 0, 0, v.SIGNED, "nice", _RECORD),
    Field("SWITCHES", 0, 0, v.COUNT, "switches", _RECORD),
    Field("SWITCHWAIT", 0, 0, v.DURATION, "switch_wait", _RECORD),
    Field("PREFER", 0, 0, v.ALTERNATIVES, "prefer", _RECORD),
    Field("ELIGIBLETIME", 0, 0, v.TIME, "eligible_time", _RECORD),
)
