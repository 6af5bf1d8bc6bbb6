"""Each credential's share of recent usage."""

from collections.abc import Iterable

import numpy as np

from wikibridge.config.parameters.priority import FairshareSettings
from wikibridge.scheduler.arrays import Floats
from wikibridge.scheduler.state.credentials import Profile
from wikibridge.scheduler.state.stored import FairshareWindow, Journal

TOTAL = "total"
_SAVE_EVERY = 60
_NEGLIGIBLE = 1e-3
"""What rounding may leave of a rate or a usage that has been taken off again."""


class Fairshare:
    """Usage accrues at a rate that changes only when a job starts or stops.

    Arrays have an element for each key in `keys`; the first is everyone's total.
    """

    def __init__(self, settings: FairshareSettings, journal: Journal, now: int) -> None:
        self.settings, self._journal = settings, journal
        self.keys = {TOTAL: 0}
        self.windows: dict[int, Floats] = {}
        """By the time at which each begins."""
        self._rate: Floats = np.zeros(64)
        self._past: Floats = np.zeros(64)
        """The decayed sum of all windows but the current one."""
        self._counted_from = self._accrued_at = self._saved_at = now
        self._window_start = 0
        self._roll(now)

    @property
    def enabled(self) -> bool:
        return self.settings.policy != "NONE"

    def configure(self, settings: FairshareSettings, now: int) -> None:
        self.advance(now)
        self.settings = settings
        self._roll(now)

    def load(self, windows: Iterable[FairshareWindow], *, imported: bool) -> None:
        """Take stored windows, or add those of another scheduler."""
        loaded = list(windows)
        for window in loaded:
            indices = [self.index(key) for key in window.usage]
            usage = self.windows.setdefault(window.start, np.zeros(len(self._rate)))
            usage[indices] += list(window.usage.values())
            if imported:
                self._save(window.start)
        if loaded and not imported:
            self._counted_from = min(self._accrued_at, max(window.until for window in loaded))
        self._roll(self._accrued_at)

    def index(self, key: str) -> int:
        index = self.keys.setdefault(key, len(self.keys))
        if index == len(self._rate):
            self._rate, self._past = np.pad(self._rate, (0, index)), np.pad(self._past, (0, index))
            self.windows = {
                start: np.pad(usage, (0, index)) for start, usage in self.windows.items()
            }
        return index

    def forget_unused(self) -> None:
        """Drop the keys that have no usage. This renumbers the others."""
        used = np.abs([self._rate, *self.windows.values()]).max(axis=0) > _NEGLIGIBLE
        kept = {key: index for key, index in self.keys.items() if used[index] or key == TOTAL}

        def compact(figures: Floats) -> Floats:
            return np.pad(figures.take(list(kept.values())), (0, 64))

        self.keys = {key: index for index, key in enumerate(kept)}
        self._rate, self._past = compact(self._rate), compact(self._past)
        self.windows = {start: compact(usage) for start, usage in self.windows.items()}

    def _indices(self, profile: Profile) -> tuple[int, ...]:
        if profile.fs_indices[0] is not self.keys:
            own = [self.index(f"{kind}:{name}") for kind, name in profile.members]
            profile.fs_indices = self.keys, (0, *own)
        return profile.fs_indices[1]

    def change(self, profile: Profile, rate: float, since: int, amount: float = 0.0) -> None:
        """Add `rate` (negative to stop) as from `since`, and a lump `amount`."""
        amount += rate * (self._accrued_at - min(max(since, self._counted_from), self._accrued_at))
        indices = self._indices(profile)
        # For so few cells this is much quicker than NumPy's indexing.
        rates = self._rate.data
        for index in indices:
            rates[index] += rate  # type: ignore[call-overload]
        if amount:
            usage = self.windows[self._window_start].data
            for index in indices:
                usage[index] += amount  # type: ignore[call-overload]

    def advance(self, now: int) -> None:
        if now <= self._accrued_at:
            return
        if not self.enabled:
            self._accrued_at = self._counted_from = now
            return
        interval = self.settings.interval
        self._accrued_at = max(self._accrued_at, now - interval * self.settings.depth)
        while self._accrued_at < now:
            edge = self._window_start + interval
            until = max(self._accrued_at, min(now, edge))
            self.windows[self._window_start] += self._rate * (until - self._accrued_at)
            self._accrued_at = until
            if until >= edge:
                self._save(self._window_start)
                self._roll(until)
        if now >= self._saved_at + _SAVE_EVERY:
            self.save()

    def step_clock(self, seconds: int) -> None:
        """Move the windows along with the clock, so that none ages and no usage is invented."""
        self._accrued_at += seconds
        self._counted_from += seconds
        self._saved_at += seconds
        shift = round(seconds / self.settings.interval) * self.settings.interval
        stored = [start for start, usage in self.windows.items() if usage.any()]
        self._journal.records |= {f"fairshare {start}": None for start in stored}
        self.windows = {start + shift: usage for start, usage in self.windows.items()}
        self._roll(self._accrued_at)
        for start in self.windows.keys() & {start + shift for start in stored}:
            self._save(start)

    def stop_all(self) -> None:
        """Let no more usage accrue, until `change` adds rates again."""
        self._rate[:] = 0

    def save(self) -> None:
        if self.enabled:
            self._saved_at = self._accrued_at
            self._save(self._window_start)

    def _save(self, start: int) -> None:
        amounts = zip(self.keys, self.windows[start].tolist(), strict=False)
        usage = {key: amount for key, amount in amounts if amount}
        window = FairshareWindow(start, self._accrued_at, usage)
        self._journal.records[f"fairshare {start}"] = window

    def _roll(self, now: int) -> None:
        self._window_start = now - now % self.settings.interval
        self.windows.setdefault(self._window_start, np.zeros(len(self._rate)))
        self._past = np.zeros(len(self._rate))
        for start in [start for start in self.windows if start != self._window_start]:
            if (age := self.age(start)) < self.settings.depth:
                self._past += self.windows[start] * self.settings.decay**age
            elif self.enabled:
                del self.windows[start]
                self._journal.records[f"fairshare {start}"] = None

    def age(self, start: int) -> int:
        """How many intervals ago a window began; 0 for the current one."""
        return max(0, -((start - self._window_start) // self.settings.interval))

    def usage(self) -> Floats:
        """Each key's usage over the windows that count, with decay."""
        usage = self._past + self.windows[self._window_start]
        return np.maximum(usage, 0, out=usage)

    def percents(self) -> Floats | None:
        """Each key's decayed usage as a percentage of everyone's; None if there is none yet."""
        usage = self.usage()
        return usage * (100 / usage[0]) if usage[0] > 1e-6 else None
