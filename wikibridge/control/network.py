"""Admits commands that come over SERVERPORT, by their MUNGE credentials.

    daemon    frame  CMD=HELLO ARG=1 NONCE=<32 hex digits>      as to a manager
    command   frame  CMD=COMMAND ARG=<credential>
    daemon    line   END, to go ahead; or ERROR, and it closes

The conversation of `messages` follows. Until the go-ahead nothing can have been done, so the
command is free to try another host.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import trio

from wikibridge.control import munge
from wikibridge.control.messages import END, credential_terms
from wikibridge.control.server import CAPS_REFUSAL, Call, Route, converse, error_line, user_caps
from wikibridge.errors import WikibridgeError

MUNGE_TIMEOUT = 5
MUNGE_THREADS = 8
"""A munged that hangs holds only these, and none that the rest of the daemon needs."""


class NetworkCommands:
    def __init__(
        self, table: Mapping[str, Route[Any]], certificate: bytes, munge_socket: str = ""
    ) -> None:
        """`certificate` is the port's own, in DER; empty without TLS."""
        self._table, self._certificate, self._munge_socket = table, certificate, munge_socket
        self._threads = trio.CapacityLimiter(MUNGE_THREADS)
        self._open: Counter[int] = Counter()

    async def attend(
        self,
        stream: trio.abc.Stream,
        nonce: str,
        credential: bytes,
        host: str,
        trust: Callable[[], None],
    ) -> None:
        """Answer one command, calling `trust` once its user is known.

        Raises a WikibridgeError, for the log, if it was not admitted. The client has been told.
        """
        try:
            uid, digest = await self._identify(nonce, credential)
            self._open[uid] += 1
        except WikibridgeError as error:
            await _send(stream, error_line(str(error)))
            raise
        try:
            if not user_caps().admits(uid, self._open):
                await _send(stream, error_line(CAPS_REFUSAL))
                return
            trust()
            await _send(stream, END)
            await converse(Call(stream, uid, host, digest), self._table)
        finally:
            self._open -= Counter([uid])

    async def _identify(self, nonce: str, credential: bytes) -> tuple[int, bytes]:
        """Return the user's id, and the digest of the only request that may follow."""
        with trio.move_on_after(MUNGE_TIMEOUT):
            uid, payload = await trio.to_thread.run_sync(
                munge.decode,
                credential,
                self._munge_socket,
                abandon_on_cancel=True,
                limiter=self._threads,
            )
            terms = credential_terms(nonce, self._certificate)
            if not payload.startswith(terms):
                raise WikibridgeError("the credential was made for another connection")
            return uid, payload.removeprefix(terms)
        raise WikibridgeError(f"munged does not answer within {MUNGE_TIMEOUT} s")


async def _send(stream: trio.abc.Stream, line: bytes) -> None:
    with contextlib.suppress(trio.BrokenResourceError):
        await stream.send_all(line + b"\n")
