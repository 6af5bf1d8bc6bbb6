"""The layouts of `diagnose`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from wikibridge.cli import display
from wikibridge.cli.display import percent
from wikibridge.control.formats import NONE, bracketed, date, duration, field, short_id, until
from wikibridge.control.views import (
    Component,
    FairshareTable,
    JobRow,
    NodeRow,
    PriorityRow,
)
from wikibridge.daemon.health import DaemonHealth

_HEADINGS = {
    "fs": "FS",
    "service": "Serv",
    "target": "Targ",
    "account": "Accnt",
    "qos": "QOS",
    "job_class": "Class",
    "queue_time": "QTime",
    "xfactor": "XFctr",
    "soft_violation": "SPVio",
    "memory": "Mem",
    "ps": "PS",
    "pe": "PE",
    "walltime": "WTime",
    "consumed": "Cons",
    "remaining": "Rem",
    "percent": "PerC",
    "execution_time": "ExeT",
}
_DASHES = "-------"
_SIZE_WIDTHS = {"procs": 3, "memory": 6, "disk": 6, "swap": 6}


def _heading(name: str) -> str:
    name = name.removeprefix("fs_").removeprefix("target_")
    return _HEADINGS.get(name, name.capitalize()[:5])


def _cell(whole: str, parts: Iterable[str]) -> str:
    return f" {whole:>5}({':'.join([part.rjust(5) for part in parts])})"


def _figure(value: float) -> str:
    return f"{value:.1f}" if abs(value) < 1000 else f"{value:.0f}"


def priorities(weights: list[Component], jobs: Iterable[PriorityRow]) -> Iterator[str]:
    """Each component is a percentage of the job's priority, then its weighted subcomponents."""
    yield from ("diagnosing job priority information (partition: ALL)", "")
    heads = (_cell(_heading(each.name), map(_heading, each.parts)) for each in weights)
    yield f"{'Job':<20}   PRIORITY* " + "".join(heads) + "   Other"
    factors = (_cell(f"{c.value:g}", (f"{v:g}" for v in c.parts.values())) for c in weights)
    yield from (f"{'Weights':>20}   --------  " + "".join(factors), "")
    sums: dict[tuple[str, str], float] = defaultdict(float)
    for job in jobs:
        total, cells = sum([abs(each.value) for each in job.components]), ""
        for each in job.components:
            cells += _cell(
                f"{percent(abs(each.value), total):.1f}", map(_figure, each.parts.values())
            )
            inside = sum(map(abs, each.parts.values())) or 1
            for part, value in each.parts.items():
                sums[each.name, part] += abs(each.value * value) / inside
        mark, other = "*" if job.set_by_hand else " ", _figure(job.other) if job.other else ""
        yield f"{short_id(job.id):<20} {job.priority:>10.0f}{mark} {cells} {other:>7}".rstrip()
    whole, cells = sum(sums.values()), ""
    for each in weights:
        shares = [percent(sums[each.name, part], whole) for part in each.parts]
        cells += _cell(f"{sum(shares):.1f}", map(_figure, shares))
    yield from ("", f"Percent Contribution   --------  {cells}")
    yield from ("", "* indicates system prio set on job")


def fairshare(table: FairshareTable) -> Iterator[str]:
    def line(name: str, share: str, target: str, cells: Iterable[str]) -> str:
        return f"{name:<14} {share:>7} {target:>7} " + " ".join(cell.rjust(7) for cell in cells)

    ages = range(len(table.totals))
    yield from ("FairShare Information", "")
    yield (
        f"Depth: {table.depth} intervals   Interval Length: {duration(table.interval)}"
        f"   Decay Rate: {table.decay:.2f}"
    )
    yield from ("", f"FS Policy: {table.policy}", "")
    yield line("FSInterval", "%", "Target", map(str, ages))
    yield line("FSWeight", _DASHES, _DASHES, (f"{table.decay**age:.4f}" for age in ages))
    yield line("TotalUsage", "100.00", _DASHES, (f"{total / 3600:.1f}" for total in table.totals))
    for kind, shares in groupby(table.shares, lambda share: share.kind):
        yield from ("", "ACCT" if kind == "account" else kind.upper(), "-------------")
        for share in shares:
            cells = (f"{each:.2f}" if each else _DASHES for each in share.windows)
            name = share.name + "*" * bool(share.target)
            yield line(name, f"{share.percent:.2f}", share.target or _DASHES, cells)


