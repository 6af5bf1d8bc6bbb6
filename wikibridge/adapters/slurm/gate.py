"""The updates that let a job through the gate, put it back, and undo a start."""

import re
import time
from collections.abc import Sequence

from msgspec import Struct

from wikibridge.adapters.slurm.client import Update
from wikibridge.adapters.slurm.comments import LICENCES, ORIGINAL, QUEUED, REASON
from wikibridge.adapters.slurm.original_request import (
    Given,
    Note,
    change,
    digest,
    original_request,
    read_note,
    shown_request,
)
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.text import node_names, words
from wikibridge.protocol.hosts import compress_hosts

RAISED = 4_294_910_000
"""Starts get priorities above this, which Slurm's own plugins never give. The Lua has it too."""
_RANKS = 18_000
_REQUEUE_WAIT = 130
"""A requeued job gets a begin time two minutes off. A later one is its owner's doing."""


class Destination(Struct, frozen=True):
    partition: str
    licences: str
    nodes: Sequence[str]
    """Empty if Slurm is to choose them."""
    others: Sequence[str] = ()
    """The partition's other nodes, if Slurm might otherwise add some of them."""

    @property
    def precedence(self) -> int:
        """Slurm spreads a job over its nodes as it likes, so those with no choice go first."""
        return 3 if len(self.nodes) == 1 else 2 if self.nodes else 1


class Gate:
    def __init__(self, licence: str, partitions: Sequence[str] = ()) -> None:
        self.licence = licence
        self.partitions = frozenset(partitions)
        """Those whose jobs wait behind it; empty for all."""
        self._item = re.compile(rf"(?:^|[,;]){re.escape(licence)}(?:[:*=]0*[1-9]\d*)?(?=$|[,;])")

    def governs(self, record: JobRecord) -> bool:
        """Whether the job is ours to start. Slurm takes no update of a scrontab job."""
        if record.details.cron:
            return False
        asked = words(original_request(record).partition) if self.partitions else ()
        return not asked or not self.partitions.isdisjoint(asked)

    def holds(self, record: JobRecord) -> bool:
        return record.licences == self.licence or bool(self._item.search(record.licences))

    def held_licences(self, record: JobRecord) -> str:
        """Those in its record, but for the gate."""
        return self._item.sub("", record.licences).lstrip(",;")

    def own_licences(self, record: JobRecord) -> str:
        """Those that its owner asked for."""
        return LICENCES.read(record.admin_comment) or self.held_licences(record)

    def close(self, record: JobRecord) -> Update:
        """Harmless if the job runs, and works if it is held.

        Slurm skips an update that changes no text, so on a gated job the spelling changes.
        """
        own, fields = self.held_licences(record), []
        if "|" in own:
            fields.append(f"AdminComment={LICENCES.write(record.admin_comment, own)}")
            own = ""
        respelt = self.licence in re.split("[,;]", record.licences)
        licences = filter(None, [own, f"{self.licence}:1" if respelt else self.licence])
        return change(record, f"Licenses={','.join(licences)}", *fields)

    def remove(self, record: JobRecord) -> Update:
        """Give the job to Slurm for good."""
        licences = self.own_licences(record) if record.waits else self.held_licences(record)
        comment = QUEUED.write(REASON.write(record.admin_comment, ""), "")
        comment = LICENCES.write(comment, "") if record.waits else comment
        return change(record, f"Licenses={licences}", f"AdminComment={comment}")

    def start(self, job: str, record: JobRecord, where: Destination, rank: int) -> Update:
        """`job` may be one task of the array in `record`. Slurm tries low ranks first.

        The number of nodes is never named: Slurm would count the job's tasks afresh from it.
        """
        own, shown, old = original_request(record), shown_request(record), read_note(record)
        # An arbitrary distribution lies in the user's own list, which Slurm will not have changed.
        as_asked = not where.nodes or set(where.nodes) == set(node_names(own.nodes))
        nodes = own.nodes if as_asked else compress_hosts(where.nodes)
        excluded = ",".join(filter(None, [own.excluded, compress_hosts(where.others)]))
        given = Given(where.partition, digest(nodes), digest(excluded))
        before = old if old and record.priority > RAISED else record
        note = Note(
            own, before.priority, record.nice or (old.nice if old else 0), record.restarts, given
        )
        fields = [
            *_changes("Partition", shown.partition, where.partition),
            *_changes("ReqNodeList", shown.nodes, nodes),
            *_changes("ExcNodeList", shown.excluded, excluded),
            # On a node that it does not prefer, it would never start, nor let others start there.
            *_changes("Prefer", shown.prefer, "" if where.nodes else own.prefer),
            # It has done its waiting for few switches already.
            *_changes("wait-for-switch", shown.switch_wait, 0),
            f"AdminComment={ORIGINAL.write(REASON.write(record.admin_comment, ''), str(note))}",
            # This also makes the update fail, with the gate still on, if the job has been held.
            f"Priority={RAISED + _RANKS * where.precedence - min(rank, _RANKS - 1)}",
            f"Licenses={where.licences}",
        ]
        return change(record, *fields, job=job)


def _changes(field: str, old: object, new: object) -> list[str]:
    return [f"{field}={new}"] if new != old else []


def lower(record: JobRecord) -> list[Update]:
    """Take back the priority that a start raised. It fails if the job has just been held.

    job_submit.lua turns this update into a release, so that Slurm calculates the priority again.
    A release of our own would end such a hold.
    """
    if not (record.priority > RAISED and (note := read_note(record))):
        return []
    priority = max(min(note.priority, RAISED), 1)
    return [change(record, f"Priority={priority}", f"Nice={note.nice}")]


def restore(record: JobRecord, note: Note, *, for_good: bool = False) -> Update:
    """Give the user's request back to a job that was read as waiting and behind the gate.

    Sent to a running job, the list of nodes would shrink it.
    """
    own, shown = original_request(record), shown_request(record)
    # If Slurm no longer shows the maximum of nodes, the note must go on saying it.
    # Likewise its --nice, which Slurm does not take back while the priority is fixed.
    nice = 0 if record.nice else note.nice
    keep = ((own.most and not shown.most) or nice) and not for_good
    spent = str(Note(own, note.priority, nice, record.restarts, None)) if keep else ""
    fields = [
        *_changes("Partition", shown.partition, own.partition),
        *_changes("ReqNodeList", shown.nodes, own.nodes),
        *_changes("ExcNodeList", shown.excluded, own.excluded),
        *_changes("Prefer", shown.prefer, own.prefer),
        *_changes("wait-for-switch", shown.switch_wait, own.switch_wait),
        f"AdminComment={ORIGINAL.write(record.admin_comment, spent)}",
    ]
    # A maximum cannot be taken away again, but one node for each task comes to the same.
    most = own.most or max(record.ask.tasks, own.fewest)
    if note.given and note.given.count and not shown.fewest == own.fewest == most:
        fields.append(f"NumNodes={own.fewest}-{most}")
    wait = record.eligible_time - record.submit_time
    if record.restarts > note.restarts and 0 < wait <= _REQUEUE_WAIT:
        # Not at once: slurmd refuses a credential from the second in which it revoked the last.
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.submit_time + 1))
        fields.append(f"StartTime={moment}")
    return change(record, *fields)
