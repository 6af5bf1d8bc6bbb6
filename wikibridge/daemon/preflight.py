"""The checks that `serve`, a reload and `check-config` all make beyond reading the file."""

import os
from collections.abc import Container, Mapping
from pathlib import Path

from msgspec.structs import replace

from wikibridge.adapters.registry import find_factory
from wikibridge.adapters.wiki.client.dialler import check_link
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.adapters.wiki.slurm.quirks import check_policy
from wikibridge.config import ManagerSettings, Settings
from wikibridge.config.parser.syntax import Source
from wikibridge.control import munge
from wikibridge.daemon.plugins import load_plugins
from wikibridge.errors import WikibridgeError
from wikibridge.protocol.dialects import dialect_named
from wikibridge.scheduler import PluginCalls
from wikibridge.scheduler.interfaces import Distribution, NodeChoice, NodeSetChoice
from wikibridge.storage.postgres import require_driver

MAY_SUSPEND = ("PREEMPTPOLICY", "RESOURCELIMITPOLICY")


def preflight(
    settings: Settings,
    loaded: Mapping[str, object] | None = None,
    running: Container[ManagerSettings] = (),
    calls: PluginCalls | None = None,
) -> dict[str, object]:
    """Return the plugins, or raise a WikibridgeError if a daemon cannot run on these settings.

    The hosts of `running` managers are not looked up again, lest a name server that is down hold
    up a reload. Their links check each connection anyway.
    """
    with settings.blame("SERVERMODE"):
        if settings.server.mode == "SIMULATION" and not settings.simulation.workload:
            raise WikibridgeError(
                "SERVERMODE SIMULATION needs a SIMWORKLOADTRACEFILE for `wikibridge simulate`"
            )
    with settings.blame("STATEDIR"):
        folder = Path(settings.server.state_dir)
        if not (nearest := _nearest(folder)).is_dir():
            raise WikibridgeError(f"cannot keep state in {folder}: {nearest} is not a folder")
    if settings.server.state_db:
        with settings.blame("STATEDB"):
            require_driver()
    for manager in settings.managers:
        with settings.blame("RM", manager.type):
            find_factory(manager.type)
        if manager not in running:
            with _lines_of(manager.name, settings).blame("RM", manager.host):
                check_link(manager)
        if manager.dialect:
            with settings.blame(MAY_SUSPEND, "SUSPEND"):
                check_policy(dialect_named(manager.dialect), settings)
    with settings.blame("TLS"):
        Listener.from_settings(settings)
    if settings.server.client_auth == "MUNGE":
        with settings.blame("CLIENTAUTH"):
            munge.library()
    plugins = load_plugins(settings, loaded or {}, calls)
    allocations = [settings.nodes.allocation, *(p.allocation for p in settings.partitions.values())]
    for parameter, policy, kinds in (
        *(("NODEALLOCATIONPOLICY", each, (NodeChoice, NodeSetChoice)) for each in allocations),
        ("TASKDISTRIBUTIONPOLICY", settings.nodes.distribution, (Distribution,)),
    ):
        with settings.blame(parameter):
            if policy == "LOCAL" and not any(isinstance(p, kinds) for p in plugins.values()):
                raise WikibridgeError(f"{parameter} LOCAL needs a {kinds[0].__name__} PLUGIN")
    return plugins


def login_host_warnings(settings: Settings) -> list[str]:
    """What would keep commands from other hosts out, though the daemon runs. It asks munged."""
    server, warnings = settings.server, []
    if server.client_auth != "MUNGE":
        return []
    try:
        munge.decode(munge.encode(b"", server.munge_socket), server.munge_socket)
    except munge.MungeError as error:
        warnings.append(f"no command from another host can be taken now: {error}")
    if server.tls_certificate and b"PRIVATE KEY" in Path(server.tls_certificate).read_bytes():
        warnings.append(
            f"{server.tls_certificate} holds its private key, so it must not be copied to login"
            " hosts: move the key to a TLSKEYFILE"
        )
    return warnings


def agent_warnings(settings: Settings) -> list[str]:
    """What would keep a manager that dials in from one of the daemon's hosts."""
    from wikibridge.config.certificate import name_warnings

    server = settings.server
    if not server.tls_certificate or all(each.direction != "IN" for each in settings.managers):
        return []
    return name_warnings(server.tls_certificate, [host for host, _ in server.addresses])


def program_warnings(settings: Settings) -> list[str]:
    """The daemon would find out only at the first event, and that call would be lost."""
    server = settings.server
    programs = {
        "NOTIFICATIONPROGRAM": server.notification_program,
        "FEEDBACKPROGRAM": server.feedback_program,
    }
    return [
        f"{settings.where(name)}: {name}: {path} is not an executable file; the setting takes a"
        " path and no arguments"
        for name, path in programs.items()
        if path and not (os.path.isfile(path) and os.access(path, os.X_OK))
    ]


def statistics_warnings(settings: Settings) -> list[str]:
    """Only this user's rights are tried. `diagnose` tells if the daemon's fall short."""
    if not (folder := settings.server.stat_output):
        return []
    nearest = _nearest(Path(folder))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return []
    cause = f"this user may not write in {nearest}"
    cause = cause if nearest.is_dir() else f"{nearest} is not a folder"
    return [f"{settings.where('STATDIR')}: STATDIR: no statistics can be written: {cause}"]


def _nearest(path: Path) -> Path:
    """The path itself if it exists, or else the last of its parents that does."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _lines_of(name: str, settings: Settings) -> Settings:
    """Narrow the lines that can be blamed to one manager's, since two may share a host."""
    own = [line for line in settings.source.statements if line.subject == name]
    return replace(settings, source=Source(own)) if own else settings
