"""Settings for nodes and for the choice among them."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, TypeAlias

from msgspec import Struct

from wikibridge.config.parameters.credentials import NodeAccess
from wikibridge.config.parameters.declare import Count, Format, MaxCount, Names, Param, Seconds
from wikibridge.config.parameters.formula import Formula
from wikibridge.model import Counts

AvailabilityPolicy: TypeAlias = Literal["COMBINED", "DEDICATED", "UTILIZED"]
GLOBAL = "GLOBAL"
"""NODECFG of this name lists the floating resources, which belong to no node."""


class NodeConfig(Struct, frozen=True):
    """One NODECFG[name], with whatever it leaves unset taken from NODECFG[DEFAULT]."""

    partition: Annotated[str, Param("PARTITION", "Replaces the manager's partition.")] = ""
    features: Annotated[
        Names, Param("FEATURES", "Added to the manager's features.", adds=True)
    ] = ()
    gres: Annotated[
        Counts,
        Format("counts"),
        Param("GRES", "Generic resources. Those of NODECFG[GLOBAL] belong to no node.", adds=True),
    ] = ()
    switches: Annotated[Names, Param("SWITCH", "The network switches above it.")] = ()
    speed: Annotated[float, Param("SPEED", "Relative speed; 0 for the manager's.", low=0)] = 0
    proc_speed: Annotated[Count, Param("PROCSPEED", "Processor speed in MHz.")] = 0
    priority: Annotated[float, Param("PRIORITY", "The PRIORITY variable of PRIORITYF.")] = 0
    formula: Annotated[
        Formula | None, Param("PRIORITYF", "Its rank under NODEALLOCATIONPOLICY PRIORITY.")
    ] = None
    max_jobs: Annotated[MaxCount, Param("MAXJOB", "Jobs at once.")] = 0
    max_jobs_per_user: Annotated[MaxCount, Param("MAXJOBPERUSER", "One user's jobs at once.")] = 0
    max_procs: Annotated[MaxCount, Param("MAXPROC", "Processors that jobs may hold.")] = 0
    max_procs_per_user: Annotated[MaxCount, Param("MAXPROCPERUSER", "One user's processors.")] = 0
    max_load: Annotated[float, Param("MAXLOAD", "Replaces NODEMAXLOAD, unless 0.", low=0)] = 0
    access: Annotated[NodeAccess | None, Param("ACCESS", "Replaces NODEACCESSPOLICY.")] = None
    node_type: Annotated[str, Param("NODETYPE", "A label, for people and plugins.")] = ""


UNSET = NodeConfig()


class Availability(Struct, frozen=True):
    """What counts as taken: what jobs hold, what the manager sees in use, or the larger."""

    procs: AvailabilityPolicy = "COMBINED"
    memory: AvailabilityPolicy = "COMBINED"
    swap: AvailabilityPolicy = "COMBINED"
    disk: AvailabilityPolicy = "COMBINED"


class NodeSettings(Struct, frozen=True):
    access: Annotated[NodeAccess, Param("NODEACCESSPOLICY", "Who may share a node.")] = "SHARED"
    allocation: Annotated[
        Literal[
            "FIRSTAVAILABLE",
            "LASTAVAILABLE",
            "MINRESOURCE",
            "CPULOAD",
            "PRIORITY",
            "CONTIGUOUS",
            "MAXBALANCE",
            "FASTEST",
            "LOCAL",
        ],
        Param(
            "NODEALLOCATIONPOLICY",
            "Which nodes a job gets, of those that fit. LOCAL leaves it to a plugin.",
        ),
    ] = "LASTAVAILABLE"
    availability: Annotated[
        Availability,
        Param(
            "NODEAVAILABILITYPOLICY",
            "What counts as in use: what jobs hold (DEDICATED), what the manager measures"
            " (UTILIZED), or both.",
        ),
    ] = Availability()
    load_policy: Annotated[
        Literal["ADJUSTSTATE", "ADJUSTPROCS"],
        Param(
            "NODELOADPOLICY",
            "ADJUSTSTATE closes a node at its maximum load. ADJUSTPROCS counts load as processors"
            " in use.",
        ),
    ] = "ADJUSTSTATE"
    max_load: Annotated[
        float, Param("NODEMAXLOAD", "The load at which a node is full; 0 for none.", low=0)
    ] = 0
    distribution: Annotated[
        Literal["DEFAULT", "PACK", "ROUNDROBIN", "LOCAL"],
        Param("TASKDISTRIBUTIONPOLICY", "How tasks spread over the chosen nodes."),
    ] = "DEFAULT"
    match: Annotated[
        frozenset[Literal["EXACTNODE", "EXACTPROC"]],
        Param(
            "JOBNODEMATCHPOLICY",
            "EXACTNODE gives a job exactly as many nodes as it asks for. EXACTPROC uses only"
            " nodes of exactly the size that it asks for.",
        ),
    ] = frozenset()
    sync_time: Annotated[
        Seconds,
        Param(
            "NODESYNCTIME",
            "How long resources that are in use by no known job are expected to stay so.",
        ),
    ] = 600
    scales_limits: Annotated[
        bool, Param("USEMACHINESPEED", "Divide a job's limit by the SPEED of its slowest node.")
    ] = False
    gres_rates: Annotated[
        tuple[tuple[str, float], ...],
        Format("rates"),
        Param(
            "GRESRATES",
            "How many processors one GPU, or other generic resource, is worth in processor"
            " equivalents and in the bank.",
            adds=True,
        ),
    ] = ()

    set_policy: Annotated[
        Literal["ONEOF", "ANYOF", "FIRSTOF"],
        Param("NODESETPOLICY", "Use one set, any of the sets, or the first set that fits."),
    ] = "ONEOF"
    set_attribute: Annotated[
        Literal["FEATURE", "MEMORY", "PROCSPEED", "NETWORK", "ARCH"] | None,
        Param("NODESETATTRIBUTE", "What the nodes of a set have in common. Turns sets on."),
    ] = None
    set_list: Annotated[Names, Param("NODESETLIST", "The values that make sets.")] = ()
    set_delay: Annotated[
        Seconds, Param("NODESETDELAY", "0 prefers a set; any other value requires one.")
    ] = 0
    set_priority: Annotated[
        Literal["MINLOSS", "BESTFIT", "WORSTFIT", "BESTRESOURCE"],
        Param("NODESETPRIORITYTYPE", "Which of the sets that fit is used."),
    ] = "MINLOSS"
    set_tolerance: Annotated[
        float, Param("NODESETTOLERANCE", "Relative spread of PROCSPEED within a set.", low=0)
    ] = 0

    named: Mapping[str, NodeConfig] = {}
    """Those that have a NODECFG line, DEFAULT among them."""

    def get(self, name: str) -> NodeConfig:
        return self.named.get(name) or self.named.get("DEFAULT", UNSET)

    @property
    def floating(self) -> Counts:
        return self.named.get(GLOBAL, UNSET).gres


def match_hosts(patterns: Names, nodes: Iterable[str]) -> list[str]:
    """The nodes that a HOSTLIST selects, in their given order.

    A plain name that ends in a digit selects that node alone, with or without its domain, so n1
    does not take n10. Anything else is a regular expression that may match any part of a name.
    """
    if "ALL" in patterns:
        return list(nodes)
    plain = {pattern.lower() for pattern in patterns if re.fullmatch(r"[\w.-]*\d", pattern)}
    searches = [re.compile(p, re.IGNORECASE).search for p in patterns if p.lower() not in plain]
    return [
        node
        for node in nodes
        if (name := node.lower()) in plain
        or name.partition(".")[0] in plain
        or (searches and any(search(node) for search in searches))
    ]
