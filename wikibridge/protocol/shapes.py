"""The fields of a job record that make up its requests."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from wikibridge.model import Bound, Request
from wikibridge.protocol import records
from wikibridge.protocol.fields import JOB_FIELDS, Place
from wikibridge.protocol.hosts import expand_hosts, parse_task_list
from wikibridge.protocol.limits import MAX_COUNT, MAX_HOSTS

Shape: TypeAlias = tuple[tuple[str, tuple[int, Any]], ...]
"""Field names, each with the index of its request and its value."""

HOST_FIELDS = frozenset(("HOSTLIST", "EXCLUDE_HOSTLIST"))

_DEFAULTS = Request()
_BOUND_FIELDS: dict[Any, str] = {"memory": "RMEM", "disk": "RDISK", "swap": "RSWAP"}
_SIMPLE = tuple(
    field
    for field in JOB_FIELDS
    if field.place is Place.REQUEST
    and field.attribute not in ("tasks", "features", "bounds")
    and field.name != "ONENODE"
)


def read_requests(shape: Shape) -> tuple[Request, ...]:
    """Raises ValueError or RemoteProtocolError."""
    groups: dict[int, dict[str, Any]] = {0: {}}
    for name, (index, value) in shape:
        groups.setdefault(index, {})[name] = value
    if max(groups) >= len(groups):
        raise ValueError("its requests are not numbered R1, R2 and so on without a gap")
    requests, hosts = [], 0
    for index in range(len(groups)):
        request = _read_request(groups[index])
        requests.append(request)
        hosts += len(request.hosts) + len(request.excluded_hosts)
        if hosts > 2 * MAX_HOSTS:
            raise ValueError(f"its requests name more than {2 * MAX_HOSTS} hosts")
    check_size(requests)
    return tuple(requests)


read_cached_requests = lru_cache(maxsize=4096)(read_requests)


def check_size(requests: Sequence[Request]) -> None:
    if sum(request.tasks * request.procs for request in requests) > MAX_COUNT:
        raise ValueError(f"it asks for more than {MAX_COUNT} processors")


def _read_request(fields: dict[str, Any]) -> Request:
    values = {JOB_FIELDS[name].attribute: value for name, value in fields.items()}
    values["nodes"] = _read_nodes(fields)
    features = fields.get("RFEATURES")
    values["features"] = fields.get("RANYFEATURES", (features,) if features else ())
    values["bounds"] = fields["RBOUNDS"] if "RBOUNDS" in fields else _read_bounds(fields)
    if "hosts" in values:
        values["hosts"] = parse_task_list(values["hosts"])
    if "excluded_hosts" in values:
        values["excluded_hosts"] = frozenset(expand_hosts(values["excluded_hosts"]))
    values["procs"] = values.get("procs") or 1
    values["tasks"] = (
        values.get("tasks")
        or values.get("nodes", 0) * (values.get("tasks_per_node") or 1)
        or sum(tasks for _, tasks in values.get("hosts", ()))
        or 1
    )
    return Request(**values)


def _read_nodes(fields: dict[str, Any]) -> int:
    if fields.get("ONENODE"):
        return 1
    nodes: int = fields.get("NODES", 0)
    # NODES=1 is the specification's default, which managers send for jobs of any width.
    return 0 if nodes == 1 and not fields.get("MAXNODES") else nodes


def _read_bounds(fields: dict[str, Any]) -> tuple[Bound, ...]:
    return tuple(
        Bound(resource, fields.get(name + "CMP", ">="), fields[name])
        for resource, name in _BOUND_FIELDS.items()
        if fields.get(name)
    )


def write_requests(requests: Sequence[Request]) -> list[str]:
    items = _write_request(requests[0])
    for index, request in enumerate(requests[1:], 1):
        items += [f"R{index}.{item}" for item in _write_request(request)]
    return items


def _write_request(request: Request) -> list[str]:
    fields: dict[str, Any] = {"TASKS": request.tasks}
    for field in _SIMPLE:
        value = getattr(request, field.attribute)
        if value != getattr(_DEFAULTS, field.attribute):
            fields[field.name] = value
    if _read_nodes(fields) != request.nodes:
        fields["ONENODE"] = True
    # The standard fields say as much as they can, for readers that know no others.
    if request.features and (common := frozenset.intersection(*request.features)):
        fields["RFEATURES"] = common
    if len(request.features) > 1:
        fields["RANYFEATURES"] = request.features
    for bound in request.bounds:
        name = _BOUND_FIELDS.get(bound.resource)
        if name and name not in fields:
            fields[name] = bound.amount
            if bound.comparison != ">=":
                fields[name + "CMP"] = bound.comparison
    if _read_bounds(fields) != request.bounds:
        fields["RBOUNDS"] = request.bounds
    return [records.write_item(JOB_FIELDS[name], value) for name, value in fields.items()]
