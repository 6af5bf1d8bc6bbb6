"""Keeps one adapter's bugs from reaching the rest of the daemon."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError
from wikibridge.adapters.registry import BUILT_IN
from wikibridge.config import ManagerSettings
from wikibridge.errors import WikibridgeError
from wikibridge.model import Command, Job, Node, NodeState, Outcome, Report, Status
from wikibridge.text import printable

T = TypeVar("T")
_UNSOUND = (msgspec.MsgspecError, TypeError, ValueError, OverflowError)
_UNREADABLE = "its adapter describes it with a value of the wrong type; the log says which"


def only_message(error: BaseException) -> WikibridgeError | None:
    """Return the error, or the first in a group, unless there is a bug among them."""
    if not isinstance(error, BaseExceptionGroup):
        return error if isinstance(error, WikibridgeError) else None
    found = [only_message(each) for each in error.exceptions]
    return found[0] if all(found) else None


def blame(error: Exception, manager: str) -> WikibridgeError:
    """Turn whatever an adapter raised into a message, and log the traceback of a bug."""
    if message := only_message(error):
        return message
    structlog.get_logger().error("adapter failed", manager=manager, exc_info=error)
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return ManagerError(f"its adapter failed with {type(error).__name__}; see the daemon's log")


class Guard:
    """An adapter that keeps its contract, or else cancels `scope` and says why in `failure`.

    One that has broken it may have lost changes, so it is replaced, not asked again.
    """

    def __init__(self, adapter: Adapter, manager: ManagerSettings, scope: trio.CancelScope) -> None:
        self.ready = trio.Event()
        self.failure: WikibridgeError | None = None
        self.capabilities = adapter.capabilities
        self.check_settings, self.built_from = adapter.check_settings, adapter.built_from
        self._adapter, self._name, self._scope = adapter, manager.name, scope
        self._trusted = manager.type in BUILT_IN
        """Built-in adapters check each field as they parse it."""

    @property
    def annotates(self) -> bool:
        return self._adapter.annotates

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._adapter.run)
                self.ready.set()
        except* Exception as errors:
            self._fail(errors)

    async def poll(self, *, full: bool) -> Report | WikibridgeError:
        try:
            return self._checked(await self._adapter.poll(full=full))
        except Exception as error:
            return only_message(error) or self._fail(error)

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        try:
            outcomes = list(await self._adapter.execute(commands))
            if len(outcomes) != len(commands) or set(map(type, outcomes)) != {Outcome}:
                raise TypeError("execute() must return one Outcome for each command")
        except Exception as error:
            return [Outcome(Status.UNKNOWN, str(self._fail(error)))] * len(commands)
        return outcomes

    async def order(self, jobs: Sequence[str]) -> None:
        try:
            await self._adapter.order(jobs)
        except Exception as error:
            self._fail(error)

    async def changed(self) -> None:
        try:
            await self._adapter.changed()
        except Exception as error:
            self._fail(error)

    def pushed(self) -> Report | None:
        try:
            report = self._adapter.pushed()
            return None if report is None else self._checked(report)
        except Exception as error:
            self._fail(error)
            return None

    def details(self) -> Mapping[str, object]:
        try:
            details: dict[str, object] = msgspec.to_builtins(dict(self._adapter.details()))
        except Exception as error:
            return {"problem": f"details() failed with {type(error).__name__}"}
        return details

    def _fail(self, error: Exception) -> WikibridgeError:
        self.failure = self.failure or blame(error, self._name)
        self._scope.cancel()
        return self.failure

    def _checked(self, report: object) -> Report:
        if not isinstance(report, Report):
            raise TypeError(f"a Report was expected, not {type(report).__name__}")
        if self._trusted:
            return report
        nodes = [self._sound(node, Node, node.name) or _down(node) for node in report.nodes]
        jobs = [self._sound(job, Job, job.id) or _blocked(job) for job in report.jobs]
        return replace(report, nodes=nodes, jobs=jobs)

    def _sound(self, record: T, kind: type[T], name: object) -> T | None:
        """A field of the wrong type would fail later, in the store or in somebody's command."""
        try:
            return _as_stored(record, kind)
        except _UNSOUND as error:
            structlog.get_logger().warning("bad record ignored", id=str(name), problem=str(error))
            return None


def _as_stored(value: object, kind: type[T]) -> T:
    """NumPy's numbers and whole floats, such as 3600.0, are taken for what they mean."""
    packed = msgspec.msgpack.encode(value, enc_hook=float)
    return msgspec.msgpack.decode(packed, type=kind, strict=False)


def _down(node: Node) -> Node:
    return Node(printable(str(node.name)), NodeState.UNKNOWN, procs=0, note=_UNREADABLE)


def _blocked(job: Job) -> Job:
    """Keep what is needed to hold its nodes and to tell its owner, as far as that is sound."""
    kept: dict[str, Any] = {"id": printable(str(job.id)), "blocked": _UNREADABLE}
    for field in msgspec.structs.fields(Job):
        with contextlib.suppress(*_UNSOUND):
            kept.setdefault(field.name, _as_stored(getattr(job, field.name), field.type))
    return Job(**kept)
