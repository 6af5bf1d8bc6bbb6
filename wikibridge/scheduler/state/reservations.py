"""Standing, administrative and managers' reservations: their nodes, and whom they admit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from msgspec.structs import replace

from wikibridge.config.parameters.standing import DAY, StandingReservation
from wikibridge.model import Counts, Job, ManagerReservation
from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.periods import next_midnight, periods
from wikibridge.scheduler.planner.windows import Grant, ReservationWindow
from wikibridge.scheduler.state.credentials import Profile
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.stored import AdminReservation, Journal

_AFFINITY = {"+": 1, "=": 0, "-": -1}
_KEEP_LAPSED = 7 * 86400
"""How long a reservation that has ended stays stored, in case the clock is put back."""
NODE_BACKOFF = "(back-off after failed starts)"
_KINDS = ("user", "group", "account", "class", "qos", "flag")


@dataclass(slots=True)
class Terms:
    """Whom a reservation admits."""

    name: str
    kind: Literal["standing", "administrative", "manager"]
    members: dict[tuple[str, str], int] = field(default_factory=dict)
    """Credentials and job flags, each with its affinity."""
    time_limit: int = 0
    needs_both: bool = False
    by_name: bool = False
    charge_account: str = ""
    denied: frozenset[tuple[str, str]] = frozenset()
    required: frozenset[tuple[str, str]] = frozenset()
    """Of each kind that appears here, a job must have one."""
    preempting_owner: tuple[str, str] | None = None

    def grant(self, profile: Profile, asked_for: str) -> Grant | None:
        grant = self._admission(profile, asked_for)
        owns = grant and any(member == self.preempting_owner for member in profile.members)
        return replace(grant, owns=True) if grant and owns else grant

    def _admission(self, profile: Profile, asked_for: str) -> Grant | None:
        if self.by_name and asked_for != self.name:
            return None
        keys = [*profile.members, *(("flag", flag) for flag in sorted(profile.flags))]
        keys += [(kind, "ALL") for kind, _ in profile.members]
        met = {kind for kind, _ in self.required.intersection(keys)}
        if not self.denied.isdisjoint(keys) or any(kind not in met for kind, _ in self.required):
            return None
        affinity = next((self.members[key] for key in keys if key in self.members), None)
        if not self.members and (self.required or (self.by_name and not self.time_limit)):
            affinity = 1
        overlap = FOREVER if "IGNSRMAXTIME" in profile.flags else self.time_limit
        if self.time_limit and self.needs_both and (self.members or self.required):
            return None if affinity is None else Grant(self.name, overlap, affinity)
        if affinity is not None:
            return Grant(self.name, FOREVER, affinity)
        return Grant(self.name, overlap) if self.time_limit else None


def _standing_terms(standing: StandingReservation) -> Terms:
    s = standing
    lists = zip(_KINDS, (s.users, s.groups, s.accounts, s.classes, s.qos, s.job_flags), strict=True)
    grants = {(kind, grant.name): grant for kind, named in lists for grant in named}
    denied, required = (
        frozenset(key for key, grant in grants.items() if grant.rule == rule)
        for rule in ("deny", "require")
    )
    members = {key: _AFFINITY[g.affinity] for key, g in grants.items() if g.rule == "allow"}
    # A list that shuts some out lets the others of that kind in.
    members = {(kind, "ALL"): 1 for kind, _ in denied} | members
    both, by_name = s.time_logic == "AND", "BYNAME" in s.flags
    owner = s.owner if "OWNERPREEMPT" in s.flags else None
    return Terms(
        *(s.name, "standing", members, s.time_limit, both, by_name, s.charge_account),
        *(denied, required, owner),
    )


def _admin_terms(r: AdminReservation) -> Terms:
    lists = (r.users, r.groups, r.accounts, r.classes, r.qos)
    members = {
        (kind, name): 1 for kind, names in zip(_KINDS, lists, strict=False) for name in names
    }
    return Terms(
        r.name, "administrative", members, by_name=r.by_name, charge_account=r.charge_account
    )


class Answer(NamedTuple):
    """What the scheduler said to a manager's request for a reservation."""

    granted: Sequence[ManagerReservation]
    """Its periods, with their nodes; none if it was denied."""
    until: int


