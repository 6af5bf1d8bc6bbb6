"""The text of each request: `CMD=<NAME> ARG=<argument> [<word>]...`."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from wikibridge.model import Annotate, Cancel, Requeue, Resume, Start, Suspend
from wikibridge.protocol import values
from wikibridge.protocol.errors import LocalProtocolError, RemoteProtocolError, excerpt
from wikibridge.protocol.escapes import escape_word, protect, split_unescaped, unescape, unprotect
from wikibridge.protocol.hosts import compress_hosts, expand_hosts
from wikibridge.protocol.jobs import read_placement
from wikibridge.protocol.messages import (
    AddTasks,
    GetJobs,
    GetNodes,
    Initialize,
    Modify,
    Notify,
    ReleaseTasks,
    Request,
    Signal,
    WillRun,
)

_COMMAND = re.compile(r"\s*+CMD=(\w++)[ \t]++ARG=", re.ASCII)
_WORD = re.compile(r'(?:[^ \t\r\n\\"]++|\\.?|"(?:[^"\\]++|\\.?)*+"?)++', re.DOTALL)
_QUOTE_OR_ESCAPE = re.compile(r'\\(.)|"', re.DOTALL)
_WITH_MESSAGE = re.compile(r"((?:[^ \\]++|\\.)++) MSG=(.*)", re.DOTALL)
_OLD_WILL_RUN = re.compile(r"JOBID=([^@,]++)(?:@([0-9]++))?,(.*)", re.DOTALL)
_read_cancel_type = values.choice({"ADMIN": False, "WALLCLOCK": True, "TIMEOUT": True})
_read_host_format = values.choice({letter: letter for letter in "FTN"})
_read_port = values.whole(65535)


def write_request(request: Request) -> str:
    command, argument = _WRITERS[type(request)](request)
    return f"CMD={command} ARG={argument}"


def read_request(text: str) -> Request:
    found = _COMMAND.match(text)
    if found is None:
        raise RemoteProtocolError(f"a request must begin CMD=<name> ARG=, not {excerpt(text)}")
    command = found[1].upper()
    if command not in _READERS:
        raise RemoteProtocolError(f"the command {excerpt(command)} is not supported")
    try:
        return _READERS[command](text[found.end() :])
    except ValueError as error:
        raise RemoteProtocolError(f"{command}: {error}") from None


class _Arguments:
    """What follows `ARG=`: a job's id and then words, of which some are `NAME=value`."""

    def __init__(self, text: str) -> None:
        first, *self.words = _WORD.findall(text) or [""]
        self.job = unescape(first)
        if not first or not text.startswith(first):
            raise ValueError("ARG is empty")
        self._options = dict(word.partition("=")[::2] for word in self.words)

    def get(self, name: str, read: Callable[[str], Any], default: Any = ...) -> Any:
        """Read an option, escapes and all. One with no default is required."""
        if name not in self._options:
            if default is ...:
                raise ValueError(f"{name}= is missing")
            return default
        try:
            return read(self._options[name])
        except ValueError as error:
            raise ValueError(f"{name}={excerpt(self._options[name])} is {error}") from None


def _job(job: str) -> str:
    if not job:
        raise LocalProtocolError("a job's id cannot be empty")
    return escape_word(job)


def _escape_spaces(text: str) -> str:
    """Escape a list whose names are already protected."""
    return re.sub(r'[\t\r"]', r"\\\g<0>", text)


def _write_query(query: GetNodes | GetJobs) -> str:
    ids = ("\\ALL" if name == "ALL" else escape_word(name) for name in query.ids)
    return f"{query.since}:{':'.join(ids) or 'ALL'}"


def _read_query(text: str) -> tuple[int, tuple[str, ...]]:
    since, _, rest = "".join(_WORD.findall(text)[:1]).partition(":")
    ids = split_unescaped(rest, ":")
    if not ids or not since.isdigit():
        raise ValueError(f"{excerpt(text)} is not <time>:ALL or <time>:<id>[:<id>]...")
    return values.read_time(since), () if ids == ["ALL"] else tuple(map(unescape, ids))


