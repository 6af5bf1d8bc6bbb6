"""Keeps one adapter's bugs from reaching the rest of the daemon."""

from collections.abc import Mapping, Sequence

import msgspec
import structlog
import trio

from wikibridge.adapters.base import Adapter, ManagerError
from wikibridge.errors import WikibridgeError
from wikibridge.model import Command, Outcome, Report, Status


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

    def __init__(self, adapter: Adapter, name: str, scope: trio.CancelScope) -> None:
        self.ready = trio.Event()
        self.failure: WikibridgeError | None = None
        self.capabilities = adapter.capabilities
        self.check_settings, self.built_from = adapter.check_settings, adapter.built_from
        self._adapter, self._name, self._scope = adapter, name, scope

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
            return _checked(await self._adapter.poll(full=full))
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

    async def changed(self) -> None:
        try:
            await self._adapter.changed()
        except Exception as error:
            self._fail(error)

    def pushed(self) -> Report | None:
        try:
            report = self._adapter.pushed()
            return None if report is None else _checked(report)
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


def _checked(report: object) -> Report:
    if not isinstance(report, Report):
        raise TypeError(f"a Report was expected, not {type(report).__name__}")
    return report
