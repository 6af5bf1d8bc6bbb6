"""Notices an UPDATETIME that moves though its record has not changed, or stays though it has."""

import re
from collections import Counter

from wikibridge.conformance.behaviour.differences import difference
from wikibridge.conformance.behaviour.history import History
from wikibridge.conformance.behaviour.jobs import Blame
from wikibridge.conformance.checks import Check
from wikibridge.conformance.listings import Listing
from wikibridge.protocol.fields import JOB_FIELDS, Table

_STAMP = re.compile(rb"(?<=[:;])(?:UPDATETIME|A1)=[0-9]++")
_TOO_OFTEN = 5
"""A record may change and change back between two listings, but hardly so many times."""


class StampJudge:
    def __init__(self, table: Table, history: History) -> None:
        self._table, self._history = table, history
        self._times: Counter[str] = Counter()

    def judge(self, earlier: Listing, asked_at: int, listing: Listing, blame: Blame | None) -> None:
        """The manager's clock had reached `asked_at` when the earlier listing was asked for."""
        refused = blame.step if blame and blame.check is Check.LIFE_REFUSAL else None
        for name, entry in listing.items():
            old = earlier.get(name, entry)
            if old.updated == entry.updated:
                if 0 < entry.updated < asked_at - 1 and (
                    how := difference(entry.value, old.value, ", was")
                ):
                    message = (
                        f"{self._table.kind} {name} has its old UPDATETIME, and a change: {how}"
                    )
                    self._history.fail(Check.VIEW_UPDATE_TIME, message, name, record=entry.raw)
                continue
            if _STAMP.sub(b"", old.raw) != _STAMP.sub(b"", entry.raw):
                continue
            self._times[name] += 1
            culprit = (
                refused if refused and self._table is JOB_FIELDS and refused.job == name else None
            )
            if culprit or self._times[name] == _TOO_OFTEN:
                message = f"{self._table.kind} {name} has a new UPDATETIME, and no other change"
                self._history.fail(
                    Check.VIEW_UPDATE_TIME, message, name, culprit=culprit, record=entry.raw
                )
