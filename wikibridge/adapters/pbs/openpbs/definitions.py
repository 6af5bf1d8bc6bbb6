"""The server's definitions of resources, and the settings of its placement sets."""

from typing import Any, get_args, get_type_hints

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs.client import Client, outcome_of
from wikibridge.adapters.pbs.resources import MEGABYTES, Resource, Unit
from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.adapters.pbs.values import Attributes, flag, stanzas, words
from wikibridge.model import Layout, Status

_LIST = b"list sched default\nlist resource\n"
_TYPES = get_args(get_type_hints(Resource)["type"])

# qmgr lists only the site's own resources. These are the ones that every server has.
_BUILT_IN = {
    name: resource
    for resource, names in (
        (Resource("long", "hnq"), "ncpus naccelerators"),
        (Resource("size", "hnq"), "mem vmem hbmem accelerator_memory"),
        (Resource("long", "hq"), "mpiprocs"),
        (Resource("long", "h"), "ompthreads nchunk"),
        (Resource("long", "q"), "nodect hpm"),
        (Resource("long"), "walltime soft_walltime min_walltime max_walltime cput pcput"),
        (Resource("long"), "cpupercent nice ssinodes start_time pcap_node pcap_accelerator"),
        (Resource("size"), "file pmem pvmem"),
        (Resource("boolean", "h"), "accelerator"),
        (Resource("string", "h"), "arch host vnode accelerator_model"),
        (Resource("string_array", "h"), "vntype aoe eoe accelerator_group"),
        (Resource("string"), "software site select place nodes nodemask pe_mask partition"),
        (Resource("string"), "pstate pgov exec_vnode"),
        (Resource("string_array"), "resc preempt_targets"),
        (Resource("float"), "energy"),
    )
    for name in names.split()
}
_OWN_ROWS = {"ncpus": "procs", "mem": "memory", "vmem": "swap"}


async def read_definitions(
    client: Client, server: Attributes
) -> tuple[dict[str, Resource], Layout]:
    """Return the resources by name, and the server's rules for grouping vnodes."""
    done = await client.run(["qmgr"], stdin=_LIST)
    schedulers = dict(stanzas(done.stdout, "Sched"))
    if not schedulers or outcome_of(done).status in (Status.UNSENT, Status.UNKNOWN):
        raise ManagerError(f"qmgr cannot list the resources: {done.complaint}")
    resources = dict(_BUILT_IN)
    for name, definition in stanzas(done.stdout, "Resource"):
        kind: Any = definition.get("type")
        if kind in _TYPES:
            resources[name] = Resource(kind, definition.get("flag", ""))
    scheduler = schedulers.popitem()[1]
    keys = server.get("node_group_key", "") if flag(server.get("node_group_enable")) else ""
    return resources, Layout(
        groups=tuple(words(keys)),
        ungrouped=not flag(scheduler.get("only_explicit_psets")),
        outgrows_groups=not flag(scheduler.get("do_not_span_psets")),
    )


def counted_as(name: str, site: PbsSite) -> tuple[str, Unit]:
    """Return the name that a consumable resource has in a `Share`, and its unit there."""
    if name in _OWN_ROWS:
        return _OWN_ROWS[name], Unit("", 1) if name == "ncpus" else MEGABYTES
    unit = site.units.get(name) or site.resources[name].unit(0)
    return f"gres:{name}{unit.suffix}", unit


def definition(name: str, site: PbsSite) -> Resource:
    """Raises ValueError."""
    if name not in site.resources:
        raise ValueError(f"the server does not define the resource {name}")
    return site.resources[name]