@lru_cache(maxsize=16384)
def _task(node: str) -> str:
    return escape_word(protect(node).replace("%3A", ":")) + ":"


def _write_start(start: Start) -> tuple[str, str]:
    tasks = "".join([_task(share.node) * share.tasks for share in start.placement])
    text = f"{_job(start.job)} TASKLIST={tasks[:-1]}"
    if values.needs_shares(start.placement):
        text += " SHARES=" + _escape_spaces(values.SHARES.write(start.placement))
    return "STARTJOB", text


def _read_tasks(text: str) -> Any:
    if "\\" in text:
        names = (unescape(name).replace(":", "%3A") for name in split_unescaped(text, ":"))
        text = ":".join(names)
    return read_placement(text)


def _read_start(text: str) -> Start:
    given = _Arguments(text)
    placement = given.get("TASKLIST", _read_tasks)
    shares = given.get("SHARES", lambda text: values.SHARES.read(unescape(text)), None)
    return Start(given.job, shares or placement)


def _write_cancel(cancel: Cancel) -> tuple[str, str]:
    return "CANCELJOB", f"{_job(cancel.job)} TYPE={'WALLCLOCK' if cancel.wallclock else 'ADMIN'}"


def _read_cancel(text: str) -> Cancel:
    given = _Arguments(text)
    return Cancel(given.job, given.get("TYPE", _read_cancel_type, False))


def _write_add_tasks(request: AddTasks) -> tuple[str, str]:
    return "JOBADDTASK", " ".join((_job(request.job), "DEFAULT", *map(escape_word, request.nodes)))


def _read_add_tasks(text: str) -> AddTasks:
    given = _Arguments(text)
    nodes = given.words[1:] if given.words[:1] == ["DEFAULT"] else given.words
    return AddTasks(given.job, tuple(map(unescape, nodes)))


def _write_release_tasks(request: ReleaseTasks) -> tuple[str, str]:
    return request.command, " ".join((_job(request.job), *map(str, request.tasks)))


def _read_release_tasks(text: str, command: Any) -> ReleaseTasks:
    given = _Arguments(text)
    return ReleaseTasks(given.job, tuple(map(values.read_count, given.words)), command)


def _write_modify(request: Modify) -> tuple[str, str]:
    words = [_job(request.job)]
    for name, value in request.options:
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise LocalProtocolError(f"{name!r} cannot be the name of an option")
        # Slurm understands quotes but no escapes, so a colon must stay bare.
        escaped = re.sub(r'["\\]', r"\\\g<0>", value)
        words.append(f'{name}="{escaped}"' if re.search(r"\s", value) else f"{name}={escaped}")
    return "MODIFYJOB", " ".join(words)


def _read_modify(text: str) -> Modify:
    given = _Arguments(text)
    options = []
    for word in given.words:
        found = re.fullmatch(r"(\w+)=(.*)", word, re.ASCII | re.DOTALL)
        if found is None:
            raise ValueError(f"{excerpt(word)} is not NAME=value")
        options.append((found[1], _QUOTE_OR_ESCAPE.sub(r"\1", found[2])))
    return Modify(given.job, tuple(options))


def _read_signal(text: str) -> Signal:
    given = _Arguments(text)
    return Signal(given.job, given.get("VALUE", unescape))


def _read_message(text: str) -> tuple[str, str]:
    """A job and a message, which is the rest of the payload and has no escapes."""
    found = _WITH_MESSAGE.fullmatch(text)
    if found is None:
        raise ValueError("MSG= is missing")
    return unescape(found[1]), found[2]


