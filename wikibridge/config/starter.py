"""The files that `wikibridge init` writes."""

import os
import secrets
import socket
from pathlib import Path

from wikibridge.config.errors import ConfigError
from wikibridge.config.parser.files import locate
from wikibridge.config.parser.keys import PRIVATE_FILE
from wikibridge.net.addresses import is_loopback

CERTIFICATE_FILE, KEY_FILE = "server.pem", "server.key"

MANAGERS = {
    "LOCAL": ("local", "TYPE=LOCAL", "this machine"),
    "PBS": ("base", "TYPE=PBS", "Torque or OpenPBS"),
    "SLURM": ("base", "TYPE=SLURM", "Slurm 22.05 or later"),
    "WIKI": ("base", "TYPE=WIKI DIRECTION=IN", "a manager or an agent that dials in"),
}
"""Each type's name, attributes and comment."""

_CONFIG = """\
# After a change, run `wikibridge schedctl -R`. It reloads this file, or says why it cannot.

# The resource manager.
{managers}
{steps}
# RECOMMENDED shortens waits. MAUI orders the queue as Maui does.
QUEUEPOLICY       RECOMMENDED
RMPOLLINTERVAL    00:00:30

# The daemon's own user is always an administrator.
ADMIN1            root

# Limits and fairshare.
# USERCFG[DEFAULT]  MAXJOB=50,100 FSTARGET=10
# FSPOLICY          DEDICATEDPS
# FSUSERWEIGHT      10

# A status page at http://127.0.0.1:8080/, once the daemon is restarted.
# STATUSPORT        8080
"""
_SLURM_STEPS = """
# Take Slurm over in three steps. Restart the daemon after each.
# 1. Watch. The daemon changes nothing, and logs what it would start.
SERVERMODE        TEST
# 2. Order Slurm's queue, and let Slurm start the jobs. Nothing in Slurm needs to change, and it
#    carries on if the daemon stops. Remove SERVERMODE, and add:
# RMCFG[base] MODE=PRIORITY
# 3. Start the jobs too, so that limits and reservations hold. Follow `wikibridge setup slurm`,
#    and have instead one of:
# RMCFG[base] MODE=GATE PARTITIONS=debug
# RMCFG[base] MODE=GATE
"""


def write_starter(config: Path, manager_type: str = "LOCAL") -> list[Path]:
    """Never overwrites: a config that exists is an error, and a key file that exists is kept."""
    managers = "\n".join(
        f"{'' if kind == manager_type else '# '}RMCFG[{name}] {attributes}".ljust(40) + f"# {note}"
        for kind, (name, attributes, note) in MANAGERS.items()
    )
    steps = _SLURM_STEPS if manager_type == "SLURM" else ""
    private = config.parent / PRIVATE_FILE
    # Digits first: the classic checksum reads a key as a number, and any other would be 0.
    key = f"{secrets.randbelow(2**31) + 2**31}x{secrets.token_hex(16)}"
    try:
        config.parent.mkdir(parents=True, exist_ok=True)
        _create(config, _CONFIG.format(managers=managers, steps=steps), 0o644)
        if os.path.lexists(private):
            return [config]
        _create(private, f"CLIENTCFG[RM:{MANAGERS[manager_type][0]}] CSKEY={key}\n", 0o600)
    except OSError as error:
        raise ConfigError(f"will not write {error.filename or config}: {error.strerror}") from None
    return [config, private]


def prepare_login_hosts(config: Path) -> list[str]:
    """Make a certificate and append the lines that the config lacks. Return what to tell.

    A certificate that exists is kept, since login hosts may have it. So it may be run again.
    """
    from wikibridge.config.certificate import name_warnings

    server, told = locate(config).server, []
    certificate = Path(server.tls_certificate or config.parent / CERTIFICATE_FILE)
    key = Path(server.tls_key or config.parent / KEY_FILE)
    hosts = [host for host, _ in server.addresses] or [socket.getfqdn()]
    lines = {
        "SERVERHOST": "" if server.hosts else hosts[0],
        "CLIENTAUTH": "" if server.client_auth == "MUNGE" else "MUNGE",
        "SERVERBIND": "0.0.0.0" if is_loopback(server.bind) else "",
        "TLSCERTFILE": "" if server.tls_certificate else CERTIFICATE_FILE,
        "TLSKEYFILE": "" if server.tls_key else KEY_FILE,
    }
    try:
        if not os.path.lexists(certificate):
            _write_certificate(certificate, key, hosts, config)
            told += [f"wrote {certificate}", f"wrote {key}, which stays on the daemon's hosts"]
        elif server.tls_certificate or not key.exists():
            del lines["TLSKEYFILE"]  # The key lies in the certificate's file.
        if added := [f"{name:<17} {value}" for name, value in lines.items() if value]:
            with open(config, "a", encoding="utf-8") as file:
                # The empty line ends a last one that has no line end, or is continued.
                file.write("\n".join(["\n", "# Commands from login hosts.", *added, ""]))
            told += [f"added to {config}:", *(f"    {line}" for line in added)]
    except OSError as error:
        raise ConfigError(f"will not write {error.filename or config}: {error.strerror}") from None
    told += name_warnings(str(certificate), hosts)
    if all(map(is_loopback, hosts)):
        told.append(
            f"set SERVERHOST to the name by which login hosts reach this one, not {hosts[0]}"
        )
    return [*told, f"copy {config} and {certificate} to each login host, and nothing else"]


def _write_certificate(certificate: Path, key: Path, hosts: list[str], config: Path) -> None:
    from wikibridge.config.certificate import make_certificate

    names = dict.fromkeys([*hosts, socket.getfqdn(), socket.gethostname(), "localhost"])
    public, secret = make_certificate(list(names))
    _create(key, secret, 0o600)
    try:
        _create(certificate, public, 0o644)
    except OSError:
        key.unlink()
        raise
    certificate.chmod(0o644)  # Every user's commands read it, whatever the umask.
    if os.geteuid() == 0:
        # A daemon that does not run as root owns its folder.
        owner = config.parent.stat()
        os.chown(key, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _create(path: Path, text: str, mode: int) -> None:
    with open(
        path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)
    ) as file:
        file.write(text)
