"""`showstate`: a map of the nodes, and the job that each one runs."""

import argparse
import string
from collections.abc import Iterator
from itertools import cycle

from wikibridge.cli import client, display
from wikibridge.control.formats import date, duration, field, short_id
from wikibridge.control.requests import ShowNodes, ShowQueue
from wikibridge.control.views import JobRow, NodeRow

NODES_PER_FRAME = 16
_KEY = "Key:  [?]:Unknown [*]:Down w/Job [#]:Down [ ]:Idle [@] Busy w/No Job [!] Drained"
_EMPTY = {"Idle": " ", "Running": "@", "Busy": "@", "Down": "#", "Drained": "!", "Draining": "!"}


def configure(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)
    jobs = list(display.rows(server, ShowQueue(frozenset(["active"])), JobRow))
    nodes = list(display.rows(server, ShowNodes(), NodeRow))
    if args.json:
        client.print_json({"jobs": jobs, "nodes": nodes})
    else:
        display.show(_lines(jobs, nodes, display.now()))
    return 0


def _lines(jobs: list[JobRow], nodes: list[NodeRow], now: int) -> Iterator[str]:
    yield from (f"cluster state summary for {date(now)}", "", "")
    yield "    JobName            S      User    Group Procs   Remaining            StartTime"
    yield "    ------------------ - --------- -------- ----- -----------  -------------------"
    yield ""
    letters: dict[tuple[str, str], str] = {}
    for job, letter in zip(jobs, cycle(string.ascii_uppercase + string.ascii_lowercase)):
        letters |= {(job.manager, node): letter for node in job.nodes}
        yield (
            f"({letter}) {short_id(job.id):<18} {job.state[0]} {field(job.user):>9}"
            f" {field(job.group):>8} {job.procs:>5} {duration(job.end_time - now):>11}"
            f" {date(job.start_time):>20}"
        )
    yield from ("", f"usage summary:  {len(jobs)} active jobs  {len(letters)} active nodes", "")
    slots = range(1, min(len(nodes), NODES_PER_FRAME) + 1)
    yield " " * 15 + "".join(f"[{slot // 10}]" for slot in slots)
    yield from (" " * 15 + "".join(f"[{slot % 10}]" for slot in slots), "")
    marks = [f"[{_mark(node, letters.get((node.manager, node.name)))}]" for node in nodes]
    for number, first in enumerate(range(0, len(marks), NODES_PER_FRAME), 1):
        yield f"Frame {f'{number:02}':>7}: {''.join(marks[first : first + NODES_PER_FRAME])}"
    yield from ("", _KEY)


def _mark(node: NodeRow, letter: str | None) -> str:
    if letter:
        return "*" if node.state == "Down" else letter
    return _EMPTY.get(node.state, "?")
