"""A site's score, its blocks and their workers. Times are trio's."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from wikibridge.adapters.local.machine import machine_memory, machine_procs
from wikibridge.adapters.local.workers import Gpus, Worker, visible_gpus
from wikibridge.adapters.pilot.messages import Run, WorkerConnection
from wikibridge.adapters.pilot.providers import Shape
from wikibridge.config import SiteSettings
from wikibridge.model import Node, NodeState
from wikibridge.score import FAILURE, Score
from wikibridge.text import counted

MAX_BLOCKS = 16
USUAL_THROTTLE = 2
HOPELESS_SCORE = -3
_PENALTIES = {"connection refused": -10, "timed out": -20, "did not finish within": -20}


@dataclass(eq=False, kw_only=True)
class PilotWorker(Worker):
    name: str
    site: "Site"
    block: "Block"
    connection: WorkerConnection | None = None
    inherited: bool = False
    """It had jobs when the daemon last stopped, and has not dialled since."""
    lost_at: float = math.inf
    loss: str = ""
    """Why its connection last ended."""
    expected_until: float = math.inf
    strays: set[Run] = field(default_factory=set)
    """What it runs that the queue does not expect of it."""


@dataclass(eq=False)
class Block:
    """One batch job of workers."""

    shape: Shape
    opened: float
    wanted: float
    """When it last had work, or was expected to."""
    key: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    submitted: bool = False
    inherited: bool = False
    """An earlier run of the daemon submitted it."""
    began: float = math.inf
    """When its first worker connected."""
    arrivals: int = 0
    workers: list[PilotWorker] = field(default_factory=list)

    @property
    def queued(self) -> bool:
        return not self.arrivals

    @property
    def out_of_touch(self) -> bool:
        return any(worker.connection is None for worker in self.workers)

    @property
    def load(self) -> int:
        return sum(len(worker.jobs) for worker in self.workers)


class Site:
    def __init__(self, settings: SiteSettings) -> None:
        self.settings = settings
        self.name = settings.name
        self.score = Score(delay_base=settings.delay_base)
        self.score.add(settings.initial_score)
        self.blocks: dict[str, Block] = {}
        self.leaving: set[str] = set()
        """Released blocks that the batch system may still hold."""
        self.load = 0
        self.problem = ""
        self.unfit = "could not start"
        """Why a job last could not start there."""
        self.failing = False
        """No worker has connected since its last failure."""
        self.reserve = min(settings.reserve, settings.max_time // 6)
        self.retired = False
        """Its settings have changed. Its blocks only finish the jobs that they have."""
        self.here = here = settings.provider == "LOCAL" and not settings.prefix
        self.gpus = (len(visible_gpus()) if here else 0) or settings.gpus
        fitting = machine_procs() // settings.jobs_per_node if here else 1
        usual = max(1, fitting) if settings.provider == "LOCAL" else MAX_BLOCKS
        self.max_blocks = settings.max_blocks or usual
        self.max_nodes = 1 if settings.provider in ("LOCAL", "GRAM") else settings.max_nodes
        self.memory = settings.memory or (machine_memory() // self.max_blocks if here else 0)

    @property
    def longest_job(self) -> int:
        """A block needs a margin to get going, besides the reserve at its end."""
        return self.settings.max_time - 2 * max(self.reserve, 1)

    @property
    def capacity(self) -> int:
        return self.max_blocks * self.max_nodes * self.settings.jobs_per_node

    @property
    def limit(self) -> int:
        """Jobs at once: it takes another while its load is below throttle * weight + 1.

        A site that is in good standing, and has no throttle of its own, may be filled.
        """
        throttle = self.settings.job_throttle
        if throttle is None and self.score.value >= 0:
            return self.capacity
        throttle = USUAL_THROTTLE if throttle is None else throttle
        return math.ceil(min(throttle * self.score.weight, 1e9) - 1e-9) + 1

    def restraint(self, now: float) -> str:
        """Say how its score holds jobs back, if it does, and which setting changes that."""
        if self.retired:
            return f"site {self.name} has new settings, so its earlier blocks take no more jobs"
        if not self.backing_off(now) and not self.limit <= self.load < self.capacity:
            return ""
        standing = f"site {self.name} has a score of {self.score.value:.1f}"
        standing += f" after failures ({self.problem})" if self.problem else ""
        if self.load < self.limit:
            return f"{standing}, so it is in back-off (SITECFG DELAYBASE, INITIALSCORE)"
        allowed = counted(self.limit, "job")
        return f"{standing}, which allows {allowed} at once (SITECFG JOBTHROTTLE, INITIALSCORE)"

    @property
    def hopeless(self) -> bool:
        """It has failed again and again, and has no worker."""
        down = self.failing and self.score.value <= HOPELESS_SCORE
        return down and not any(block.workers for block in self.blocks.values())

    def backing_off(self, now: float) -> bool:
        return now < self.score.backoff_until

    def spare(self, now: float) -> int:
        """How many more jobs it may be given now. Below a score of 0 it backs off after each."""
        if self.backing_off(now) or self.retired:
            return 0
        room = max(0, self.limit - self.load)
        return min(room, 1) if self.score.value < 0 else room

    def time_left(self, block: Block, now: float) -> float:
        return block.shape.seconds - self.reserve - max(0, now - block.began)

    def throttled_nodes(self, now: float, offered: set[Gpus]) -> Iterator[Node]:
        """Show its limit on jobs to the scheduler, as limits on its nodes.

        The jobs that it may still take go first to the workers that last longest.
        """
        spare, note = self.spare(now), self.restraint(now)
        for block in sorted(self.blocks.values(), key=lambda block: -self.time_left(block, now)):
            for worker in block.workers:
                free = 0 if worker.closed else worker.node.procs - worker.used_procs
                share = min(spare, free)
                spare -= share
                # Free devices that workers share are offered on one node at a time.
                if offers_gpus := bool(share) and worker.gpus not in offered:
                    offered.add(worker.gpus)
                node = worker.describe(with_free_gpus=offers_gpus or not self.here)
                node = replace(node, note=note) if note and not node.note else node
                if share == free:
                    yield node
                elif allowed := len(worker.jobs) + share:
                    yield replace(node, max_tasks=allowed)
                else:
                    yield replace(node, state=NodeState.DRAINED)

    def fail(self, problem: str, *, unreachable: bool = False) -> None:
        """Count a failure. Those that show that the site cannot be reached count for more."""
        self.problem, self.failing = problem, True
        found = [cost for words, cost in _PENALTIES.items() if words in problem.lower()]
        self.score.add(FAILURE + (found[0] if found and unreachable else 0))

    def describe(self, now: float) -> dict[str, object]:
        blocks = self.blocks.values()
        return {
            "name": self.name,
            "provider": self.settings.provider.lower(),
            "score": round(self.score.value, 2),
            "weight": round(self.score.weight, 3),
            "jobs": self.load,
            "job_limit": self.limit,
            "backoff_s": round(self.score.delay, 1),
            "backoff_left_s": round(max(0, self.score.backoff_until - now), 1),
            "queued_blocks": sum(block.queued for block in blocks),
            "running_blocks": sum(not block.queued for block in blocks),
            "workers": sum(len(block.workers) for block in blocks),
            "last_problem": self.problem,
        }
