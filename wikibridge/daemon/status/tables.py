"""The queue, the nodes and fairshare, as the client commands see them, fit for paging."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from itertools import chain
from operator import attrgetter
from typing import get_args

from msgspec import Struct

from wikibridge.control.requests import Section, ShowQueue
from wikibridge.control.views import JobRow, NodeRow, Share
from wikibridge.daemon.forecasting import brief, thorough
from wikibridge.daemon.status.paging import Page, Selection, Table, Wording, both_ids, in_lots
from wikibridge.scheduler import Questions, Scheduler, Steps

RULE = "rule:"
"""Begins the name of the group of jobs that one rule keeps waiting."""
BACK_OFF = "Back-off"
"""Stands for the state of a node that is up, but gets no jobs because starts on it have failed."""
_MOST_RULES = 24
"""Plugins and generic resources name rules of their own. The later ones count as `other`."""
_MOST_CELLS = 500
_SHORT_QUEUE = 1000
"""A forecast of more jobs seldom ends, so it would spend its whole budget at every refresh."""
NAMED = 16
"""How many nodes or jobs a row names. Its details have the rest."""
_NAME = attrgetter("name")


def give_starts(questions: Questions, jobs: Sequence[JobRow], brisk: bool = False) -> Steps[None]:
    """With the effort of `showstart` or, if `brisk`, that of `showq --json`.

    A page asks again and again, so it makes do with an older forecast than `showstart` would.
    """
    return questions.forecasts.survey(brief() if brisk else thorough(thrifty=True)).fill(jobs)


class _JobTable(Table[JobRow]):
    """Starts are forecast only for the rows that someone looks at."""

    def __init__(self, scheduler: Scheduler, now: int) -> None:
        super().__init__(now, Wording(_job_names, _job_text))
        self._questions = scheduler.questions

    def page(self, selection: Selection) -> Steps[Page[JobRow]]:
        page = yield from super().page(selection)
        page.rows = list(map(copy, page.rows))
        brisk = len(page.rows) > 1 and len(self.rows) > _SHORT_QUEUE
        yield from give_starts(self._questions, page.rows, brisk)
        return page


class Queue(Struct):
    table: Table[JobRow]
    counts: Counter[tuple[str, str]]
    """By manager and section."""
    waiting_since: int = 0
    """When the oldest idle job was queued; 0 if there is none."""
    gpus_wanted: int = 0
    """By the idle jobs."""


def read_queue(scheduler: Scheduler, now: int) -> Steps[Queue]:
    """In the order of `showq`: running jobs, idle ones by priority, then blocked ones by age."""
    queue = Queue(_JobTable(scheduler, now), Counter())
    sections: dict[str, list[JobRow]] = {section: [] for section in get_args(Section)}
    for page in scheduler.questions.queue(ShowQueue(), now):
        for row in page:
            sections[row.section].append(row)
        queue.counts.update([(row.manager, row.section) for row in page])
        idle = [row for row in page if row.section == "idle"]
        times = [row.queue_time for row in idle]
        queue.gpus_wanted += sum(row.gpus for row in idle)
        queue.waiting_since = min(filter(None, (queue.waiting_since, *times)), default=0)
        yield
    sections["blocked"].sort(key=attrgetter("queue_time"))
    groups: dict[str, str] = {}
    for rows in chain.from_iterable(map(in_lots, sections.values())):
        yield
        for row in rows:
            if row.section == "active":
                row.nodes = row.nodes[:NAMED]
                queue.table.add(row, "active")
                continue
            if row.rule not in groups:
                named = row.rule and len(groups) < _MOST_RULES
                groups[row.rule] = RULE + (row.rule if named else "other")
            queue.table.add(row, "waiting", row.section, groups[row.rule])
    return queue


def _job_names(row: JobRow) -> str:
    credentials = f"{row.user} {row.group} {row.account} {row.job_class} {row.qos}"
    return f"{both_ids(row.id)} {credentials} {row.manager}"


def _job_text(row: JobRow) -> str:
    return f"{row.id} {row.name} {row.state}"


class NodeLine(Struct, gc=False):
    name: str
    manager: str
    state: str
    procs: int
    used_procs: int
    gpus: int
    used_gpus: int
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
    nodes = Nodes(Table(now, Wording(_NAME, _node_text)), Counter(), [])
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
    backs_off = row.rests_until and row.state in ("Idle", "Running", "Busy")
    return NodeLine(
        name=row.name,
        manager=row.manager,
        state=BACK_OFF if backs_off else row.state,
        procs=procs.configured,
        used_procs=procs.dedicated,
        gpus=row.gpus.configured if row.gpus else 0,
        used_gpus=row.gpus.dedicated if row.gpus else 0,
        memory=memory.configured,
        used_memory=memory.dedicated,
        load=row.load,
        partition=row.partition,
        features=" ".join(row.features),
        job_count=len(row.jobs),
        jobs=tuple(row.jobs[:NAMED]),
        rests_until=row.rests_until,
        note=row.note,
    )


def _node_text(line: NodeLine) -> str:
    return f"{line.name} {line.state} {line.partition} {line.features} {line.manager} {line.note}"


def _cell(lines: Sequence[NodeLine]) -> Cell:
    return Cell(lines[0].name, lines[-1].name, dict(Counter(line.state for line in lines)))


def read_shares(scheduler: Scheduler, now: int) -> Steps[Table[Share]]:
    """Those furthest over their targets first, and then the heaviest. Empty if fairshare is off."""
    table: Table[Share] = Table(now, Wording(_NAME, _NAME))
    if scheduler.settings.fairshare.policy != "NONE":
        shares = scheduler.questions.fairshare(now).shares
        yield
        for share in sorted(shares, key=lambda share: (-share.excess, -share.percent)):
            table.add(share, share.kind, *["over"] * bool(share.excess))
    return table
