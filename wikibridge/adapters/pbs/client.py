"""Runs the PBS commands against one server, and says what their answers mean."""

import os
import re
import socket
from collections.abc import Sequence

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.process import Finished, NotRunError, TimedOutError, run_command
from wikibridge.config import ManagerSettings
from wikibridge.control.users import user_name
from wikibridge.model import DONE, Outcome, Status

LONGEST_ARGUMENT = 128 * 1024 - 1
"""Linux runs no program with a longer one."""

# Every failure of qrun exits with 2, so only its words tell them apart. A site's hook may refuse
# in any words, so these match only the whole of what the commands themselves print.
_UNREACHED = re.compile(
    r"^\w+: (cannot|could not) connect to "
    r"(server \S* ?(\((errno=)?-?\d+\).*|error=\d+)?|trqauthd.*)$",
    re.MULTILINE,
)
_CUT_OFF = re.compile(
    r"\w+: (End of File|Premature end of message|Supporting protocol failure|Batch protocol error"
    r"|Protocol failure in commit|Time out|Connection reset by peer|Broken pipe"
    r"|This stream has already been closed\. End of File\.|Socket close detected"
    r"|Error (reading data from|writing data to) socket) *\S*"
    r"|\w+ ?: Server returned error \d+ for job.*"
)
_PASSING = re.compile(
    r"temporarily unavailable|execution server rejected|join job to all sisters|slot limit",
    re.IGNORECASE,
)


class Client:
    def __init__(self, manager: ManagerSettings) -> None:
        self._folder = manager.bin_dir
        self._timeout = manager.timeout
        # The two PBS_QSTAT settings hide jobs. OpenPBS prints dates in the caller's time zone.
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PBS_QSTAT_")
        } | {"LC_ALL": "C", "TZ": "UTC0"}
        if manager.host or manager.port:
            server = (manager.host or "localhost") + (f":{manager.port}" if manager.port else "")
            self._environment["PBS_DEFAULT"] = server

    async def run(self, argv: Sequence[str], extra_time: float = 0, stdin: bytes = b"") -> Finished:
        """Raises NotRunError or TimedOutError."""
        return await run_command(
            [os.path.join(self._folder, argv[0]), *argv[1:]],
            timeout=self._timeout + extra_time,
            stdin=stdin,
            env=self._environment,
        )

    async def listing(self, argv: Sequence[str]) -> bytes:
        """Return what a command prints. Raises ManagerError if it fails or prints nothing."""
        output = (await self.run(argv)).output()
        if not output or output.isspace():
            raise ManagerError(f"{' '.join(argv)} printed nothing")
        return output

    async def act(self, argv: Sequence[str], extra_time: float = 0, stdin: bytes = b"") -> Outcome:
        """Run a command that changes something."""
        if (longest := max(len(os.fsencode(each)) for each in argv)) > LONGEST_ARGUMENT:
            # No node is at fault, and another placement may be shorter to write.
            problem = f"its list of nodes has {longest} bytes, and {argv[0]} takes 128 KiB"
            return Outcome(Status.REFUSED, problem, passing=True)
        try:
            return outcome_of(await self.run(argv, extra_time, stdin))
        except NotRunError as error:
            return Outcome(Status.UNSENT, str(error))
        except TimedOutError as error:
            return Outcome(Status.UNKNOWN, str(error))


def outcome_of(done: Finished) -> Outcome:
    if done.status == 0:
        return DONE
    said = done.stderr.decode(errors="replace").strip()
    if _UNREACHED.search(said):
        return Outcome(Status.UNSENT, done.complaint)
    if done.status < 0 or not said or _CUT_OFF.fullmatch(said.splitlines()[-1]):
        return Outcome(Status.UNKNOWN, done.complaint)
    return Outcome(Status.REFUSED, done.complaint, passing=bool(_PASSING.search(said)))


def unreadable(argv: Sequence[str], problem: object) -> ManagerError:
    return ManagerError(f"the output of {' '.join(argv)} cannot be read: {problem}")


def own_user() -> str:
    return user_name(os.geteuid())


def not_a_manager(hidden: str) -> UnfitManagerError:
    """PBS leaves out what the caller may not read, with no word that there is more."""
    user = own_user()
    return UnfitManagerError(
        f"PBS hides {hidden} from {user}, who is not a manager. As root on the server's host, "
        f"run: qmgr -c 'set server managers += {user}@{socket.gethostname()}'"
    )
