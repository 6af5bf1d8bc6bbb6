"""Decides which blocks the waiting jobs need, and at which sites. It changes nothing."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wikibridge.adapters.pilot.sites import Block, Site

QUEUE_PATIENCE = 30
"""Seconds after which a block that is still queued no longer keeps its jobs from other sites."""
ALLOCATION_STEP = 0.1
"""The share of a site's unused blocks that one round may open."""


class Need(NamedTuple):
    """What a job asks for. Greater needs sort higher."""

    wclimit: int
    procs: int
    memory: int
    gpus: int = 0
    sites: tuple[str, ...] = ()
    """Those at which it may run; empty for any."""
    asked_for_site: bool = False

    def fits(self, site: Site) -> bool:
        """Whether a block may be opened there for it. Batch nodes with GPUs are dear."""
        wasteful = site.gpus and site.settings.provider != "LOCAL" and not self.gpus
        return (
            self.procs <= site.settings.jobs_per_node
            and self.memory <= site.memory
            and self.gpus <= site.gpus
            and self.wclimit <= site.longest_job
            and (site.name in self.sites or not self.sites)
            and (self.asked_for_site or not wasteful)
        )


Room = tuple[int, int, int]
"""The free processors, MB and GPUs of a node."""


class Opening(NamedTuple):
    site: Site
    nodes: int
    seconds: int


@dataclass
class Plan:
    openings: list[Opening] = field(default_factory=list)
    expected: set[Block] = field(default_factory=set)
    """Those that a waiting job is counting on."""
    short: set[Site] = field(default_factory=set)
    """Those that would open another block if they were allowed one more."""


def block_seconds(site: Site, longest_job: int) -> int:
    """Swift's overallocation: ten times a short job, hardly more than a long one."""
    factor = 9 * math.exp(-0.001 * longest_job) + 1
    work = longest_job * math.ceil(factor)
    margins = site.settings.max_time - site.longest_job
    return min(work + margins, site.settings.max_time)


def plan_round(
    sites: Sequence[Site], waiting: Counter[Need], now: float, chance: random.Random
) -> Plan:
    plan = Plan()
    unplaced = Counter({need: waiting[need] for need in sorted(waiting, reverse=True)})
    offers = [_Offer(site, unplaced) for site in sites]
    for queued in (False, True):
        for offer in offers:
            for block in offer.site.blocks.values():
                if block.queued == queued and offer.fill_existing(block, now):
                    plan.expected.add(block)
    plan.short = {offer.site for offer in offers if not offer.unused and offer.longest()}
    candidates = [offer for offer in offers if not offer.site.backing_off(now)]
    while candidates := [offer for offer in candidates if offer.steps and offer.longest()]:
        weights = [max(offer.site.score.weight, 1) for offer in candidates]
        plan.openings.append(chance.choices(candidates, weights)[0].open())
    return plan


class _Offer:
    """What one site can still take in this round, out of the jobs that all sites share."""

    def __init__(self, site: Site, unplaced: Counter[Need]) -> None:
        self.site = site
        self.unused = max(0, site.max_blocks - len(site.blocks) - len(site.leaving))
        self.steps = math.ceil(self.unused * ALLOCATION_STEP)
        if site.score.value < 0:
            self.steps = min(self.steps, 1)
        self._budget = site.limit - site.load
        self._unplaced = unplaced
        self._needs = [need for need in unplaced if need.fits(site)]
        self._in_stalled_blocks: Counter[Need] = Counter()

    def longest(self) -> int:
        """The time limit of the longest job that a new block would get; 0 if there is none."""
        left = (need.wclimit for need in self._needs if self._left(need))
        return next(left, 0) if self._budget > 0 else 0

    def fill_existing(self, block: Block, now: float) -> bool:
        rooms = [self._empty_node()] * (block.shape.nodes - block.arrivals)
        rooms += [
            (it.node.procs - it.used_procs, it.node.memory - it.used_memory, len(it.gpus.free))
            for it in block.workers
            if not it.closed
        ]
        late = now - block.opened > QUEUE_PATIENCE
        stalled = block.queued and (late or self.site.failing)
        return self._fill(rooms, self.site.time_left(block, now), stalled) > 0

    def open(self) -> Opening:
        self.steps -= 1
        longest = self.longest()
        rooms = itertools.repeat(self._empty_node(), self.site.max_nodes)
        nodes = self._fill(rooms, longest, self.site.failing)
        return Opening(self.site, nodes, block_seconds(self.site, longest))

    def _empty_node(self) -> Room:
        return self.site.settings.jobs_per_node, self.site.memory, self.site.gpus

    def _left(self, need: Need) -> int:
        return max(0, self._unplaced[need] - self._in_stalled_blocks[need])

    def _fill(self, rooms: Iterable[Room], seconds: float, stalled: bool) -> int:
        """Pack jobs into nodes with this much room; return how many got any.

        Jobs in a stalled block may still be given a block at another site.
        """
        used = 0
        for procs, memory, gpus in rooms:
            if not self.longest():
                break
            before = self._budget
            for need in self._needs:
                if procs <= 0 or self._budget <= 0:
                    break
                if need.wclimit > seconds:
                    continue
                jobs = min(self._left(need), self._budget, procs // need.procs)
                jobs = min(jobs, memory // need.memory) if need.memory else jobs
                jobs = min(jobs, gpus // need.gpus) if need.gpus else jobs
                gpus -= jobs * need.gpus
                procs, memory = procs - jobs * need.procs, memory - jobs * need.memory
                self._budget -= jobs
                if stalled:
                    self._in_stalled_blocks[need] += jobs
                else:
                    self._unplaced[need] -= jobs
            used += self._budget < before
        return used
