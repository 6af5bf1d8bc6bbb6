"""`setres` and `releaseres`: who may reserve what, and which nodes a request names."""

import re
from collections.abc import Collection

from wikibridge.config.parameters.nodes import match_hosts
from wikibridge.control.requests import ReleaseReservations, SetReservation
from wikibridge.control.views import Reserved, Result
from wikibridge.daemon.handlers import Authority, Caller, ForbiddenError
from wikibridge.errors import WikibridgeError
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.hosts import expand_hosts
from wikibridge.scheduler import FOREVER, AdminReservation, SchedulerError

_MOST_PER_USER = 100


def _matching(word: str, known: Collection[str], privileged: bool) -> list[str]:
    """A range of nodes that all exist is taken as such, and anything else as in a HOSTLIST."""
    try:
        if all(name in known for name in expand_hosts(word, len(known))):
            return expand_hosts(word)
    except RemoteProtocolError:
        pass
    if not privileged and not re.fullmatch(r"[\w.-]+", word):
        # A regular expression could keep the daemon busy for ever.
        return []
    try:
        return match_hosts((word,), known)
    except re.error as error:
        raise SchedulerError(f"{word} is not a regular expression: {error}") from None


def _offered(request: SetReservation, caller: Caller) -> dict[str, list[str]]:
    """By manager, the nodes that the request selects."""
    scheduler = caller.daemon.scheduler
    clusters = scheduler.clusters
    if request.manager and request.manager not in clusters:
        raise SchedulerError(f"there is no resource manager {request.manager}")
    offered: dict[str, list[str]] = {}
    unmatched = dict.fromkeys(request.hosts)
    for name in [request.manager] if request.manager else clusters:
        known, nodes = dict.fromkeys(scheduler.known(name)[0]), []
        for word in dict.fromkeys(request.hosts):
            if found := _matching(word, known, caller.authority >= Authority.ADMIN2):
                nodes += found
                unmatched.pop(word, None)
        if suited := scheduler.questions.nodes_with(
            name, nodes, request.features, request.partition
        ):
            offered[name] = suited
    if unmatched:
        raise SchedulerError(f"no node matches {next(iter(unmatched))}")
    if not offered:
        raise SchedulerError("none of those nodes has the features and the partition asked for")
    return offered


def _check_may_reserve(request: SetReservation, caller: Caller) -> None:
    if caller.daemon.settings.server.reservation_control != "ANY" or request.charge_account:
        caller.require(Authority.ADMIN2)
    own = sum(
        made.owner == caller.user
        for made in caller.daemon.scheduler.questions.made_reservations().values()
    )
    if caller.authority < Authority.ADMIN2 and own >= _MOST_PER_USER:
        raise ForbiddenError(f"{caller.user} has {own} reservations, the most that a user may")


async def set_reservation(request: SetReservation, caller: Caller) -> list[Reserved]:
    _check_may_reserve(request, caller)
    scheduler, now, access = caller.daemon.scheduler, caller.daemon.core.now(), request.access
    offered, start = _offered(request, caller), request.start or now
    if request.tasks:
        offered = dict([max(offered.items(), key=lambda item: len(item[1]))])
    first_admitted = next((names[0] for names in access.values() if names), "SYSTEM")
    made = []
    for manager, nodes in offered.items():
        wanted = AdminReservation(
            name=request.name or re.sub(r"[^\w-]", "_", first_admitted)[:64],
            manager=manager,
            nodes=tuple(nodes),
            start=start,
            end=start + request.duration if request.duration else request.end or FOREVER,
            resources=tuple(item for item in request.resources.items() if item[1]),
            users=access.get("user", ()),
            groups=access.get("group", ()),
            accounts=access.get("account", ()),
            classes=access.get("class", ()),
            qos=access.get("qos", ()),
            by_name=request.by_name,
            charge_account=request.charge_account,
            owner=caller.user,
        )
        made.append(scheduler.operations(now).reserve(wanted, request.tasks))
    return made


async def release_reservations(request: ReleaseReservations, caller: Caller) -> list[Result]:
    scheduler, results = caller.daemon.scheduler, []
    for word in request.names:
        made = scheduler.questions.made_reservations()
        stems = [name for name in made if name.rpartition(".")[0] == word]
        name = stems[0] if len(stems) == 1 else word
        try:
            if len(stems) > 1:
                raise SchedulerError(f"{word} is ambiguous: write {' or '.join(stems[:5])}")
            if name in made:
                caller.require_owner(made[name].owner)
            scheduler.operations(caller.daemon.core.now()).release_reservation(name)
            results.append(Result(name, True, f"released reservation '{name}'"))
        except WikibridgeError as error:
            results.append(Result(name, False, str(error)))
    return results
