"""`showq`: the unfinished jobs, in Maui's layouts. People also get GPUs and reasons."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

from wikibridge.cli import arguments, client, display
from wikibridge.cli.display import percent
from wikibridge.control.formats import date, duration, field, short_id
from wikibridge.control.requests import Credential, ShowQueue, ShowUsage
from wikibridge.control.views import JobRow, Usage

_NO_TIME = 1
"""Stands for a time that the manager did not give, so that the row keeps its nine fields."""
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
    arguments.add_reasons(parser)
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
        jobs = _renamed(jobs, field if args.verbose else short_id)
        display.show(layout[args.section](jobs, usage, args.for_people))
    display.warn(usage.warnings)
    return 0


def _renamed(jobs: Iterable[JobRow], name: Callable[[str], str]) -> Iterator[JobRow]:
    for job in jobs:
        job.id = name(job.id)
        yield job


def _blocked_by_age(jobs: Iterable[JobRow]) -> Iterator[JobRow]:
    """Maui lists blocked jobs in the order in which they came."""
    blocked = []
    for job in jobs:
        if job.section == "blocked":
            blocked.append(job)
        else:
            yield job
    yield from sorted(blocked, key=lambda job: job.queue_time)


def _why(job: JobRow) -> str:
    return f"can never run: {job.reason}" if job.never else job.reason


def _bare_cause(job: JobRow) -> str:
    """In Maui's words where it has any. It names no other job, and has no number."""
    if job.state != "Idle":
        return "'Hold'" if job.state == "Hold" else f"state '{job.state}'"
    if job.rule.startswith("MAX"):
        scope = "idle" if job.rule.startswith("MAXI") else "active"
        return f"violates {scope} HARD {job.rule} limit"
    return f"'{job.rule}'"


def _gpu_column(usage: Usage, for_people: bool) -> Callable[[object], str]:
    return " {:>5}".format if usage.gpus and for_people else lambda _: ""


def _everything(jobs: Iterable[JobRow], usage: Usage, for_people: bool) -> list[str]:
    now, gpus = display.now(), _gpu_column(usage, for_people)
    lines: dict[str, list[str]] = {"active": [], "idle": [], "blocked": []}
    for job in _blocked_by_age(jobs):
        left, since = job.wclimit, job.queue_time
        if job.start_time:
            left, since = job.end_time - now, job.start_time
        lines[job.section].append(
            f"{job.id:<18} {field(job.user):>8} {job.state:>10} {job.procs:>5}"
            f" {duration(left):>11} {date(since or _NO_TIME):>20}{gpus(job.gpus)}"
            f"{f'  {_why(job)}' if for_people and job.reason else ''}"
        )
    active, idle, blocked = map(len, lines.values())
    waiting = _HEAD.format("WCLIMIT", "QUEUETIME") + gpus("GPUS") + "  REASON" * for_people
    nodes = _share(usage.active_nodes, usage.nodes, "Nodes")
    totals = [nodes] * (for_people or usage.nodes not in (0, usage.procs))
    totals += [_share(usage.active_gpus, usage.gpus, "GPUs")] * bool(gpus(0))
    return [
        *(
            "ACTIVE JOBS--------------------",
            _HEAD.format("REMAINING", "STARTTIME") + gpus("GPUS"),
            "",
        ),
        *lines["active"],
        "",
        f"{active:>6} Active Job{'s' if active != 1 else ' '}    {_processors(usage, 4)}",
        *totals,
        *("", "IDLE JOBS----------------------", waiting, ""),
        *lines["idle"],
        *("", f"{idle} Idle Job{'s' if idle != 1 else ' '}"),
        *("", "BLOCKED JOBS----------------", waiting, ""),
        *lines["blocked"],
        "",
        f"Total Jobs: {active + idle + blocked}   Active Jobs: {active}   Idle Jobs: {idle}"
        f"   Blocked Jobs: {blocked}",
    ]


def _share(used: int, size: int, things: str) -> str:
    return f"{used:>26} of {size:>4} {f'{things} Active':<17} ({percent(used, size):.2f}%)"


def _processors(usage: Usage, width: int) -> str:
    share = percent(usage.active_procs, usage.procs)
    return f"{usage.active_procs:>4} of {usage.procs:>{width}} Processors Active ({share:.2f}%)"


def _xfactor(job: JobRow, now: int) -> float:
    waited = (job.start_time or now) - job.queue_time if job.queue_time else 0
    return 1 + max(waited, 0) / job.wclimit


def _active(jobs: Iterable[JobRow], usage: Usage, for_people: bool) -> Iterator[str]:
    now, count, gpus = display.now(), 0, _gpu_column(usage, for_people)
    yield (
        "           JobName  S Par  Effic  XFactor  Q      User    Group    MHost Procs"
        f"   Remaining            StartTime{gpus('GPUs')}"
    )
    yield ""
    for job in jobs:
        count += 1
        used = percent(job.cpu_seconds, job.procs * (now - job.start_time))
        yield (
            f"{job.id:>18}{'+' if job.backfilled else ' '} {job.state[0]}"
            f" {job.partition[:3] or '-':>3} {f'{used:.2f}' if used else '------':>6}"
            f" {_xfactor(job, now):>8.1f} {job.qos[:2]:>2} {field(job.user):>9}"
            f" {field(job.group):>8} {job.nodes[0] if job.nodes else '-':>8} {job.procs:>5}"
            f" {duration(job.end_time - now):>11} {date(job.start_time):>20}{gpus(job.gpus)}"
        )
    yield ""
    yield f"{count:>3} Jobs    {_processors(usage, 5)}"


def _idle(jobs: Iterable[JobRow], usage: Usage, for_people: bool) -> Iterator[str]:
    now, count, hours, gpus = display.now(), 0, 0.0, _gpu_column(usage, for_people)
    yield (
        "           JobName    Priority  XFactor  Q      User    Group  Procs     WCLimit"
        f"     Class      SystemQueueTime{gpus('GPUs')}"
    )
    yield ""
    for job in jobs:
        count += 1
        hours += job.procs * job.wclimit / 3600
        yield (
            f"{job.id:>18}{'*' if job.reserved_start else ' '} {int(job.priority or 0):>10}"
            f" {_xfactor(job, now):>8.1f} {'-' if job.qos == 'DEFAULT' else job.qos[:2]:>2}"
            f" {field(job.user):>9} {field(job.group):>8} {job.procs:>6}"
            f" {duration(job.wclimit):>11} {field(job.job_class):>9}"
            f" {date(job.queue_time or _NO_TIME):>20}{gpus(job.gpus)}"
        )
    yield ""
    yield (
        f"Jobs: {count}  Total Backlog:  {hours:.2f} ProcHours"
        f"  ({hours / max(usage.procs, 1):.2f} Hours)"
    )


def _blocked(jobs: Iterable[JobRow], _: Usage, for_people: bool) -> Iterator[str]:
    yield "           JobName      User               Reason"
    yield ""
    for job in _blocked_by_age(jobs):
        yield f"{job.id:>18} {field(job.user):>9} {(_why if for_people else _bare_cause)(job)}"
