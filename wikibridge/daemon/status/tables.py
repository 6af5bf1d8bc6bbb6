"""The queue, the nodes and fairshare, as the client commands see them, fit for paging."""

from collections import Counter
from collections.abc import Sequence
from copy import copy

from msgspec import Struct

from wikibridge.control.requests import ShowQueue
from wikibridge.control.views import JobRow, NodeRow, Share
from wikibridge.daemon.forecasting import brief
from wikibridge.daemon.status.pacing import Steps
from wikibridge.daemon.status.paging import Page, Selection, Table
from wikibridge.scheduler import Scheduler

RULE = "rule:"
"""Begins the name of the group of jobs that one rule keeps waiting."""
_MOST_RULES = 24
"""Plugins and generic resources name rules of their own. The later ones count as `other`."""
_MOST_CELLS = 500
_NAMED = 6
"""Of a job's nodes, and of a node's jobs."""


class _JobTable(Table[JobRow]):
    """Starts are forecast only for the rows that someone looks at."""

    def __init__(self, scheduler: Scheduler, now: int) -> None:
        super().__init__(now, _job_text)
        self._forecasts = scheduler.questions.forecasts

    def page(self, selection: Selection) -> Steps[Page[JobRow]]:
        page = yield from super().page(selection)
        page.rows = list(map(copy, page.rows))
        yield from self._forecasts.survey(brief()).fill(page.rows)
        return page


class Queue(Struct):
    table: Table[JobRow]
    counts: Counter[tuple[str, str]]
    """By manager and section."""
    waiting_since: int
    """When the oldest idle job was queued; 0 if there is none."""


def read_queue(scheduler: Scheduler, now: int) -> Steps[Queue]:
    queue = Queue(_JobTable(scheduler, now), Counter(), 0)
    groups: dict[str, str] = {}
    for page in scheduler.questions.queue(ShowQueue(), now):
        for row in page:
            if row.section == "active":
                row.nodes = row.nodes[:_NAMED]
                queue.table.add(row, "active")
                continue
            if row.rule not in groups:
                named = row.rule and len(groups) < _MOST_RULES
                groups[row.rule] = RULE + (row.rule if named else "other")
            queue.table.add(row, "waiting", row.section, groups[row.rule])
        queue.counts.update([(row.manager, row.section) for row in page])
        times = [row.queue_time for row in page if row.section == "idle"]
        queue.waiting_since = min(filter(None, (queue.waiting_since, *times)), default=0)
        yield
    return queue


def _job_text(row: JobRow) -> str:
    return (
        f"{row.id} {row.name} {row.user} {row.group} {row.account} {row.job_class} {row.qos}"
        f" {row.state} {row.manager}"
    )


class NodeLine(Struct, gc=False):
    name: str
    manager: str
    state: str
    procs: int
    used_procs: int
    memory: int
    used_memory: int
    load: float
    partition: str
    features: str
    job_count: int
    jobs: tuple[str, ...]
    """The first few."""
    rests_until: int
    note: str


class Cell(Struct, gc=False):
    """A square of the node map: one node, or several neighbours in a large cluster."""

    first: str
    last: str
    states: dict[str, int]


class Nodes(Struct):
    table: Table[NodeLine]
    counts: Counter[tuple[str, str]]
    """By manager and state."""
    cells: list[Cell]


def read_nodes(scheduler: Scheduler, now: int) -> Steps[Nodes]:
    nodes = Nodes(Table(now, _node_text), Counter(), [])
    for row in scheduler.questions.nodes(now):
        line = _node_line(row)
        nodes.table.add(line, line.state)
        nodes.counts[line.manager, line.state] += 1
        yield
    lines = nodes.table.rows
    size = len(lines) // (_MOST_CELLS + 1) + 1
    for start in range(0, len(lines), size):
        nodes.cells.append(_cell(lines[start : start + size]))
        yield
    return nodes


def _node_line(row: NodeRow) -> NodeLine:
    procs, memory = row.resources["procs"], row.resources["memory"]
    resting = row.rests_until and row.state in ("Idle", "Running", "Busy")
    return NodeLine(
        name=row.name,
        manager=row.manager,
        state="Resting" if resting else row.state,
        procs=procs.configured,
        used_procs=procs.dedicated,
        memory=memory.configured,
        used_memory=memory.dedicated,
        load=row.load,
        partition=row.partition,
        features=" ".join(row.features),
        job_count=len(row.jobs),
        jobs=tuple(row.jobs[:_NAMED]),
        rests_until=row.rests_until,
        note=row.note,
    )


def _node_text(line: NodeLine) -> str:
    return f"{line.name} {line.state} {line.partition} {line.features} {line.manager} {line.note}"


def _cell(lines: Sequence[NodeLine]) -> Cell:
    return Cell(lines[0].name, lines[-1].name, dict(Counter(line.state for line in lines)))


def read_shares(scheduler: Scheduler, now: int) -> Steps[Table[Share]]:
    """The heaviest users first. It is empty if fairshare is off."""
    table: Table[Share] = Table(now, lambda share: share.name)
    if scheduler.settings.fairshare.policy != "NONE":
        shares = scheduler.questions.fairshare(now).shares
        yield
        for share in sorted(shares, key=lambda share: -share.percent):
            table.add(share, share.kind)
    return table
