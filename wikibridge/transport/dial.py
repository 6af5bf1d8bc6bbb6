"""Reaches a daemon over SERVERPORT. `control.network` has the other end, and the exchange."""

import hashlib
import queue
import random
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from wikibridge.config.parameters.server import ServerSettings
from wikibridge.control import munge
from wikibridge.control.messages import COMMAND, END, ERROR, credential_terms
from wikibridge.errors import WikibridgeError
from wikibridge.net.addresses import is_loopback
from wikibridge.net.tls import client_context, read_certificates

HEAD_START = 0.15
"""Seconds for which a host is waited for alone, before the next is dialled as well."""
RETRY_INTERVAL = 1

Address = tuple[str, int]

_HELLO = re.compile(rb"00000054\nCMD=HELLO ARG=1 NONCE=([0-9a-f]{32})")
_HELLO_SIZE = 63
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class SilentError(WikibridgeError):
    """Nothing that could be a daemon answers at an address."""


class _HungUpError(SilentError):
    """A daemon does that to make room, when more are dialling than it can greet at once."""


class Attempt(NamedTuple):
    address: Address
    outcome: socket.socket | WikibridgeError
    """A connection on which the daemon awaits the request, or why there is none."""


class Dialler:
    """Dials the hosts for one request. A host that is frozen or cut off delays no other.

    No request is sent here, so it does no harm that two daemons may be reached.
    """

    def __init__(self, settings: ServerSettings, request: bytes) -> None:
        self._settings, self._digest = settings, hashlib.sha256(request).digest()
        self._deadline = time.monotonic() + settings.client_timeout
        self._results: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
        self._awaited: list[Address] = []
        self._trusted: list[bytes] = []
        self._tls: ssl.SSLContext | None = None
        if settings.tls_certificate:
            certificates = read_certificates(settings.tls_certificate)
            self._tls = client_context("".join(certificates))
            self._tls.check_hostname = False
            self._trusted = [ssl.PEM_cert_to_DER_cert(each) for each in certificates]

    def attempts(self, addresses: Sequence[Address]) -> Iterator[Attempt]:
        """Yield each as it ends. All have ended within CLIENTTIMEOUT."""
        ahead = list(addresses)
        while (ahead or self._awaited) and (left := self._deadline - time.monotonic()) > 0:
            if ahead:
                self.dial(ahead.pop(0))
            try:
                attempt = self._results.get(timeout=HEAD_START if ahead else left)
            except queue.Empty:
                continue
            self._awaited.remove(attempt.address)
            yield attempt
        for address in self._awaited:
            yield Attempt(address, self._too_slow())

    def dial(self, address: Address, delay: float = 0) -> None:
        """Add an attempt, if there is time for it."""
        if self._has_time(delay):
            self._awaited.append(address)
            threading.Thread(target=self._attempt, args=(address, delay), daemon=True).start()

    def _attempt(self, address: Address, delay: float) -> None:
        spread: float = RETRY_INTERVAL
        while True:
            time.sleep(delay)
            outcome = self._try(address)
            # A crowd that came back at the same pace would keep pushing itself out.
            spread = min(2 * spread, self._settings.client_timeout / 8)
            delay = random.uniform(0, spread)
            # Without TLS, the likely cause is that the daemon has waited in vain for it.
            crowded = isinstance(outcome, _HungUpError) and self._tls
            if not (crowded and self._has_time(delay)):
                break
        self._results.put(Attempt(address, outcome))

    def _has_time(self, delay: float) -> bool:
        return time.monotonic() + 2 * delay < self._deadline

    def _try(self, address: Address) -> socket.socket | WikibridgeError:
        try:
            return self._open(address)
        except WikibridgeError as error:
            return error
        except TimeoutError:
            return self._too_slow()
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ConnectionResetError, BrokenPipeError):
            return self._hung_up()
        except ssl.SSLCertVerificationError as error:
            return self._distrust(error.verify_message)
        except ssl.SSLError as error:
            return WikibridgeError(f"TLS failed ({error.reason}); has it the same maui.cfg?")
        except (OSError, ValueError) as error:
            return SilentError(getattr(error, "strerror", None) or str(error))

    def _open(self, address: Address) -> socket.socket:
        connection = socket.create_connection(address, self._settings.client_timeout)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A patient command must still notice a host that has vanished.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
            certificate = b""
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_hostname=address[0])
                certificate = self._recognise(connection, address[0])
            elif not is_loopback(connection.getpeername()[0]):
                raise WikibridgeError(
                    "another host is reached only over TLS: this host's maui.cfg needs the"
                    " daemon's certificate as TLSCERTFILE"
                )
            self._introduce(connection, certificate)
        except BaseException:
            connection.close()
            raise
        return connection

    def _recognise(self, connection: ssl.SSLSocket, host: str) -> bytes:
        """The file's own certificates pass under any name; one that they signed must be named."""
        certificate = connection.getpeercert(binary_form=True) or b""
        names = (connection.getpeercert() or {}).get("subjectAltName", ())
        if certificate in self._trusted or host.lower() in (str(n[1]).lower() for n in names):
            return certificate
        raise self._distrust(f"it does not name {host}")

    def _introduce(self, connection: socket.socket, certificate: bytes) -> None:
        # The daemon says nothing unasked, so the buffer swallows nothing.
        with connection.makefile("rb") as replies:
            if not (hello := _HELLO.fullmatch(greeting := replies.read(_HELLO_SIZE))):
                raise SilentError("it is not wikibridge") if greeting else self._hung_up()
            terms = credential_terms(hello[1].decode(), certificate) + self._digest
            try:
                body = COMMAND + munge.encode(terms, self._settings.munge_socket)
            except munge.MungeError as error:
                raise munge.MungeError(f"this host cannot vouch for you: {error}") from None
            # `protocol.frames` would double the time in which a command starts.
            connection.sendall(b"%08d\n%b" % (len(body), body))
            reply = replies.readline(4096)
        if reply.startswith(ERROR):
            raise WikibridgeError(f"the scheduler refuses: {msgspec.json.decode(reply[1:])}")
        if not reply:
            raise self._hung_up()
        if not reply.startswith(END):
            raise WikibridgeError("it takes no commands over the network (CLIENTAUTH is not set)")

    def _hung_up(self) -> SilentError:
        hint = "" if self._tls else "; if it has a TLSCERTFILE, this host's maui.cfg needs it too"
        return _HungUpError(f"it hung up{hint}")

    def _too_slow(self) -> SilentError:
        return SilentError(f"no answer within {self._settings.client_timeout} s (CLIENTTIMEOUT)")

    def _distrust(self, cause: str) -> WikibridgeError:
        file = self._settings.tls_certificate
        return WikibridgeError(f"its certificate is not vouched for by {file}: {cause}")
