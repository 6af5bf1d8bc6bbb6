"""Stand-ins for the PBS commands, which replay the recordings in tests/data/pbs.

Torque's also act on the listings; OpenPBS's only note their calls.
"""

import contextlib
import shlex
import sys
import time
from pathlib import Path
from xml.etree import ElementTree as ET

from tests.support import pbs_commands
from tests.support.contract import reach
from tests.support.daemon import free_port
from tests.support.pbs_commands import editing, put
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.config import parse_settings

DATA = Path(__file__).parent.parent / "data/pbs"
COMMANDS = ("qstat", "pbsnodes", "qrun", "qdel", "qrerun", "qsig", "qalter", "qselect", "qmgr")
SERVER_DOWN = """\
echo "Cannot connect to specified server host 'localhost'." >&2
echo "$name: cannot connect to server localhost (errno=111) Connection refused" >&2
exit 111"""
SCRIPT = """\
#!/bin/sh
cd {folder}; name=${{0##*/}}
(IFS='\t'; printf '%s\\n' "$name\t$*") >> calls
[ -e "$name.first" ] && . "./$name.first"
case "$name $*" in
    "{queues}") exec cat queues ;;
    "qstat -B -f") exec cat server ;;
    "{jobs}"*) exec cat jobs ;;
    "{nodes}") exec cat nodes ;;
    "qmgr ") exec cat definitions ;;
    "qselect -l neednodes."*) exit 0 ;;
    qstat*|pbsnodes*) echo "usage: $name ..." >&2; exit 1 ;;
esac
{act}
"""


def recorded(name):
    return (DATA / name).read_bytes()


class StandIn:
    def __init__(self, folder, listings, **commands):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir(parents=True)
        self.event_port = free_port()
        for name in COMMANDS:
            (self.bin / name).write_text(SCRIPT.format(folder=shlex.quote(str(folder)), **commands))
            (self.bin / name).chmod(0o755)
        (folder / "calls").touch()
        self.show(**{"server": recorded("torque/qstat-B-f.txt")} | listings)

    def show(self, **listings):
        """Replace the `jobs`, `nodes`, `queues`, `server` or `definitions` listing."""
        for name, output in listings.items():
            (self.folder / "new").write_bytes(output)
            (self.folder / "new").replace(self.folder / name)

    def change(self, listing, old, new):
        output = (self.folder / listing).read_bytes()
        assert old.encode() in output
        self.show(**{listing: output.replace(old.encode(), new.encode(), 1)})

    def first(self, script, *commands):
        """Make these commands, or all of them, begin with a piece of shell script."""
        for name in commands or COMMANDS:
            (self.folder / f"{name}.first").write_text(script)

    def calls(self, *commands):
        calls = [line.split("\t") for line in (self.folder / "calls").read_text().splitlines()]
        return [call for call in calls if call[0] in commands]

    def config(self, attributes=""):
        """The line of maui.cfg that uses these commands."""
        return f"RMCFG[pbs] TYPE=PBS BINDIR={self.bin} EPORT={self.event_port} {attributes}\n"

    def adapter(self, lines="", attributes="TIMEOUT=60"):
        settings = parse_settings(self.config(attributes) + lines)
        return open_adapter(settings.managers[0], Context(settings, self.folder))


class TorqueStandIn(StandIn):
    """The recorded cluster with its 39 jobs, or with none."""

    def __init__(self, folder, *, empty=False):
        listings = {
            "jobs": recorded("torque/qstat-x.empty.xml" if empty else "torque/qstat-x-t.xml"),
            "nodes": recorded("torque/pbsnodes-x.idle.xml" if empty else "torque/pbsnodes-x.xml"),
            "queues": recorded("torque/qstat-Q-f-1.txt"),
        }
        act = shlex.join([sys.executable, "-IS", pbs_commands.__file__, "."])
        super().__init__(
            folder,
            listings,
            jobs="qstat -x -t",
            nodes="pbsnodes -x",
            queues="qstat -Q -f -1",
            act=f'exec {act} "$name" "$@"',
        )

    def submit(self, resources="walltime=01:00:00", **attributes):
        """Queue a copy of the recorded job that had no options, and return its id."""
        job = ET.fromstring(recorded("torque/qstat-x-t.xml")).find("Job[Job_Id='14.localhost']")
        job.find("Resource_List").clear()
        put(job.find("Resource_List"), **dict(r.split("=", 1) for r in resources.split(",") if r))
        with editing(self.folder) as listings:
            job_id = f"{100 + len(listings.jobs)}.localhost"
            put(job, **{"Job_Id": job_id, "qtime": int(time.time())} | attributes)
            listings.jobs.append(job)
        return job_id

    def alter(self, job_id, **attributes):
        with editing(self.folder) as listings:
            put(listings.job(job_id, "QHWRSC"), **attributes)

    def finish(self, job_id, status=0):
        with editing(self.folder) as listings:
            listings.end(listings.job(job_id, "R"), status)

    def field(self, job_id, name):
        return ET.parse(self.folder / "jobs").findtext(f"Job[Job_Id='{job_id}']/{name}")


class OpenPbsStandIn(StandIn):
    def __init__(self, folder):
        listings = {
            "jobs": recorded("openpbs/qstat-f-t-json.json"),
            "nodes": recorded("openpbs/pbsnodes-av-json.json"),
            "queues": recorded("openpbs/qstat-Q-f.txt"),
            "server": recorded("openpbs/qstat-B-f.txt").replace(b"maui@*", b"*@*"),
            "definitions": recorded("openpbs/qmgr-list.txt"),
        }
        super().__init__(
            folder,
            listings,
            jobs="qstat -f -t -F json",
            nodes="pbsnodes -av -F json",
            queues="qstat -Q -f",
            act="",
        )


@contextlib.asynccontextmanager
async def watching(stand_in, lines="", **how):
    """Run the adapter against the stand-in, and yield a `Watcher` that has polled once."""
    async with reach(stand_in.adapter(lines, **how), "in-process") as watcher:
        await watcher.poll()
        yield watcher


async def read(stand_in, lines=""):
    """Return the view of the cluster after one poll."""
    async with watching(stand_in, lines) as watcher:
        return watcher.view
