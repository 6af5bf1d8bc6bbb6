"""Who has which processors from now on: running jobs, and every kind of reservation."""

from array import array
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict

from wikibridge.control.requests import ShowReservations
from wikibridge.control.views import ReservationRow
from wikibridge.daemon.status.paging import (
    Page,
    Selection,
    Table,
    Wording,
    both_ids,
    last_page_at_most,
    matching,
)
from wikibridge.daemon.status.tables import NAMED
from wikibridge.scheduler import FOREVER, Scheduler, Steps
from wikibridge.scheduler.arrays import Ints

KINDS = ("running", "backfilled", "priority", "administrative", "standing")
"""Where two claim one processor, as a job in a reservation does, the earlier kind counts."""
_JOB_KINDS = KINDS[:3]
_SPANS = (300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 2 * 86400, 7 * 86400)
_COLUMNS = 120
_NODES_AT_ONCE = 1000
_MOST_PIECES = 5000
"""A page ends early at the node that takes it past this."""


class Viewport(Selection, frozen=True):
    """The query string of the timeline. Its rows are nodes, and its groups are KINDS."""

    span: Annotated[int, Meta(ge=0, le=366 * 86400)] = 0
    """Seconds; 0 for as many as show the priority reservations."""
    start: Annotated[int, Meta(ge=0, le=1 << 37)] = 0
    """When it begins, if that is later than now."""


class Lane(Struct, gc=False):
    name: str
    manager: str
    procs: int
    usable: bool


class Claim(Struct, gc=False):
    id: str
    manager: str
    kind: str
    name: str
    user: str
    procs: int
    start: int
    end: int
    """FOREVER if it has none."""
    clashes: tuple[str, ...] = ()
    """For a running job, the reservations that it runs into."""


class Reservation(Struct, gc=False):
    """One that is not a job's."""

    claim: Claim
    access: list[str]
    nodes: list[str]
    clashes: list[str]
    """The jobs that run into it."""

    def in_brief(self) -> dict[str, object]:
        counts = {"nodes": len(self.nodes), "clash_count": len(self.clashes)}
        return (
            asdict(self.claim) | counts | {"access": self.access, "clashes": self.clashes[:NAMED]}
        )


class Bar(Struct, array_like=True, gc=False):
    """A claim's part of some neighbouring lanes. One lane is 1 high."""

    claim: int
    top: float
    bottom: float


class Chart(Struct):
    time: int
    start: int
    span: int
    procs: int
    profile: dict[str, list[int]]
    """For each kind, the processors that it has in the whole cluster at even steps of the span."""
    total: int
    offset: int
    lanes: list[Lane]
    claims: dict[int, Claim]
    bars: list[Bar]


class Timeline(Struct):
    time: int
    lanes: list[Lane]
    claims: list[Claim]
    pieces: Ints
    """A row for each claim on each node: lane, claim, kind, procs, start, end. In lane order."""
    usual_span: int
    reservations: Table[Reservation]

    def chart(self, view: Viewport) -> Steps[Chart]:
        start, span = max(view.start, self.time), view.span or self.usual_span
        profile, procs = yield from self._profile(start, span)
        chosen = yield from self._chosen(view)
        offset = last_page_at_most(view.offset, len(chosen), view.limit)
        chart = Chart(self.time, start, span, procs, profile, len(chosen), offset, [], {}, [])
        latest: dict[int, Bar] = {}
        drawn = 0
        for row, place in enumerate(chosen[offset : offset + view.limit].tolist()):
            lane, pieces = self.lanes[place], self._on(place, place + 1)
            pieces = pieces[(pieces[:, 4] < start + span) & (pieces[:, 5] > start)][:_MOST_PIECES]
            for claim, top, bottom in self._stack(pieces, max(lane.procs, 1)):
                if (above := latest.get(claim)) and above.bottom == row + top:
                    above.bottom = row + bottom
                else:
                    latest[claim] = Bar(claim, row + top, row + bottom)
                    chart.bars.append(latest[claim])
                    chart.claims[claim] = self.claims[claim]
            chart.lanes.append(lane)
            if (drawn := drawn + len(pieces)) > _MOST_PIECES:
                break
            yield
        return chart

    def reservation_page(self, selection: Selection) -> Steps[Page[dict[str, object]]]:
        page = yield from self.reservations.page(selection)
        rows = [each.in_brief() for each in page.rows]
        return Page(page.time, page.groups, page.total, page.offset, rows)

    def _chosen(self, view: Viewport) -> Steps[Ints]:
        """Each word of a search may name the node itself, or a claim on it."""
        lanes, claims = self.lanes, self.claims
        lane, claim, kind, *_ = self.pieces.T
        chosen = np.ones(len(lanes), np.bool_)
        both: list[Lane | Claim] = [*lanes, *claims]
        for word in view.search.split():
            found = np.zeros(len(both), np.bool_)
            found[list((yield from matching(word, both, Wording(_names, _text))))] = True
            found[lane[found[len(lanes) + claim]]] = True
            chosen &= found[: len(lanes)]
            if not chosen.any():
                break
        if view.only in KINDS:
            chosen &= np.bincount(lane[kind == KINDS.index(view.only)], minlength=len(lanes)) > 0
        return chosen.nonzero()[0]

    def _on(self, first: int, stop: int) -> Ints:
        low, high = self.pieces[:, 0].searchsorted((first, stop))
        return self.pieces[low:high]

    def _stack(self, pieces: Ints, size: int) -> list[tuple[int, float, float]]:
        """Place one node's claims. Long jobs go on top, so that what frees up is in one piece."""
        placed: list[tuple[int, float, float]] = []
        jobs: list[tuple[int, int, int]] = []
        filled = 0
        order = np.lexsort((-pieces[:, 5], pieces[:, 4].clip(min=self.time)))
        for _, claim, kind, procs, start, end in pieces[order].tolist():
            procs = min(procs, size)
            if KINDS[kind] not in _JOB_KINDS:
                top = size - procs
            else:
                if KINDS[kind] == "priority":
                    filled = max((low for a, b, low in jobs if a < end and b > start), default=0)
                top = min(filled, size - procs)
                filled = top + procs
                jobs.append((start, end, filled))
            placed.append((claim, top / size, (top + procs) / size))
        return placed

    def _profile(self, begin: int, span: int) -> Steps[tuple[dict[str, list[int]], int]]:
        """Also returns the processors of the nodes that are up or hold jobs."""
        moments = begin + np.arange(_COLUMNS) * span // _COLUMNS
        totals, procs = np.zeros((len(KINDS), _COLUMNS), np.int64), 0
        for first in range(0, len(self.lanes), _NODES_AT_ONCE):
            lanes = self.lanes[first : first + _NODES_AT_ONCE]
            lane, _, kind, amount, start, end = self._on(first, first + len(lanes)).T
            counted = np.array([each.usable for each in lanes])
            counted[lane[kind < KINDS.index("priority")] - first] = True
            left = (np.array([each.procs for each in lanes]) * counted)[:, np.newaxis]
            procs += int(left.sum())
            for number in np.unique(kind).tolist():
                own = kind == number
                changes = np.zeros((len(lanes), _COLUMNS + 1), np.int64)
                for times, sign in ((start, 1), (end, -1)):
                    at = (lane[own] - first, moments.searchsorted(times[own]))
                    np.add.at(changes, at, sign * amount[own])
                held = np.minimum(changes.cumsum(axis=1)[:, :-1], left)
                totals[number] += held.sum(axis=0)
                left = left - held
                yield
        return dict(zip(KINDS, totals.tolist(), strict=True)), procs


