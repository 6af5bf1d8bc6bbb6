"""Running totals under idle limits, which settle most jobs without a look at each.

A job is surely within its limits if it would be even with every job ahead of it counted.
"""

from typing import NamedTuple

import numpy as np

from wikibridge.scheduler.arrays import Ints, Mask, stable_order
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import amounts_of
from wikibridge.scheduler.policy.entitlements import Profiles
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.usage import NODE, PE, Meter

_ROUNDING = 1e-6


class Settled(NamedTuple):
    eligible: Mask
    undecided: Mask
    used: dict[tuple[Meter, int], float]
    """By meter and metric, what the eligible ones count."""


class _Caps:
    """The idle limits of all profiles, one profile after another."""

    def __init__(self, profiles: Profiles, count: int) -> None:
        each = [profile.limits.idle for profile in profiles.all[:count]]
        self.counts: Ints = np.array(list(map(len, each)), np.int64)
        self.tallies: dict[tuple[Meter, int], int] = {}
        rows = [
            (self.tallies.setdefault((c.meter, c.metric), len(self.tallies)), c.metric, c.hard)
            for caps in each
            for c in caps
        ]
        self.tally, self.metric, self.hard = np.array(rows, np.int64).reshape(-1, 3).T.copy()
        self.metrics = {metric for _, metric in self.tallies}
        self.least = np.full(len(self.tallies), np.inf)
        """A QOS may have another limit on the same tally."""
        np.minimum.at(self.least, self.tally, self.hard)


def settle(cluster: Cluster, jobs: Jobs) -> Settled:
    """`jobs` are in order of priority. Those that come out as neither are shut out."""
    profiles = cluster.intake.profiles
    caps = cluster.placer.cached((profiles, count := len(profiles.all)), _Caps, profiles, count)
    # From here on there is an element for each limit of each job, by tally and then by priority.
    counts = caps.counts.take(numbers := jobs.column(queue.PROFILE))
    job = np.arange(len(jobs)).repeat(counts)
    cap = (caps.counts.cumsum().take(numbers) - counts.cumsum()).take(job) + np.arange(len(job))
    order = stable_order(caps.tally.take(cap), len(caps.tallies))
    job, cap = job.take(order), cap.take(order)
    tally, metrics, amounts = caps.tally.take(cap), caps.metric.take(cap), np.zeros(len(job))
    for metric in caps.metrics:
        each = np.maximum(np.zeros(len(jobs)) + amounts_of(jobs, metric), metric == NODE)
        np.copyto(amounts, each.take(job), where=metrics == metric)
    # So that one absurd job does not cost the sums after it their precision.
    amounts = np.minimum(amounts, caps.hard.take(cap) + 1)
    sums = np.bincount(tally, amounts, len(caps.tallies))
    totals = amounts.cumsum() - (sums.cumsum() - sums).take(tally)
    doubt = _ROUNDING * (PE in caps.metrics) + sums.sum() * 2.0**-50 * (sums.sum() > 2**52)
    beyond = totals + doubt > caps.least.take(tally)

    eligible = np.ones(len(jobs), np.bool_)
    eligible[job.compress(beyond)] = False
    limited = eligible & (counts > 0)
    eligible[limited] = _surely_feasible(cluster, jobs.where(limited))
    used = np.bincount(tally, amounts * eligible.take(job), len(caps.tallies))
    undecided = ~eligible
    too_many = used.take(tally) + amounts - doubt > caps.hard.take(cap)
    undecided[job.compress(beyond & too_many)] = False
    return Settled(eligible, undecided, dict(zip(caps.tallies, used.tolist(), strict=True)))


def _surely_feasible(cluster: Cluster, jobs: Jobs) -> Mask:
    """If the longest job of a footprint could run, so could the others."""
    footprints, count = jobs.column(queue.FOOTPRINT), len(cluster.queue.footprints)
    longest, example = np.zeros(count, np.int64), np.full(count, -1)
    np.maximum.at(longest, footprints, wclimits := jobs.wclimit)
    positions = (wclimits == longest.take(footprints)).nonzero()[0]
    example[footprints.take(positions)] = positions
    feasible = example >= 0
    examples = jobs.subset(example.compress(feasible)).records()
    feasible[feasible] = list(map(cluster.placer.feasible, examples))
    return feasible.take(footprints)
