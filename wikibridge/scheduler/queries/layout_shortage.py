"""Says what a job with a `Layout` lacks, whose tasks may draw on several nodes of a host."""

from collections.abc import Callable

import numpy as np

from wikibridge.model import Layout
from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.placement.layouts import by_host, tasks_that_fit
from wikibridge.scheduler.placement.placer import Attempt, Placer
from wikibridge.scheduler.state.hosts import OWN_HOST, exclusions, host_numbers, open_nodes
from wikibridge.scheduler.state.requests import Need
from wikibridge.text import counted


def layout_lack(
    placer: Placer,
    attempt: Attempt,
    layout: Layout,
    within: Mask,
    state: str,
    resource: Callable[[Need, int], tuple[str, str]],
) -> tuple[str, str]:
    """Return the rule and the words. `resource` gives those for a row of the planner."""
    table, needs = placer.table, attempt.record.shape.needs
    level, hosts = np.maximum(attempt.level, 0), host_numbers(table)
    unit = "node" if layout.arrangement == "vscatter" else "host"
    is_open = open_nodes(layout, table, attempt.level)

    def pools(nodes: Mask) -> Ints:
        usable = level * nodes
        return usable if unit == "node" else by_host(usable, hosts)

    def room(need: Need, nodes: Mask) -> int:
        fits = tasks_that_fit(need.draws, pools(nodes)).clip(0, need.request.tasks)
        if layout.arrangement == "pack":
            return int(fits.max(initial=0))
        return int(fits.sum() if layout.arrangement == "free" else np.count_nonzero(fits))

    for need in needs:
        nodes, tasks = placer.matching(need.match) & within, need.request.tasks
        which = f"in its request {need.index + 1}, " if len(needs) > 1 else ""
        where = f"the {counted(int(nodes.sum()), 'node')} that it can use"
        for row, amount in need.draws:
            (rule, noun), amounts = resource(need, row), pools(nodes)[row]
            if (most := int(amounts.max(initial=0))) < amount and amount > 1:
                largest = f"no {unit} that it can use has more than {most} {state}"
                return rule, f"{which}each task needs {counted(amount, noun)}, and {largest}"
            if (total := int(amounts.sum())) < amount * tasks:
                wanted = counted(amount * tasks, noun)
                return rule, f"{which}it needs {wanted}, with {total} {state} on {where}"
        if (fit := room(need, nodes)) < tasks:
            rules = {
                "pack": "all of its tasks must be on one host",
                "free": "each task must be within one host",
            }
            rule = rules.get(layout.arrangement, f"each task needs a {unit} of its own")
            return (
                "nodes",
                f"{which}{rule}, so {fit} of its {counted(tasks, 'task')} fit on {where}",
            )
        if (fit := room(need, nodes & is_open)) < tasks:
            whole = "hosts" if (exclusions(layout, table)[nodes] == OWN_HOST).any() else "nodes"
            fitting = f"{fit} of its {counted(tasks, 'task')} fit on {where}"
            return "node access", f"{which}it needs {whole} to itself, so {fitting}"
    if layout.groups:
        alike = " or ".join(layout.groups)
        return (
            "node set",
            f"its nodes must have the same {alike}, and no such group is large enough",
        )
    if len(needs) > 1:
        placed = "" if layout.arrangement == "free" else f" with place={layout.arrangement}"
        return "resources", f"its {len(needs)} requests do not all fit at once{placed}"
    return "nodes", "it does not fit within the limits of its nodes, or the rest of its reservation"
