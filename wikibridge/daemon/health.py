"""How the daemon and each of its resource managers are doing."""

from typing import Any, Literal

from msgspec import Struct

from wikibridge.control.messages import Query


class ManagerHealth(Struct):
    """Times are epoch seconds, 0 for never. Counts run from the daemon's start."""

    name: str
    type: str
    state: Literal["starting", "up", "down", "resting"] = "starting"
    problem: str = ""
    """Why no job can start on it now."""
    last_report: int = 0
    polls: int = 0
    failed_polls: int = 0
    poll_seconds: float = 0.0
    """This and `pass_seconds` are how long the latest one took."""
    passes: int = 0
    pass_seconds: float = 0.0
    starts: int = 0
    failed_starts: int = 0
    rebuilds: int = 0
    """How often a bug has made the scheduler rebuild its view of this manager."""
    score: float = 0.0
    rests_until: int = 0
    elastic: bool = False
    details: dict[str, Any] = {}


class DaemonHealth(Struct, frozen=True):
    pid: int
    since: int
    mode: str
    paused: bool
    store_problem: str
    reload_problem: str
    """Why the last reload was refused."""
    managers: list[ManagerHealth]
    dropped_log_lines: int = 0
    standby: str = ""
    """What a daemon with STATEDB is doing, if it does not lead."""
    warnings: list[str] = []
    """Settings that do not have their effect, though scheduling goes on."""

    @property
    def well(self) -> bool:
        """A standby is well if it can reach the database."""
        return not self.store_problem and all(each.state == "up" for each in self.managers)


class Health(Query, frozen=True):
    """Anyone may ask this. The answer is a DaemonHealth."""
