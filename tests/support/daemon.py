"""A real `wikibridge serve` process, and a scripted classic manager for it to dial."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.support import replay
from wikibridge.cli import client
from wikibridge.control.messages import daemon_socket
from wikibridge.daemon.health import DaemonHealth, Health

WIKIBRIDGE = (sys.executable, "-m", "wikibridge")
PATIENCE = 60


def eventually(check, what="", timeout=PATIENCE):
    """Return the first true value of `check()`."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or check}"
        time.sleep(0.02)
    return value


def wait_for_state(states, state, jobs):
    """Wait until `states()` maps each of the jobs to the state."""
    wanted = dict.fromkeys(jobs, state).items()
    eventually(lambda: wanted <= states().items(), f"{jobs} to be {state}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class DaemonProcess:
    """`with DaemonProcess(folder, maui_cfg) as daemon:` starts it and waits until it listens.

    `prefix` is a command to run it behind, such as one that enters a private cluster.
    """

    def __init__(self, home, config, private="", env=None, prefix=()):
        self.home = Path(home)
        self.config = self.home / "maui.cfg"
        self.output = self.home / "output"
        self.server = client.Server(daemon_socket(self.home), PATIENCE)
        self.process = None
        self._env, self._prefix = env, prefix
        self.config.write_text(config)
        if private:
            (self.home / "maui-private.cfg").touch(0o600)
            (self.home / "maui-private.cfg").write_text(private)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.kill()

    def launch(self):
        with self.output.open("ab") as output:
            self.process = subprocess.Popen(
                [*self._prefix, *WIKIBRIDGE, "serve", "--config", self.config],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._env,
            )
        return self

    def start(self):
        self.launch().until(self._answers, "the control socket")
        return self

    def _answers(self):
        """Connecting proves nothing: a child of a killed daemon may briefly hold its socket."""
        with contextlib.suppress(client.NotRunningError, client.HungUpError):
            return self.health()

    def stop(self, number=signal.SIGTERM):
        """Return the exit status."""
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)

    def reload(self, config):
        """Rewrite maui.cfg, send SIGHUP, and return the event that tells how it went."""

        def reloads():
            return [event for event in self.events() if event["event"].startswith("reload")]

        before = len(reloads())
        self.config.write_text(config)
        self.process.send_signal(signal.SIGHUP)
        return self.until(lambda: reloads()[before:], "the reload")[0]

    def until(self, check, what=""):
        """Like `eventually`, but fails at once, with the daemon's output, if that exits."""

        def checked():
            value = check()
            assert value or self.process.poll() is None, self.output.read_text()[-4000:]
            return value

        return eventually(checked, what)

    def until_up(self):
        self.until(lambda: self.health().well, "every manager to answer")
        return self

    def health(self):
        return client.ask(self.server, Health(), DaemonHealth)

    def events(self, name=None):
        lines = self.output.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if name in (None, event["event"])]

    def command(self, name, *words, **options):
        """Run a client command against this daemon and return the CompletedProcess."""
        argv = [*WIKIBRIDGE, name, "--config", self.config, *words]
        return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, **options)


class ScriptedManager(replay.Cluster):
    """Serves records like `n1:STATE=Idle;CPROC=2;` from a thread; `{now-60}` is a time.

    `seen` holds what it was told to do, and `violations` what it should not have been.
    """

    def __init__(self, nodes, jobs=(), name="base"):
        super().__init__({"nodes": nodes, "jobs": jobs})
        self.requests = []
        self.violations = []
        self.lock = threading.RLock()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._thread = threading.Thread(target=self._accept, daemon=True)
        port = self._socket.getsockname()[1]
        self.config = f"RMCFG[{name}] TYPE=WIKI HOST=127.0.0.1 PORT={port}\nRMPOLLINTERVAL 1\n"
        self.private = f"CLIENTCFG[RM:{name}] CSKEY={replay.KEY}\n"

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    @property
    def started(self):
        with self.lock:
            return dict(self.seen["started"])

    def daemon(self, home, config=""):
        return DaemonProcess(home, self.config + config, self.private)

    def add(self, *jobs):
        with self.lock:
            self.jobs |= replay.parse_records(jobs, int(time.time()))

    def finish(self, job):
        with self.lock:
            self.jobs[job].update(STATE="Completed", COMPLETETIME=str(int(time.time())))

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            try:
                return super().answer(request)
            except replay.ReplayError as error:
                self.violations.append(str(error))
                return "SC=-1 RESPONSE=refused"

    def _accept(self):
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            # A daemon that is killed leaves half a request.
            with contextlib.suppress(OSError, replay.ReplayError):
                self.serve(connection)


def job(name, **fields):
    """Return the record of a waiting one-task job."""
    usual = {"STATE": "Idle", "WCLIMIT": 3600, "TASKS": 1, "QUEUETIME": "{now-60}"}
    fields = usual | {"UNAME": "alice", "GNAME": "users"} | fields
    return f"{name}:" + "".join(f"{key}={value};" for key, value in fields.items())
