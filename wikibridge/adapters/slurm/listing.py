"""Keeps a copy of Slurm's job records, and fetches only those that have changed."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import trio
from msgspec.structs import replace

from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.gate import RAISED
from wikibridge.adapters.slurm.original_request import digest
from wikibridge.adapters.slurm.records import (
    BRIEF_COLUMNS,
    COLUMNS,
    STATE_COLUMNS,
    Details,
    JobRecord,
    read_details,
    read_record,
)
from wikibridge.adapters.slurm.text import plain

MOST_NAMED = 200
"""Past this many jobs, squeue is quicker to list them all than to pick them out."""
ONE_BY_ONE = 10
"""Showing a job by itself costs slurmctld about this many times its share of showing all."""
JOBS_FOR_A_COMMAND = 1000
"""Running one more command costs about as much as loading this many jobs."""
LISTS_STATES = (24, 5)
RECOUNTS = ((23, 2), (25, 11))
"""From the first of these releases until the second, any update counts a job's tasks afresh."""
_SLICE = 2000
_NUMBERS_SKIPPED = 2
"""How many unused numbers are tried in looking for new jobs. A refused job uses one up."""
_PRIORITY, _COMMENT = COLUMNS.index("PriorityLong"), COLUMNS.index("admin_comment")


class Snapshot(NamedTuple):
    """A row for every job."""

    rows: dict[int, bytes]
    exclusions: dict[int, str] | None = None
    """The nodes that each job excludes, if the rows are whole. Otherwise they are brief."""


