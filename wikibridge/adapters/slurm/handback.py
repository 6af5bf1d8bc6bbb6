"""Gives every job back to Slurm's own scheduler, as its owner submitted it."""

from collections.abc import Callable

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client, Update
from wikibridge.adapters.slurm.gate import Gate, restore
from wikibridge.adapters.slurm.jobs import state_of
from wikibridge.adapters.slurm.original_request import read_note
from wikibridge.adapters.slurm.records import JobRecord, read_each
from wikibridge.model import JobState

_NAMED = 10


async def hand_back(client: Client, gate: Gate) -> int:
    """Return how many records lost the gate. Safe to repeat. Raises ManagerError."""

    def half_started(record: JobRecord) -> list[Update]:
        unsettled = _waits(record) and not gate.holds(record) and read_note(record)
        return [gate.close(record)] if unsettled else []

    def overwritten(record: JobRecord) -> list[Update]:
        note = read_note(record) if _waits(record) and gate.holds(record) else None
        return restore(record, note, for_good=True) if note else []

    def gated(record: JobRecord) -> list[Update]:
        return [gate.remove(record)] if gate.holds(record) else []

    # Each step reads afresh: a request may be restored only while the job is known to wait.
    await _apply(client, half_started)
    await _apply(client, overwritten)
    freed = await _apply(client, gated)
    if left := [record.id for record in await _unfinished(client) if gated(record)]:
        more = f" and {len(left) - _NAMED} more" if len(left) > _NAMED else ""
        raise ManagerError(f"these jobs are still behind the gate: {' '.join(left[:_NAMED])}{more}")
    return freed


def _waits(record: JobRecord) -> bool:
    return state_of(record) is JobState.IDLE


async def _unfinished(client: Client) -> list[JobRecord]:
    return [
        record
        for record in read_each(await client.jobs(), JobRecord)
        if isinstance(record, JobRecord)
        and "COMPLETING" not in record.states
        and not (state_of(record) or JobState.HOLD).finished
    ]


async def _apply(client: Client, needs: Callable[[JobRecord], list[Update]]) -> int:
    # An array's own record comes first, since its number names the tasks split from it too.
    records = sorted(await _unfinished(client), key=lambda record: not record.array_task_string)
    updates = [update for record in records for update in needs(record)]
    await client.update(updates)
    return len(updates)
