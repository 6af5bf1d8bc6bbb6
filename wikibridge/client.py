"""Submits sweeps to a local queue or a pilot pool, waits for them, and reads the queue.

    from wikibridge.client import Client

    client = Client("maui.cfg")
    sweep = client.submit(["gzip", "{}"], lines=["a.txt", "b.txt"], retries=1).sweep
    if client.wait(sweep).failed:
        for task in client.tasks(sweep, only_failed=True):
            print(task.argument, task.exit_code, task.output)

Where a call takes a sweep, it also takes a range of its indices, such as `s12[4-6]`.
Every call blocks, opens a connection of its own, and raises WikibridgeError if it fails.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, TypeAlias, get_args, get_type_hints
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from wikibridge import transport
from wikibridge.adapters.local import requests
from wikibridge.adapters.local.requests import Failure, Progress, Receipt, Result, Task, Trouble
from wikibridge.errors import WikibridgeError
from wikibridge.model import Dependency
from wikibridge.transport import NotRunningError

if TYPE_CHECKING:
    from wikibridge.control.views import JobRow
    from wikibridge.scheduler import Elements

__all__ = [
    "Client",
    "Failure",
    "NotRunningError",
    "Progress",
    "Receipt",
    "Result",
    "Task",
    "Trouble",
    "WikibridgeError",
]

START_PATIENCE = 3
"""Seconds for which it looks for a daemon, so that it can follow `serve &` in a script."""
SLOW_START_PATIENCE = 60
"""Seconds for which it goes on looking while a daemon can be seen to be starting."""
RESTART_PATIENCE = 20
"""Seconds for which `wait` looks for a daemon that has gone away."""
LONGEST_LINE = (128 << 10) - 1
"""Linux gives a program no longer argument."""

Word: TypeAlias = str | bytes | os.PathLike[str]

_LIKE_CODE = re.compile(rb"""[\s'"`;|&$()<>]""")
_UPLOAD_SIZE = 512 << 10
_CODE_OPTIONS = {
    rb"(ba|da|k|z|t?c|fi|a)?sh": rb"-[A-Za-z]*c[A-Za-z]*",
    rb"python[0-9.]*": rb"-[A-Za-z]*c",
    rb"perl|ruby|node|Rscript|julia": rb"-[A-Za-z]*[eE]",
}
"""Interpreters, and the options after which each takes its code from the command line."""


class Client:
    """`config` is the daemon's maui.cfg. `manager` is an RMCFG name, if several take jobs."""

    def __init__(self, config: str | Path | None = None, manager: str | None = None) -> None:
        self._config = Path(config) if config else None
        self._manager = manager
        self._found: transport.Server | None = None

    def submit(
        self,
        command: Sequence[Word],
        *,
        count: int = 1,
        lines: Iterable[Word] | None = None,
        placeholder: Word = "{}",
        indices: Iterable[int] | None = None,
        retries: int = 0,
        max_fails: int = 0,
        procs: int = 1,
        memory: int = 0,
        gpus: int = 0,
        time: int = 0,
        depend: Iterable[str] = (),
        directory: Word = ".",
        output: Word = "",
        error: Word = "",
        environment: Mapping[str, str] | None = None,
        name: str = "",
        account: str = "",
        job_class: str = "",
        qos: str = "",
        reservation: str = "",
        features: Iterable[str] = (),
    ) -> Receipt:
        """Queue a sweep, as `wikibridge submit` does. `memory` is in MB and `time` in seconds."""
        if any(isinstance(each, str | bytes) for each in (command, lines, depend, features)):
            raise WikibridgeError("command, lines, depend and features are lists, not strings")
        if count != 1 and not (lines is None and indices is None):
            raise WikibridgeError("--count cannot be combined with --each-line or --array")
        argv = tuple(map(os.fsencode, command))
        if not argv or not argv[0]:
            raise WikibridgeError("give the command to run, as in: wikibridge submit -- sleep 10")
        picked, texts = _choose_tasks(lines, indices)
        mark = os.fsencode(placeholder)
        if not mark or (mark != b"{}" and not texts):
            raise WikibridgeError("--placeholder needs --each-line, and cannot be empty")
        if texts and any(mark in re.sub(rb"%[ij]", b"", os.fsencode(it)) for it in (output, error)):
            raise WikibridgeError(
                f"{os.fsdecode(mark)} is not replaced in --output or --error: use %i, the index"
            )
        argv, slots = _place_line(argv, mark) if texts else (argv, frozenset())
        submit = requests.Submit(
            _program(argv, directory, output, error, environment),
            count=len(picked or texts) or count,
            procs=procs,
            memory=memory,
            wclimit=time,
            name=name,
            account=account,
            job_class=job_class,
            qos=qos,
            reservation=reservation,
            features=frozenset(features),
            depends=tuple(each for text in depend for each in self._dependencies(text)),
            gpus=gpus,
            retries=retries,
            max_fails=max_fails,
            slots=slots,
            placeholder=mark,
            upload=self._upload(picked, texts),
        )
        return transport.ask(self._queue(), submit, Receipt, patient=submit.count > 10_000)

    def wait(self, name: str, notify: Callable[[Progress | Trouble], None] | None = None) -> Result:
        """Wait for a sweep or a job, also across a restart of the daemon."""
        if _is_range(name):
            return self._wait_for_range(name, notify or (lambda _: None))
        news: Any = Result | Progress | Trouble
        give_up = 0.0
        while True:
            queue = self._queue()
            try:
                for part in transport.stream(queue, requests.Wait(name), news, patient=True):
                    if isinstance(part, Result):
                        return part
                    if notify:
                        notify(part)
            except (transport.HungUpError, NotRunningError) as error:
                if not give_up or isinstance(error, transport.HungUpError):
                    give_up = monotonic() + RESTART_PATIENCE
                if monotonic() > give_up:
                    raise NotRunningError("the daemon has stopped; the jobs stay queued") from None
            sleep(0.2)

    def tasks(self, name: str, *, only_failed: bool = False) -> list[Task]:
        """Describe each task of a sweep, finished or not, or the task of one job."""
        if _is_range(name):
            elements = _read_range(name)
            tasks = [task for task in self.tasks(elements.array) if elements.wants(task.index)]
            if not tasks:
                raise _no_task(name)
            return [task for task in tasks if task.state == "failed" or not only_failed]
        pages = transport.stream(self._queue(), requests.ListTasks(name, only_failed), list[Task])
        return [
            replace(
                task,
                argument=task.argument and _decoded(task.argument),
                output=_decoded(task.output),
                error=_decoded(task.error),
            )
            for page in pages
            for task in page
        ]

    def retry(
        self,
        sweep: str,
        *,
        time: int = 0,
        memory: int = 0,
        max_fails: int = 0,
        environment: Mapping[str, str] | None = None,
    ) -> Receipt:
        """Run the failed tasks of a finished sweep again. With none, the receipt has no ids."""
        retry = requests.Retry(sweep, _variables(environment), time, memory, max_fails)
        if _is_range(sweep) and self.tasks(sweep):
            elements = _read_range(sweep)
            spans = tuple((span.start, span.stop, span.step) for span in elements.spans or ())
            retry = replace(retry, sweep=elements.array, spans=spans or None)
        return transport.ask(self._queue(), retry, Receipt, patient=True)

    def cancel(self, name: str) -> None:
        """Cancel what has not finished of a sweep, or one job."""
        from wikibridge.control import views
        from wikibridge.control.requests import CancelJobs

        request = CancelJobs((f"{name}@{self._queue().path.stem.partition('-')[2]}",))
        results = transport.ask(self._daemon(), request, list[views.Result], patient=True)
        if refusals := {result.id: result.message for result in results if not result.ok}:
            # What has finished meanwhile needs no cancelling.
            for task in self.tasks(name):
                why = refusals.get(task.job) or refusals.get(request.jobs[0])
                if why and task.state in ("waiting", "running"):
                    raise WikibridgeError(why)

    def queue(self) -> list["JobRow"]:
        """List the daemon's unfinished jobs, as `showq --json` does."""
        from wikibridge.control.requests import ShowQueue
        from wikibridge.control.views import JobRow

        pages = transport.stream(self._daemon(), ShowQueue(), list[JobRow])
        return [job for page in pages for job in page]

    def _wait_for_range(self, name: str, notify: Callable[[Progress | Trouble], None]) -> Result:
        def pass_on_trouble(news: Progress | Trouble) -> None:
            if isinstance(news, Trouble):
                notify(news)

        tasks = self.tasks(name)
        unfinished = [task for task in tasks if task.state in ("waiting", "running")]
        failed = sum(task.state == "failed" for task in tasks)
        for finished, task in enumerate(unfinished, len(tasks) - len(unfinished)):
            notify(Progress(len(tasks), finished, failed))
            failed += self.wait(task.job, pass_on_trouble).failed
        failures = [
            Failure(task.job, task.failure, task.exit_code)
            for task in self.tasks(name, only_failed=True)
        ]
        return Result(len(tasks), len(failures), failures[: requests.FAILURES_DESCRIBED])

    def _dependencies(self, text: str) -> Iterator[Dependency]:
        """A range stands for the present job of each of its tasks."""
        for each in parse_dependencies(text):
            jobs = (
                [task.job for task in self.tasks(each.job)] if _is_range(each.job) else [each.job]
            )
            if each.kind == "afternotok" and len(jobs) > 1:
                raise WikibridgeError(f"afternotok takes a sweep or one task, and not {each.job}")
            yield from (Dependency(each.kind, job) for job in jobs)

    def _daemon(self) -> transport.Server:
        return transport.find_daemon(self._config)

    def _queue(self) -> transport.Server:
        if not self._found:
            found = self._await_queue()
            # Checked here as well, so that the environment never reaches another user's process.
            if found.path.stat().st_uid != os.geteuid():
                raise WikibridgeError("only the user who runs this queue may use it")
            self._found = found
        return self._found

    def _await_queue(self) -> transport.Server:
        began, starting = monotonic(), None
        give_up = began + START_PATIENCE
        while True:
            daemon = self._daemon()
            try:
                return transport.find_submit_socket(daemon, self._manager)
            except NotRunningError:
                if monotonic() > give_up:
                    from wikibridge.transport.starting import may_yet_take_jobs, own_daemons

                    if starting == [] or monotonic() > began + SLOW_START_PATIENCE:
                        raise
                    # Once the last has dropped out, there is one more look for the queue.
                    candidates = starting or own_daemons()
                    starting = [it for it in candidates if may_yet_take_jobs(it, daemon.path)]
                    give_up = monotonic() + (START_PATIENCE if starting else 0)
            sleep(0.05)

    def _upload(self, indices: list[int], lines: list[bytes]) -> str:
        name = os.urandom(8).hex() if indices or lines else ""
        for part in _parts(lines, max(len(indices), len(lines))):
            upload = requests.Upload(name, tuple(indices[part]), tuple(lines[part]))
            transport.tell(self._queue(), upload)
        return name


def _is_range(name: str) -> bool:
    return bool(re.match(r"s[0-9]+[\[_]", name))


def _read_range(name: str) -> "Elements":
    from wikibridge.scheduler import read_elements

    if not (elements := read_elements(name)):
        raise _no_task(name)
    return elements


def _no_task(name: str) -> WikibridgeError:
    return WikibridgeError(f"{name} names no task: write a range of indices like s12[1-9:2,20]")


def parse_dependencies(text: str) -> list[Dependency]:
    """Read such as `7`, `afterany:7:s8[1-3]` or `afterok:7,after:8`; `submit`'s output will do."""
    kinds = get_args(get_type_hints(Dependency)["kind"])
    kind: Any = "afterok"
    depends = []
    for word in re.findall(r"(?:\[[^][]*\]|[^\s,:])+", text.lower()):
        if word in kinds:
            kind = word
        elif word.isdecimal() or requests.sweep_number(word) or _is_range(word):
            depends.append(Dependency(kind, word))
        else:
            raise WikibridgeError(f"{word!r} is no job id or sweep id, nor {', '.join(kinds)}")
    if not depends:
        raise WikibridgeError("give a job id or a sweep id to depend on")
    return depends


def _choose_tasks(
    lines: Iterable[Word] | None, indices: Iterable[int] | None
) -> tuple[list[int], list[bytes]]:
    try:
        texts = [os.fsencode(line).removesuffix(b"\n").removesuffix(b"\r") for line in lines or ()]
    except TypeError as error:
        raise WikibridgeError(f"a line must be text: {error}") from None
    picked = list(dict.fromkeys(indices or ()))
    if (lines is not None and not texts) or (indices is not None and not picked):
        raise WikibridgeError("the sweep has no tasks")
    if texts and picked:
        if not 0 <= min(picked) <= max(picked) < len(texts):
            raise WikibridgeError(f"the lines have the indices 0 to {len(texts) - 1}")
        texts = [texts[index] for index in picked]
    if max(len(texts), len(picked)) > requests.MAX_JOBS:
        raise WikibridgeError(f"a sweep has at most {requests.MAX_JOBS:,} tasks")
    for index, text in zip(picked or range(len(texts)), texts, strict=False):
        if len(text) > LONGEST_LINE:
            raise WikibridgeError(f"the line of task {index} is too long for an argument")
        if b"\0" in text:
            raise WikibridgeError(f"the line of task {index} has a NUL byte: is the file UTF-16?")
    return picked, texts


def _place_line(argv: tuple[bytes, ...], mark: bytes) -> tuple[tuple[bytes, ...], frozenset[int]]:
    """Find the words that take the line. None may be code, since the line would then run."""
    if not any(mark in word for word in argv):
        argv = (*argv, mark)
    marked = frozenset(place for place, word in enumerate(argv) if mark in word)
    code = {place for start in range(len(argv)) for place in _code_after(argv, start)}
    if any(place in code or _LIKE_CODE.search(argv[place].replace(mark, b"")) for place in marked):
        raise WikibridgeError(
            "a line put inside a script could be run as code: pass it as an argument, as in"
            f""" sh -c 'wc "$1"' - {os.fsdecode(mark)}"""
            f"\nIf {os.fsdecode(mark)} should stay as it is, choose another --placeholder"
        )
    return argv, marked


def _code_after(argv: tuple[bytes, ...], start: int) -> Iterator[int]:
    """If the word at `start` is an interpreter that is given code, yield the place of that."""
    for interpreter, option in _CODE_OPTIONS.items():
        if re.fullmatch(interpreter, os.path.basename(argv[start])):
            takes_code = False
            for place in range(start + 1, len(argv)):
                if argv[place].startswith(b"-"):
                    takes_code |= bool(re.fullmatch(option, argv[place]))
                elif not re.fullmatch(rb"-[A-Za-z]*[oOWX]", argv[place - 1]):
                    yield from [place] * takes_code
                    return


def _parts(lines: list[bytes], count: int) -> Iterator[slice]:
    """Cut the tasks into runs that each fit in one request."""
    start = size = 0
    for end in range(1, count + 1):
        size += 16 + (len(lines[end - 1]) if lines else 0)
        if size > _UPLOAD_SIZE or end == count:
            yield slice(start, end)
            start, size = end, 0


def _program(
    argv: tuple[bytes, ...],
    directory: Word,
    output: Word,
    error: Word,
    environment: Mapping[str, str] | None,
) -> requests.Program:
    try:
        folder = os.path.abspath(os.fsdecode(directory))
    except FileNotFoundError:
        raise WikibridgeError("the current directory no longer exists") from None
    if not output and os.path.isdir(folder) and not os.access(folder, os.W_OK):
        raise WikibridgeError(f"cannot write the job's output in {folder}: give --output FILE")
    # Asking with os.umask would change it for a moment, for the caller's other threads too.
    status = Path("/proc/self/status").read_bytes()
    umask = int(status.partition(b"\nUmask:")[2].split()[0], 8)
    paths = os.fsencode(output), os.fsencode(error)
    return requests.Program(argv, os.fsencode(folder), _variables(environment), umask, *paths)


def _variables(environment: Mapping[str, str] | None) -> tuple[tuple[bytes, bytes], ...]:
    variables = os.environ if environment is None else environment
    return tuple((os.fsencode(name), os.fsencode(text)) for name, text in variables.items())


def _decoded(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text))
