"""Holds an inbound manager's pushes to what its full listings say."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.views import Views, difference, is_present
from wikibridge.conformance.checks import Check
from wikibridge.conformance.listings import Listing
from wikibridge.conformance.peer import Peer
from wikibridge.model import Job, Node
from wikibridge.protocol.codec import decode_from_manager
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS
from wikibridge.protocol.messages import UpdateJobs, UpdateNodes
from wikibridge.protocol.records import record_id


class _Push(NamedTuple):
    number: int
    payload: bytes
    value: Node | Job | None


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
        self._pushed: dict[Check, list[bool]] = defaultdict(list)
        """For each kind of command, whether what it did was pushed, each time."""
        self._first_step: dict[Check, Step] = {}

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

    def see(self, listing: Listing) -> None:
        for name, entry in listing.items() if self._peer.pushes else ():
            earlier = self._listing.get(name)
            if earlier is None or difference(entry.value, earlier.value):
                self._listed_after[name] = len(self._peer.pushes)
        self._listing, self._first = listing, self._first or listing

    def judge(self, pushes_before: int, move: tuple[Check, Step] | None) -> None:
        """Judge the pushes that came before the last listing was asked for, and start afresh.

        `move` is the kind and the step of the one command since the mark, if that showed at once.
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
        changed = [
            name
            for name, entry in self._first.items()
            if name in marked and difference(entry.value, marked[name].value)
        ]
        if move and changed:
            self._pushed[move[0]].append(any(name in self._last for name in changed))
            self._first_step.setdefault(*move)
        self._first = {}
        self._last = {n: push for n, push in self._last.items() if push.number >= pushes_before}

    def conclude(self) -> None:
        always = [check for check, times in self._pushed.items() if all(times)]
        if len(always) > 1:
            self._history.findings.ran(Check.VIEW_ALL_PUSHED)
            for check, times in self._pushed.items():
                if not any(times):
                    kind, step = self._views.table.kind, self._first_step[check]
                    other = self._first_step[always[0]].request.decode().partition(" ")[0]
                    message = f"no {kind} is pushed after this command, though one is after {other}"
                    self._history.fail(Check.VIEW_ALL_PUSHED, message, culprit=step)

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
                    self._last[name] = _Push(number, payload, value)
                    if isinstance(value, Job) and value.state.finished:
                        self._ended.add(name)
        self._read = len(self._peer.pushes)
