"""Queues, which the scheduler knows as classes."""

import functools
import re
from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.pbs.limits import Limits, read_limits
from wikibridge.adapters.pbs.resources import Resource
from wikibridge.adapters.pbs.values import Attributes, flag, words
from wikibridge.model import Counts, Node


class Queue(Struct, frozen=True):
    name: str
    limits: Limits
    priority: int = 0
    routes: bool = False
    started: bool = True
    features: frozenset[str] = frozenset()
    """Every job in it needs these."""
    hosts: frozenset[str] = frozenset()
    """The only nodes that it may use; empty for all."""
    max_procs: int = 0
    """This and the next bound one job; 0 for no bound."""
    max_nodes: int = 0
    group_keys: tuple[str, ...] = ()
    """On OpenPBS, the resources that make its placement sets."""


def read_queue(name: str, attributes: Attributes, resources: Mapping[str, Resource]) -> Queue:
    def number(key: str) -> int:
        return int(attributes.get(key, 0))

    needed = re.split("[:+,]", attributes.get("resources_default.neednodes", ""))
    # With acl_host_enable, the list names the hosts that may submit. Without, Maui takes it
    # for the queue's nodes, and sites rely on that.
    hosts = "" if flag(attributes.get("acl_host_enable")) else attributes.get("acl_hosts", "")
    return Queue(
        name,
        read_limits(attributes, f"in queue {name}", resources),
        priority=number("Priority"),
        routes=attributes.get("queue_type", "").lower().startswith("r"),
        started=flag(attributes.get("started")),
        features=frozenset(w for w in needed if w and not w.isdigit() and "=" not in w),
        hosts=frozenset(words(hosts.replace("+", ","))),
        max_procs=number("resources_max.ncpus"),
        max_nodes=number("resources_max.nodect"),
        group_keys=tuple(words(attributes.get("node_group_key", ""))),
    )


def with_classes(nodes: Mapping[str, Node], queues: Collection[Queue]) -> dict[str, Node]:
    """Give each node the queues that may use it, with a slot for every processor.

    A node that has a class already is kept for that queue, which then uses no others.
    """
    private = {name for node in nodes.values() for name, _ in node.classes}
    public = [queue for queue in queues if not queue.routes and queue.name not in private]
    everywhere = tuple(queue.name for queue in public if not queue.hosts)
    listed_in: dict[str, tuple[str, ...]] = {}
    for queue in public:
        for host in queue.hosts:
            listed_in[host] = (*listed_in.get(host, ()), queue.name)

    @functools.cache
    def slots(names: tuple[str, ...], procs: int) -> Counts:
        return tuple((name, procs) for name in everywhere + names)

    return {
        name: replace(
            node,
            classes=node.classes
            or slots(listed_in.get(name) or listed_in.get(node.host, ()), node.procs),
        )
        for name, node in nodes.items()
    }
