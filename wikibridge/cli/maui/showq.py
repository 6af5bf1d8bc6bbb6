"""`showq`: the unfinished jobs, in Maui's layouts with the reason added on the right."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from wikibridge.cli import client, display
from wikibridge.cli.display import date, duration, percent, short_id
from wikibridge.control.requests import Credential, ShowQueue, ShowUsage
from wikibridge.control.views import JobRow, Usage

_HEAD = "JOBNAME            USERNAME      STATE  PROC {:>11} {:>20}"


def configure(parser: argparse.ArgumentParser) -> None:
    only = parser.add_mutually_exclusive_group()
    for flag, section in (("-r", "active"), ("-i", "idle"), ("-b", "blocked")):
        only.add_argument(
            flag, dest="section", action="store_const", const=section, help=f"only {section} jobs"
        )
    parser.add_argument("-u", dest="user", help="only this user's jobs")
    parser.add_argument("-p", dest="partition", default="", help="only this partition's jobs")
    parser.add_argument(
        "-w",
        dest="where",
        action="append",
        default=[],
        type=_constraint,
        metavar="KIND=NAME",
        help="only the jobs of this user, group, acct, class or qos",
    )
    parser.add_argument("-v", dest="verbose", action="store_true", help="show whole job ids")
    client.add_options(parser)


def _constraint(text: str) -> tuple[str, str]:
    kind, _, name = text.partition("=")
    kind = kind.lower().replace("acct", "account")
    if kind not in get_args(Credential) or not name:
        raise argparse.ArgumentTypeError("write user=, group=, acct=, class= or qos=, and a name")
    return kind, name


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)
    where: dict[Any, str] = dict(args.where) | ({"user": args.user} if args.user else {})
    sections = frozenset([args.section]) if args.section else ShowQueue().sections
    partition = "" if args.partition == "ALL" else args.partition
    request = ShowQueue(sections, where, partition, forecast=args.json)
    usage = client.ask(server, ShowUsage(), Usage)
    if args.json:
        display.print_json_rows(server, request)
    else:
        jobs = display.rows(server, request, JobRow)
        layout = {None: _everything, "active": _active, "idle": _idle, "blocked": _blocked}
        display.show(layout[args.section](jobs if args.verbose else _shortened(jobs), usage))
    display.warn(usage.warnings)
    return 0


def _shortened(jobs: Iterable[JobRow]) -> Iterator[JobRow]:
    for job in jobs:
        if "." in job.id:
            job.id = short_id(job.id)
        yield job


def _why(job: JobRow) -> str:
    return f"can never run: {job.reason}" if job.never else job.reason


def _everything(jobs: Iterable[JobRow], usage: Usage) -> list[str]:
    now = display.now()
    lines: dict[str, list[str]] = {"active": [], "idle": [], "blocked": []}
    for job in jobs:
        left, since = job.wclimit, job.queue_time
        if job.start_time:
            left, since = job.end_time - now, job.start_time
        lines[job.section].append(
            f"{job.id:<18} {job.user or '-':>8} {job.state:>10} {job.procs:>5}"
            f" {duration(left):>11} {date(since):>20}  {_why(job)}".rstrip()
        )
    active, idle, blocked = map(len, lines.values())
    waiting = _HEAD.format("WCLIMIT", "QUEUETIME") + "  REASON"
    return [
        *("ACTIVE JOBS--------------------", _HEAD.format("REMAINING", "STARTTIME"), ""),
        *lines["active"],
        "",
        f"{active:>6} Active Job{'s' if active != 1 else ' '}    {_processors(usage, 4)}",
        f"{usage.active_nodes:>26} of {usage.nodes:>4} Nodes Active"
        f"      ({percent(usage.active_nodes, usage.nodes):.2f}%)",
        *("", "IDLE JOBS----------------------", waiting, ""),
        *lines["idle"],
        *("", f"{idle} Idle Job{'s' * (idle != 1)}"),
        *("", "BLOCKED JOBS----------------", waiting, ""),
        *lines["blocked"],
        "",
        f"Total Jobs: {active + idle + blocked}   Active Jobs: {active}   Idle Jobs: {idle}"
        f"   Blocked Jobs: {blocked}",
    ]


def _processors(usage: Usage, width: int) -> str:
    share = percent(usage.active_procs, usage.procs)
    return f"{usage.active_procs:>4} of {usage.procs:>{width}} Processors Active ({share:.2f}%)"


def _xfactor(job: JobRow, now: int) -> float:
    waited = (job.start_time or now) - job.queue_time if job.queue_time else 0
    return 1 + max(waited, 0) / job.wclimit


def _active(jobs: Iterable[JobRow], usage: Usage) -> Iterator[str]:
    now, count = display.now(), 0
    yield (
        "           JobName  S Par  Effic  XFactor  Q      User    Group    MHost Procs"
        "   Remaining            StartTime"
    )
    yield ""
    for job in jobs:
        count += 1
        used = percent(job.cpu_seconds, job.procs * (now - job.start_time))
        yield (
            f"{job.id:>18}{'+' if job.backfilled else ' '} {job.state[0]}"
            f" {job.partition[:3] or '-':>3} {f'{used:.2f}' if used else '------':>6}"
            f" {_xfactor(job, now):>8.1f} {job.qos[:2]:>2} {job.user or '-':>9}"
            f" {job.group or '-':>8} {job.nodes[0] if job.nodes else '-':>8} {job.procs:>5}"
            f" {duration(job.end_time - now):>11} {date(job.start_time):>20}"
        )
    yield ""
    yield f"{count:>3} Jobs    {_processors(usage, 5)}"


def _idle(jobs: Iterable[JobRow], usage: Usage) -> Iterator[str]:
    now, count, hours = display.now(), 0, 0.0
    yield (
        "           JobName    Priority  XFactor  Q      User    Group  Procs     WCLimit"
        "     Class      SystemQueueTime"
    )
    yield ""
    for job in jobs:
        count += 1
        hours += job.procs * job.wclimit / 3600
        yield (
            f"{job.id:>18}{'*' if job.reserved_start else ' '} {int(job.priority or 0):>10}"
            f" {_xfactor(job, now):>8.1f} {'-' if job.qos == 'DEFAULT' else job.qos[:2]:>2}"
            f" {job.user or '-':>9} {job.group or '-':>8} {job.procs:>6}"
            f" {duration(job.wclimit):>11} {job.job_class or '-':>9} {date(job.queue_time):>20}"
        )
    yield ""
    yield (
        f"Jobs: {count}  Total Backlog:  {hours:.2f} ProcHours"
        f"  ({hours / max(usage.procs, 1):.2f} Hours)"
    )


def _blocked(jobs: Iterable[JobRow], _: Usage) -> Iterator[str]:
    yield "           JobName      User               Reason"
    yield ""
    for job in jobs:
        yield f"{job.id:>18} {job.user or '-':>9} {_why(job)}"
