"""Gives every job back to Slurm's own scheduler, as its owner submitted it."""

from collections.abc import Callable

from msgspec import Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client, Update
from wikibridge.adapters.slurm.comments import RANK, REASON
from wikibridge.adapters.slurm.gate import Gate, lower, restore
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.ordering import unrank
from wikibridge.adapters.slurm.original_request import read_note
from wikibridge.adapters.slurm.records import JobRecord

_NAMED = 10


class HandedBack(Struct, frozen=True):
    freed: int
    """How many records lost the gate or their rank."""
    pinned: int
    """How many running jobs still name our nodes, which Slurm lets nobody change while they run."""


async def hand_back(client: Client, gate: Gate, listing: Listing) -> HandedBack:
    """Safe to repeat. Raises ManagerError."""

    def half_started(record: JobRecord) -> list[Update]:
        # Even if it shows the gate: some releases disregard that after a requeue.
        return [gate.close(record)] if record.waits and _overwritten(record) else []

    def overwritten(record: JobRecord) -> list[Update]:
        note = read_note(record) if record.waits and gate.holds(record) else None
        return lower(record) + ([restore(record, note, for_good=True)] if note else [])

    def ranked(record: JobRecord) -> list[Update]:
        return unrank(record).updates if RANK.read(record.admin_comment) else []

    def gated(record: JobRecord) -> list[Update]:
        return (
            [gate.remove(record)] if gate.holds(record) or REASON.read(record.admin_comment) else []
        )

    # Each step reads afresh: a request may be restored only while the job is known to wait.
    freed: set[int] = set()
    for step in (half_started, overwritten, ranked, gated):
        needs = await _needs(listing, step)
        await client.update([update for updates in needs.values() for update in updates])
        listing.stale.update(needs)
        freed.update(needs if step in (ranked, gated) else ())
    if left := [listing.records[number].id for number in await _needs(listing, gated)]:
        more = f" and {len(left) - _NAMED} more" if len(left) > _NAMED else ""
        raise ManagerError(f"these jobs are still behind the gate: {' '.join(left[:_NAMED])}{more}")
    running = (each for each in listing.records.values() if each.phase and not each.phase.finished)
    return HandedBack(
        len(freed), sum(each.requeues and each.batch and _overwritten(each) for each in running)
    )


def _overwritten(record: JobRecord) -> bool:
    note = read_note(record)
    return bool(note and note.given)


async def _needs(
    listing: Listing, step: Callable[[JobRecord], list[Update]]
) -> dict[int, list[Update]]:
    await listing.read_all()
    return {
        number: updates
        for number, record in listing.records.items()
        if record.phase and not record.phase.finished and record.state != "COMPLETING"
        if not record.details.cron and (updates := step(record))
    }
