"""Slurm's `sacct`: its table, with delimiters or in fixed widths, and its JSON."""

import csv
import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, combinations_with_replacement
from math import comb
from operator import itemgetter

import msgspec
from msgspec import Raw, Struct

from wikibridge.model import Job
from wikibridge.model.allocation import Allocation
from wikibridge.simulator.workload import MAX_NUMBER, TraceError, Workload

FORMAT = (
    "JobID,User,Group,Account,Partition,QOS,State,Submit,Eligible,Start,End,Elapsed,Timelimit,"
    "AllocCPUS,NNodes,AllocTRES"
)
COMMAND = f"sacct -a -X -D -P -S now-90days -o {FORMAT}"

_NEEDED = (
    ("JobID", "JobIDRaw"),
    ("User", "UID"),
    ("Submit", "Eligible"),
    ("Start",),
    ("End", "Elapsed", "ElapsedRaw"),
    ("Timelimit", "TimelimitRaw"),
    ("AllocCPUS", "NCPUS", "AllocTRES", "ReqCPUS", "ReqTRES"),
)
_KNOWN = {name.lower() for name in (*FORMAT.split(","), *chain(*_NEEDED), "JobName", "ExitCode")}
_FREE_TEXT = (
    *("jobname", "constraints", "submitline", "workdir", "extra"),
    *("comment", "admincomment", "systemcomment"),
)
_MOST_READINGS = 1000
_NO_TIME = ("", "unknown", "none")
_NO_LIMIT = ("", "unlimited", "partition_limit", "invalid", "infinite")
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d\d)(?:\.\d+)?")
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)([KMGTP]?)([cn]?)")
_RULE = re.compile(r"-+( +-+)+")
_TIME = re.compile(r"(?i)\d{4}-.+|\d{9,10}|unknown|none|")
_FORMS = {
    **dict.fromkeys(("submit", "eligible", "start", "end"), _TIME),
    **dict.fromkeys(("jobid", "jobidraw", "alloccpus", "ncpus", "uid"), re.compile(r"\d.*")),
    "elapsed": _DURATION,
    "timelimit": re.compile("(?i)" + "|".join((_DURATION.pattern, *_NO_LIMIT))),
}
"""By these a row shows that its cells are under their own headings."""
_LONGEST_LIMIT = 2**32 - 3
"""Minutes. Above it are Slurm's marks for no limit and for no value."""

Row = Mapping[str, str]
"""By the column's name in lower case."""


def is_header(line: str) -> bool:
    if re.search(r"\bsacct\s", line):
        # The command, saved with its output.
        return False
    return len(_KNOWN.intersection(re.findall(r"(?<![\w=])\w+(?![\w=])", line.lower()))) >= 3


def add_table(workload: Workload, lines: Iterator[str]) -> None:
    header = next(line for line in lines if line[0] != "#" and is_header(line))
    top = []
    for line in lines:
        top.append(line)
        if line[0] != "#":
            break
    delimiter = re.findall(r"[^\w\s\"]+|\t", header)[:1]
    rows: Iterable[list[str]]
    if top and _RULE.fullmatch(rule := top[-1]):
        spans = [slice(*dashes.span()) for dashes in re.finditer("-+", rule)]
        rows = (_cut(line, spans) for line in chain([header], lines) if line != rule)
    elif not delimiter:
        raise TraceError(f"{workload.name}: no dashes under the header; run: {COMMAND}")
    elif '"' in header or delimiter[0] in ",;\t":
        # Lines are stripped, and with them the tabs before their last, empty fields.
        tabs = header.count("\t")
        whole = (line + "\t" * (tabs - line.count("\t")) for line in chain([header], top, lines))
        rows = (next(csv.reader([line[:100_000]], delimiter=delimiter[0][0])) for line in whole)
    else:
        rows = (line.split(delimiter[0]) for line in chain([header], top, lines))
    _add_rows(workload, iter(rows))


def _cut(line: str, spans: list[slice]) -> list[str]:
    """sacct's widths are in bytes. A character that it cut in two is taken to have left one."""
    if line.isascii():
        return [line[span] for span in spans]
    raw = line.replace("\ufffd", "?").encode()
    by_bytes = all(raw[span.stop : span.stop + 1] in b" " for span in spans)
    return [raw[span].decode(errors="replace") if by_bytes else line[span] for span in spans]


