"""What a run of the checks may do."""

from collections.abc import Callable

from msgspec import Struct

from wikibridge.protocol.dialects import Dialect


class Options(Struct, frozen=True, kw_only=True):
    timeout: float = 9
    """Seconds for each reply. Maui and the daemon allow the same."""
    jobs: tuple[str, ...] = ()
    """Idle jobs to start and then cancel."""
    nodes: tuple[str, ...] = ()
    """Where those may run; empty for any."""
    watch: float = 4
    """Seconds for which a job is watched after a command. Below 1 it misses stale update times."""
    seconds: float | None = None
    """The least time for which jobs are followed. None is 2.5 watches a job, up to four jobs."""
    probes: bool = True
    """Also send requests that Maui never does."""
    dialect: Dialect | None = None
    """None to recognise it."""
    warn: Callable[[str], object] = lambda message: None
    """Is told of jobs that may be left running, even if the run is interrupted."""
