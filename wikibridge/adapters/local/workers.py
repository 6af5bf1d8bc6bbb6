"""A node of a pool: what it has, what runs on it, and the way to send it orders."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from wikibridge.adapters.local.orders import Order
from wikibridge.adapters.local.requests import Submit
from wikibridge.adapters.local.store import QueuedJob
from wikibridge.model import Node, NodeState, Outcome, Status


def visible_gpus() -> tuple[str, ...]:
    """Return the devices that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))
    devices: dict[str, None] = {}
    for name in map(str.strip, named.split(",")):
        # CUDA stops at the first invalid name, such as -1 or NoDevFiles.
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
            break
        devices[name] = None
    return tuple(devices)


@dataclass(eq=False)
class Gpus:
    """The devices of a node. The workers that run on the daemon's own machine share them."""

    devices: tuple[str, ...] = ()
    taken: set[str] = field(default_factory=set)

    @property
    def free(self) -> list[str]:
        return [device for device in self.devices if device not in self.taken]


@dataclass(eq=False)
class Worker:
    node: Node
    send: Callable[[Order], None]
    gpus: Gpus = field(default_factory=Gpus)
    jobs: dict[str, QueuedJob] = field(default_factory=dict)
    """Running or suspended."""
    used_procs: int = 0
    used_memory: int = 0
    closed: str = ""
    """Why it can take no job for now."""

    def describe(self, *, with_free_gpus: bool = True) -> Node:
        node = self.node
        if self.gpus.devices:
            held = sum(len(entry.gpus) for entry in self.jobs.values())
            node = replace(node, gres=(("gpu", held + with_free_gpus * len(self.gpus.free)),))
        if self.closed:
            state = NodeState.DRAINING if self.jobs else NodeState.DRAINED
            return replace(node, state=state, note=self.closed)
        if not self.jobs:
            return node
        full = self.used_procs >= node.procs
        return replace(node, state=NodeState.BUSY if full else NodeState.RUNNING)

    def refusal(self, submit: Submit, *, resuming: bool = False) -> Outcome | None:
        """Say why the job cannot run here now. A suspended job has kept its GPUs."""
        if self.used_procs + submit.procs > self.node.procs:
            cause = "has too few free processors"
        elif self.used_memory + submit.memory > self.node.memory:
            cause = "has too little free memory"
        elif not resuming and submit.gpus and submit.gpus > len(self.gpus.free):
            cause = "has too few free GPUs"
        elif not resuming and self.closed:
            cause = f"takes no job: {self.closed}"
        else:
            return None
        return Outcome(Status.REFUSED, f"{self.node.name} {cause}", passing=True)