def _write_will_run(request: WillRun) -> tuple[str, str]:
    nodes = _escape_spaces(compress_hosts(request.nodes).replace("\\", "\\\\"))
    if request.old_form:
        if request.preempt:
            raise LocalProtocolError("the old form of JOBWILLRUN cannot name jobs to preempt")
        time = f"@{request.start_time}" if request.start_time else ""
        return "JOBWILLRUN", f"JOBID={_job(protect(request.job))}{time},{nodes}"
    words = [_job(request.job)]
    if request.start_time:
        words.append(f"STARTTIME={request.start_time}")
    words.append(f"NODES={nodes}")
    if request.preempt:
        words.append("PREEMPT=" + ",".join(escape_word(protect(job)) for job in request.preempt))
    return "JOBWILLRUN", " ".join(words)


def _read_will_run(text: str) -> WillRun:
    given = _Arguments(text)
    if text.startswith("JOBID="):
        found = _OLD_WILL_RUN.fullmatch(given.job)
        if found is None:
            raise ValueError(f"{excerpt(text)} is not JOBID=<id>[@<time>],<hosts>")
        nodes, time = tuple(expand_hosts(found[3])), values.read_time(found[2] or "0")
        return WillRun(unprotect(found[1]), nodes, time, old_form=True)
    return WillRun(
        given.job,
        given.get("NODES", lambda text: tuple(expand_hosts(unescape(text)))),
        given.get("STARTTIME", values.read_time, 0),
        given.get("PREEMPT", lambda text: values.read_names(unescape(text)), ()),
    )


def _write_initialize(request: Initialize) -> tuple[str, str]:
    words = [] if request.event_port is None else [f"EPORT={request.event_port}"]
    if request.host_format:
        words.append(f"USEHOSTEXP={request.host_format}")
    return "INITIALIZE", " ".join(words)


def _read_initialize(text: str) -> Initialize:
    given = _Arguments("- " + text)  # This command names no job.
    port = given.get("EPORT", _read_port, None)
    return Initialize(port, given.get("USEHOSTEXP", _read_host_format, ""))


_WRITERS: dict[type, Callable[[Any], tuple[str, str]]] = {
    GetNodes: lambda query: ("GETNODES", _write_query(query)),
    GetJobs: lambda query: ("GETJOBS", _write_query(query)),
    Start: _write_start,
    Cancel: _write_cancel,
    Suspend: lambda request: ("SUSPENDJOB", _job(request.job)),
    Resume: lambda request: ("RESUMEJOB", _job(request.job)),
    Requeue: lambda request: ("REQUEUEJOB", _job(request.job)),
    AddTasks: _write_add_tasks,
    ReleaseTasks: _write_release_tasks,
    Modify: _write_modify,
    Signal: lambda one: ("SIGNALJOB", f"{_job(one.job)} VALUE={escape_word(one.signal)}"),
    Notify: lambda request: ("NOTIFYJOB", f"{_job(request.job)} MSG={request.text}"),
    Annotate: lambda request: ("ANNOTATEJOB", f"{_job(request.job)} MSG={request.text}"),
    WillRun: _write_will_run,
    Initialize: _write_initialize,
}
_READERS: dict[str, Callable[[str], Request]] = {
    "GETNODES": lambda text: GetNodes(*_read_query(text)),
    "GETJOBS": lambda text: GetJobs(*_read_query(text)),
    "STARTJOB": _read_start,
    "CANCELJOB": _read_cancel,
    "SUSPENDJOB": lambda text: Suspend(_Arguments(text).job),
    "RESUMEJOB": lambda text: Resume(_Arguments(text).job),
    "REQUEUEJOB": lambda text: Requeue(_Arguments(text).job),
    "JOBADDTASK": _read_add_tasks,
    "JOBRELEASETASK": lambda text: _read_release_tasks(text, "JOBRELEASETASK"),
    "JOBREMOVETASK": lambda text: _read_release_tasks(text, "JOBREMOVETASK"),
    "MODIFYJOB": _read_modify,
    "SIGNALJOB": _read_signal,
    "NOTIFYJOB": lambda text: Notify(*_read_message(text)),
    "ANNOTATEJOB": lambda text: Annotate(*_read_message(text)),
    "JOBWILLRUN": _read_will_run,
    "INITIALIZE": _read_initialize,
}
