"""Loads a queue, and writes off the jobs whose rows are damaged so that the rest can go on.

Such a job may have run already, so it fails and does not wait again. Running it once more is its
owner's choice.
"""

import time
from bisect import bisect_right

import structlog

from wikibridge.adapters.local.requests import Program, Submit
from wikibridge.adapters.local.store import Batch, QueuedJob, Store
from wikibridge.model import JobState

DAMAGED_JOB = "lost: its row in jobs.db was damaged, so whether it ran is not known"
DAMAGED_BATCH = "lost: the row in jobs.db that held its command was damaged"
NO_PROGRAM = Program((b"",), b"/", output=b"/dev/null")
"""Stands in for the command of a damaged batch."""


def load(store: Store) -> tuple[list[Batch], list[QueuedJob]]:
    """Return the sound rows, and replacements for the others. Raises ManagerError."""
    batch_rows, entry_rows = store.load()
    batches = {first: it for first, it in batch_rows.items() if it and _is_whole(it, first)}
    firsts = list(batch_rows)
    entries, lost_entries = [], []
    orphans: dict[int, list[QueuedJob]] = {}
    for job, entry in entry_rows.items():
        first = firsts[place - 1] if (place := bisect_right(firsts, job)) else 0
        if not first or (first in batches and job > batches[first].last):
            # Its batch has no row at all.
            taken = batches[first].last if first else 0
            first = entry.batch if entry and taken < entry.batch <= job else job
        if entry is None or entry.id != job or (first in batches and entry.batch != first):
            entry = QueuedJob(job, first)
            lost_entries.append(_write_off(entry, DAMAGED_JOB, store))
        if first not in batches:
            entry.batch = first
            orphans.setdefault(first, []).append(entry)
        entries.append(entry)
    for first, members in orphans.items():
        submit = Submit(NO_PROGRAM, count=members[-1].id - first + 1)
        batches[first] = Batch(first, submit, "unknown", "unknown", int(time.time()))
        waiting = [entry for entry in members if entry.state is JobState.IDLE]
        lost_entries += [_write_off(entry, DAMAGED_BATCH, store) for entry in waiting]
    if lost_entries or orphans:
        going = {entry.batch for entry in entries if not entry.state.finished}
        touched = {entry.batch for entry in lost_entries}.union(orphans)
        batches.update({first: batches[first].without_secrets() for first in touched - going})
        members = [entry for each in orphans.values() for entry in each]
        store.update([batches[first] for first in touched], lost_entries + members)
        structlog.get_logger().error(
            "damaged rows replaced",
            path=str(store.path),
            sweeps=sorted(batches[first].sweep for first in touched)[:20],
            jobs_lost=len(lost_entries),
        )
    return [batches[first] for first in sorted(batches)], entries


def _is_whole(batch: Batch, first: int) -> bool:
    submit = batch.submit
    return batch.first == first and {len(submit.indices), len(submit.lines)} <= {0, submit.count}


def _write_off(entry: QueuedJob, why: str, store: Store) -> QueuedJob:
    """A failure that is already known is stored apart from the job's row, and stays."""
    entry.state, entry.failure, entry.completion_time = JobState.REMOVED, why, int(time.time())
    for known in store.failures(entry.id, entry.id, 1)[1]:
        entry.failure, entry.exit_code = known.why, known.exit_code
    return entry