def _add_rows(workload: Workload, rows: Iterator[list[str]]) -> None:
    header = next(rows)
    names = [name.strip().lower() for name in header]
    lacking = [any_of[0] for any_of in _NEEDED if not {*map(str.lower, any_of)} & {*names}]
    if lacking:
        raise TraceError(f"{workload.name}: no column {', '.join(lacking)}; run: {COMMAND}")
    for cells in rows:
        if cells == header or not any(cells) or _is_comment(cells, names):
            continue
        try:
            whole = cells if len(cells) == len(names) else _realigned(cells, names)
            _add_row(workload, dict(zip(names, map(str.strip, whole), strict=True)))
        except (ValueError, OverflowError) as error:
            workload.reject(error)


def _is_comment(cells: list[str], names: list[str]) -> bool:
    """A job's name may start with `#` too, and be in the first column."""
    if not cells[0].lstrip().startswith("#"):
        return False
    try:
        return names[0] not in _FREE_TEXT or not _realigned(cells, names)
    except ValueError:
        return True


def _realigned(cells: list[str], names: list[str]) -> list[str]:
    """sacct does not quote a delimiter in free text, as in the constraint `intel|amd`.

    Raises ValueError unless all the ways to put the surplus there that make sense are alike.
    """
    free = [place for place, name in enumerate(names) if name in _FREE_TEXT]
    forms = [(place, _FORMS[name]) for place, name in enumerate(names) if name in _FORMS]
    used = itemgetter(*(p for p, name in enumerate(names) if name in _KNOWN and p not in free))
    readings, surplus = {}, len(cells) - len(names)
    if free and surplus >= 0 and comb(surplus + len(free) - 1, surplus) <= _MOST_READINGS:
        for cuts in combinations_with_replacement(free, surplus):
            if all(form.fullmatch(cells[p + bisect(cuts, p)].strip()) for p, form in forms):
                reading = [cells[place + bisect(cuts, place)] for place in range(len(names))]
                readings[used(reading)] = reading
    if len(readings) != 1:
        raise ValueError(f"{len(cells)} fields under {len(names)} headings")
    return readings.popitem()[1]


def _add_row(workload: Workload, row: Row) -> None:
    get = row.get
    name, user = get("jobid") or get("jobidraw", ""), get("user") or get("uid", "")
    if "." in name or (name.endswith("+") and not user):
        return
    if any(get(key, "").endswith("+") for key in ("user", "partition", "account", "alloctres")):
        workload.note(f"sacct cut some values short, so users or GPUs may be wrong. Run: {COMMAND}")
    start, end = _time(row["start"]), _time(get("end", ""))
    if elapsed := get("elapsedraw") or get("elapsed"):
        ran = int(elapsed) if get("elapsedraw") else _duration(elapsed)
    else:
        ran = end - start
    tres = get("alloctres") or get("reqtres", "")
    pairs = (item.partition("=") for item in tres.split(",")[: -1 if tres.endswith("+") else None])
    held = {key: value for key, _, value in pairs}
    procs = _count(get("alloccpus") or get("ncpus") or held.get("cpu") or get("reqcpus", ""))
    nodes = _count(get("allocnodes") or held.get("node") or get("nnodes", "").partition("-")[0])
    gpus = _gpus(
        {
            key: _count(value)
            for key, value in held.items()
            if "gres/gpu" in key and "mem" not in key
        }
    )
    # As in the JSON, a whole allocation that names no memory has none, whatever was asked for.
    asked = "" if get("alloctres") and not tres.endswith("+") else get("reqmem", "")
    memory = _megabytes(held.get("mem") or asked, procs, nodes)
    job = Job(
        name,
        user=user,
        group=get("group", ""),
        account=get("account", ""),
        job_class=get("partition", "").partition(",")[0],
        qos=get("qos", ""),
        wclimit=_limit(row),
        queue_time=_arrival(_time(get("submit", "")), _time(get("eligible", "")), start),
    )
    allocation = Allocation(procs, nodes, memory, gpus)
    _add(workload, job, allocation, get("state", ""), start, ran, bool(end) or "end" not in row)


def _add(
    workload: Workload, job: Job, held: Allocation, state: str, start: int, ran: int, ended: bool
) -> None:
    state = state.upper()
    if state.startswith(("REQUEUE", "RESIZING")):
        workload.drop("requeued")
    elif start and (not ended or state.startswith(("RUNNING", "SUSPENDED"))):
        workload.drop("unfinished")
    elif not start or ran < 0 or (not ran and state.startswith(("CANCELLED", "PENDING"))):
        workload.drop("runtime")
    else:
        workload.add_accounted(job, held, start, ran)


