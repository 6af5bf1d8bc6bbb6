"""The layouts of `diagnose -j`, `-r`, `-t` and `-m`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from wikibridge.cli import display
from wikibridge.cli.display import percent
from wikibridge.control import formats
from wikibridge.control.formats import NONE, amounts, bracketed, duration, field, label, until
from wikibridge.control.views import JobRow, NodeRow, ReservationRow, Schedule

_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_KINDS = {"ACCOUNT": "ACCT", "FLAG": "JATTR"}
_ACL_ORDER = ("JOB", "RES", "USER", "GROUP", "ACCT", "CLASS", "QOS")
_RESOURCES = {"PROC": "procs", "MEM": "memory", "SWAP": "swap", "DISK": "disk"}
_UP = ("Idle", "Running", "Busy")


def jobs(rows: Iterable[JobRow], *, totals: bool) -> Iterator[str]:
    yield (
        "Name                  State Par Proc QOS     WCLimit R  Min     User    Group  Account"
        "  QueuedTime  Network  Opsys   Arch    Mem   Disk  Procs       Class Features"
    )
    yield ""
    now, count, active = display.now(), 0, 0
    for job in rows:
        count, active = count + 1, active + (job.section == "active")
        yield _job(job, now)
    if totals:
        yield from ("", "", f"Total Jobs: {count}  Active Jobs: {active}")


def _job(job: JobRow, now: int) -> str:
    """The state is that in the manager: holds and deferrals made here leave a job Idle."""
    wants = job.first_request.conditions if job.first_request else {}
    sizes = {
        resource: bound.replace(" ", "")
        for resource, bound in re.findall(r"(\w+) (\S+ \d+)", wants.get("Node sizes", ""))
    }
    network, system, arch = (field(wants.get(name), NONE) for name in ("Network", "Opsys", "Arch"))
    state = job.state if job.section == "active" or job.state == "Hold" else "Idle"
    features = wants.get("Features", "").replace(" or ", "|").split(":")
    return (
        f"{formats.short_id(job.id):<18} {state:>8} {field(job.partition[:3], 'ALL'):>3}"
        f" {job.procs:>4} {field(job.qos[:3]):>3} {duration(job.wclimit):>11}"
        f" {bool(job.start_time or job.reserved_start):d} {job.procs:>4} {field(job.user):>8}"
        f" {field(job.group):>8} {field(job.account):>8}"
        f" {duration(max(now - (job.queue_time or now), 0)):>11} {network:>8} {system:>6}"
        f" {arch:>6} {sizes.get('memory', '>=0'):>6} {sizes.get('disk', '>=0'):>6}"
        f" {sizes.get('procs', 'NC0'):>6}"
        f" {f'[{field(job.job_class)}:1]' if job.job_class else NONE:>11}"
        f" {field(bracketed(filter(None, features)))}"
    )


def _access_list(terms: Iterable[str]) -> str:
    """Maui joins the names of one kind, as in `USER==ann+:==bob+`, and ends each with a blank."""

    def place(term: tuple[str, str]) -> int:
        return _ACL_ORDER.index(term[0]) if term[0] in _ACL_ORDER else len(_ACL_ORDER)

    parts = (re.split(r"(?=[=!<])", term, maxsplit=1) for term in terms)
    ordered = sorted(((_KINDS.get(kind, kind), rest) for kind, rest in parts), key=place)
    return "".join(
        f"{kind}{':'.join(rest for _, rest in same)} "
        for kind, same in groupby(ordered, lambda term: term[0])
    )


def reservations(rows: Iterable[ReservationRow]) -> Iterator[str]:
    yield "Diagnosing Reservations"
    yield "ResID                      Type Par   StartTime     EndTime     Duration Node Task Proc"
    yield "-----                      ---- ---   ---------     -------     -------- ---- ---- ----"
    now, active = display.now(), 0
    for row in rows:
        (name, kind), procs = label(row), sum(row.procs.values())
        active += procs * (row.kind == "job" and row.start <= now)
        each = row.per_task.get("procs", 0)
        tasks = procs if row.kind == "job" else procs // each if each > 0 else len(row.procs)
        yield (
            f"{name:<20} {kind:>10} {row.partition[:3] or '-':>3} {duration(row.start - now):>11}"
            f" {until(row.end, now):>11} {until(row.end, row.start):>12} {len(row.procs):>4}"
            f" {tasks:>4} {procs:>4}"
        )
        if row.kind == "job":
            own = _access_list([f"JOB=={name}", *row.credentials])
            yield f"    ACL: JOB=={name}= "
            yield f"    CL:  {own}DURATION=={until(row.end, row.start)} PROC=={procs} "
        else:
            yield from _terms(row, tasks)
    yield from ("", f"Active Reserved Processors: {active}")


def _terms(row: ReservationRow, tasks: int) -> Iterator[str]:
    source = {"standing": ["STANDINGRES"], "manager": [f"MANAGER={row.manager}"]}
    if flags := source.get(row.kind, []) + row.flags:
        yield f"    Flags: {' '.join(flags)}"
    name = row.id if row.kind == "manager" else row.id.rpartition(".")[0]
    access = (term + "+" * term.startswith("DURATION") for term in row.access)
    yield f"    ACL: {_access_list([f'RES=={name}=', *access])}"
    yield f"    CL:  RES=={name} "
    part = {resource: amount for resource, amount in row.per_task.items() if amount > 0}
    whole = ["PROCS: [ALL]"] * (not part or row.per_task.get("procs", 0) < 0)
    yield f"    Task Resources: {'  '.join(whole + [amounts(part)] * bool(part))}"
    most = row.schedule.tasks if row.schedule else tasks
    hosts = " ".join(row.hosts or row.procs)
    yield f"    Attributes (HostList='{hosts}'{f'   MaxTasks={most}' * bool(most)})"
    if row.schedule:
        yield _schedule(row.schedule)


def _schedule(schedule: Schedule) -> str:
    days = "ALL" if len(schedule.days) == len(_DAYS) else ",".join(_DAYS[d] for d in schedule.days)
    return (
        f"    SRAttributes (TaskCount: {schedule.tasks}  StartTime: {duration(schedule.start)}"
        f"  EndTime: {duration(schedule.end or 86400)}  Days: {days})"
    )


def partitions(rows: Iterable[NodeRow]) -> Iterator[str]:
    members: dict[str, list[NodeRow]] = defaultdict(list)
    for node in rows:
        members[node.partition].append(node)
    yield from ("Displaying Partition Status", "", "Name                    Procs", "")
    for name, nodes in members.items():
        yield f"{name:<20} {sum(node.resources['procs'].configured for node in nodes):>8}"
    yield ""
    yield "Partition    Configured         Up     U/C  Dedicated     D/U     Active     A/U"
    yield ""
    for heading in ("NODE", *_RESOURCES):
        figures = {name: _figures(heading, nodes) for name, nodes in members.items()}
        if any(size for size, _, _ in figures.values()):
            yield heading + "-" * 76
            for name, (size, up, used) in figures.items():
                use = f" {used:>10} {percent(used, up):>6.2f}%"
                yield f"{name:<12} {size:>10} {up:>10} {percent(up, size):>6.2f}%{use * 2}"
    yield from ("", "Class/Queue State", "", "             [<CLASS> <AVAIL>:<UP>]...", "")
    for name, nodes in members.items():
        free, slots = Counter[str](), Counter[str]()
        for node in (node for node in nodes if node.state in _UP):
            free.update({kind: each.available for kind, each in node.classes.items()})
            slots.update({kind: each.configured for kind, each in node.classes.items()})
        yield f"{name:>12} {bracketed(f'{kind} {free[kind]}:{slots[kind]}' for kind in slots)}"


def _figures(heading: str, nodes: list[NodeRow]) -> tuple[int, int, int]:
    """How much there is, how much is up, and how much jobs hold."""
    if heading == "NODE":
        up = sum(node.state in _UP for node in nodes)
        return len(nodes), up, sum(bool(node.jobs) for node in nodes)
    each = [(node.resources[_RESOURCES[heading]], node.state in _UP) for node in nodes]
    return (
        sum(resource.configured for resource, _ in each),
        sum(resource.configured for resource, up in each if up),
        sum(resource.dedicated for resource, _ in each),
    )


def frames(rows: Iterable[NodeRow]) -> Iterator[str]:
    """No manager reports frames, so as in Maui all nodes are in the first."""
    count = sum(1 for _ in rows)
    yield from ("", "diagnosing frame table (1 slot)", "")
    yield from ("--------- NC  Mem Disk(MB)  Partition UpdateTime", "")
    if count:
        yield f"Frame[01] {count:02} 0000 00000000        ALL    00:00:00"
