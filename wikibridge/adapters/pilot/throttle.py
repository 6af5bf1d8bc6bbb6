"""Shows a site's limit on jobs to the scheduler, as limits on its nodes."""

from collections.abc import Iterator

from msgspec.structs import replace

from wikibridge.adapters.pilot.sites import Site
from wikibridge.model import Node, NodeState


def throttled_nodes(site: Site, now: float) -> Iterator[Node]:
    """Share out the jobs that it may still take, first to the workers that last longest."""
    spare = site.spare(now)
    for block in sorted(site.blocks.values(), key=lambda block: -site.time_left(block, now)):
        for worker in block.workers:
            node = worker.describe()
            free = node.procs - worker.used_procs
            share = min(spare, free)
            spare -= share
            if share == free:
                yield node
            elif allowed := len(worker.jobs) + share:
                yield replace(node, max_tasks=allowed)
            else:
                cause = "is resting" if site.resting(now) else "runs all that its score allows"
                yield replace(node, state=NodeState.DRAINED, note=f"site {site.name} {cause}")
