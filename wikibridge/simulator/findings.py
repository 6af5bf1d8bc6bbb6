"""What the results mean for a site: how far to trust them, who gains and who loses."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from wikibridge.simulator.results import Result
from wikibridge.text import counted, format_duration

RECOMMENDED = "recommended"
_NOISE = 1.1
"""A few percent more load moves a log's slowdown by about this much."""
_NEAR, _FAR = 1.25, 2
_MOST = 0.9
"""With a smaller share of the recorded jobs run, the simulated queue is not the site's."""
_FEW = 300
_SLACK = 60
"""Seconds added to both of two mean waits, so that 2 s against 0 s is no great difference."""


class Fit(Struct, frozen=True):
    """How near a simulated policy comes to the record, over the jobs that are in both."""

    policy: str
    mean_wait_s: float
    recorded_mean_wait_s: float
    median_job_error_s: int
    share_run: float
    """Of the jobs that really ran."""

    @property
    def factor(self) -> float:
        ratio = (self.mean_wait_s + _SLACK) / (self.recorded_mean_wait_s + _SLACK)
        return max(ratio, 1 / ratio)


class Change(Struct, frozen=True):
    """One user's mean wait under the baseline, and under another policy."""

    user: str
    jobs: int
    before_s: float
    after_s: float


class Effect(Struct, frozen=True):
    policy: str
    baseline: str
    users: int
    gain: list[Change]
    """This and the next have the largest change, over all of a user's jobs, first."""
    lose: list[Change]


def closest(recorded: Result, results: Sequence[Result]) -> Fit | None:
    fits = []
    for result in results:
        if (both := np.array(recorded.ends, bool) & np.array(result.ends, bool)).any():
            real, ours = (
                each.ran.wait[both[np.flatnonzero(each.ends)]] for each in (recorded, result)
            )
            means = (round(float(waits.mean()), 2) for waits in (ours, real))
            error, share = int(np.median(abs(ours - real))), len(real) / len(recorded.ran.wait)
            fits.append(Fit(result.name, next(means), next(means), error, round(share, 4)))
    return min(fits, key=lambda fit: (fit.share_run < _MOST, fit.factor), default=None)


def baseline_of(results: Sequence[Result]) -> Result:
    return next((result for result in results if result.name != RECOMMENDED), results[0])


def effects(results: Sequence[Result]) -> list[Effect]:
    baseline = baseline_of(results)
    return [_effect(baseline, result) for result in results if result is not baseline]


def _effect(baseline: Result, result: Result) -> Effect:
    before = baseline.summary.by_user
    changes = [
        Change(user, after.jobs, before[user].mean_wait_s or 0, after.mean_wait_s or 0)
        for user, after in result.summary.by_user.items()
        if user in before
    ]
    changes.sort(key=lambda change: -change.jobs * abs(change.after_s - change.before_s))
    gain = [change for change in changes if change.after_s < change.before_s]
    lose = [change for change in changes if change.after_s > change.before_s]
    return Effect(result.name, baseline.name, len(changes), gain, lose)


def in_words(fit: Fit | None, results: Sequence[Result]) -> list[str]:
    baseline, by_name = baseline_of(results), {result.name: result for result in results}
    lines = [_verdict(baseline, by_name[effect.policy], effect) for effect in effects(results)]
    if fit:
        # A warning goes before the verdicts that it undercuts.
        lines.insert(0 if fit.factor > _FAR or fit.share_run < _MOST else len(lines), _trust(fit))
    if lines and len(baseline.jobs) < _FEW:
        lines.append(f"With under {_FEW} jobs, chance decides much of this. Try a longer history.")
    worst = max(results, key=lambda result: len(result.stopped))
    if worst.stopped:
        lines.append(
            f"These figures leave out {counted(len(worst.stopped), 'job', ',')} of"
            f" {len(worst.jobs):,} that never ran under {worst.name}."
        )
    return lines


def _verdict(baseline: Result, result: Result, effect: Effect) -> str:
    old, new = baseline.summary, result.summary
    if not (old.mean_bounded_slowdown and new.mean_bounded_slowdown):
        return (
            f"{result.name} cannot be compared with {baseline.name}: no job ran under one of them."
        )
    if new.mean_bounded_slowdown * _NOISE > old.mean_bounded_slowdown:
        verdict = "does not help this site"
    elif (new.mean_wait_s or 0) > (old.mean_wait_s or 0) * _NOISE or new.jobs < old.jobs:
        verdict = "helps some jobs here, at a cost to others"
    else:
        verdict = "helps this site"
    mean, longest = (
        f"from {format_duration(getattr(old, name))} to {format_duration(getattr(new, name))}"
        for name in ("mean_wait_s", "max_wait_s")
    )
    return (
        f"{result.name} {verdict}. Against {baseline.name}, slowdown goes from"
        f" {old.mean_bounded_slowdown:,.1f} to {new.mean_bounded_slowdown:,.1f}, the mean wait"
        f" {mean}, and the longest {longest}. Of {counted(effect.users, 'user', ',')}, waits are"
        f" shorter for {len(effect.gain):,} and longer for {len(effect.lose):,}."
    )


def _trust(fit: Fit) -> str:
    if fit.share_run < _MOST:
        advice = f"But it ran only {fit.share_run:.0%} of the jobs, so do not rely on these waits."
    elif fit.factor <= _NEAR:
        advice = "That is near, so the simulation is a fair guide to this site."
    else:
        advice = "Trust the direction of a change more than its size"
        advice = advice if fit.factor <= _FAR else "That is far off, so do not rely on these waits"
        advice += ". A site's own priorities, limits and downtime are the usual causes."
    return (
        f"{fit.policy} comes closest to what really happened: a mean wait of"
        f" {format_duration(fit.mean_wait_s)} against the recorded"
        f" {format_duration(fit.recorded_mean_wait_s)}, with half of the jobs within"
        f" {format_duration(fit.median_job_error_s)} of their real wait. {advice}"
    )
