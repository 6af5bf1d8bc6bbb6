"""`wikibridge agent`: serve a resource manager to a scheduler, over either Wiki connection."""

import argparse
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import structlog
import trio

from wikibridge.adapters.base import Adapter
from wikibridge.adapters.registry import Context, find_factory, open_adapter
from wikibridge.adapters.wiki.agent.connections import serve_classic, serve_inbound
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.cli.endpoints import (
    KEY_VARIABLE,
    LOOPBACK,
    add_key,
    address,
    given_key,
    local_address,
)
from wikibridge.config import ManagerSettings, Settings, load_settings, parse_settings
from wikibridge.config.parameters.server import ServerSettings
from wikibridge.daemon.guard import only_message
from wikibridge.errors import WikibridgeError
from wikibridge.logs import Log
from wikibridge.net.addresses import is_loopback
from wikibridge.net.tls import client_context

Serve = Callable[[Adapter], Awaitable[None]]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("type", type=str.upper, metavar="TYPE", help="LOCAL, PBS, SLURM, PILOT or a plugin's type")
    add("attributes", nargs="*", default=[], metavar="NAME=VALUE", help="as on an RMCFG line")
    add("--config", type=Path, metavar="FILE", help="a maui.cfg: the scheduler's, or the agent's")
    add("--name", help="the name in the scheduler's RMCFG[name]")
    way = parser.add_mutually_exclusive_group().add_argument
    way(
        "--connect", metavar="HOST[:PORT],...", help="dial a daemon's SERVERPORT, and its standby's"
    )
    way(
        "--listen",
        metavar="[HOST:]PORT",
        help="wait for a scheduler to dial; on loopback by default",
    )
    add("--allow-insecure", action="store_true", help="with --listen, obey other machines too")
    add_key(parser, unsigned=False)
    add("--tls", action="store_true", help="use TLS on loopback too")
    add("--ca-file", metavar="FILE", help="use TLS, trusting these certificates (PEM)")


def run(args: argparse.Namespace) -> int:
    find_factory(args.type)  # A misspelt type is named before its missing key is.
    settings = load_settings(args.config)
    entry = _find_entry(args, settings)
    manager = _manager(args, entry)
    serve = _connection(args, settings.server, entry, manager.name, _key(args, entry, manager.name))
    Log(settings.log.level).install()
    with structlog.contextvars.bound_contextvars(manager=manager.name):
        try:
            trio.run(_run, serve, manager, settings)
        except ExceptionGroup as errors:
            raise only_message(errors) or errors from None
        structlog.get_logger().info("stopped")
    return 0


async def _run(serve: Serve, manager: ManagerSettings, settings: Settings) -> None:
    state = Path(settings.server.state_dir)
    try:
        state.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WikibridgeError(f"cannot keep state in {state}: {error.strerror}") from None
    listener = Listener.from_settings(settings)
    adapter = open_adapter(manager, Context(settings, state, listener))
    if adapter.capabilities.starts_jobs:
        raise WikibridgeError(
            "MODE=PRIORITY does not work through an agent: run `serve` on the manager's host"
        )
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listener.run)
            nursery.start_soon(serve, adapter)
            await anext(signals)
            nursery.cancel_scope.cancel()


def _find_entry(args: argparse.Namespace, settings: Settings) -> ManagerSettings | None:
    """The RMCFG of this type in an agent's own config, or of TYPE=WIKI in a scheduler's."""
    for kind in (args.type, "WIKI"):
        found = [
            manager
            for manager in settings.managers
            if manager.type == kind and args.name in (None, manager.name)
        ]
        if len(found) > 1:
            names = ", ".join(manager.name for manager in found)
            raise WikibridgeError(f"{settings.path} has {names}: choose one with --name")
        if found:
            return found[0]
    return None


def _manager(args: argparse.Namespace, entry: ManagerSettings | None) -> ManagerSettings:
    if args.type == "WIKI":
        raise WikibridgeError("TYPE=WIKI needs no agent: have the scheduler dial it")
    if entry and entry.type == args.type and not args.attributes:
        return entry
    name = entry.name if entry else args.name or args.type.lower()
    line = " ".join([f"RMCFG[{name}] TYPE={args.type}", *args.attributes])
    parsed = parse_settings(line, path="the command line")
    if parsed.warnings:
        raise WikibridgeError(parsed.warnings[0])
    return parsed.managers[0]


def _key(args: argparse.Namespace, entry: ManagerSettings | None, name: str) -> str:
    if key := given_key(args) or (entry and entry.key and entry.key.reveal()):
        return str(key)
    raise WikibridgeError(
        f"no key: give --key-file, set {KEY_VARIABLE}, or put CLIENTCFG[RM:{name}] CSKEY=<key> in"
        " the maui-private.cfg beside a config that has this manager"
    )


def _connection(
    args: argparse.Namespace,
    server: ServerSettings,
    entry: ManagerSettings | None,
    name: str,
    key: str,
) -> Serve:
    """What the options say, or else what the scheduler's config expects."""
    listen = args.listen
    if not (listen or args.connect) and entry and (entry.type, entry.direction) == ("WIKI", "OUT"):
        listen = str(entry.port)
    if listen:
        if args.tls or args.ca_file:
            raise WikibridgeError("the classic connection has no TLS: use --connect for that")
        host, port = local_address(listen)
        allow = args.allow_insecure or bool(entry and entry.allow_insecure)
        return partial(serve_classic, host=host, port=port, key=key, allow_insecure=allow)
    if args.allow_insecure:
        raise WikibridgeError("--allow-insecure is for --listen; --connect has TLS")
    tls = client_context(file=args.ca_file) if args.tls or args.ca_file else None
    if args.connect:
        daemons = [address(each, server.port) for each in args.connect.replace(",", " ").split()]
    elif len(server.addresses) > 1:
        daemons = server.addresses
    else:
        daemons = [(LOOPBACK if server.bind in ("0.0.0.0", "::") else server.bind, server.port)]
    if not daemons:
        raise WikibridgeError("--connect names no host")
    if not (tls or args.connect) and server.tls_certificate:
        tls = client_context(file=server.tls_certificate)
        tls.check_hostname = not all(is_loopback(host) for host, _ in daemons)
    (host, port), *standbys = daemons
    return partial(
        serve_inbound, host=host, port=port, name=name, key=key, tls=tls, standbys=standbys
    )