def blocked(jobs: Iterable[JobRow]) -> Iterator[str]:
    yield from ("Diagnosing blocked jobs (policylevel HARD  partition ALL)", "")
    for job in jobs:
        verdict = "can never run" if job.never else "is blocked"
        yield f"job {short_id(job.id):<20} {verdict} ({job.rule}): {job.reason}"


def _sizes(sizes: Mapping[str, tuple[int, int]]) -> str:
    return " ".join(
        f"{sizes[name][0]:>{width}}:{sizes[name][1]:<{width}}"
        for name, width in _SIZE_WIDTHS.items()
    )


def nodes(rows: Iterable[NodeRow]) -> Iterator[str]:
    rows = list(rows)
    yield f"diagnosing node table ({len(rows)} slots)"
    yield (
        "Name                    State  Procs     Memory         Disk          Swap      Speed"
        f"  Opsys   Arch Par   Load Res {'Classes':<30} {'Network':<30} Features"
    )
    yield ""
    totals, now = dict.fromkeys(_SIZE_WIDTHS, (0, 0)), display.now()
    states: Counter[str] = Counter()
    for node in rows:
        sizes = {name: (each.available, each.configured) for name, each in node.resources.items()}
        totals = {n: (free + sizes[n][0], size + sizes[n][1]) for n, (free, size) in totals.items()}
        states[node.state] += 1
        state = node.state.replace("Draining", "Drain")
        slots = bracketed(
            f"{n}_{each.available}:{each.configured}" for n, each in node.classes.items()
        )
        yield (
            f"{node.name:<20} {state:>8} {_sizes(sizes)} {node.speed:>5.2f}"
            f" {field(node.os, NONE):>6} {field(node.arch, NONE):>6} {node.partition[:3]:>3}"
            f" {node.load:>6.2f} {node.reservations:03} {slots:<30}"
            f" {bracketed(node.networks):<30} {bracketed(node.features)}"
        )
        if node.note:
            yield f"  WARNING:  node {node.name}: {node.note}"
        if node.rests_until:
            rest = until(node.rests_until, now)
            yield f"  WARNING:  starts keep failing on {node.name}, so it gets no job for {rest}"
    yield f"{'-----':<20} {'---':>8} {_sizes(totals)}"
    count, active, idle = states.total(), states["Running"] + states["Busy"], states["Idle"]
    yield ""
    yield f"Total Nodes: {count}  (Active: {active}  Idle: {idle}  Down: {count - active - idle})"


def health(daemon: DaemonHealth) -> Iterator[str]:
    now = display.now()
    yield (
        f"Scheduler  PID: {daemon.pid}  Mode: {daemon.mode}  Up: {duration(now - daemon.since)}"
        f"  State: {'standby' if daemon.standby else 'paused' if daemon.paused else 'running'}"
    )
    if daemon.standby:
        yield f"  NOTE:  {daemon.standby}"
    if daemon.store_problem:
        yield f"  ALERT:  {daemon.store_problem}"
    if daemon.dropped_log_lines:
        yield f"  ALERT:  the log could not keep up, and has lost {daemon.dropped_log_lines} lines"
    yield from (f"  WARNING:  {warning}" for warning in daemon.warnings)
    if daemon.reload_problem:
        yield "  ALERT:  the last reload was refused:"
        yield from (f"    {line}" for line in daemon.reload_problem.split("\n"))
    for each in daemon.managers:
        yield from ("", f"RM[{each.name}]  Type: {each.type}  State: {each.state}")
        if each.problem:
            yield f"  ALERT:  {each.problem}"
        yield f"  Last report: {date(each.last_report)}"
        yield f"  Polls: {each.polls}  Failed: {each.failed_polls}  Last: {each.poll_seconds:.3f} s"
        yield f"  Cycles: {each.passes}  Last: {each.pass_seconds:.3f} s"
        rest = f"  Back-off: {until(each.rests_until, now)}" * bool(each.rests_until)
        yield f"  Starts: {each.starts}  Failed: {each.failed_starts}  Score: {each.score:g}{rest}"
        for name, value in each.details.items():
            if value not in (None, "", [], {}):
                yield from _detail(name.replace("_", " "), value)


def _detail(name: str, value: Any) -> Iterator[str]:
    """An adapter's list of records is a table."""
    if not (isinstance(value, list) and all(isinstance(row, dict) for row in value)):
        yield f"  {name}: {'; '.join(map(str, value)) if isinstance(value, list) else value}"
        return
    heads = list(dict.fromkeys(key for row in value for key in row))
    table = [heads, *([str(row.get(head, "")) for head in heads] for row in value)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield f"  {name}:"
    yield from (f"    {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in table)
