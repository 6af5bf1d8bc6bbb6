"""A queue's socket: what its owner's commands may ask of it."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import trio
from msgspec.structs import replace

from wikibridge.adapters.local.requests import (
    MAX_JOBS,
    MAX_LINES_SIZE,
    ListTasks,
    Receipt,
    Result,
    Retry,
    Submit,
    Trouble,
    Upload,
    Wait,
    sweep_number,
)
from wikibridge.adapters.local.sweeps import Subject
from wikibridge.control.server import Call, Q, Route, routes
from wikibridge.control.users import user_name
from wikibridge.errors import WikibridgeError

if TYPE_CHECKING:
    from wikibridge.adapters.local.pool import Pool

PROGRESS_INTERVAL = 0.5
UPLOAD_PATIENCE = 60


@dataclass
class _Uploaded:
    indices: list[int] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)
    size: int = 0
    touched: float = 0


class Desk:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._uploads: dict[str, _Uploaded] = {}

    def routes(self) -> dict[str, Route[Any]]:
        return routes(
            _owners_route(Upload, self._upload),
            _owners_route(Submit, self._submit),
            _owners_route(Retry, self._retry),
            _owners_route(Wait, self._wait),
            _owners_route(ListTasks, self._list),
        )

    async def _upload(self, upload: Upload, call: Call) -> None:
        now = trio.current_time()
        fresh = (item for item in self._uploads.items() if item[1].touched > now - UPLOAD_PATIENCE)
        self._uploads = dict(fresh)
        so_far = self._uploads.pop(upload.name, _Uploaded())
        so_far.indices += upload.indices
        so_far.lines += upload.lines
        so_far.size, so_far.touched = so_far.size + sum(map(len, upload.lines)), now
        if max(len(so_far.indices), len(so_far.lines)) > MAX_JOBS or so_far.size > MAX_LINES_SIZE:
            raise WikibridgeError("the sweep has too many tasks, or its lines are too long")
        self._uploads[upload.name] = so_far

    async def _submit(self, submit: Submit, call: Call) -> Receipt:
        if submit.upload:
            whole = self._uploads.pop(submit.upload, _Uploaded())
            lines, indices = tuple(whole.lines), tuple(whole.indices)
            submit = replace(submit, upload="", lines=lines, indices=indices)
            if not lines and not indices:
                raise WikibridgeError("the daemon restarted during the submission: submit again")
        if {len(submit.indices), len(submit.lines)} - {0, submit.count}:
            raise WikibridgeError("not all of the tasks arrived: submit again")
        if len(set(submit.indices)) != len(submit.indices):
            raise WikibridgeError("two tasks have the same index")
        return self._pool.submit(submit)

    async def _retry(self, retry: Retry, call: Call) -> Receipt:
        if submit := Subject(self._pool.queue, retry.sweep).retry(retry):
            return self._pool.submit(submit, retry_of=sweep_number(retry.sweep))
        return Receipt(1, 0, 0, retry.sweep)

    async def _wait(self, wait: Wait, call: Call) -> Result:
        subject, told = Subject(self._pool.queue, wait.name), set[str]()
        while True:
            with trio.move_on_after(PROGRESS_INTERVAL):
                return await subject.result()
            await call.send(subject.progress())
            troubles = self._pool.troubles()
            for source in troubles.keys() - told:
                await call.send(Trouble(f"{source}: {troubles[source]}"))
            told = set(troubles)

    async def _list(self, request: ListTasks, call: Call) -> None:
        for page in Subject(self._pool.queue, request.name).tasks(request.only_failed):
            await call.send(page)


def _owners_route(request: type[Q], answer: Callable[[Q, Call], Awaitable[object]]) -> Route[Q]:
    async def checked(query: Q, call: Call) -> object:
        check_caller(call)
        return await answer(query, call)

    return Route(request, checked)


def check_caller(call: Call) -> None:
    if call.uid != os.geteuid():
        raise WikibridgeError(f"only {user_name(os.geteuid())}, who runs this queue, may use it")
