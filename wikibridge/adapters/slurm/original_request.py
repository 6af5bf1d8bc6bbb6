"""The parts of a user's request that a start overwrites, and the note that saves them.

The note goes in the job's AdminComment, in the same update as the start. Users cannot write
there, and it survives a crash of either daemon.
"""

import re
import zlib
from urllib.parse import quote, unquote

from msgspec import Struct

from wikibridge.adapters.slurm.records import JobRecord, number
from wikibridge.protocol.hosts import expand_hosts

_NOTE = re.compile(
    r"wikibridge\(partition=([^;]*);nodes=([^;]*);count=(\d+)-(\d+);prefer=([^;]*);"
    r"priority=(\d+);restarts=(\d+);given=(?:([^;]*);([0-9a-f]+);(\d+))?\)"
)
_FEWEST_NODES = re.compile(r"\bnode=(\d+)([KM]?)")


class Wishes(Struct, frozen=True, gc=False):
    partition: str
    nodes: str
    fewest: int
    most: int
    """0 for any number of nodes."""
    prefer: str


class Given(Struct, frozen=True, gc=False):
    """What a start put in their place."""

    partition: str
    nodes_digest: str
    count: int


class Note(Struct, frozen=True, gc=False):
    wishes: Wishes
    priority: int
    restarts: int
    given: Given | None
    """None once the wishes have been put back."""

    def __str__(self) -> str:
        wishes, given = self.wishes, self.given
        start = f"{_quote(given.partition)};{given.nodes_digest};{given.count}" if given else ""
        return (
            f"wikibridge(partition={_quote(wishes.partition)};nodes={_quote(wishes.nodes)};"
            f"count={wishes.fewest}-{wishes.most};prefer={_quote(wishes.prefer)};"
            f"priority={self.priority};restarts={self.restarts};given={start})"
        )


def _quote(text: str) -> str:
    return quote(text, safe="[],")


def digest(nodes: str) -> str:
    return f"{zlib.crc32(nodes.encode()):x}"


def read_note(record: JobRecord) -> Note | None:
    if not (found := record.admin_comment and _NOTE.search(record.admin_comment)):
        return None
    partition, nodes, fewest, most, prefer, priority, restarts, *start = map(
        unquote, found.groups("")
    )
    wishes = Wishes(partition, nodes, int(fewest), int(most), prefer)
    given = Given(start[0], start[1], int(start[2])) if start[1] else None
    return Note(wishes, int(priority), int(restarts), given)


def with_note(record: JobRecord, note: Note | None) -> str:
    """The job's AdminComment with this note in place of any other. The site's text stays."""
    return _NOTE.sub("", record.admin_comment) + str(note or "")


def shown_wishes(record: JobRecord) -> Wishes:
    """node_count would not do for the minimum: it is Slurm's guess at what it will give."""
    found = _FEWEST_NODES.search(record.tres_req_str)
    fewest = int(found[1]) << {"": 0, "K": 10, "M": 20}[found[2]] if found else 1
    most = number(record.max_nodes)
    return Wishes(record.partition, record.required_nodes, fewest, most, record.prefer)


def own_wishes(record: JobRecord) -> Wishes:
    """What the user wants: as saved, except for what they have changed since."""
    shown = shown_wishes(record)
    if (note := read_note(record)) is None:
        return shown
    saved, given = note.wishes, note.given
    # Once a job has run, Slurm shows no maximum.
    expected = (given.count, given.count) if given else (saved.fewest, saved.most)
    same_count = shown.fewest == expected[0] and shown.most in (0, expected[1])
    count = saved if same_count else shown
    return Wishes(
        saved.partition if given and shown.partition == given.partition else shown.partition,
        saved.nodes if given and digest(shown.nodes) == given.nodes_digest else shown.nodes,
        count.fewest,
        count.most,
        shown.prefer or (saved.prefer if given else ""),
    )


def node_names(text: str) -> list[str]:
    """Slurm keeps a user's list as typed, and lets spaces separate names too."""
    return list(dict.fromkeys(expand_hosts(",".join(text.split())))) if text else []
