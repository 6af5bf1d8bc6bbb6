"""What answers the client commands, and who may ask for what."""

import os
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Generic

import msgspec
import structlog
import trio

from wikibridge.config.parameters.server import ServerSettings
from wikibridge.control.messages import name_of
from wikibridge.control.server import Call, Q, Route
from wikibridge.control.users import user_name
from wikibridge.errors import StoreError, WikibridgeError

if TYPE_CHECKING:
    from wikibridge.daemon.service import Daemon


class Authority(IntEnum):
    """Each includes those below it."""

    ANYONE = 0
    ADMIN3 = 1
    ADMIN2 = 2
    ADMIN1 = 3


class ForbiddenError(WikibridgeError):
    """The caller lacks the authority."""


def authority_of(uid: int, user: str, server: ServerSettings) -> Authority:
    if uid in (0, os.geteuid()):
        return Authority.ADMIN1
    lists = {
        Authority.ADMIN1: server.admin1,
        Authority.ADMIN2: server.admin2,
        Authority.ADMIN3: server.admin3,
    }
    granted = (level for level, names in lists.items() if user in names or "ALL" in names)
    return next(granted, Authority.ANYONE)


@dataclass(frozen=True)
class Caller:
    """Who asks, as the kernel or MUNGE tells it, and the daemon that is asked."""

    daemon: "Daemon"
    uid: int
    user: str
    authority: Authority
    send: Callable[[object], Awaitable[None]]
    """Sends a part of the answer. Other tasks run meanwhile, so the state may change."""

    def require(self, authority: Authority) -> None:
        if self.authority < authority:
            raise ForbiddenError(f"{self._who} may not do this: it needs {authority.name}")

    def require_owner(self, owner: str, otherwise: Authority = Authority.ADMIN2) -> None:
        if self.user != owner and self.authority < otherwise:
            raise ForbiddenError(
                f"{self._who} may not do this: it needs the owner ({owner}) or {otherwise.name}"
            )

    @property
    def _who(self) -> str:
        nameless = ", who has no name on the scheduler's host," * (self.user == str(self.uid))
        return f"user {self.user}{nameless}"

    async def await_answers(self, jobs: Container[str] | None = None) -> None:
        """Wait for the commands that had already left, for these jobs or for all.

        No start then reaches a manager after the caller has been told that starts have stopped.
        """
        answers = [loop.answer_awaited(jobs) for loop in self.daemon.managers.values()]
        for answered in answers:
            while answered is not None and not answered.is_set():
                # An empty part keeps the client from giving up.
                await self.send([])
                with trio.move_on_after(1):
                    await answered.wait()


@dataclass(frozen=True)
class Handler(Generic[Q]):
    """`answer` returns the last part of the answer, if any, or raises a WikibridgeError."""

    request: type[Q]
    answer: Callable[[Q, Caller], Awaitable[object]]
    authority: Authority = Authority.ANYONE
    changes: bool = False
    """The request is logged, its changes are on disk before any answer, and a cycle follows."""


def route(daemon: "Daemon", handler: Handler[Any]) -> Route[Any]:
    async def answer(request: msgspec.Struct, call: Call) -> object:
        async def send(part: object) -> None:
            if handler.changes:
                await _commit(daemon)
            await call.send(part)

        # A directory service may be slow.
        user = await trio.to_thread.run_sync(user_name, call.uid, abandon_on_cancel=True)
        authority = authority_of(call.uid, user, daemon.settings.server)
        caller = Caller(daemon, call.uid, user, authority, send)
        if handler.changes:
            return await _change(handler, request, caller, call.host)
        caller.require(handler.authority)
        return await handler.answer(request, caller)

    return Route(handler.request, answer)


async def _change(
    handler: Handler[Any], request: msgspec.Struct, caller: Caller, host: str
) -> object:
    logger = structlog.get_logger().bind(user=caller.user, request=name_of(handler.request))
    if host:
        logger = logger.bind(peer=host)
    try:
        caller.require(handler.authority)
        try:
            await caller.daemon.core.commit()
        except StoreError as error:
            raise StoreError(f"nothing was changed: {error}") from None
        try:
            last = await handler.answer(request, caller)
        finally:
            await _commit(caller.daemon)
    except WikibridgeError as error:
        logger.warning("command failed", problem=str(error)[:500])
        raise
    logger.info("command", arguments=msgspec.json.encode(request)[:2000].decode(errors="replace"))
    return last


async def _commit(daemon: "Daemon") -> None:
    daemon.wake()
    try:
        await daemon.core.commit(to_disk=True)
    except StoreError as error:
        raise StoreError(
            f"{error}. The change is in force, so do not repeat it, but it will be lost if the"
            " daemon stops, or a standby takes over, before it can write again"
        ) from None
