"""One run of the fuzzer: inputs until a harm or the end of its bounds, and then shrinking."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from random import Random

import trio
from msgspec import Struct

from wikibridge.conformance.cluster import ALL_NODES
from wikibridge.conformance.fuzzing.inputs import Input, broken_frames, mixtures, one_fault_each
from wikibridge.conformance.fuzzing.oracle import DYING, Harm, Oracle, SlurmError
from wikibridge.conformance.fuzzing.process import ManagerProcess
from wikibridge.conformance.fuzzing.shrink import shrink
from wikibridge.conformance.fuzzing.target import REDIAL_SECONDS, NoReplyError, Target
from wikibridge.errors import WikibridgeError
from wikibridge.protocol.escapes import escape_word

REMEMBERED = 1000
"""The inputs before a harm that are tried again, if the last alone does not do it."""
_RETURN_SECONDS = 3
"""How long a manager that somebody else restarts may take to come back."""
_HASTY_TIMEOUT = 0.5
_FRAMES_SHARE = 0.25
_NODES_USED = 4


class Bounds(Struct, frozen=True, kw_only=True):
    seed: int = 0
    count: int = 1_000_000
    seconds: float = 60
    shrink_seconds: float = 30
    timeout: float = 9
    """For each reply."""
    wait: float = 30
    """For the manager to be there at first."""
    jobs: tuple[str, ...] = ()
    """Those that commands may name."""


class Finding(Struct):
    harm: Harm
    inputs: list[Input]
    reproduced: bool = False
    """Whether these inputs have done the harm a second time. If not, they are only the last."""


class Campaign:
    def __init__(self, target: Target, bounds: Bounds, process: ManagerProcess | None) -> None:
        self.sent = 0
        self.remark = ""
        """What could not be tried."""
        self._target, self._bounds, self._process = target, bounds, process
        self._oracle = Oracle(target, bounds.jobs)
        self._recent: deque[Input] = deque(maxlen=REMEMBERED)

    async def run(self) -> Finding | None:
        """Raises WikibridgeError if the manager cannot be polled to begin with."""
        bounds, target = self._bounds, self._target
        if self._process and not target.inbound and await self._is_port_taken():
            raise WikibridgeError("the port is in use: stop what has it, or give --run another")
        await self._start(bounds.wait if self._process or target.inbound else 0)
        poll, began, random = self._oracle.poll, trio.current_time(), Random(bounds.seed)
        if unknown := [job for job in bounds.jobs if job not in poll.job_listing]:
            raise WikibridgeError(f"job {unknown[0]} is not listed")
        jobs, nodes = _words(bounds.jobs), _words([*poll.nodes][:_NODES_USED] or "n")
        single = deque(one_fault_each(random, jobs, nodes[0]))
        requests = itertools.chain(_drain(single), mixtures(random, jobs, nodes))
        frames = broken_frames(signed=target.signed, inbound=target.inbound)
        random.shuffle(frames)
        # Broken frames come last, since an inbound manager must dial again after each.
        share = min(len(frames), int(bounds.count * _FRAMES_SHARE))
        seconds = bounds.seconds * (1 - _FRAMES_SHARE / (1 if target.inbound else 5))
        harm = await self._send(requests, bounds.count - share, began + seconds)
        if not harm and await self._dials_again():
            end = began + bounds.seconds
            harm = await self._send(itertools.chain(frames, requests), bounds.count, end)
        if harm is None:
            if single and not self.remark:
                self.remark = f"{len(single):,} requests with one fault were not reached"
            return None
        await trio.sleep(DYING)
        if self._process and self._process.status is not None:
            harm = Harm("crash", f"it exited with status {self._process.status}")
        return await self._shrink(Finding(harm, [self._recent[-1]]))

    async def _is_port_taken(self) -> bool:
        """If so, the inputs would go to a manager other than the one that we run."""
        try:
            await self._target.send(Input(ALL_NODES), self._bounds.timeout)
        except NoReplyError as error:
            return error.how != "gone"
        return True

    async def _send(self, inputs: Iterable[Input], count: int, deadline: float) -> Harm | None:
        for given in filter(self._oracle.is_safe, inputs):
            if self.sent >= count or trio.current_time() >= deadline:
                break
            self.sent += 1
            self._recent.append(given)
            if harm := await self._try(given, self._bounds.timeout):
                return harm
        return None

    async def _try(self, given: Input, timeout: float) -> Harm | None:
        """A process that exits ends the wait for it to dial again."""
        harm: Harm | None = Harm("crash", "it exited")

        async def watch(process: ManagerProcess) -> None:
            while process.status is None:
                await trio.sleep(0.02)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            if self._process:
                nursery.start_soon(watch, self._process)
            harm = await self._oracle.try_input(given, timeout)
            nursery.cancel_scope.cancel()
        return harm

    async def _dials_again(self) -> bool:
        """A manager that ends with its connection has not crashed."""
        self._target.hang_up()
        if await self._oracle.check(self._bounds.timeout):
            self.remark = "it did not come back after a hang-up, so it got no broken frames"
        return not self.remark

    async def _start(self, wait: float) -> None:
        """Have a manager that answers, afresh if we run it. Raises WikibridgeError."""
        self._target.hang_up()
        if self._process:
            self._process.restart()
        deadline = trio.current_time() + wait
        while True:
            try:
                await self._target.ready(wait)
                return await self._oracle.begin(self._bounds.timeout)
            except SlurmError:
                raise
            except WikibridgeError as error:
                status = self._process and self._process.status
                if trio.current_time() >= deadline or status is not None:
                    cause = error if status is None else f"it exited with status {status}"
                    raise WikibridgeError(f"the manager cannot be polled: {cause}") from None
            await trio.sleep(0.02)

    async def _recover(self) -> None:
        """Have the manager as it was before the harm. Raises WikibridgeError if it stays harmed."""
        if self._process:
            return await self._start(self._bounds.wait)
        patience = REDIAL_SECONDS if self._target.inbound else _RETURN_SECONDS
        with trio.move_on_after(patience):
            while await self._oracle.check(self._bounds.timeout):
                await trio.sleep(0.05)
            return None
        raise WikibridgeError("the manager has not recovered")

    async def _shrink(self, found: Finding) -> Finding:
        """Return the least that does the same harm, or `found` if it cannot be done again."""
        timeout, kind, best, clean = self._bounds.timeout, found.harm.kind, found, False
        # Waiting out the whole timeout for each smaller hang would leave time for few.
        patience = min(timeout, _HASTY_TIMEOUT) if kind == "hang" else timeout

        async def harms(inputs: list[Input]) -> bool:
            nonlocal best, clean
            if not all(map(self._oracle.is_safe, inputs)):
                return False
            if not clean:
                await self._recover()
            clean = False
            for at, given in enumerate(inputs):
                if harm := await self._try(given, patience):
                    if harm.kind == kind:
                        best = Finding(found.harm, inputs[: at + 1], reproduced=True)
                    return harm.kind == kind
            # If the harm takes several inputs, what one try leaves behind could help the next.
            clean = best.reproduced and len(best.inputs) == 1
            return False

        with trio.move_on_after(self._bounds.shrink_seconds), contextlib.suppress(WikibridgeError):
            if await harms(found.inputs) or await harms([*self._recent]):
                await shrink([*best.inputs], harms)
        if patience < timeout and best.inputs != found.inputs:
            patience = timeout
            with contextlib.suppress(WikibridgeError):
                return best if await harms(best.inputs) else found
        return best


def _drain(inputs: deque[Input]) -> Iterator[Input]:
    while inputs:
        yield inputs.popleft()


def _words(names: Iterable[str]) -> list[bytes]:
    return [escape_word(name).encode() for name in names]