class Calendar:
    """Turns one manager's reservations into its planner's windows, and keeps those current."""

    def __init__(self, table: NodeTable, journal: Journal) -> None:
        self._table, self._journal = table, journal
        self.standing: Sequence[StandingReservation] = ()
        self.administrative: dict[str, AdminReservation] = {}
        self.lapsed: dict[str, AdminReservation] = {}
        self.lapsed_at: dict[str, int] = {}
        """The administrative reservations that have ended, and when each was found so."""
        self.managers: Sequence[ManagerReservation] = ()
        self.answers: dict[str, Answer] = {}
        """By the id of a manager's request for a reservation, until its reports follow."""
        self.backing_off: dict[str, int] = {}
        """Nodes whose starts keep failing, and until when each is left alone."""
        self.terms: dict[str, Terms] = {}
        self._by_member: dict[tuple[str, str], list[str]] = {}
        self.chosen: dict[StandingReservation, dict[str, int]] = {}
        self._years: dict[
            tuple[StandingReservation, ZoneInfo | None, int], list[tuple[int, int]]
        ] = {}
        """Each standing reservation's periods, which are worked out once a day."""
        self._table_version = -1
        self.valid_until = 0

    def invalidate(self) -> None:
        self.valid_until = 0

    def store(self, name: str, reservation: AdminReservation | None) -> None:
        """Add an administrative reservation, or with None remove it."""
        for table in (self.administrative, self.lapsed, self.lapsed_at):
            table.pop(name, None)
        if reservation:
            self.administrative[name] = reservation
        self._journal.records[f"reservation {name}"] = reservation
        self.invalidate()

    def _sort_out_lapsed(self, now: int) -> None:
        every = self.administrative | self.lapsed
        self.administrative = {name: each for name, each in every.items() if each.end > now}
        self.lapsed = {name: each for name, each in every.items() if each.end <= now}
        self.lapsed_at = {name: self.lapsed_at.get(name, now) for name in self.lapsed}
        for name in [name for name, at in self.lapsed_at.items() if at + _KEEP_LAPSED < now]:
            self.store(name, None)

    def is_due(self, now: int) -> bool:
        return now >= self.valid_until or self._table_version != self._table.version

    def refresh(self, now: int) -> bool:
        """Return whether the terms of any reservation changed."""
        table = self._table
        if not self.is_due(now):
            return False
        self._table_version = table.version
        self._sort_out_lapsed(now)
        self.backing_off = {node: until for node, until in self.backing_off.items() if until > now}
        windows, terms = self._of_nodes(), []
        asking = {own.request.id for own in self.managers if own.request}
        self.answers = {i: a for i, a in self.answers.items() if i in asking and a.until > now}
        for own in (*self.managers, *(p for each in self.answers.values() for p in each.granted)):
            terms.append(Terms(own.name, "manager", by_name=True))
            end, nodes = min(own.end or FOREVER, FOREVER), self._indices(own.nodes)
            windows.append(
                ReservationWindow(own.name, own.start, end, nodes, self._parts(own, nodes))
            )
        for admin in self.administrative.values():
            terms.append(_admin_terms(admin))
            nodes = self._indices(admin.nodes)
            amounts = self._amounts(admin.resources, np.ones(len(nodes), np.int64))
            windows.append(ReservationWindow(admin.name, admin.start, admin.end, nodes, amounts))
        self.valid_until = FOREVER
        if self.standing:
            terms += map(_standing_terms, self.standing)
            self._add_standing(windows, now)
        windows = [window for window in windows if window.end > now and len(window.nodes)]
        table.planner.set_windows(windows)
        edges = [edge for window in windows for edge in (window.start, window.end) if edge > now]
        ends = [admin.end for admin in self.administrative.values()]
        ends += [answer.until for answer in self.answers.values()]
        self.valid_until = min([self.valid_until, *edges, *ends])
        return self._set_terms({each.name: each for each in terms})

    def unanswered(self) -> list[tuple[Job, list[ManagerReservation]]]:
        """What the manager asks to have reserved, each with its periods."""
        asked: dict[str, tuple[Job, list[ManagerReservation]]] = {}
        for own in self.managers:
            if own.request and own.request.id not in self.answers:
                asked.setdefault(own.request.id, (own.request, []))[1].append(own)
        return list(asked.values())

    def _parts(self, own: ManagerReservation, nodes: Ints) -> dict[int, Ints] | None:
        if not own.parts:
            return None
        table, parts = self._table, {part.node: dict(part.amounts) for part in own.parts}
        kept = [parts.get(table.nodes[node].name, {"procs": PLENTY}) for node in nodes.tolist()]
        names = sorted({"procs"}.union(*kept) & table.vocabulary.counted)
        return {table.row(n): np.array([each.get(n, 0) for each in kept], np.int64) for n in names}

    def _set_terms(self, terms: dict[str, Terms]) -> bool:
        if terms == self.terms:
            return False
        self.terms, self._by_member = terms, {}
        for each in terms.values():
            anyone = each.time_limit or each.by_name or each.required
            anyone = anyone or any(name == "ALL" for _, name in each.members)
            for member in [("", "")] if anyone else each.members:
                self._by_member.setdefault(member, []).append(each.name)
        return True

    def grants(self, profile: Profile, asked_for: str) -> tuple[Grant, ...]:
        keys = [("", ""), *profile.members, *(("flag", flag) for flag in profile.flags)]
        names = sorted({name for key in keys for name in self._by_member.get(key, ())})
        return tuple(filter(None, (self.terms[name].grant(profile, asked_for) for name in names)))

    def full_name(self, asked_for: str) -> str:
        """Maui calls the periods of `lab` lab.0.0 and so on, and jobs may do the same."""
        if not asked_for or asked_for in self.terms:
            return asked_for
        if (stem := asked_for.partition(".")[0]) in self.terms:
            return stem
        numbered = (name for name in self.terms if name.partition(".")[0] == asked_for)
        return next(numbered, asked_for)

    def _of_nodes(self) -> list[ReservationWindow]:
        """What no job may cross: the end of a node's life, and its back-off."""
        ends = self._table.column("until", lambda node, _: node.available_until).astype(np.int64)
        windows = [
            ReservationWindow("(end of node)", int(end), FOREVER, (ends == end).nonzero()[0])
            for end in np.unique(ends[ends > 0])
        ]
        return windows + [
            ReservationWindow(NODE_BACKOFF, 0, until, self._indices([node]))
            for node, until in self.backing_off.items()
        ]

    def _indices(self, names: Iterable[str]) -> Ints:
        index = self._table.index
        return np.array([index[name] for name in dict.fromkeys(names) if name in index], np.int64)

    def _amounts(self, resources: Counts, tasks: Ints) -> dict[int, Ints] | None:
        if not resources or dict(resources).get("procs") == -1:
            return None
        return {self._table.row(name): tasks * amount for name, amount in resources}

    def _add_standing(self, windows: list[ReservationWindow], now: int) -> None:
        name = self._table.settings.server.timezone
        zone = ZoneInfo(name) if name else None
        self.valid_until = next_midnight(now, zone)
        chosen, years = {}, {}
        # Those that name their nodes go first, so that the floating ones can avoid them.
        for standing in sorted(self.standing, key=lambda s: (not s.hosts, -s.priority)):
            today = standing, zone, self.valid_until
            years[today] = self._years.get(today) or periods(
                standing, self.valid_until - 2 * DAY, zone
            )
            if spans := [span for span in years[today] if span[1] > now]:
                listed = max(len(periods(standing, now, zone, standing.depth)), 1)
                shares = chosen[standing] = self._shares(standing, spans[:listed], windows)
                nodes, tasks = self._indices(shares), np.array([*shares.values()], np.int64)
                amounts, later = self._amounts(standing.resources, tasks), tuple(spans[1:])
                windows.append(
                    ReservationWindow(standing.name, *spans[0], nodes, amounts, later, listed - 1)
                )
        self.chosen, self._years = chosen, years

    def _shares(
        self,
        standing: StandingReservation,
        spans: list[tuple[int, int]],
        others: list[ReservationWindow],
    ) -> dict[str, int]:
        """Tasks by node. A floating reservation stays where it is while those nodes are up."""
        table = self._table
        suitable = table.listed(standing.hosts) if standing.hosts else table.present
        anywhere = np.ones(len(table.nodes), np.bool_)
        for feature in standing.features:
            anywhere &= table.having("feature", feature)
        if standing.partition not in ("", "ALL"):
            anywhere &= table.having("partition", standing.partition)
        listed = (suitable & anywhere).nonzero()[0]
        if not standing.tasks or not len(listed):
            return {table.nodes[index].name: 1 for index in listed.tolist()}
        kept = self.chosen.get(standing, {})
        still_up = table.usable[self._indices(kept)].sum() == len(kept)
        if still_up and sum(kept.values()) == standing.tasks:
            return kept
        room = self.task_room(standing.resources, table.planner.capacity)
        if not standing.hosts or room[listed].sum() > standing.tasks:
            anywhere &= suitable
            rivals = [] if standing.access == "SHARED" else others
            room = self.task_room(standing.resources, self.unreserved(spans, rivals))
            room *= table.usable
        else:
            # The listed nodes are too few, so others make up the count.
            room *= suitable | table.usable
        room *= anywhere & (room >= standing.tasks_per_node)
        return self.pick(room, standing.tasks, suitable, spans[0][0])

    def unreserved(
        self, spans: Sequence[tuple[int, int]], windows: Iterable[ReservationWindow]
    ) -> Ints:
        """The nodes' sizes, less what these windows keep during any of the spans."""
        level, seen = self._table.planner.capacity.copy(), set()
        for window in windows:
            if window.name not in seen and any(
                s < end and start < e for start, end in window.periods for s, e in spans
            ):
                seen.add(window.name)
                for row, amount in window.kept.items():
                    level[row, window.nodes] -= amount
        return level

    def task_room(self, resources: Counts, level: Ints) -> Ints:
        """The tasks of a reservation that fit on each node."""
        capacity, wanted = self._table.planner.capacity[PROCS], dict(resources)
        whole = not wanted or wanted.get("procs") == -1
        room = ((level[PROCS] >= capacity) & (capacity > 0)).astype(np.int64) if whole else None
        for name, amount in wanted.items():
            if amount > 0:
                fits = np.maximum(level[self._table.resources[name]], 0) // amount
                room = fits if room is None else np.minimum(room, fits)
        return np.zeros(len(capacity), np.int64) if room is None else room

    def pick(self, room: Ints, tasks: int, first: Mask, start: int) -> dict[str, int]:
        """Take up to `tasks`: the `first` nodes, then those that jobs will have left by `start`."""
        table, planner = self._table, self._table.planner
        busy = planner.capacity[PROCS] - planner.unreserved(start, start + 1)[PROCS]
        listed = np.arange(len(room))
        order = np.lexsort((-listed, table.size("memory"), busy > 0, ~first))
        taken = (tasks - room[order].cumsum() + room[order]).clip(0, room[order])
        used = taken.nonzero()[0]
        return {table.nodes[order[i]].name: int(taken[i]) for i in used.tolist()}

    def configure(self, standing: Sequence[StandingReservation]) -> None:
        self.standing = standing
        for name in {name for each in standing for name, _ in each.resources}:
            self._table.row(name)
        self.invalidate()

    def idle_charges(self, now: int) -> Mapping[str, int]:
        """By account, the processors that its reservations keep idle."""
        idle: dict[str, int] = {}
        planner = self._table.planner
        for window in planner.windows.all:
            terms = self.terms.get(window.name)
            if terms and terms.charge_account and window.start <= now < window.end:
                free = np.maximum(planner.free[PROCS].take(window.nodes), 0)
                kept = np.minimum(free, window.amounts.get(PROCS, 0)) if window.amounts else free
                idle[terms.charge_account] = idle.get(terms.charge_account, 0) + int(kept.sum())
        return idle
