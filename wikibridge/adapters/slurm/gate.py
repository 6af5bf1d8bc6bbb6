"""The updates that let a job through the gate, put it back, and undo a start."""

import re
from collections.abc import Sequence

from wikibridge.adapters.slurm.client import Update
from wikibridge.adapters.slurm.original_request import (
    Given,
    Note,
    digest,
    own_wishes,
    read_note,
    shown_wishes,
    with_note,
)
from wikibridge.adapters.slurm.records import JobRecord, number
from wikibridge.adapters.slurm.requests import count_tasks
from wikibridge.protocol.hosts import compress_hosts

RAISED = 4_294_910_000
"""Starts get priorities above this, which is above any that Slurm's own plugins give."""
_RANKS = 20_000
_REQUEUE_WAIT = 130
"""A requeued job gets a begin time two minutes off. A later one is its owner's doing."""


class Gate:
    def __init__(self, licence: str) -> None:
        self.licence = licence
        self._item = re.compile(rf"(?:^|[,;]){re.escape(licence)}(?:[:*=]0*[1-9]\d*)?(?=$|[,;])")

    def holds(self, record: JobRecord) -> bool:
        return record.licenses == self.licence or bool(self._item.search(record.licenses))

    def own_licences(self, record: JobRecord) -> str:
        return self._item.sub("", record.licenses).lstrip(",;")

    def close(self, record: JobRecord) -> Update:
        """Alone in its update: that is harmless if the job runs, and works if it is held."""
        licences = ",".join(filter(None, [self.own_licences(record), self.licence]))
        return Update(record.id, (f"Licenses={licences}",))

    def remove(self, record: JobRecord) -> Update:
        return Update(record.id, (f"Licenses={self.own_licences(record)}",))

    def start(
        self, job: str, record: JobRecord, partition: str, nodes: Sequence[str], rank: int
    ) -> Update:
        """`job` may be one task of the array in `record`. Slurm tries low ranks first."""
        wishes, old = own_wishes(record), read_note(record)
        listed, count = compress_hosts(nodes), len(nodes)
        priority = number(record.priority)
        priority = old.priority if old and priority > RAISED else priority
        note = Note(wishes, priority, record.restart_cnt, Given(partition, digest(listed), count))
        # Slurm spreads a job over its nodes as it likes, so those with no choice go first.
        raised = RAISED + _RANKS * (2 if count == 1 else 1) - min(rank, _RANKS - 1)
        fields = [
            f"Partition={partition}",
            f"ReqNodeList={listed}",
            f"AdminComment={with_note(record, note)}",
            # This also makes the update fail, with the gate still on, if the job has been held.
            f"Priority={raised}",
            *self.remove(record).fields,
        ]
        shown = shown_wishes(record)
        most = wishes.most or count_tasks(record, wishes)[0]
        if not shown.fewest == wishes.fewest == most == count:
            # Or Slurm may add nodes of its own.
            fields.append(f"NumNodes={count}-{count}")
        if wishes.prefer:
            # On a node that it does not prefer, it would never start, nor let others start there.
            fields.append("Prefer=")
        return Update(job, tuple(fields))


def restore(record: JobRecord, note: Note, *, for_good: bool = False) -> list[Update]:
    """Give the user's request back to a job that was read as pending and behind the gate.

    Sent to a running job, the list of nodes would shrink it.
    """
    wishes, shown = own_wishes(record), shown_wishes(record)
    # Slurm shows no maximum of nodes for a job that has run, so the note must go on saying it.
    keep = record.restart_cnt and wishes.most and not for_good
    spent = Note(wishes, note.priority, record.restart_cnt, None) if keep else None
    fields = [f"ReqNodeList={wishes.nodes}", f"AdminComment={with_note(record, spent)}"]
    if wishes.partition != shown.partition:
        fields.append(f"Partition={wishes.partition}")
    if wishes.prefer != shown.prefer:
        fields.append(f"Prefer={wishes.prefer}")
    # A maximum cannot be taken away again, but one node for each task comes to the same.
    most = wishes.most or count_tasks(record, wishes)[0]
    if not shown.fewest == wishes.fewest == most:
        fields.append(f"NumNodes={wishes.fewest}-{most}")
    wait = number(record.eligible_time) - number(record.submit_time)
    if record.restart_cnt > note.restarts and 0 < wait <= _REQUEUE_WAIT:
        # Not at once: slurmd refuses a credential from the second in which it revoked the last.
        fields.append("StartTime=now+1")
    updates = [Update(record.id, tuple(fields))]
    if number(record.priority) > RAISED:
        # Apart, since it fails on a job that has just been held.
        updates.insert(0, Update(record.id, (f"Priority={max(note.priority, 1)}",)))
    return updates
