"""Nodes as Slurm's files and `scontrol` describe them, or as `pbsnodes` does."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from wikibridge.adapters.pbs.values import MB, count, size, words
from wikibridge.adapters.slurm.gres import read_gres
from wikibridge.errors import WikibridgeError
from wikibridge.model import Node
from wikibridge.model.allocation import GPU
from wikibridge.model.nodes import SWITCH
from wikibridge.protocol.hosts import expand_hosts
from wikibridge.simulator.workload import TraceError

_PAIR = re.compile(r'(?<!\S)(\w+)\s?=("[^"]*"|\S*)')
_COMMENT = re.compile(r"(?m)^\s*#.*|#(?!\d).*")
"""scontrol prints the kernel's version, which has a `#1`."""
_CONTINUATION = re.compile(r"(?i)\\\n|\n[ \t]+(?!\s|(?:node|partition|switch)name=|nodeset=)")
_PBS_SIZE = re.compile(r"\s+(np|resources_available\.ncpus) = ")


def is_slurm(lines: Sequence[str]) -> bool:
    return any(line.lstrip().lower().startswith("nodename=") for line in lines)


def is_pbs(lines: Sequence[str]) -> bool:
    return any(map(_PBS_SIZE.match, lines))


def read_slurm(lines: Sequence[str]) -> list[Node]:
    """Read the NodeName, PartitionName and SwitchName lines. Raises TraceError."""
    nodes: dict[str, Node] = {}
    defaults: defaultdict[str, dict[str, str]] = defaultdict(dict)
    groups: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
    for line in _CONTINUATION.sub(" ", _COMMENT.sub("", "\n".join(lines))).splitlines():
        pairs = [(k.lower(), v.strip('"')) for k, v in _PAIR.findall(line)]
        kind, name = pairs[0] if pairs else ("", "")
        # Free text, such as a Reason, comes after the fields that it might imitate.
        fields = defaults[kind] | dict(reversed(pairs))
        try:
            if name.upper() == "DEFAULT":
                defaults[kind] = fields
            elif kind == "nodename" and "FUTURE" not in fields.get("state", "").upper():
                node = _slurm_node(fields)
                nodes |= {each: replace(node, name=each) for each in expand_hosts(name)}
            elif kind in ("partitionname", "switchname", "nodeset"):
                groups[kind][name] = expand_hosts(fields.get("nodes") or fields.get("switches", ""))
        except (ValueError, WikibridgeError) as error:
            raise TraceError(f"{line.split()[0][:80]}: {error}") from error
    for partition, listed in groups["partitionname"].items():
        members = _members(listed, groups["nodeset"])
        for name in list(nodes) if "ALL" in members else nodes.keys() & members:
            classes = dict(nodes[name].classes) | {partition: nodes[name].procs}
            nodes[name] = replace(nodes[name], classes=tuple(classes.items()))
    for switch, listed in groups["switchname"].items():
        for name in nodes.keys() & _members(listed, groups["switchname"]):
            nodes[name] = replace(nodes[name], features=nodes[name].features | {SWITCH + switch})
    return list(nodes.values())


def _members(listed: Sequence[str], groups: Mapping[str, Sequence[str]]) -> set[str]:
    """The names, and those in the groups that they name, at any depth."""
    found, unread = set(listed), list(listed)
    while unread:
        new = set(groups.get(unread.pop(), ())) - found
        found |= new
        unread += new
    return found


def _switches(fields: Mapping[str, str]) -> list[str]:
    return [SWITCH + name for name in words(fields.get("switch", ""))]


def _slurm_node(fields: Mapping[str, str]) -> Node:
    def number(*names: str, default: int = 1) -> int:
        return next((count(fields[name]) for name in names if name in fields), default)

    def listed(*names: str) -> list[str]:
        return words(next(filter(None, map(fields.get, names)), "").replace("(null)", ""))

    sockets = number("sockets", default=number("boards") * number("socketsperboard"))
    threads = sockets * number("corespersocket") * number("threadspercore")
    procs = number("cpuefctv", "cputot", "cpus", "procs", default=threads)
    memory = fields.get("realmemory", "0")
    if not (memory.isdecimal() and len(memory) < 10):
        raise ValueError(f"RealMemory={memory} is not a number of MB")
    return Node(
        "",
        procs=procs,
        memory=int(memory),
        gres=tuple(read_gres(fields.get("gres")).items()),
        features=frozenset(listed("availablefeatures", "features", "feature") + _switches(fields)),
        classes=tuple(dict.fromkeys(listed("partitions"), procs).items()),
    )


def read_pbs(lines: Sequence[str]) -> list[Node]:
    """The vnodes of a host become one node, since accounting records count hosts."""
    blocks: dict[str, dict[str, str]] = {}
    fields: dict[str, str] = {}
    for line in lines:
        if not line[0].isspace():
            fields = blocks[line] = {}
        elif " = " in line:
            key, _, value = line.strip().removeprefix("resources_available.").partition(" = ")
            fields[key] = value
    sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    described: dict[str, Mapping[str, str]] = {}
    for name, fields in blocks.items():
        get, host = fields.get, fields.get("host", name)
        physical = re.search(r"physmem=(\w+)", get("status", ""))
        try:
            sizes[host].update(
                procs=count(get("np") or get("ncpus", "0")),
                memory=size(physical[1] if physical else get("mem", "").partition("@")[0]) // MB,
                gpus=count(get("gpus") or get("ngpus", "0").partition("@")[0] or "0"),
            )
        except ValueError as error:
            raise TraceError(f"node {name[:80]}: {error}") from error
        described.setdefault(host, fields)
    # A node that is down reports no memory. It gets the least that any has for each processor.
    known = (has for has in sizes.values() if has["memory"] and has["procs"])
    least = min((Fraction(has["memory"], has["procs"]) for has in known), default=Fraction())
    return [
        Node(
            host,
            procs=has["procs"],
            memory=has["memory"] or int(least * has["procs"]),
            gres=((GPU, has["gpus"]),) if has["gpus"] else (),
            features=frozenset(
                words(described[host].get("properties", "")) + _switches(described[host])
            ),
        )
        for host, has in sizes.items()
        if has["procs"]
    ]
