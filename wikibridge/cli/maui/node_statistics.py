"""The layout of `showstats -n`: nodes by their memory."""

from collections.abc import Iterator
from itertools import groupby

from wikibridge.cli.display import percent
from wikibridge.control.views import NodeUse


def node_statistics(nodes: list[NodeUse], *, summary: bool) -> Iterator[str]:
    ordered = sorted(nodes, key=lambda node: node.memory)
    sizes = {size: list(same) for size, same in groupby(ordered, lambda node: node.memory)}
    yield from ("", "", "Memory Requirement Breakdown:", "", "  Memory  Proc Percent")
    for heading, same in (*sizes.items(), ("TOTAL", nodes)):
        yield f"{heading:>8} {len(same):>5} {percent(len(same), len(nodes)):>7.2f}"
    yield from ("", "", "Node Statistics", "")
    for size, same in sizes.items():
        if not summary:
            yield from (f"{size}MB Nodes", "            NodeName Available      Busy NodeState")
            for node in same:
                yield f"{node.name:>20} {node.up:>9.2%} {node.busy:>9.2%} {node.state:>9}"
        yield f"Summary: {len(same):>4} {size}MB Nodes  {_shares(same)}"
        yield from [""] * (not summary)
    yield f"System Summary: {len(nodes):>4} Nodes  {_shares(nodes)}"


def _shares(nodes: list[NodeUse]) -> str:
    def pair(up: float, busy: float) -> str:
        return f"{percent(up, len(nodes)):>6.2f}% Avail  {percent(busy, len(nodes)):>6.2f}% Busy"

    so_far = pair(sum(node.up for node in nodes), sum(node.busy for node in nodes))
    up = sum(node.state in ("Idle", "Running", "Busy") for node in nodes)
    return f"{so_far}  (Current: {pair(up, sum(node.state == 'Busy' for node in nodes))})"