class Listing:
    """`changed` collects the numbers of records that have changed or gone, for its reader to clear.

    squeue merges a waiting task that has its own record, as after a requeue, into its array's row.
    Such merged tasks are found in scontrol's list of the array, and then asked for by number.
    """

    def __init__(self, client: Client, *, follows_priorities: bool = True) -> None:
        """Slurm ages every priority. Unless it `follows_priorities`, that alone is no change."""
        self._client, self._follows_priorities = client, follows_priorities
        self._newest = 0
        self._fetched: set[int] = set()
        """The jobs of which more is known than the last snapshot shows."""
        self.records: dict[int, JobRecord] = {}
        self.unreadable: dict[int, str] = {}
        """What is wrong with each row that makes no sense."""
        self.changed: set[int] = set()
        self.stale: set[int] = set()
        """Jobs to fetch whether or not they seem to have changed."""
        self.edited: set[int] = set()
        self._briefs: dict[int, bytes] = {}
        """The brief row of each job that has a row of its own."""
        self._digests: dict[int, int] = {}
        self._merged: dict[int, set[int]] = {}

    async def read_all(self) -> None:
        """See every change, including those that people make to waiting jobs."""
        rows, exclusions = await self.scan()
        self._doubt_details(exclusions or {})
        await self._take(rows, self._note_missing(rows))

    async def scan(self) -> Snapshot:
        """Do the slow part of `read_all`. Any method but that and `skim` may be used meanwhile."""
        self._fetched = set()
        rows = self._by_number(await self._client.rows(COLUMNS))
        return Snapshot(rows, await self._client.exclusions())

    async def skim(self, *, reasons: bool) -> Snapshot:
        """Do the slow part of `read_changes`. Only single jobs may be fetched meanwhile."""
        self._fetched = set()
        return Snapshot(await self._brief_rows(reasons))

    async def take(self, snapshot: Snapshot) -> None:
        """It may be from before a job changed, so it undoes nothing that was read since."""
        rows, exclusions = snapshot
        if exclusions is None:
            rows = {n: row for n, row in rows.items() if n not in self._fetched}
            newer_rows = {n: self._briefs[n] for n in self._fetched if n in self._briefs}
            await self._take_briefs(rows | newer_rows, {})
            return
        self._doubt_details(exclusions)
        newer = self._fetched | self.stale
        missing = self._note_missing(rows.keys() | newer)
        stale, self.stale = self.stale, set()
        await self._take({n: row for n, row in rows.items() if n not in newer}, missing)
        self.stale = stale

    async def read_new(self, count: int) -> int:
        """Look for that many new jobs by the next numbers. Return how many were found."""
        rows: dict[int, bytes] = {}
        number, misses = self._newest, 0 if self.are_few(count) else _NUMBERS_SKIPPED + 1
        while len(rows) < count and misses <= _NUMBERS_SKIPPED:
            number = max([number, *rows]) + 1
            found = self._by_number(await self._client.rows(COLUMNS, [number]))
            rows, misses = rows | found, misses + (not found)
        if rows:
            stale, self.stale = self.stale, set()
            await self._take(rows, set())
            self.stale = stale
        # A task that is split from its array gets a number too.
        records = filter(None, map(self.records.get, rows))
        return sum(record.array == record.number for record in records)

    async def read_some(self, numbers: Iterable[int]) -> None:
        """Fetch these jobs and the stale ones, without looking for any that have gone."""
        self.stale.update(numbers)
        if self.stale:
            await self._fetch_stale(self._briefs.keys(), set())

    def _doubt_details(self, exclusions: dict[int, str]) -> None:
        for number, record in self.records.items():
            excluded, known = exclusions.get(number, ""), record.details.excluded_nodes
            if record.is_array or ((excluded or known) and digest(excluded) != digest(known)):
                self.stale.update([number] if record.waits or record.is_array else ())

    async def read_changes(self, starting: Mapping[str, JobRecord], *, reasons: bool) -> None:
        """See what Slurm changes by itself: jobs that come, go, or change their state.

        `starting` gives the last record of each job whose start is yet to be confirmed.
        Without `reasons`, a change in only a job's reason or dependency may go unseen.
        """
        await self._take_briefs(await self._brief_rows(reasons), starting)

    async def _brief_rows(self, reasons: bool) -> dict[int, bytes]:
        if reasons or self._client.release < LISTS_STATES:
            return self._by_number(await self._client.rows(BRIEF_COLUMNS))
        return self._completed(self._by_number(await self._client.rows(STATE_COLUMNS)))

    async def _take_briefs(self, rows: dict[int, bytes], starting: Mapping[str, JobRecord]) -> None:
        briefs = self._briefs
        news = [(number, row) for number, row in rows.items() if briefs.get(number) != row]
        self.stale.update(number for number, row in news if not self._patch(number, row))
        self.stale.update(each.number for each in starting.values() if not each.is_array)
        await self._fetch_stale(rows, self._note_missing(rows))
        # A task that has started has a row of its own, which spares fetching its whole array.
        if tasks := {job: each for job, each in starting.items() if each.is_array}:
            seen = {self.records[number].id for number in self.changed if number in self.records}
            self.stale.update(each.number for job, each in tasks.items() if job not in seen)
            await self._fetch_stale(rows, set())

    def _completed(self, states: dict[int, bytes]) -> dict[int, bytes]:
        """Make brief rows of these, with the rest of each as it was."""
        separator, briefs = self._client.separator.encode(), self._briefs
        for number, row in states.items():
            old = briefs.get(number, b"")
            if not old.startswith(row + separator):
                old = separator.join([row, *old.split(separator)[len(STATE_COLUMNS) :]])
            states[number] = old
        return states

    async def _fetch_stale(self, listed: Collection[int], missing: set[int]) -> None:
        # A task that is merged into its array's row can be found only by way of the array.
        merged = [self.records[n] for n in self.stale if n not in listed and n in self.records]
        self.stale.update(record.array for record in merged)
        await self._take(await self._rows_of(self.stale.intersection(listed)), missing)

    async def _rows_of(self, numbers: Collection[int]) -> dict[int, bytes]:
        """The whole rows of these jobs, and perhaps of others."""
        named = sorted(numbers)
        # squeue asks slurmctld for one job if it is given one, and otherwise for them all.
        if self.are_few(len(named)):
            rows = [row for number in named for row in await self._client.rows(COLUMNS, [number])]
        else:
            rows = await self._client.rows(COLUMNS, named if len(named) <= MOST_NAMED else ())
        return self._by_number(rows)

    def are_few(self, jobs: int) -> bool:
        """Whether to fetch that many one by one costs less than to list the queue."""
        return jobs <= max(len(self._briefs) // JOBS_FOR_A_COMMAND, 1)

    async def doubt(self, numbers: Collection[int]) -> None:
        """Look at these jobs afresh, and put those that have been changed in `edited`."""
        rows = await self._rows_of(numbers)
        records, _ = await self._read_rows({n: row for n, row in rows.items() if n in numbers})
        self.edited = {number for number, new in records.items() if self._is_edited(new)}
        self.stale |= self.edited

    def _is_edited(self, new: JobRecord) -> bool:
        if (old := self.records.get(new.number)) is None or old.admin_comment != new.admin_comment:
            return True
        # An array's row may list tasks that have records of their own.
        return self._differs(replace(new, array_tasks=old.array_tasks) if new.is_array else new)

    async def peek(self, job: str, details: Details) -> JobRecord | None:
        """Read one job's row afresh, and keep nothing. None if it has no row that makes sense."""
        records, _ = await self._read_rows(self._by_number(await self._client.rows(COLUMNS, [job])))
        return next((replace(record, details=details) for record in records.values()), None)

    def amend(self, record: JobRecord, **fields: object) -> None:
        """Note what an update has changed, where that is not worth a fetch."""
        if record.number in self.records:
            self.records[record.number] = replace(self.records[record.number], **fields)

    def _by_number(self, rows: list[bytes]) -> dict[int, bytes]:
        separator = self._client.separator.encode()
        return {int(key): row for row in rows if (key := row[: row.find(separator)]).isdigit()}

    def _note_missing(self, rows: Collection[int]) -> set[int]:
        """Return the jobs that have lost their row. If one may be merged, its array is fetched."""
        missing = self._briefs.keys() - rows
        for array in [array for array in self._merged if array not in rows]:
            missing |= self._merged[array].difference(rows)
        for record in filter(None, map(self.records.get, missing)):
            if record.array_tasks and record.array in rows and self._is_array(record.array):
                if not (record.phase and record.phase.finished):
                    self.stale.add(record.array)
        return missing

    def _is_array(self, number: int) -> bool:
        return number not in self.records or self.records[number].is_array

    def _patch(self, number: int, row: bytes) -> bool:
        """Follow a brief row without a fetch, if only its reason or its tasks have changed."""
        old, separator = self.records.get(number), self._client.separator
        if not (old and old.waits) or number in self._merged or number not in self._briefs:
            return False
        _, state, tasks, *rest, reason = row.decode(errors="replace").split(separator)
        before = self._briefs[number].decode(errors="replace").split(separator)
        new = replace(old, array_tasks=plain(tasks), reason=reason)
        # A hold of Slurm's own shows here only as a reason, but also changes the priority.
        usual = ("None", "Licenses", "Priority", "Resources")
        if [state, *rest] != [before[1], *before[3:-1]] or new.is_array != old.is_array:
            return False
        if reason not in usual or not old.priority:
            return False
        self._briefs[number] = row
        self._digests.pop(number, None)
        self._put(new)
        return True

    async def _take(self, rows: dict[int, bytes], missing: set[int]) -> None:
        """Fetch the details of the rows that call for it. Nothing changes until all is here."""
        stale = self.stale
        news = {n: row for n, row in rows.items() if n in stale or not self._is_known(n, row)}
        records, problems = await self._read_rows(news)
        wanted = [n for n, record in records.items() if n in stale or self._differs(record)]
        details = await self._details(wanted)
        merged = await self._find_merged([records[n] for n in wanted], rows, details)

        # What was shown of a job that was not asked for may be another owner's text.
        details = {number: details[number] for number in (*wanted, *merged) if number in details}
        self.stale, self.edited = set(), set()
        for number in wanted:
            missing |= self._merged.pop(number, set()).difference(rows, self._briefs)
            if (record := records[number]).is_array and (own := details.get(number)):
                if own.array_tasks and own.array_tasks != record.array_tasks:
                    records[number] = replace(
                        record, array_tasks=own.array_tasks, reason=own.reason
                    )
        self._drop(missing.difference(merged))
        self._fetched.update(rows, merged)
        self._newest = max([self._newest, *news])
        separator = self._client.separator.encode()
        for number, row in news.items():
            self._digests[number] = self._digest(row)[0]
            self._briefs[number] = separator.join(row.split(separator)[: len(BRIEF_COLUMNS)])
        for number, record in merged.items():
            self._briefs.pop(number, None)
            self._digests.pop(number, None)
            self._merged.setdefault(record.array, set()).add(number)
        self.unreadable |= problems
        self.changed.update(problems)
        for number, record in (records | merged).items():
            old = self.records.get(number)
            self._put(
                replace(record, details=details.get(number, old.details if old else Details()))
            )

    def _is_known(self, number: int, row: bytes) -> bool:
        (digest, comment), record = self._digest(row), self.records.get(number)
        same = self._digests.get(number) == digest
        return same and (record is None or record.admin_comment == comment)

    def _digest(self, row: bytes) -> tuple[int, str]:
        """Return a hash of the row but for its comment, which we keep changing, and the comment."""
        values = row.split(self._client.separator.encode(), _COMMENT + 1)
        if len(values) <= _COMMENT:
            return hash(row), ""
        comment = plain(values.pop(_COMMENT).decode(errors="replace"))
        # What matters of a priority is that it is not 0, nor as long as one that we have raised.
        if not self._follows_priorities and len(values[_PRIORITY]) < len(str(RAISED)):
            values[_PRIORITY] = min(values[_PRIORITY], b"1")
        return hash(tuple(values)), comment

    async def _read_rows(
        self, rows: dict[int, bytes]
    ) -> tuple[dict[int, JobRecord], dict[int, str]]:
        records, problems = {}, {}
        recounts = RECOUNTS[0] <= self._client.release < RECOUNTS[1]
        for count, (number, row) in enumerate(rows.items(), 1):
            try:
                record = read_record(row.decode(errors="replace").split(self._client.separator))
                record = replace(record, recounts=True) if recounts else record
                # For a waiting job these are the guesses of Slurm's backfill, which keep changing.
                records[number] = (
                    replace(record, start_time=0, end_time=0) if record.waits else record
                )
            except ValueError as error:
                problems[number] = str(error)
            if not count % _SLICE:
                await trio.lowlevel.checkpoint()
        return records, problems

    def _differs(self, record: JobRecord) -> bool:
        """Whether a record has changed in a way that may show in its details."""
        old = self.records.get(record.number)
        return old is None or old != replace(
            record,
            reason=old.reason,
            priority=old.priority,
            admin_comment=old.admin_comment,
            details=old.details,
            ask=replace(record.ask, likely_nodes=old.ask.likely_nodes),
        )

    async def _details(self, numbers: list[int]) -> dict[int, Details]:
        if not numbers:
            return {}
        many = len(numbers) > max(MOST_NAMED, len(self.records) / ONE_BY_ONE)
        text = await self._client.details(() if many else numbers)
        details = await trio.to_thread.run_sync(read_details, text) if many else read_details(text)
        # Another job's owner may have written what looks like a record of this one.
        doubted = [number for number in numbers if number not in details]
        for number in doubted[:MOST_NAMED] if len(numbers) > 1 else ():
            if own := read_details(await self._client.details([number])).get(number):
                details[number] = own
        return details

    async def _find_merged(
        self, fetched: list[JobRecord], rows: Collection[int], details: dict[int, Details]
    ) -> dict[int, JobRecord]:
        arrays = {record.number for record in fetched if record.is_array}
        tasks = [n for n, own in details.items() if own.array_tasks.isdecimal() and n not in rows]
        merged: dict[int, JobRecord] = {}
        for at in range(0, len(tasks) if arrays else 0, 10 * MOST_NAMED):
            listed = await self._client.rows(COLUMNS, tasks[at : at + 10 * MOST_NAMED])
            records, _ = await self._read_rows(self._by_number(listed))
            merged |= {
                n: one for n, one in records.items() if one.array in arrays and n not in rows
            }
        return merged

    def _put(self, record: JobRecord) -> None:
        old = self.records.get(record.number)
        if old and old.waits and record.reason == "None" and old.licences == record.licences:
            # Any update wipes the reason until Slurm's next pass, though it still holds.
            if bool(old.priority) == bool(record.priority) and record.waits:
                record = replace(record, reason=old.reason)
        if self.unreadable.pop(record.number, None) or record != old:
            self.records[record.number] = record
            self.changed.add(record.number)

    def _drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for table in (self.records, self.unreadable, self._briefs, self._digests, self._merged):
                table.pop(number, None)
            self.changed.add(number)
            self._fetched.add(number)
