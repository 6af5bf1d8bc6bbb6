"""Hosts made of namespaces and joined by a cable, and real munged daemons."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE, WIKIBRIDGE, eventually

USERS = {"alice": 5001, "bob": 5002}
STRANGER = 5009
"""A user id that no host has a name for."""


def require(*programs, namespaces=False):
    """Skip the test where it cannot run, or fail it if WIKIBRIDGE_REQUIRE_PEERS=1."""
    problem = ", ".join(name for name in programs if not shutil.which(name))
    if namespaces and not problem:
        probe = subprocess.run(["unshare", "-n", "-u", "-m", "true"], capture_output=True)
        problem = "root, with leave to create namespaces" if probe.returncode else ""
    if problem:
        required = os.environ.get("WIKIBRIDGE_REQUIRE_PEERS") == "1"
        (pytest.fail if required else pytest.skip)(f"needs {problem}")


@contextlib.contextmanager
def open_folder():
    """Unlike pytest's own, every user can enter it, and its path fits in a socket's address."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


class Munged:
    """`with Munged(socket, key):` runs one that keeps its files beside its socket."""

    def __init__(self, socket, key=b"k" * 64, prefix=()):
        self.socket, self._key, self._prefix = Path(socket), key, prefix

    def __enter__(self):
        key = self.socket.with_suffix(".key")
        key.touch(0o600)
        key.write_bytes(self._key)
        files = [f"--{kind}-file={key.with_suffix('.' + kind)}" for kind in ("key", "pid", "seed")]
        argv = [*self._prefix, "munged", "-F", "-f", f"--socket={self.socket}", *files]
        self.process = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
        probe = ["munge", "-n", "-S", self.socket]
        eventually(lambda: not subprocess.run(probe, capture_output=True).returncode, "munged")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.socket.unlink(missing_ok=True)


class Host:
    """A name, a network and mounts of its own. It knows USERS, and the hosts in `addresses`."""

    def __init__(self, name, folder, addresses):
        self.name, self.address = name, addresses[name]
        etc = folder / f"etc-{name}"
        etc.mkdir()
        users = "".join(f"{user}:x:{uid}:{uid}::/:/bin/sh\n" for user, uid in USERS.items())
        (etc / "passwd").write_text(users + Path("/etc/passwd").read_text())
        names = "".join(f"{address} {host}\n" for host, address in addresses.items())
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        script = (
            f"hostname {name}; ip link set lo up; mount --bind {etc}/passwd /etc/passwd;"
            f" mount --bind {etc}/hosts /etc/hosts; echo; exec cat"
        )
        self._holder = subprocess.Popen(
            ["unshare", "-n", "-u", "-m", "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "the namespaces could not be made"
        self.prefix = ["nsenter", "-t", str(self._holder.pid), "-n", "-u", "-m"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def shell(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def join(self, other):
        self.shell(f"ip link add name cable type veth peer name cable netns {other._holder.pid}")
        for host in (self, other):
            host.shell(f"ip address add {host.address}/24 dev cable; ip link set cable up")

    def run(self, user, *words, home):
        """Run a command of wikibridge's as a user, given by name or id."""
        uid = USERS.get(user, user)
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        if not all(map(_anyone_reads, (__file__, sys.executable, os.__file__))):
            # This Python, or this source, lies in somebody's home.
            become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        return subprocess.run(
            [*self.prefix, *become, *WIKIBRIDGE, *words],
            env=os.environ | {"MAUIHOMEDIR": str(home), "USER": "root", "LOGNAME": "root"},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )


def _anyone_reads(path):
    path = Path(path).resolve()
    return path.stat().st_mode & 0o004 and all(up.stat().st_mode & 0o001 for up in path.parents)
