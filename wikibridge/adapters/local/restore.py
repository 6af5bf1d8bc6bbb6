"""Updates a queue from a backup with what has run since, so that no such job runs again."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from wikibridge.adapters.local import salvage
from wikibridge.adapters.local.queue import FORGOTTEN
from wikibridge.adapters.local.requests import Failure
from wikibridge.adapters.local.store import Batch, QueuedJob, Store
from wikibridge.model import JobState

DROPPED = "dropped by a restore: it was submitted after the backup"
_NEVER_ENDED = re.compile(r"cancelled|.* can never be met: .*|" + re.escape(salvage.DAMAGED_BATCH))

History = Callable[[int, Batch], QueuedJob | None]
"""Gives a job as it ended, if the daemon's history has it."""


def catch_up(restored: Path, later: Path | None, history: History, records: Path) -> Counter[str]:
    """Change the file `restored`, and count its unfinished jobs by what became of them.

    `later` is a copy of the queue that it replaces, if that can be read, and `records` is the
    folder of that queue's run records. A job that has been cancelled since waits again,
    unless its sweep has been retried.
    """
    counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stores:
        store = stores.enter_context(contextlib.closing(Store(restored)))
        other = later and stores.enter_context(contextlib.closing(Store(later)))
        batches, entries = _by_id(store)
        other_batches, other_entries = _by_id(other) if other else ({}, {})
        related = other and (
            other.identity == store.identity
            or any(_same(batch, other_batches.get(first)) for first, batch in batches.items())
        )
        changed = []
        since = [*other_batches.values(), *other.past_batches(after=store.last_id)] if other else []
        retried = {it.retry_of for it in since if related and it.first > store.last_id}
        for entry in entries.values():
            if entry.state.finished:
                continue
            known = history(entry.id, batches[entry.batch])
            if other and related and entry.id <= other.last_id:
                known = other_entries.get(entry.id) or known or _as_remembered(entry, other)
            superseded = batches[entry.batch].sweep in retried
            if known and (entry.node or superseded or not _NEVER_ENDED.fullmatch(known.failure)):
                entry = known
            elif (records / f"{entry.id}.{entry.attempts}").exists():
                # The queue will take that record for this job's, which it is not in a stranger's.
                entry.attempts += bool(other and not related)
            elif entry.node:
                entry.boot = "restored"  # That it has no record does not mean that it never ran.
            counts["ended" if entry.state.finished else "unfinished"] += 1
            changed.append(entry)
        store.update((), changed)
        if other and related:
            counts["dropped"] = _add_later_jobs(store, other, other_batches, other_entries)
    return counts


def _add_later_jobs(
    store: Store, other: Store, batches: dict[int, Batch], entries: dict[int, QueuedJob]
) -> int:
    """Keep the later jobs that have started or ended. Return how many others are dropped."""
    later = [entry for entry in entries.values() if entry.id > store.last_id]
    kept = [entry for entry in later if entry.state is not JobState.IDLE]
    dropped = [Failure(str(entry.id), DROPPED) for entry in later if entry.state is JobState.IDLE]
    _, failures = other.failures(store.last_id + 1, other.last_id, -1)
    live = {entry.batch for entry in kept}
    store.update([batches[first] for first in live], kept)
    past = other.past_batches(after=store.last_id)
    past += [batches[first].without_secrets() for first in {e.batch for e in later} - live]
    store.retire(past, (), live=[batch.sweep for batch in batches.values()])
    store.skip_ids(other.last_id, other.last_forgotten, failures + dropped)
    return len(dropped)


def _as_remembered(entry: QueuedJob, other: Store) -> QueuedJob:
    """Return a job that has left the queue `other`, which keeps no more of it than its failure."""
    _, failures = other.failures(entry.id, entry.id, 1)
    if not failures and entry.id > other.last_forgotten:
        return replace(entry, state=JobState.COMPLETED, exit_code=0)
    failure = failures[0] if failures else Failure("", f"it {FORGOTTEN}")
    ran_out = failure.exit_code is not None and not failure.why.startswith("cancelled")
    state = JobState.COMPLETED if ran_out else JobState.REMOVED
    return replace(entry, state=state, exit_code=failure.exit_code, failure=failure.why)


def _by_id(store: Store) -> tuple[dict[int, Batch], dict[int, QueuedJob]]:
    batches, entries = salvage.load(store)
    return {batch.first: batch for batch in batches}, {entry.id: entry for entry in entries}


def _same(batch: Batch, other: Batch | None) -> bool:
    """A backup made before migration 2 has no identity, but may share a submission."""
    return other is not None and (
        (batch.queue_time, batch.submit.program.argv)
        == (other.queue_time, other.submit.program.argv)
    )
