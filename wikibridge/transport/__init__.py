"""Asks a running daemon, or a manager that takes jobs.

The control socket comes first. Where no daemon leads behind it, the request goes to SERVERPORT on
each SERVERHOST. It is sent a second time only after a standby has said that it did nothing.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from wikibridge.control.messages import (
    END,
    ERROR,
    MAX_REQUEST,
    STANDBY,
    Query,
    StandbyError,
    daemon_socket,
    short_address,
    submit_socket,
)
from wikibridge.errors import WikibridgeError
from wikibridge.net.addresses import split_address
from wikibridge.net.interfaces import is_this_host

if TYPE_CHECKING:
    from wikibridge.config.parameters.server import ServerSettings

T = TypeVar("T")

PROBE_TIMEOUT = 2
_START_ONE = "start one with `wikibridge serve`, or name its maui.cfg with --config"
_TRY_LATER = "Jobs are not lost. Try again later, or tell the cluster's administrators"
_IN_DOUBT = "if the command changes something, check whether it did before you repeat it"


class NotRunningError(WikibridgeError):
    """No daemon could be reached, so nothing was done."""


class HungUpError(WikibridgeError):
    """The server went away, so the request may or may not have been carried out."""


class Network(NamedTuple):
    addresses: list[tuple[str, int]]
    """The one that last led is moved to the front."""
    settings: "ServerSettings"
    only: bool = False
    """The control socket is not to be tried."""


class Server(NamedTuple):
    path: Path
    timeout: float = 30
    """Seconds for which it may stay silent: CLIENTTIMEOUT."""
    network: Network | None = None
    advice: Callable[[], str] = lambda: _START_ONE
    """Says what this user can do if nothing listens on the socket."""


def find_daemon(config: Path | None, hosts: Sequence[str] = (), port: int | None = None) -> Server:
    """Go by this maui.cfg, or the usual one. `hosts` and `port` take the place of its own."""
    from wikibridge.config import locate

    location = locate(config)
    settings, path = location.server, daemon_socket(location.state_dir)
    addresses = [
        split_address(host, port or settings.port)
        for host in hosts or settings.hosts or ["localhost"]
    ]
    if port and not hosts:
        addresses = [(host, port) for host, _ in addresses]
    network = None
    if hosts or port:
        # Scripts name the daemon's own host, also where it takes no commands on its port.
        here = settings.client_auth == "NONE" and all(
            each == settings.port and is_this_host(host) for host, each in addresses
        )
        network = Network(addresses, settings, only=not here)
    elif settings.client_auth == "MUNGE" and not _watches_here(settings):
        network = Network(addresses, settings)
    return Server(path, location.timeout, network, lambda: _advice(location.config, settings))


def _watches_here(settings: "ServerSettings") -> bool:
    """A watcher's config is a copy, so on SERVERPORT the live daemon may answer in its place."""
    hosts = [host for host, _ in settings.addresses] or ["localhost"]
    return settings.mode == "TEST" and any(map(is_this_host, hosts))


def find_submit_socket(daemon: Server, manager: str | None = None) -> Server:
    """Find the named manager, or the only one that takes jobs."""
    if daemon.network and daemon.network.only:
        raise WikibridgeError("this command works only on the daemon's own host")
    sockets = sorted(daemon.path.parent.glob(submit_socket(Path(), "*").name))
    live = {path.stem.partition("-")[2]: path for path in sockets if listens(path)}
    if not live:
        if daemon.network:
            daemon = daemon._replace(advice=lambda: "this command works only on the daemon's host")
        _connect(daemon).close()
        raise NotRunningError("no manager of TYPE=LOCAL or TYPE=PILOT is running to take the job")
    if manager and manager not in live:
        raise WikibridgeError(f"{manager} takes no jobs here; these do: {', '.join(live)}")
    if not manager and len(live) > 1:
        raise WikibridgeError(f"several managers take jobs ({', '.join(live)}): name one")
    return Server(live[manager or next(iter(live))], daemon.timeout)


def ask(server: Server, request: Query, answer: type[T], *, patient: bool = False) -> T:
    """Return the last part of the answer. A patient client waits for it without limit."""
    parts = list(stream(server, request, answer, patient=patient))
    if not parts:
        raise WikibridgeError("the server gave no answer")
    return parts[-1]


def tell(server: Server, request: Query) -> None:
    """Return once the request has been carried out."""
    for _ in stream(server, request, object):
        pass


def stream(server: Server, request: Query, part: type[T], *, patient: bool = False) -> Iterator[T]:
    """Yield the parts of the answer. Use them quickly: a server waits a minute for a reader."""
    line = _encode(request)
    decode = msgspec.json.Decoder(part).decode
    try:
        for reply in _replies(server, line, None if patient else server.timeout):
            yield decode(reply)
    except msgspec.DecodeError as error:
        raise WikibridgeError(f"the daemon may be of another version: {error}") from None


