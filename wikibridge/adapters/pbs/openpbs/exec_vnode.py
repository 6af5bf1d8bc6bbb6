"""Reads and writes lists such as `(a:ncpus=2)+(b[0]:ncpus=4+b[1]:ncpus=2)`.

Each pair of brackets is one chunk, in the order of the select statement. The server counts only
what the list names. Bare vnodes at the end are the rest of an exclusive host.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from wikibridge.adapters.pbs.openpbs.definitions import counted_as
from wikibridge.adapters.pbs.openpbs.requests import counted
from wikibridge.adapters.pbs.placement import amounts_of
from wikibridge.adapters.pbs.site import Listed, PbsSite
from wikibridge.model import Node, Placement, Request, Share

_CHUNK = re.compile(r"\(([^()]*)\)|([^()+]+)")


def read_exec_vnode(text: str, requests: Sequence[Request], site: PbsSite) -> Placement:
    """Raises ValueError."""
    owners = itertools.chain.from_iterable(
        itertools.repeat(index, request.tasks) for index, request in enumerate(requests)
    )
    tasks: Counter[tuple[str, int]] = Counter()
    taken: dict[tuple[str, int], dict[str, int]] = {}
    for number, (bracketed, bare) in enumerate(_CHUNK.findall(text)):
        owner = next(owners, None)
        for place, piece in enumerate((bracketed or bare).split("+")):
            vnode, *items = piece.split(":")
            key = (vnode, owner or 0)
            tasks[key] += owner is not None and not place
            amounts = taken.setdefault(key, {"ncpus": 0})
            for name, _, value in (item.partition("=") for item in items):
                resource = site.resources.get(name)
                # One with the flag f is consumed on the job's first vnode alone.
                if resource and resource.consumed_on_vnodes:
                    if "n" in resource.flags or not (number or place):
                        amounts[name] = amounts.get(name, 0) + resource.amount(value)
    shares = []
    for (vnode, index), exact in taken.items():
        plain, rows = Share(vnode, tasks[vnode, index], index), counted(exact, site)
        usual = plain.tasks and requests and +Counter(rows) == +amounts_of(requests[index], plain)
        shares.append(
            plain if usual else Share(vnode, plain.tasks, index, amounts=(*rows.items(),))
        )
    return tuple(shares)


def write_exec_vnode(
    listed: Listed, placement: Placement, nodes: Mapping[str, Node], site: PbsSite
) -> str:
    """Raises ValueError if the placement does not hold the job's chunks."""
    job = listed.job
    on_host: dict[tuple[int, str], list[Share]] = {}
    for share in sorted(placement, key=lambda share: share.request):
        if share.node not in nodes:
            raise ValueError(f"PBS has no vnode {share.node}")
        on_host.setdefault((share.request, _host(nodes[share.node])), []).append(share)
    chunks: list[str] = []
    for (index, _), shares in on_host.items():
        chunks += _chunks(job.requests[index], dict(listed.chunks[index]), shares, site)
    used = dict.fromkeys(share.node for share in placement)
    whole = {
        _host(nodes[name])
        for name in used
        if job.layout and job.layout.excludes(nodes[name].sharing) == "exclhost"
    }
    rest = [n.name for n in nodes.values() if _host(n) in whole and n.state.usable] if whole else []
    return "+".join(f"({chunk})" for chunk in (*chunks, *(n for n in rest if n not in used)))


def _host(node: Node) -> str:
    return node.host or node.name


def _chunks(
    request: Request, exact: dict[str, int], shares: Sequence[Share], site: PbsSite
) -> Iterator[str]:
    """Cut one host's shares into chunks: first those that fit on one vnode, then the others."""
    each = counted(exact, site)
    left = {share.node: amounts_of(request, share) for share in shares}
    spanning = []
    for share in shares:
        here = left[share.node]
        whole = min([share.tasks, *(here[row] // amount for row, amount in each.items() if amount)])
        here.subtract({row: whole * amount for row, amount in each.items()})
        yield from itertools.repeat(_piece(share.node, exact, site), whole)
        spanning += [share.node] * (share.tasks - whole)
    for first in spanning:
        pieces: dict[str, dict[str, int]] = {first: {}}
        for name, wanted in exact.items():
            row, unit = counted_as(name, site)
            for vnode in (first, *left):
                if (steps := min(left[vnode][row], unit.needed(wanted))) > 0:
                    left[vnode][row] -= steps
                    amount = min(steps * unit.step, wanted)
                    pieces.setdefault(vnode, {})[name] = amount
                    wanted -= amount
            if wanted:
                raise ValueError(f"the vnodes that it was given lack {name} for a chunk")
        yield "+".join(_piece(vnode, amounts, site) for vnode, amounts in pieces.items() if amounts)


def _piece(vnode: str, amounts: Mapping[str, int], site: PbsSite) -> str:
    return vnode + "".join(f":{name}={site.resources[name].text(n)}" for name, n in amounts.items())