def _names(each: Lane | Claim) -> str:
    return each.name if isinstance(each, Lane) else f"{both_ids(each.id)} {each.user}"


def _text(each: Lane | Claim) -> str:
    return each.name if isinstance(each, Lane) else f"{each.id} {each.name}"


def read_timeline(scheduler: Scheduler, now: int) -> Steps[Timeline]:
    lanes: list[Lane] = []
    places: dict[str, dict[str, int]] = {}
    for name in list(scheduler.clusters):
        nodes = scheduler.questions.node_sizes(name)
        places[name] = {node: place for place, (node, _, _) in enumerate(nodes, len(lanes))}
        lanes += [Lane(node, name, procs, usable) for node, procs, usable in nodes]
        yield
    claims: list[Claim] = []
    reservations: list[Reservation] = []
    cells = array("q")
    for row in scheduler.questions.reservations(ShowReservations(clashes=True), now):
        claim, place = _claim(scheduler, row, now), places.get(row.manager, {})
        number, kind = len(claims), KINDS.index(claim.kind)
        for node, procs in row.procs.items():
            if procs and node in place:
                cells.extend((place[node], number, kind, procs, claim.start, claim.end))
        claims.append(claim)
        if row.kind != "job":
            reservations.append(Reservation(claim, row.access, list(row.procs), row.clashes))
        yield
    yield from _mark_clashes(claims, reservations)
    pieces = np.frombuffer(cells, np.int64).reshape(-1, 6)
    pieces = np.asfortranarray(pieces[pieces[:, 0].argsort(kind="stable")])
    return Timeline(
        now, lanes, claims, pieces, _usual_span(pieces, now), _listed(reservations, now)
    )


def _mark_clashes(claims: list[Claim], reservations: list[Reservation]) -> Steps[None]:
    jobs = {(claim.manager, claim.id): claim for claim in claims if claim.kind in _JOB_KINDS}
    for each in reservations:
        for job in each.clashes:
            if claim := jobs.get((each.claim.manager, job)):
                claim.clashes += (each.claim.id,)
        yield


def _listed(reservations: list[Reservation], now: int) -> Table[Reservation]:
    def names(each: Reservation) -> str:
        return " ".join([each.claim.id, *each.nodes])

    table = Table(now, Wording(names, lambda each: " ".join([each.claim.id, *each.access])))
    for each in sorted(reservations, key=lambda each: each.claim.start):
        table.add(each, each.claim.kind, *["clash"] * bool(each.clashes))
    return table


def _claim(scheduler: Scheduler, row: ReservationRow, now: int) -> Claim:
    """A job that is past its limit still holds its nodes now."""
    end = FOREVER if row.end is None else max(row.end, now + 1)
    claim = Claim(row.id, row.manager, "", "", "", sum(row.procs.values()), row.start, end)
    if row.kind != "job":
        claim.kind = "standing" if row.kind == "standing" else "administrative"
        return claim
    claim.kind = "priority" if row.start > now else "running"
    if glance := scheduler.questions.glance(row.manager, row.id):
        claim.name, claim.user = glance.job.name, glance.job.user
        if not glance.started:
            claim.kind = "priority"
        elif glance.backfilled:
            claim.kind = "backfilled"
    return claim


def _usual_span(pieces: Ints, now: int) -> int:
    """Long enough to see the first priority reservation begin, and most jobs end."""
    _, _, kind, _, start, end = pieces.T
    priority = KINDS.index("priority")
    ends, starts = end[kind < priority], start[kind == priority]
    if not len(ends) + len(starts):
        return 86400
    needed = max(
        float(np.percentile(ends - now, 75)) if len(ends) else 0,
        2 * (int(starts.min()) - now) if len(starts) else 0,
    )
    return next((span for span in _SPANS if span >= needed), _SPANS[-1])
