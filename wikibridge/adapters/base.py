"""The interface between the daemon and one resource manager."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING

import trio

from wikibridge.errors import ManagerError, UnfitManagerError
from wikibridge.model import Capabilities, Command, Outcome, Report

if TYPE_CHECKING:
    from wikibridge.config import Settings

__all__ = ["Adapter", "ManagerError", "UnfitManagerError"]


class Adapter(ABC):
    """One resource manager.

    One task calls `poll`, `pushed` and `execute`, one call at a time, while `run` is running.
    An adapter applies its own timeouts. Reports are relative to the previous one, so a call
    that raises must leave its changes for the next.
    """

    capabilities = Capabilities()

    annotates = False
    """Whether `Annotate` commands are worth sending."""

    held_back: Callable[[], Container[str]] = frozenset
    """Set by the daemon: gives the waiting jobs that more nodes would not help."""

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Do background work until cancelled. Raises UnfitManagerError if it cannot begin."""
        task_status.started()
        await trio.sleep_forever()

    @abstractmethod
    async def poll(self, *, full: bool = False) -> Report:
        """Ask the manager what changed. `full` forbids relying on its idea of what did.

        Raises ManagerError or UnfitManagerError.
        """

    @abstractmethod
    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        """Carry out the commands in order and return an outcome for each. Never raises."""

    async def order(self, jobs: Sequence[str]) -> None:
        """Put the waiting jobs in this order, if `capabilities.starts_jobs`. Never raises."""
        return

    async def changed(self) -> None:
        """Return once there is news that no report has carried. Cancelling it loses nothing."""
        await trio.sleep_forever()

    def pushed(self) -> Report | None:
        """Take the news that `changed` announced, or return None if only a poll can get it."""
        return None

    def details(self) -> Mapping[str, object]:
        """Facts for `diagnose` and the status page, fit for JSON."""
        return {}

    def check_settings(self, settings: Settings) -> None:
        """Raise UnfitManagerError if a reload asks for what this manager cannot do."""
        return

    def built_from(self, settings: Settings) -> object:
        """The settings that it reads besides its RMCFG. A reload that changes them replaces it."""
        nodes = settings.nodes
        return (
            (settings.suspends, settings.queue.preempt),
            (nodes.match, {node.partition for node in nodes.named.values()}),
            settings.priority.use_system_queue_time,
        )
