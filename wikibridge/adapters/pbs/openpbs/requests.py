"""What a job or reservation asks for with `select` and `place`. A bad one raises ValueError."""

import re
from typing import Any

from msgspec.structs import replace

from wikibridge.adapters.pbs.openpbs.definitions import counted_as, definition
from wikibridge.adapters.pbs.openpbs.vnodes import BY_VNODE, feature_of, is_condition
from wikibridge.adapters.pbs.site import Listed, PbsSite
from wikibridge.adapters.pbs.values import Attributes, count
from wikibridge.model import Counts, Job, Layout, Request

_FOR_THE_MOM = ("mpiprocs", "ompthreads", "nchunk")
_ARRANGEMENTS = ("free", "pack", "scatter", "vscatter")
_SHARINGS = ("shared", "excl", "exclhost")


def with_chunks(job: Job, attributes: Attributes, site: PbsSite) -> Listed:
    """`schedselect` is the select statement with the queue's and server's defaults filled in."""
    select = attributes.get("schedselect") or attributes.get("Resource_List.select", "1")
    parts = [_part(text, site) for text in _split(select, "+")]
    if not parts:
        raise ValueError("it selects nothing")
    layout = _layout(attributes.get("Resource_List.place", ""), job.job_class, site)
    job = replace(job, requests=tuple(request for request, _, _ in parts), layout=layout)
    if job.tasks > 1 and layout.arrangement != "pack":
        job = excluding(job, site.single_vnode_only)
    conditions = {condition for _, _, asked in parts for condition in asked}
    return Listed(
        # A queue has no slots: a vnode is in it or not.
        replace(job, class_slots=0),
        chunks=tuple(amounts for _, amounts, _ in parts),
        conditions=frozenset(conditions | {BY_VNODE} if "vnode" in layout.groups else conditions),
    )


def excluding(job: Job, vnodes: frozenset[str]) -> Job:
    requests = (replace(each, excluded_hosts=each.excluded_hosts | vnodes) for each in job.requests)
    return replace(job, requests=tuple(requests)) if vnodes else job


def _split(text: str, separator: str) -> list[str]:
    """A value in quotes may hold the separator."""
    return re.findall(rf"""(?:"[^"]*"|'[^']*'|[^{separator}])+""", text)


def _part(text: str, site: PbsSite) -> tuple[Request, Counts, list[tuple[str, str]]]:
    """Read `2:ncpus=4:mem=1gb:fast=True`: the request, its exact amounts and its conditions."""
    items = _split(text, ":") or ["1"]
    if not (tasks := 1 if "=" in items[0] else count(items.pop(0))):
        raise ValueError(f"{text} asks for no chunks")
    pairs = (item.partition("=") for item in items)
    wants = {name: value.strip("\"'") for name, _, value in pairs if name not in _FOR_THE_MOM}
    vnode, arch = wants.pop("vnode", ""), wants.pop("arch", "")
    # A mom reports no vmem unless told to. It then only enforces what a job asked for.
    if "vmem" not in site.units:
        wants.pop("vmem", None)
    exact, features, conditions = {"ncpus": 1}, set(), []
    for name, value in wants.items():
        resource = definition(name, site)
        if not resource.consumed_on_vnodes:
            features.add(feature_of(name, value, resource))
            conditions += [(name, value)] if is_condition(value, resource) else []
        elif (amount := resource.amount(value)) < 0:
            raise ValueError(f"{name}={value} is negative")
        elif amount or name == "ncpus":
            exact[name] = amount
    rows = counted(exact, site)
    request = Request(
        tasks,
        rows.pop("procs"),
        memory=rows.pop("memory", 0),
        swap=rows.pop("swap", 0),
        gres=tuple((row.removeprefix("gres:"), amount) for row, amount in rows.items()),
        features=(frozenset(features),) if features else (),
        arch=arch,
        hosts=((vnode, tasks),) if vnode else (),
    )
    return request, tuple(exact.items()), conditions


def counted(exact: dict[str, int], site: PbsSite) -> dict[str, int]:
    """Restate exact amounts as the scheduler counts them."""
    rows = ((counted_as(name, site), amount) for name, amount in exact.items())
    return {row: unit.needed(amount) for (row, unit), amount in rows}


def _layout(place: str, queue: str, site: PbsSite) -> Layout:
    groups = site.queues[queue].group_keys if queue in site.queues else ()
    # A reservation's vnodes have been grouped already.
    layout = replace(
        site.grouping, groups=() if queue in site.reservations else groups or site.grouping.groups
    )
    for item in _split(place, ":"):
        word: Any = item.lower()
        if word in _ARRANGEMENTS:
            layout = replace(layout, arrangement=word)
        elif word in _SHARINGS:
            layout = replace(layout, sharing=word)
        elif word.startswith("group="):
            layout = replace(layout, groups=(item.partition("=")[2],))
        else:
            raise ValueError(f"place={item} is not known")
    return layout if layout.groups else Layout(layout.arrangement, layout.sharing)
