"""The parts of a user's request that a start overwrites, and the note that saves them.

The note goes in the job's AdminComment, in the same update as the start.
"""

import contextlib
import re
import zlib
from functools import lru_cache
from urllib.parse import quote, unquote

from msgspec import Struct

from wikibridge.adapters.slurm.client import Update
from wikibridge.adapters.slurm.comments import ORIGINAL, QUEUED
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.text import node_names, number
from wikibridge.protocol.errors import RemoteProtocolError

_NOTE = re.compile(
    r"partition=([^;]*);nodes=([^;]*);count=(\d+)-(\d+);prefer=([^;]*);"
    r"priority=(\d+)(?:;exclude=([^;]*);nice=(-?\d+))?(?:;wait=(\d+))?;restarts=(\d+);"
    r"given=(?:([^;]*);([0-9a-f]+);(?:(\d+)|x([0-9a-f]+)))?"
)
_FEWEST_NODES = re.compile(r"\bnode=(\d{1,9})([KM]?)")


class OriginalRequest(Struct, frozen=True, gc=False):
    partition: str
    nodes: str
    fewest: int
    most: int
    """0 for any number of nodes."""
    prefer: str
    excluded: str
    switch_wait: int


class Given(Struct, frozen=True, gc=False):
    """What a start put in its place. The lists of nodes are kept as digests."""

    partition: str
    nodes: str
    excluded: str
    count: int = 0
    """The number of nodes, which only the first release overwrote."""


class Note(Struct, frozen=True, gc=False):
    original: OriginalRequest
    priority: int
    nice: int
    restarts: int
    given: Given | None
    """None once the request has been put back."""

    def __str__(self) -> str:
        own, given = self.original, self.given
        start = f"{_quote(given.partition)};{given.nodes};x{given.excluded}" if given else ""
        wait = f"wait={own.switch_wait};" if own.switch_wait else ""
        return (
            f"partition={_quote(own.partition)};nodes={_quote(own.nodes)};"
            f"count={own.fewest}-{own.most};prefer={_quote(own.prefer)};"
            f"priority={self.priority};exclude={_quote(own.excluded)};nice={self.nice};"
            f"{wait}restarts={self.restarts};given={start}"
        )


def _quote(text: str) -> str:
    return quote(text, safe="[],")


@lru_cache(maxsize=1024)
def digest(nodes: str) -> str:
    """The same for any spelling of a list, since squeue sorts it."""
    with contextlib.suppress(RemoteProtocolError):
        nodes = ",".join(sorted(node_names(nodes)))
    return f"{zlib.crc32(nodes.encode()):x}"


def read_note(record: JobRecord) -> Note | None:
    if not (found := _NOTE.fullmatch(ORIGINAL.read(record.admin_comment))):
        return None
    partition, nodes, fewest, most, prefer, priority, excluded, nice, wait, restarts, *start = map(
        unquote, found.groups("")
    )
    original = OriginalRequest(
        partition, nodes, int(fewest), int(most), prefer, excluded, int(wait or 0)
    )
    given = Given(start[0], start[1], start[3], int(start[2] or 0)) if start[1] else None
    return Note(original, int(priority), int(nice or 0), int(restarts), given)


def shown_request(record: JobRecord) -> OriginalRequest:
    """NumNodes would not do for the minimum: it is Slurm's guess at what it will give."""
    details = record.details
    found = _FEWEST_NODES.search(details.asked_tres or record.ask.tres)
    fewest = int(found[1]) << {"": 0, "K": 10, "M": 20}[found[2]] if found else 1
    return OriginalRequest(
        record.partition,
        record.required_nodes,
        fewest,
        details.most_nodes,
        record.prefer,
        details.excluded_nodes,
        record.ask.switch_wait,
    )


def original_request(record: JobRecord) -> OriginalRequest:
    """What the user wants: as saved, except for what they have changed since."""
    shown = shown_request(record)
    if (note := read_note(record)) is None:
        return shown
    saved, given = note.original, note.given or Given("", "", "")
    # Once a job has run, some releases show no maximum of nodes.
    expected = (given.count, given.count) if given.count else (saved.fewest, saved.most)
    same_count = shown.fewest == expected[0] and shown.most in (0, expected[1])
    # The first release's digest was of a spelling that squeue does not give.
    same_nodes = same_count if given.count else digest(shown.nodes) == given.nodes
    count = saved if same_count or not record.waits else shown
    return OriginalRequest(
        saved.partition if shown.partition == given.partition else shown.partition,
        saved.nodes if same_nodes else shown.nodes,
        count.fewest,
        count.most,
        shown.prefer or (saved.prefer if note.given else ""),
        saved.excluded if digest(shown.excluded) == given.excluded else shown.excluded,
        shown.switch_wait or (saved.switch_wait if note.given else 0),
    )


def queue_time(record: JobRecord) -> int:
    """Slurm renews a job's submission time at any requeue. Ours must not cost it its place."""
    time, _, restarts = QUEUED.read(record.admin_comment).partition(";")
    return number(time) if time and record.restarts <= number(restarts) else record.submit_time


def keep_queue_time(record: JobRecord) -> Update:
    """To be sent just before we requeue the job."""
    mark = f"{queue_time(record)};{record.restarts + 1}"
    return change(record, f"AdminComment={QUEUED.write(record.admin_comment, mark)}")


def would_be_recounted(record: JobRecord) -> bool:
    """Whether an update would turn `-n5 --ntasks-per-node=2`, say, into six tasks."""
    each = record.ask.tasks_per_node or record.details.tasks_per_gres
    if not (record.recounts and each):
        return False
    own = original_request(record)
    return own.most in (0, own.fewest) and own.fewest * each != record.ask.tasks


def change(record: JobRecord, *fields: str, job: str = "") -> Update:
    """An update that changes only these fields. `job` may name one task of the array."""
    keep = [f"NumTasks={record.ask.tasks}"] if would_be_recounted(record) else []
    return Update(job or record.id, (*fields, *keep))


def release(record: JobRecord, nice: int, otherwise: int) -> list[Update]:
    """Have Slurm calculate the priority again, with the --nice that setting it wiped.

    This ends any hold, so the record must be fresh.
    """
    if would_be_recounted(record):
        # A release cannot name the number of tasks.
        return [change(record, f"Priority={max(otherwise, 1)}")]
    return [Update(record.id), *[change(record, f"Nice={nice}")] * bool(nice)]
