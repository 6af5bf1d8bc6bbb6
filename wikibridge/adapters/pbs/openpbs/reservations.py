"""Reads OpenPBS's advance, standing and maintenance reservations."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from dateutil.rrule import rrulestr
from msgspec.structs import replace

from wikibridge.adapters.pbs.jobs import check_size
from wikibridge.adapters.pbs.openpbs.exec_vnode import read_exec_vnode
from wikibridge.adapters.pbs.openpbs.requests import excluding, with_chunks
from wikibridge.adapters.pbs.openpbs.vnodes import Vnode
from wikibridge.adapters.pbs.site import Listed, PbsSite, Reservation
from wikibridge.adapters.pbs.values import Attributes
from wikibridge.model import Job, Layout, ManagerReservation, Placement
from wikibridge.text import parse_duration

QUEUE_NAME = re.compile(r"[RSM][0-9]+")
"""Every reservation has a queue with such a name."""
MOST_PERIODS = 4096

_UNCONFIRMED, _RUNNING, _BEING_ALTERED = "1", "5", "11"
_ENDED = ("6", "7", "8")
_AS_SOON_AS_POSSIBLE = 86400
"""A reservation made from a job has a start time below this, for the scheduler to choose one."""
_Spans = list[tuple[int, int]]
_RUN = re.compile(r"([^{}#]+)\{([-0-9, ]*)\}")


def read_reservation(
    name: str, attributes: Attributes, vnodes: Mapping[str, Vnode], site: PbsSite
) -> Reservation:
    """Raises ValueError if what the server itself wrote makes no sense."""
    get = attributes.get
    state, queue, recurs = get("reserve_state"), attributes["queue"], "reserve_rrule" in attributes
    # pbs_rsub confirms a maintenance reservation itself, a moment after it has made it.
    if state in _ENDED or (state == _UNCONFIRMED and queue.startswith("M")):
        return Reservation(name, ())
    start, end = int(get("reserve_start", 0)), int(get("reserve_end", 0))
    asked = _asked(name, attributes, vnodes, site)
    try:
        starts = [start, *_later_starts(attributes, start)]
    except ValueError as error:
        # One that is confirmed already is kept a period at a time.
        starts, asked = [start], Listed(replace(asked.job, blocked=str(error)))
    spans = [(begins, begins + end - start) for begins in starts]
    if state == _UNCONFIRMED:
        return Reservation(name, _requests(queue, spans, asked), recurs=recurs, asked=asked)
    layout = asked.job.layout or Layout()
    if state != _BEING_ALTERED:
        periods = _periods(queue, spans, attributes, layout, vnodes, site)
        return Reservation(name, periods, running=state == _RUNNING, recurs=recurs)
    # Until the change is granted, it has its old time.
    old_start = int(get("reserve_alter_revert.start_time", start))
    lasts = parse_duration(get("reserve_alter_revert.walltime", str(end - start)))
    old = [(begins, begins + lasts) for begins in (old_start, *starts[1:])]
    running = queue in site.queues and site.queues[queue].started
    if running or recurs:
        problem = "one that has begun, or that recurs, cannot be changed"
        asked = Listed(replace(asked.job, blocked=problem))
    periods = _periods(queue, old, attributes, layout, vnodes, site)
    return Reservation(name, periods + _requests(queue, spans[:1], asked), running, recurs, asked)


def _requests(queue: str, spans: _Spans, asked: Listed) -> tuple[ManagerReservation, ...]:
    return tuple(ManagerReservation(queue, (), *span, request=asked.job) for span in spans)


def _periods(
    queue: str,
    spans: _Spans,
    attributes: Attributes,
    layout: Layout,
    vnodes: Mapping[str, Vnode],
    site: PbsSite,
) -> tuple[ManagerReservation, ...]:
    lists = [attributes.get("resv_nodes", ""), *_later_vnodes(attributes, len(spans) - 1)]
    kept = {text: _kept(text, layout, vnodes, site) for text in dict.fromkeys(lists)}
    # The periods of one name share their nodes.
    names = {text: f"{queue}#{number}" if number else queue for number, text in enumerate(kept)}
    return tuple(
        ManagerReservation(names[text], kept[text][0], *span, parts=kept[text][1])
        for span, text in zip(spans, lists, strict=True)
    )


def each_period(exec_vnode: str, periods: int) -> str:
    """Write that every period of a standing reservation has these vnodes."""
    return f"{periods}#{exec_vnode}{{0-{periods - 1}}}" if periods > 1 else f"1#{exec_vnode}{{0}}"


def _asked(name: str, attributes: Attributes, vnodes: Mapping[str, Vnode], site: PbsSite) -> Listed:
    get = attributes.get
    job = Job(name, user=get("euser", ""), group=get("egroup", ""))
    job = replace(job, wclimit=int(get("reserve_duration", 0)))
    try:
        listed = with_chunks(job, attributes, site)
        check_size(listed.job)
    except ValueError as error:
        return Listed(replace(job, blocked=f"its request cannot be scheduled: {error}"))
    job = listed.job
    if get("reserve_state") in (_UNCONFIRMED, _BEING_ALTERED):
        job = excluding(job, frozenset(n for n, vnode in vnodes.items() if not vnode.reservable))
    if int(get("reserve_start", 0)) < _AS_SOON_AS_POSSIBLE:
        job = replace(job, blocked="a reservation must have a start time")
    return replace(listed, job=job)


def _later_starts(attributes: Attributes, start: int) -> list[int]:
    get = attributes.get
    later = int(get("reserve_count", 1)) - int(get("reserve_index", 1))
    if "reserve_rrule" not in attributes or later < 1:
        return []
    if later >= MOST_PERIODS and get("reserve_state") == _UNCONFIRMED:
        raise ValueError(f"it recurs more than {MOST_PERIODS} times")
    # The server has counted the periods already, and `start` is that of the current one.
    parts = attributes["reserve_rrule"].split(";")
    rule = ";".join(part for part in parts if part and not part.startswith(("COUNT", "UNTIL")))
    try:
        first = datetime.fromtimestamp(start, ZoneInfo(get("reserve_timezone", "UTC")))
    except (KeyError, OSError) as error:
        raise ValueError(f"its time zone is not known: {error}") from None
    moments = rrulestr(rule, dtstart=first).xafter(first)
    return [int(each.timestamp()) for each in itertools.islice(moments, min(later, MOST_PERIODS))]


def _later_vnodes(attributes: Attributes, periods: int) -> Iterator[str]:
    """Read `3#(a:ncpus=1){0, 2}(b:ncpus=1){1}`, which ends with the reservation's last period."""
    total, _, runs = attributes.get("reserve_execvnodes", "0#").partition("#")
    lists: dict[int, str] = {}
    for text, spans in _RUN.findall(runs):
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", spans):
            lists |= dict.fromkeys(range(int(first), int(last or first) + 1), text)
    later = int(attributes.get("reserve_count", 1)) - int(attributes.get("reserve_index", 1))
    for index in range(int(total) - later, int(total) - later + periods):
        yield lists.get(index, attributes.get("resv_nodes", ""))


def _kept(
    text: str, layout: Layout, vnodes: Mapping[str, Vnode], site: PbsSite
) -> tuple[tuple[str, ...], Placement]:
    """Return the vnodes that a reservation has, and its shares of those that others may use."""
    shares = [share for share in read_exec_vnode(text, (), site) if share.node in vnodes]
    nodes = {share.node: vnodes[share.node].node for share in shares}
    exclusion = {name: layout.excludes(node.sharing) for name, node in nodes.items()}
    hosts = {nodes[name].host for name, kind in exclusion.items() if kind == "exclhost"} - {""}
    rest = [name for name, vnode in vnodes.items() if vnode.node.host in hosts] if hosts else []
    parts = tuple(s for s in shares if not exclusion[s.node] and nodes[s.node].host not in hosts)
    return tuple(dict.fromkeys([*nodes, *rest])), parts


def reserved_amounts(attributes: Attributes, site: PbsSite) -> dict[str, Counter[str]]:
    """What the server counts as assigned on each vnode while a reservation runs."""
    shares = read_exec_vnode(attributes.get("resv_nodes", ""), (), site)
    return {share.node: Counter(dict(share.amounts)) for share in shares}
