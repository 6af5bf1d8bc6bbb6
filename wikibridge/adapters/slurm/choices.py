"""The ways in which Slurm might run a job, and which of them to offer the scheduler.

The scheduler plans one request in one class. A job of Slurm's may leave much open: its partition,
its number of nodes, how its GPUs lie, a reservation, a licence. Each combination is a `Choice`.
The one offered is the first that has room now as the job would like it, or else the first that has
room now at all, or else the first that is worth waiting for.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count, islice, product
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.slurm.cluster import Rules
from wikibridge.adapters.slurm.features import UnsupportedError, read_features
from wikibridge.adapters.slurm.requests import Need, spreads
from wikibridge.adapters.slurm.room import fits, suits
from wikibridge.adapters.slurm.text import node_names, read_licences
from wikibridge.model import Node, Request

MOST_CHOICES = 512
Access: TypeAlias = Literal["", "SINGLEUSER", "SINGLEJOB"]


class Terms(Struct, frozen=True, cache_hash=True):
    """What a job asks of one partition."""

    partition: str
    need: Need
    hosts: str
    excluded: str
    access: Access
    reservations: tuple[str, ...]
    licences: str
    length: int
    """Its time limit, if a magnetic reservation must last that long to take it in."""
    prefer: str


class Choice(Struct, frozen=True, cache_hash=True):
    partition: str
    requests: tuple[Request, ...]
    access: Access = ""
    reservation: str = ""
    licences: str = ""
    length: int = 0
    optional: bool = False
    """It is taken only if it has room now."""
    switches: int = 0
    """This and the next are wishes, as in `Job`."""
    prefer: tuple[frozenset[str], ...] = ()
    approximate: bool = False
    """The requests only say when its turn has come. Slurm must choose its nodes."""


def list_choices(terms: Terms, rules: Rules) -> list[Choice]:
    """Those that the partition's nodes could hold; failing that, one to explain why not.

    Raises RemoteProtocolError if a list of nodes cannot be read.
    """
    nodes = rules.hardware.get(terms.partition, ())
    # Those worth waiting for come last, and must not be crowded out.
    numbers = {True: count(), False: count()}
    listed = islice(_all_choices(terms, rules), MOST_CHOICES**2)
    choices = [each for each in listed if next(numbers[each.optional]) < MOST_CHOICES // 2]
    possible = [each for each in choices if fits(each.requests, nodes, now=False, whole=False)]
    if any(not each.optional for each in possible):
        return possible
    # Slurm took the job, so it sees a way to run it that we do not.
    plain = next((each for each in choices if not each.optional), choices[0])
    plain = replace(plain, optional=False)
    guess = whole_nodes(plain, max(terms.need.ask.likely_nodes, terms.need.fewest))
    return [guess if fits(guess.requests, nodes, now=False, whole=False) else plain]


def whole_nodes(choice: Choice, size: int) -> Choice:
    """Stand in for a choice with that many nodes of the right kind, shared with no other job."""
    first = choice.requests[0]
    kinds = dict.fromkeys((name for name, _ in first.gres + first.node_gres), 1)
    request = Request(
        tasks=size,
        nodes=size,
        node_gres=tuple(kinds.items()),
        features=first.features,
        hosts=first.hosts,
        other_hosts=0 < len(first.hosts) < size,
        excluded_hosts=first.excluded_hosts,
    )
    return replace(choice, requests=(request,), access="SINGLEJOB", approximate=True)


def widen(choice: Choice, misses: int, rules: Rules) -> Choice:
    """Clear more nodes each time that Slurm has found no place, so that the job does not starve.

    A quarter of the nodes are spared, since some may never come free.
    """
    first = choice.requests[0]
    nodes = rules.hardware.get(choice.partition, ())
    suitable = [node for node in nodes if suits(node, replace(first, hosts=()))]
    size = max((node.procs for node in suitable), default=1)
    own = sum(max(each.nodes, -(-each.tasks * each.procs // size)) for each in choice.requests)
    return whole_nodes(choice, max(min(own << min(misses - 1, 20), len(suitable) * 3 // 4), own))


def _all_choices(terms: Terms, rules: Rules) -> Iterator[Choice]:
    need, ask = terms.need, terms.need.ask
    hosts, excluded = node_names(terms.hosts), frozenset(node_names(terms.excluded))
    if len(hosts) > (need.most or max(ask.tasks, need.fewest)):
        # Recent releases take such a list as a choice.
        everywhere = {node.name for node in rules.hardware.get(terms.partition, ())}
        hosts, excluded = [], excluded | everywhere.difference(hosts)
    need = replace(need, fewest=max(need.fewest, len(hosts), 1))
    approximate = ask.contiguous or bool(ask.tres_per_socket)
    try:
        constraints = read_features(ask.features)
    except UnsupportedError:
        constraints, approximate = [()], True
    try:
        prefer = tuple(each for way in read_features(terms.prefer) for each in way)
    except UnsupportedError:
        prefer, approximate = (), True
    islands = [frozenset([name]) for name in rules.topology.islands]
    layouts = [each for each in spreads(need) if not (hosts and len(each.requests) > 1)]
    layouts = layouts or list(spreads(need))[:1]
    for reservation, layout, features, licences in product(
        terms.reservations, layouts, constraints, terms.licences.split("|")
    ):
        tasks = sum(request.tasks for request in layout.requests)
        most = min(need.most or tasks, tasks)
        for switch in islands if islands and most > 1 else [frozenset[str]()]:
            wanted = tuple(each | switch for each in features) or ((switch,) if switch else ())
            requests = [
                replace(r, features=wanted, excluded_hosts=excluded) for r in layout.requests
            ]
            if hosts and len(requests) == 1:
                named = tuple((host, 1) for host in hosts)
                requests = [replace(requests[0], hosts=named, other_hosts=len(hosts) < most)]
            yield Choice(
                terms.partition,
                tuple(requests),
                terms.access,
                reservation,
                licences,
                terms.length if reservation else 0,
                layout.optional,
                ask.switches,
                prefer,
                approximate,
            )


def _under_switches(nodes: list[Node], leaves: frozenset[str], count: int) -> list[list[Node]]:
    """Group the nodes by leaf switch. For more than one switch, join those with the most room."""
    by_leaf: dict[frozenset[str], list[Node]] = {}
    for node in nodes:
        by_leaf.setdefault(node.features & leaves, []).append(node)
    groups = sorted(by_leaf.values(), key=lambda group: -sum(n.free_procs or 0 for n in group))
    return groups if count == 1 else [[node for group in groups[:count] for node in group]]


class Chooser:
    """Picks among choices by the nodes and licences that are free at one moment."""

    def __init__(
        self, rules: Rules, nodes: Mapping[str, Node], licences: Counter[str], now: float
    ) -> None:
        self._rules, self._nodes, self._licences, self._now = rules, nodes, licences, now
        spans = (each.span for each in rules.site.reservations.values())
        self._active = {span.name: span for span in spans if span.start - 1 <= now < span.end}
        self._open: dict[tuple[str, str], tuple[list[Node], list[Node]]] = {}

    def pick(self, choices: tuple[Choice, ...]) -> Choice:
        for choice in choices:
            if (choice.switches or choice.prefer) and self._has_room_as_wished(choice):
                return choice
        for now in (True, False):
            for choice in choices:
                if (now or not choice.optional) and self._has_room(choice, now):
                    return choice
        lasting = [each for each in choices if not each.optional]
        return next((each for each in lasting if not each.length), lasting[0])

    def _has_room_as_wished(self, choice: Choice) -> bool:
        if not self._has_room(choice, now=True):
            return False
        _, free = self._nodes_for(choice.partition, choice.reservation)
        if choice.prefer:
            free = [node for node in free if any(each <= node.features for each in choice.prefer)]
        groups = [free]
        if choice.switches and (leaves := self._rules.topology.leaves):
            groups = _under_switches(free, frozenset(leaves), choice.switches)
        whole = choice.access == "SINGLEJOB"
        return any(fits(choice.requests, nodes, now=True, whole=whole) for nodes in groups)

    def _has_room(self, choice: Choice, now: bool) -> bool:
        span = self._active.get(choice.reservation)
        if choice.reservation and not (span and self._now + choice.length <= span.end):
            return False
        licences = self._licences if now else self._rules.site.licences
        if any(
            need > licences.get(name, 0) for name, need in read_licences(choice.licences).items()
        ):
            return False
        nodes = self._nodes_for(choice.partition, choice.reservation)[now]
        return fits(choice.requests, nodes, now=now, whole=choice.access == "SINGLEJOB")

    def _nodes_for(self, partition: str, reservation: str) -> tuple[list[Node], list[Node]]:
        """Those that are in service, and those of them that have a CPU free."""
        if (partition, reservation) not in self._open:
            spans = [self._active[reservation]] if reservation else self._active.values()
            kept = {name for span in spans for name in span.nodes}
            members = (self._nodes[node.name] for node in self._rules.hardware.get(partition, ()))
            usable = [
                n for n in members if n.state.usable and (n.name in kept) == bool(reservation)
            ]
            self._open[partition, reservation] = usable, [n for n in usable if n.free_procs]
        return self._open[partition, reservation]