def listens(path: Path) -> bool:
    try:
        _connect(Server(path, 1)).close()
    except NotRunningError:
        return False
    return True


def _replies(server: Server, line: bytes, timeout: float | None) -> Iterator[bytes]:
    network = server.network
    if network is None:
        yield from _converse(_connect(server, patient=timeout is None), line, timeout)
        return
    standby = None
    if not network.only and _worth_asking(server.path, len(network.addresses) > 1):
        try:
            yield from _converse(_connect(server, patient=timeout is None), line, timeout)
            return
        except NotRunningError:
            pass
        except StandbyError as error:
            standby = error
    yield from _replies_of_leader(network, line, timeout, standby)


def _replies_of_leader(
    network: Network, line: bytes, timeout: float | None, standby: StandbyError | None
) -> Iterator[bytes]:
    """While one of several hosts is a standby, a leader is about to appear, and is waited for."""
    from wikibridge.transport.dial import RETRY_INTERVAL, Dialler, SilentError

    dialler = Dialler(network.settings, line)
    failures: dict[tuple[str, int], WikibridgeError] = {}
    to_retry: list[tuple[str, int]] = []
    refused, here = False, f"this host: {standby}; " if standby else ""
    for address, outcome in dialler.attempts(network.addresses):
        if isinstance(outcome, socket.socket):
            try:
                yield from _converse(outcome, line, timeout)
            except StandbyError as error:
                standby = outcome = error
            else:
                network.addresses.remove(address)
                network.addresses.insert(0, address)
                return
        failures[address] = outcome
        refused |= not isinstance(outcome, StandbyError | SilentError)
        to_retry.append(address)
        while to_retry and standby and not refused and len(network.addresses) > 1:
            dialler.dial(to_retry.pop(), RETRY_INTERVAL)
    causes = "; ".join(f"{host} port {port}: {why}" for (host, port), why in failures.items())
    if refused:
        raise WikibridgeError(here + causes)
    raise NotRunningError(f"the scheduler does not answer ({here}{causes}). {_TRY_LATER}")


def _converse(connection: socket.socket, line: bytes, timeout: float | None) -> Iterator[bytes]:
    connection.settimeout(timeout)
    with connection, connection.makefile("rb", 1 << 16) as replies:
        try:
            # A server that refuses the connection has still written why.
            with contextlib.suppress(ConnectionError):
                connection.sendall(line)
            first = True
            while (reply := replies.readline()).endswith(b"\n"):
                if reply.startswith(END):
                    return
                if reply.startswith((ERROR, STANDBY)):
                    kind = StandbyError if first and reply.startswith(STANDBY) else WikibridgeError
                    raise kind(msgspec.json.decode(reply[1:], type=str))
                first = False
                yield reply[1:]
        except OSError as error:
            if isinstance(error, TimeoutError) and timeout:
                message = f"no answer came within {timeout} s (CLIENTTIMEOUT); {_IN_DOUBT}"
                raise WikibridgeError(message) from None
    raise HungUpError(f"the connection closed before the answer was complete; {_IN_DOUBT}")


def _worth_asking(path: Path, has_standby: bool) -> bool:
    """A frozen daemon would take the request and sit on it, while another leads."""
    if not has_standby:
        return os.access(path, os.W_OK)
    try:
        with _connect(Server(path, PROBE_TIMEOUT)) as probe:
            probe.sendall(b"\n")  # Any daemon that runs refuses it at once.
            return bool(probe.recv(1))
    except (OSError, WikibridgeError):
        return False


def _advice(config: Path, settings: "ServerSettings") -> str:
    if not os.path.exists(config):
        return (
            "no maui.cfg was found. On a cluster, name its folder in MAUIHOMEDIR, or the file with"
            " --config. To schedule this machine instead, start one with `wikibridge serve`"
        )
    if settings.hosts and not any(is_this_host(host) for host, _ in settings.addresses):
        return (
            f"the scheduler runs on {' or '.join(settings.hosts)}, and takes commands from other"
            " hosts only if its administrators set CLIENTAUTH MUNGE"
        )
    if os.geteuid() in (0, config.stat().st_uid):
        return _START_ONE
    return f"the scheduler is not running. {_TRY_LATER}"


def _encode(request: Query) -> bytes:
    try:
        line = msgspec.json.encode(request) + b"\n"
    except UnicodeError:
        raise WikibridgeError("an argument is not valid UTF-8") from None
    if len(line) > MAX_REQUEST:
        raise WikibridgeError(f"the request is larger than {MAX_REQUEST} bytes")
    return line


def _connect(server: Server, *, patient: bool = False) -> socket.socket:
    path, connection = server.path, socket.socket(socket.AF_UNIX)
    connection.settimeout(None if patient else server.timeout)
    try:
        with short_address(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise NotRunningError(f"no daemon is listening at {path}: {server.advice()}") from None
        raise WikibridgeError(f"cannot connect to {path}: {error.strerror or error}") from None
    return connection
