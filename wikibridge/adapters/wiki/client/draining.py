"""Classic connections whose reply is no longer awaited.

Slurm's sched/wiki spins for good if a client hangs up before the reply is written. So such a
connection is only half closed, and read to its end.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator

import trio

MAX_DRAINING = 64
SWEEP_INTERVAL = 0.2
_READS_IN_A_SWEEP = 64


class DrainingConnections:
    def __init__(self) -> None:
        self._connections: list[socket.socket] = []
        self._guarded = 0
        self._arrived = trio.Event()

    @contextlib.contextmanager
    def guard(self, connection: socket.socket) -> Iterator[None]:
        """Close a connection after a block, unless the block is cancelled."""
        dispose: Callable[[socket.socket], None] = socket.socket.close
        self._guarded += 1
        try:
            yield
        except trio.Cancelled:
            dispose = self._adopt
            raise
        finally:
            self._guarded -= 1
            dispose(connection)

    def _adopt(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        self._connections.append(connection)
        self._arrived.set()
        if len(self._connections) > MAX_DRAINING:
            self._connections.pop(0).close()

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived = trio.Event()
            await self._drain()

    async def finish(self, grace: float) -> None:
        """Give the replies this long to arrive, even though cancelled, and then hang up."""
        with trio.move_on_after(grace, shield=True):
            while self._guarded:
                await trio.sleep(0.01)
            await self._drain()
        while self._connections:
            self._connections.pop().close()

    async def _drain(self) -> None:
        while True:
            self._connections = [each for each in self._connections if _read_on(each)]
            if not self._connections:
                return
            await trio.sleep(SWEEP_INTERVAL)


def _read_on(connection: socket.socket) -> bool:
    """Discard what has arrived. Return False, having closed it, if the peer has finished."""
    try:
        if all(connection.recv(1 << 18) for _ in range(_READS_IN_A_SWEEP)):
            return True
    except BlockingIOError:
        return True
    except OSError:
        pass
    connection.close()
    return False
