"""Holds an inbound manager's pushes to what its full listings say."""

import contextlib
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from wikibridge.conformance.behaviour.differences import details, difference, is_present
from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.views import Views
from wikibridge.conformance.checks import Check
from wikibridge.conformance.listings import Listing
from wikibridge.conformance.peer import Peer
from wikibridge.model import Job, Node
from wikibridge.protocol.codec import decode_from_manager
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS
from wikibridge.protocol.messages import UpdateJobs, UpdateNodes
from wikibridge.protocol.records import record_id, update_time

_Kind = tuple[Check, int]
"""A kind of command, and the number of the connection on which it was sent."""


class _Push(NamedTuple):
    number: int
    payload: bytes
    value: Node | Job | None
    updated: int


class PushJudge:
    """The pushes of one table. Only the last of each record counts, once the record is at rest."""

    def __init__(self, views: Views, peer: Peer, history: History) -> None:
        self._views, self._peer, self._history = views, peer, history
        self._kind = UpdateJobs if views.table is JOB_FIELDS else UpdateNodes
        self._read = 0
        self._last: dict[str, _Push] = {}
        self._listing: Listing = {}
        self._first: Listing = {}
        """The first since the mark. What it lacks, a later listing may tell before any push."""
        self._listed_after: dict[str, int] = {}
        """How many pushes had come when a listing first showed each record as it is now."""
        self._ended: set[str] = set()
        self._pushed: dict[_Kind, list[bool]] = defaultdict(list)
        """For each kind of command, whether all that it did was pushed, each time."""
        self._first_step: dict[_Kind, Step] = {}
        self._unpushed: dict[_Kind, Step] = {}
        self._connection = 0

    @property
    def usual(self) -> bool:
        """Whether the manager has been seen to push what a command did."""
        return any(map(any, self._pushed.values()))

    def has(self, name: str) -> bool:
        self._catch_up()
        return name in self._last

    def told_of_end(self, name: str) -> bool:
        self._catch_up()
        return name in self._ended

    def reconnected(self) -> None:
        self._connection += 1

    def see(self, listing: Listing) -> None:
        for name, entry in listing.items() if self._peer.pushes else ():
            earlier = self._listing.get(name)
            if earlier is None or difference(entry.value, earlier.value):
                self._listed_after[name] = len(self._peer.pushes)
        self._listing, self._first = listing, self._first or listing

    def judge(
        self, pushes_before: int, move: tuple[Check, Step] | None, touched: Collection[str]
    ) -> None:
        """Judge the pushes that came before the last listing was asked for, and start afresh.

        `move` is the kind and the step of the one command since the mark, if that showed at once.
        `touched` are the records that it may have changed.
        """
        self._catch_up()
        marked, kind = self._views.marked, self._views.table.kind
        for name, push in self._last.items():
            entry = self._listing.get(name)
            if push.number >= pushes_before:
                continue
            self._history.findings.ran(Check.VIEW_PUSHES)
            if entry is None:
                if is_present(push.value) and name not in marked:
                    message = f"{kind} {name} is pushed, and is not in a full listing"
                    self._history.fail(Check.VIEW_COMPLETE, message, name, record=push.payload)
            elif (how := difference(push.value, entry.value)) and self._misleads(
                name, push, move is not None
            ):
                message = f"the last push of {kind} {name} differs from a full listing: {how}"
                self._history.fail(Check.VIEW_PUSHES, message, name, record=push.payload)
            elif move and not how and (field := self._stale_detail(name, push)):
                message = f"the last push of {kind} {name} has another {field} than a full listing"
                self._history.fail(Check.VIEW_DETAILS, message, name, record=push.payload)
        changed = [
            name
            for name in touched
            if name in marked and name in self._first
            if difference(self._first[name].value, marked[name].value)
        ]
        if move and changed:
            sort, whole = (move[0], self._connection), all(name in self._last for name in changed)
            self._pushed[sort].append(whole)
            (self._first_step if whole else self._unpushed).setdefault(sort, move[1])
        self._first = {}
        self._last = {n: push for n, push in self._last.items() if push.number >= pushes_before}

    def conclude(self) -> None:
        always = [kind for kind, times in self._pushed.items() if all(times)]
        if len(always) > 1:
            self._history.findings.ran(Check.VIEW_ALL_PUSHED)
            other = self._first_step[always[0]].request.decode().partition(" ")[0]
            for kind, times in self._pushed.items():
                if not all(times):
                    when = " on the new connection" * (kind[1] > always[-1][1])
                    what = f"a {self._views.table.kind} that this command changed"
                    message = f"{what} is not pushed{when}, though that is done after {other}"
                    self._history.fail(Check.VIEW_ALL_PUSHED, message, culprit=self._unpushed[kind])

    def _stale_detail(self, name: str, push: _Push) -> str:
        """A field that the push lacks or has as it was before the command, or else nothing."""
        earlier, entry = self._views.marked.get(name), self._first.get(name)
        if not (earlier and entry and push.value and difference(entry.value, earlier.value)):
            return ""
        if 0 < push.updated <= earlier.updated < entry.updated - 1:
            return "UPDATETIME"
        given, old = details(push.value), details(earlier.value)
        for field, value in details(entry.value).items():
            if given.get(field) != value and (old.get(field) == value or field == "SUSPENDTIME"):
                return field
        return ""

    def _misleads(self, name: str, push: _Push, at_once: bool) -> bool:
        """Whether a push that differs from the listing cannot have been true on the way there."""
        if push.number >= self._listed_after.get(name, 0):
            return True
        earlier, pushed, now = self._views.marked.get(name), push.value, self._listing[name].value
        if earlier and pushed == earlier.value:
            return at_once  # It was sent because of the change, and written before that.
        if isinstance(pushed, Job) and isinstance(now, Job):
            on_the_way = (earlier.value.state,) if earlier and earlier.value else ()
            return pushed.state is now.state or pushed.state not in (*on_the_way, "Running", "Idle")
        return False

    def _catch_up(self) -> None:
        for number in range(self._read, len(self._peer.pushes)):
            payload = self._peer.pushes[number]
            # The form of a push has a check of its own.
            with contextlib.suppress(RemoteProtocolError):
                push = decode_from_manager(payload)
                for record in push.records if isinstance(push, self._kind) else ():
                    name = record_id(record)
                    value = self._views.read(record, self._listing.get(name))
                    self._last[name] = _Push(number, payload, value, update_time(record))
                    if isinstance(value, Job) and value.state.finished:
                        self._ended.add(name)
        self._read = len(self._peer.pushes)
