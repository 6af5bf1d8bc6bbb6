"""Puts each job under as few network switches as have room for it now.

NODECFG[n1] FEATURES=switch1
PLUGIN few_switches.py:FewSwitches prefix=switch
"""

from collections import defaultdict

from wikibridge.model import Node
from wikibridge.scheduler.interfaces import NodeOffer


class FewSwitches:
    def __init__(self, prefix: str = "switch") -> None:
        """A node's switch is its feature that begins with `prefix`."""
        self.prefix = prefix

    def switch_of(self, node: Node) -> str:
        return min((name for name in node.features if name.startswith(self.prefix)), default="")

    def choose_nodes(self, offer: NodeOffer) -> list[int] | None:
        request = offer.request
        if request.hosts:
            return None
        each = request.tasks_per_node or -(-request.tasks // (request.nodes or request.tasks))
        under: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(offer.nodes):
            if offer.room[position] >= each:
                under[self.switch_of(node)].append(position)

        def room(positions: list[int]) -> int:
            return each * len(positions) if request.nodes else int(offer.room[positions].sum())

        groups, chosen = sorted(under.values(), key=room), []
        while groups:
            # The smallest switch that finishes the job leaves the larger ones to larger jobs.
            for group in groups:
                if room(chosen + group) >= request.tasks:
                    return chosen + group
            chosen += groups.pop()
        return None
