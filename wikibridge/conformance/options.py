"""What a run of the checks may do."""

from collections.abc import Callable

from msgspec import Struct

from wikibridge.protocol.dialects import Dialect

SHORT_SECONDS = 5


class Options(Struct, frozen=True, kw_only=True):
    timeout: float = 9
    """Seconds for each reply. Maui and the daemon allow the same."""
    jobs: tuple[str, ...] = ()
    """Idle jobs to start and then cancel."""
    short_jobs: tuple[str, ...] = ()
    """Idle jobs that succeed by themselves after about `SHORT_SECONDS`. Two are of use."""
    failing_jobs: tuple[str, ...] = ()
    """The same, but they fail."""
    nodes: tuple[str, ...] = ()
    """Where those may run; empty for any."""
    watch: float = 4
    """Seconds for which a job is watched after a command. Below 1 it misses stale update times."""
    seconds: float | None = None
    """The least time for which jobs are followed. None is 11.5 s a job by default, up to four."""
    probes: bool = True
    """Also send requests that Maui never does."""
    dialect: Dialect | None = None
    """None to recognise it."""
    warn: Callable[[str], object] = lambda message: None
    """Is told of jobs that may be left running, even if the run is interrupted."""

    @property
    def named(self) -> tuple[str, ...]:
        """Every job that commands may name."""
        return tuple(dict.fromkeys((*self.jobs, *self.short_jobs, *self.failing_jobs)))
