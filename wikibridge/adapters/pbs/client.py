"""Runs the PBS commands against one server, and says what their answers mean."""

import os
import re
from collections.abc import Sequence

from wikibridge.adapters.process import Finished, NotRunError, TimedOutError, run_command
from wikibridge.config import ManagerSettings
from wikibridge.model import DONE, Outcome, Status

# Every failure of qrun exits with 2, so only its words tell them apart.
_UNREACHED = re.compile(r"(cannot|could not) connect to (server|trqauthd)", re.IGNORECASE)
_CUT_OFF = re.compile(
    r"end of file|premature end|protocol (error|failure)|communication failure|connection reset"
    r"|broken pipe|time ?out|(?<!to mom )timed out",
    re.IGNORECASE,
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

    async def run(self, argv: Sequence[str], extra_time: float = 0) -> Finished:
        """Raises NotRunError or TimedOutError."""
        return await run_command(
            [os.path.join(self._folder, argv[0]), *argv[1:]],
            timeout=self._timeout + extra_time,
            env=self._environment,
        )

    async def act(self, argv: Sequence[str], extra_time: float = 0) -> Outcome:
        """Run a command that changes something."""
        try:
            return outcome_of(await self.run(argv, extra_time))
        except NotRunError as error:
            return Outcome(Status.UNSENT, str(error))
        except TimedOutError as error:
            return Outcome(Status.UNKNOWN, str(error))


def outcome_of(done: Finished) -> Outcome:
    if done.status == 0:
        return DONE
    said = done.stderr.decode(errors="replace")
    if _UNREACHED.search(said):
        return Outcome(Status.UNSENT, done.complaint)
    if done.status < 0 or not said.strip() or _CUT_OFF.search(said):
        return Outcome(Status.UNKNOWN, done.complaint)
    return Outcome(Status.REFUSED, done.complaint, passing=bool(_PASSING.search(said)))
