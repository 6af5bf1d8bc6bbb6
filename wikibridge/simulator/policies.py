"""What a simulation schedules by: a named policy, or a site's own settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from wikibridge.config import ManagerSettings, Settings, parse_settings
from wikibridge.config.parameters.policy import BankSettings
from wikibridge.scheduler.arrays import Ints
from wikibridge.scheduler.interfaces import Gap, JobColumns

MANAGER = "simulation"
NAMED = {
    "fcfs": "BACKFILLPOLICY NONE",
    "easy": "BACKFILLPOLICY FIRSTFIT",
    "maui": "",
    "recommended": "QUEUEPOLICY RECOMMENDED",
}


@dataclass(frozen=True)
class Policy:
    name: str
    settings: Settings
    new_plugins: Callable[[], Sequence[object]]
    """Each run has its own, so that none knows what an earlier run has taught it."""
    notes: Sequence[str] = ()


class EasyBackfill:
    """EASY tries jobs in queue order, where Maui's FIRSTFIT fills the shortest gap first."""

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        return np.arange(len(jobs))


def named_policy(name: str) -> Policy:
    settings = parse_settings(NAMED[name])
    return Policy(name, _simulated(settings), lambda: [EasyBackfill()] if name == "easy" else [])


def site_policy(
    name: str, settings: Settings, new_plugins: Callable[[], Sequence[object]]
) -> Policy:
    notes = list(settings.warnings)
    if settings.bank != BankSettings():
        notes.append("the bank is off, since a trace holds no balances.")
    if settings.simulation.submission != "NORMAL":
        notes.append("SIMJOBSUBMISSIONPOLICY is ignored: jobs arrive at their recorded times.")
    return Policy(name, _simulated(settings), new_plugins, notes)


def _simulated(settings: Settings) -> Settings:
    return replace(
        settings,
        server=replace(settings.server, mode="NORMAL"),
        managers=(ManagerSettings(name=MANAGER, type="WIKI"),),
        bank=BankSettings(),
    )
