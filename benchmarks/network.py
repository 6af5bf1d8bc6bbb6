"""Times commands on the control socket, and over TLS with MUNGE as from a login host.

python -m benchmarks.network

It starts a munged of its own. Both ways stay on loopback, so a real network adds its round trips.
"""

import resource
import statistics

from benchmarks.mixed_daemon import cpu
from tests.support.daemon import ScriptedManager, free_port, job
from tests.support.hosts import Munged, open_folder
from wikibridge.config.certificate import make_certificate

JOBS = 10_000
RUNS = 5
CONFIG = """
SERVERHOST localhost\nSERVERPORT {port}\nRMPOLLINTERVAL 01:00:00
CLIENTAUTH MUNGE\nMUNGESOCKET munge.sock\nTLSCERTFILE server.pem\nTLSKEYFILE server.key
"""


def spent(daemon):
    """Milliseconds of CPU so far, of the daemon and of the commands that have ended."""
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    return cpu(daemon.process), 1e3 * (commands.ru_utime + commands.ru_stime)


def cost(daemon, words):
    before = spent(daemon)
    daemon.command(*words, check=True)
    return [later - earlier for earlier, later in zip(before, spent(daemon), strict=True)]


def main():
    jobs, port = [job(number, STARTDATE="{now+86400}") for number in range(JOBS)], free_port()
    with (
        open_folder() as home,
        Munged(home / "munge.sock"),
        ScriptedManager(["n1:STATE=Idle;CPROC=2;"], jobs) as manager,
    ):
        certificate, key = make_certificate(["localhost"])
        (home / "server.pem").write_text(certificate)
        (home / "server.key").touch(0o600)
        (home / "server.key").write_text(key)
        with manager.daemon(home, CONFIG.format(port=port)) as daemon:
            daemon.until_up()
            for words in (["checkjob", "1"], ["showq"]):
                for way, flags in (("socket", []), ("network", ["--host", "localhost"])):
                    runs = [cost(daemon, words + flags) for _ in range(RUNS)]
                    served, client = map(statistics.median, zip(*runs, strict=True))
                    print(f"{words[0]}, {way}: daemon {served:.0f} ms, command {client:.0f} ms")


if __name__ == "__main__":
    main()
