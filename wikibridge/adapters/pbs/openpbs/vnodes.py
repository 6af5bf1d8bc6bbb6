"""Turns vnodes into nodes. What a resource's value means depends on its definition."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.pbs.nodes import node_state
from wikibridge.adapters.pbs.openpbs.definitions import counted_as
from wikibridge.adapters.pbs.resources import Resource, Unit
from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.adapters.pbs.values import Attributes, flag, group, listed_values, words
from wikibridge.model import Node, NodeState, Sharing
from wikibridge.protocol.limits import MAX_COUNT

_LIMITS = {
    "max_running": "use MAXJOB in its NODECFG instead",
    "max_user_run": "use MAXJOBPERUSER in its NODECFG instead",
    "max_group_run": "set it on a queue instead",
}
BY_VNODE = ("vnode", "")
"""The condition of a job that is grouped by `vnode`, which is otherwise no feature."""
_PROVISIONED = ("aoe", "eoe")


class Vnode(Struct, frozen=True):
    node: Node
    """All but its resources."""
    has: dict[str, int] = {}
    """This and the next are the exact amounts of consumable resources."""
    assigned: dict[str, int] = {}
    values: dict[str, str] = {}
    """The other resources. `@name` stands for the value that another vnode has."""
    exclusive: bool = False
    """A job has it to itself."""
    reservable: bool = True
    single_only: bool = False
    fault: str = ""


def read_vnode(name: str, attributes: Attributes, resources: Mapping[str, Resource]) -> Vnode:
    """Raises ValueError."""
    get = attributes.get
    available, assigned = (group(attributes, f"resources_{x}") for x in ("available", "assigned"))
    # A vnode is as it was last provisioned, whatever else it could become.
    for resource in _PROVISIONED:
        available[resource] = get(f"current_{resource}", "")
    kinds = {key: resources[key] for key in available if available[key] and key in resources}
    # One that is shared from another vnode is drawn from that one, like any part of a chunk.
    own = [
        key for key, kind in kinds.items() if kind.consumed_on_vnodes and available[key][0] != "@"
    ]
    has = {key: kinds[key].amount(available[key]) for key in own}
    if has.get("ncpus", 0) > MAX_COUNT:
        raise ValueError(f"{has['ncpus']} processors are above the limit of {MAX_COUNT}")
    states = words(get("state", ""))
    state = node_state(get("state", ""), has_jobs=bool(get("jobs")))
    limit = next((key for key in _LIMITS if key in attributes), "")
    fault = limit and f"the limit {limit} on vnode {name} cannot be enforced: {_LIMITS[limit]}"
    sharing: Any = get("sharing")
    host = available.get("host", "").lower()
    node = Node(
        name,
        NodeState.DRAINING if fault and state.usable else state,
        classes=((attributes["queue"], has.get("ncpus", 0)),) if "queue" in attributes else (),
        note=fault or get("comment", ""),
        host=host,
        sharing=sharing if sharing in get_args(Sharing) else "",
    )
    return Vnode(
        node,
        has,
        {key: kinds[key].amount(assigned[key]) for key in own if key in assigned},
        {key: available[key] for key, kind in kinds.items() if not kind.consumed_on_vnodes},
        exclusive="job-exclusive" in states,
        reservable=get("resv_enable") != "False" and "queue" not in attributes,
        single_only=flag(get("no_multinode_jobs")),
        fault=fault,
    )


def units_of(vnodes: Collection[Vnode], resources: Mapping[str, Resource]) -> dict[str, Unit]:
    largest: dict[str, int] = {}
    for vnode in vnodes:
        for name, amount in vnode.has.items():
            if amount > largest.get(name, 0):
                largest[name] = amount
    return {name: resources[name].unit(amount) for name, amount in largest.items()}


def feature_of(name: str, value: str, resource: Resource) -> str:
    """Name the feature of the vnodes that suit a request for a resource that is not consumed."""
    if resource.numeric:
        return f"{name}>={resource.text(resource.amount(value))}"
    if resource.type == "boolean":
        return name if _is_true(value) else f"{name}=False"
    return f"{name}={value.lower() if name == 'host' else value}"


def is_condition(value: str, resource: Resource) -> bool:
    """Whether vnodes get the feature for this request only while some job asks for it."""
    return resource.numeric or (resource.type == "boolean" and not _is_true(value))


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "t", "y", "1")


def as_node(
    vnode: Vnode,
    vnodes: Mapping[str, Vnode],
    site: PbsSite,
    conditions: Collection[tuple[str, str]],
    spare: Counter[str],
) -> Node:
    """`spare` is what a running reservation has of it and its jobs do not use, by row."""
    values = {
        name: vnodes[text[1:]].values.get(name, "")
        if text[0] == "@" and text[1:] in vnodes
        else text
        for name, text in vnode.values.items()
    }
    arch = values.get("arch", "")
    if BY_VNODE not in conditions:
        values.pop("vnode", None)
    sizes, free = {}, {}
    for name, amount in vnode.has.items():
        row, unit = counted_as(name, site)
        sizes[row] = unit.offered(amount)
        left = unit.offered(amount - vnode.assigned.get(name, 0)) + max(spare[row], 0)
        free[row] = 0 if vnode.exclusive else min(left, sizes[row])
    gres = [row for row in sizes if row.startswith("gres:") and sizes[row]]
    return replace(
        vnode.node,
        procs=sizes.get("procs", 0),
        memory=sizes.get("memory", 0),
        swap=sizes.get("swap", 0),
        gres=tuple((row.removeprefix("gres:"), sizes[row]) for row in gres),
        features=_features(values, site, conditions),
        arch=arch,
        free_procs=0 if vnode.node.state is NodeState.BUSY else free.get("procs", 0),
        free_memory=free.get("memory"),
        free_swap=free.get("swap"),
        free_gres=tuple((row.removeprefix("gres:"), free[row]) for row in gres),
    )


def _features(
    values: Mapping[str, str], site: PbsSite, conditions: Collection[tuple[str, str]]
) -> frozenset[str]:
    features = set()
    for name, text in values.items():
        resource = site.resources[name]
        for value in listed_values(text):
            if not is_condition(value, resource):
                features.add(feature_of(name, value, resource))
    for name, value in conditions:
        if value and (kind := site.resources.get(name)) and _meets(values.get(name), value, kind):
            features.add(feature_of(name, value, kind))
    return frozenset(features)


def _meets(has: str | None, asked: str, resource: Resource) -> bool:
    """A resource that a vnode lacks is false or zero there."""
    if not resource.numeric:
        return not _is_true(has or "")
    try:
        return resource.amount(has or "0") >= resource.amount(asked)
    except ValueError:
        return False
