"""Finding the records in a listing from Slurm, which escapes nothing.

Its count is true, and every real job record begins with a mark, `#<digits>:STATE=`. Users' text
can add marks but never remove one. So if the marks equal the count, all of them are real.
"""

import re
from collections import Counter
from collections.abc import Container, Generator

from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.messages import GetJobs
from wikibridge.protocol.records import check_count, read_count

IDS_ONLY = GetJobs(since=2**32 - 1)
"""Later than any change, so the reply has every id and state and no user's text."""

_MARK = re.compile(rb"#(?=[0-9]{1,10}:STATE=|\(null\)(?:#|\Z))")
_UNKNOWN_JOB = b"(null)"
_NODE = re.compile(rb'(?:[^#"]++|"[^"]*+"?)++')


class AmbiguousListingError(RemoteProtocolError):
    """Some user's text looks like the start of a record. `untangle` finds the true ones."""


def split_nodes(data: bytes) -> list[bytes]:
    """A node's only free text is in quotes, and never holds one."""
    digits, _, rest = data.partition(b"#")
    records = _NODE.findall(rest) if b'"' in rest else [*filter(None, rest.split(b"#"))]
    check_count(read_count(digits), len(records))
    return records


def split_jobs(data: bytes) -> list[bytes]:
    """The records of the jobs that exist. Raises AmbiguousListingError."""
    count, pieces = _cut_at_marks(data)
    if count == 1 and len(pieces) > 1:
        pieces = [b"#".join(pieces)]
    if len(pieces) > count > 0:
        raise AmbiguousListingError(f"{len(pieces) - count} false records among {count} jobs")
    check_count(count, len(pieces))
    return [piece for piece in pieces if piece != _UNKNOWN_JOB]


def _cut_at_marks(data: bytes) -> tuple[int, list[bytes]]:
    digits, *pieces = _MARK.split(data)
    return read_count(digits.removesuffix(b"#")), pieces


def _id_of(record: bytes) -> str:
    return record.partition(b":")[0].decode(errors="replace")


def untangle(data: bytes, known: Container[str] = ()) -> Generator[GetJobs, bytes, list[bytes]]:
    """Find the true records of an ambiguous listing of all jobs, by asking again.

    Yields queries, must be sent the listing that answers each, and returns the records.
    `known` holds ids that were real before `data` was asked for, which can save two queries.
    """
    ids = yield from _true_ids()
    if not all(job in known for job in ids):
        # A false record could carry the id of a job that came or went between two queries.
        # Only an id that was real both before and after a listing was surely real in it.
        known = set(ids)
        data = yield GetJobs()
        ids = yield from _true_ids()
    certain = _certain_records(data, {job for job in ids if job in known})
    records = []
    for job in ids:
        if job in certain:
            records.append(certain[job])
            continue
        alone = split_jobs((yield GetJobs(0, (job,))))
        if [*map(_id_of, alone)] not in ([], [job]):
            raise RemoteProtocolError(f"asked for job {job}, Slurm described others")
        records += alone
    return records


def _true_ids() -> Generator[GetJobs, bytes, list[str]]:
    return [*map(_id_of, split_jobs((yield IDS_ONLY)))]


def _certain_records(data: bytes, real: set[str]) -> dict[str, bytes]:
    """The pieces that both begin and end at a mark which must be a true one."""
    pieces = _cut_at_marks(data)[1]
    ids = [*map(_id_of, pieces)]
    marks = Counter(ids)
    true = [job in real and marks[job] == 1 for job in ids] + [True]
    return {job: pieces[at] for at, job in enumerate(ids) if true[at] and true[at + 1]}