def _arrival(submit: int, eligible: int, start: int) -> int:
    """No policy could have started the job while a hold, a dependency or a date kept it back."""
    return max(submit, eligible if eligible <= start else 0)


def _gpus(held: Mapping[str, int]) -> int:
    typed = (count for name, count in held.items() if name.startswith("gres/gpu:"))
    return held.get("gres/gpu") or sum(typed)


def _time(text: str) -> int:
    if text.lower() in _NO_TIME:
        return 0
    try:
        return int(text) if text.isdigit() else int(datetime.fromisoformat(text).timestamp())
    except ValueError:
        raise ValueError(f"{text!r} is no time like 2026-03-02T10:00:00") from None


def _duration(text: str) -> int:
    if not (found := _DURATION.fullmatch(text)):
        raise ValueError(f"{text!r} is no duration like 1-12:00:00")
    return sum(
        int(n or 0) * unit for n, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)
    )


def _limit(row: Row) -> int:
    text = row.get("timelimit") or row.get("timelimitraw", "")
    # A narrow column shows Partition_Limit as `Partition+`.
    if text.lower() in _NO_LIMIT or text.startswith("Partition"):
        return 0
    return _duration(text) if row.get("timelimit") else _minutes(int(text))


def _minutes(limit: int) -> int:
    return 60 * limit if 0 < limit <= _LONGEST_LIMIT and 60 * limit < MAX_NUMBER else 0


def _count(text: str) -> int:
    """sacct writes 2048 as 2K."""
    if not (found := _AMOUNT.fullmatch(text or "0")):
        raise ValueError(f"{text!r} is no count")
    return round(float(found[1]) * (1 << 10 * " KMGTP".index(found[2] or " ")))


def _megabytes(text: str, procs: int, nodes: int) -> int:
    """Before 21.08, ReqMem ends in c for each processor or n for each node."""
    if not (found := _AMOUNT.fullmatch(text)):
        return 0
    size: float = float(found[1]) * 1024.0 ** ("KMGTP".index(found[2] or "M") - 1)
    return int(size * {"c": procs, "n": max(nodes, 1), "": 1}[found[3]])


class _Boxed(Struct):
    number: int = 0


_Number = _Boxed | int | None


class _Times(Struct):
    submission: _Number
    eligible: _Number = 0
    start: _Number = 0
    end: _Number = 0
    elapsed: _Number = None
    limit: _Number = 0


class _Resource(Struct):
    type: str
    name: str | None = None
    count: int | None = 0


class _Resources(Struct):
    allocated: list[_Resource] = []


class _State(Struct):
    current: str | list[str] = ""


class _Array(Struct):
    job_id: int = 0
    task_id: _Number = None


class _Record(Struct):
    job_id: int
    time: _Times
    tres: _Resources
    state: _State
    array: _Array | None = None
    user: str | None = None
    group: str | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None


class _Document(Struct):
    jobs: list[Raw]


def _number(value: _Number) -> int:
    return value.number if isinstance(value, _Boxed) else value or 0


def add_json(workload: Workload, text: str) -> None:
    try:
        raws = msgspec.json.decode(text, type=_Document).jobs
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{workload.name}: not what sacct --json prints: {error}") from error
    for raw in raws:
        try:
            _add_record(workload, msgspec.json.decode(raw, type=_Record))
        except (ValueError, msgspec.DecodeError) as error:
            workload.reject(error)


def _add_record(workload: Workload, record: _Record) -> None:
    times, array, state = record.time, record.array, record.state.current
    held = {
        f"{each.type}/{each.name}" if each.name else each.type: max(each.count or 0, 0)
        for each in record.tres.allocated
    }
    start, end = _number(times.start), _number(times.end)
    ran = end - start if times.elapsed is None else _number(times.elapsed)
    job = Job(
        f"{array.job_id}_{_number(array.task_id)}"
        if array and array.job_id
        else str(record.job_id),
        user=record.user or "",
        group=record.group or "",
        account=record.account or "",
        job_class=(record.partition or "").partition(",")[0],
        qos=record.qos or "",
        wclimit=_minutes(_number(times.limit)),
        queue_time=_arrival(_number(times.submission), _number(times.eligible), start),
    )
    procs, nodes, memory = (held.get(key, 0) for key in ("cpu", "node", "mem"))
    allocation = Allocation(procs, nodes, memory, _gpus(held))
    words = state if isinstance(state, str) else " ".join(state)
    _add(workload, job, allocation, words, start, ran, bool(end))
