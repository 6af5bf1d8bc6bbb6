"""Gives every job back to Slurm's own scheduler, as its owner submitted it."""

from collections.abc import Callable

from msgspec import Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client, Update
from wikibridge.adapters.slurm.comments import QUEUED, RANK, REASON
from wikibridge.adapters.slurm.gate import RAISED, Gate, restore
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.ordering import give_back
from wikibridge.adapters.slurm.original_request import read_note, release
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
        return [restore(record, note, for_good=True)] if note else []

    def fixed(record: JobRecord) -> list[Update]:
        note = read_note(record)
        # Under the first release's Lua, an undone start leaves the old priority, but fixed.
        if note and (
            record.priority > RAISED or (record.waits and record.priority == note.priority)
        ):
            return release(record, record.nice or note.nice, min(note.priority, RAISED))
        return []

    def ranked(record: JobRecord) -> list[Update]:
        return give_back(record) if RANK.read(record.admin_comment) else []

    def gated(record: JobRecord) -> list[Update]:
        marked = REASON.read(record.admin_comment) or QUEUED.read(record.admin_comment)
        return [gate.remove(record)] if gate.holds(record) or marked else []

    # Each step reads afresh: a request may be restored only while the job is known to wait.
    freed: set[int] = set()
    for step in (half_started, fixed, overwritten, ranked, gated):
        needs = await _needs(listing, step)
        await _send(client, listing, needs)
        listing.stale.update(needs)
        freed.update(needs if step in (ranked, gated) else ())
    if left := [listing.records[number].id for number in await _needs(listing, gated)]:
        more = f" and {len(left) - _NAMED} more" if len(left) > _NAMED else ""
        raise ManagerError(f"these jobs are still behind the gate: {' '.join(left[:_NAMED])}{more}")
    running = (each for each in listing.records.values() if each.phase and not each.phase.finished)
    return HandedBack(
        len(freed), sum(each.requeues and each.batch and _overwritten(each) for each in running)
    )


async def _send(client: Client, listing: Listing, needs: dict[int, list[Update]]) -> None:
    """A release ends any hold, so each goes just after a last look at its job's priority."""
    plain = []
    for number, updates in needs.items():
        if all(update.fields for update in updates):
            plain += updates
            continue
        rows = await client.rows(["JobID", "PriorityLong"], [number])
        if f"{number}{client.separator}{listing.records[number].priority}".encode() in rows:
            await client.update(updates)
        else:
            # Under priority/basic, even a nice value would end the hold.
            plain += [each for each in updates[1:] if not each.fields[0].startswith("Nice=")]
    await client.update(plain)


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
