"""The simulator for Python programs. `wikibridge simulate` is a thin layer over this."""

import re
import time
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeAlias

from msgspec.structs import replace

from wikibridge.config import load_settings
from wikibridge.config.parameters.server import SimulationSettings
from wikibridge.daemon.database import FILE_NAME
from wikibridge.daemon.history import read_history
from wikibridge.daemon.plugins import load_plugins, plugin_warnings
from wikibridge.daemon.shared_backup import find_state
from wikibridge.errors import WikibridgeError
from wikibridge.simulator import fetch
from wikibridge.simulator.cluster import Cluster, pool_for, read_cluster
from wikibridge.simulator.parallel import Progress, simulate_all
from wikibridge.simulator.policies import NAMED, Policy, named_policy, site_policy
from wikibridge.simulator.readers import maui
from wikibridge.simulator.readers.files import add_traces
from wikibridge.simulator.study import Study
from wikibridge.simulator.workload import Workload, add_finished
from wikibridge.storage.database import MAGIC
from wikibridge.text import counted

__all__ = ["Study", "simulate"]

File: TypeAlias = str | PathLike[str]

DEFAULT_POLICIES = ("easy", "recommended")
DEFAULT_SINCE = 90 * 86400
_SLURM_CONF = re.compile(rb"^[ \t]*(SlurmctldHost|ControlMachine|NodeName)=", re.I | re.M)


def simulate(
    *traces: File,
    policies: Sequence[File] = DEFAULT_POLICIES,
    procs: int = 0,
    resources: File | None = None,
    source: Literal["slurm", "pbs", "state"] | None = None,
    since: int = DEFAULT_SINCE,
    forecast: int = 0,
    progress: Progress = lambda policy, part: None,
    outputs: Sequence[Path] = (),
) -> Study:
    """Replay the traces, or the last `since` seconds of `source`. Raises WikibridgeError.

    A policy is a name, such as `easy`, or the path of a config. `outputs` are files that the caller
    will write afterwards: it is an error, and an early one, if any is also an input.
    """
    given = [policies] if isinstance(policies, str | PathLike) else policies or DEFAULT_POLICIES
    chosen = list(dict.fromkeys(p if isinstance(p, str) and p in NAMED else Path(p) for p in given))
    loaded = [_policy(choice, chosen) for choice in chosen]
    sections = (policy.settings.simulation for policy in loaded)
    defaults = next((s for s in sections if s != SimulationSettings()), SimulationSettings())
    if not (traces or source or defaults.workload):
        raise WikibridgeError("give a TRACE, --from, or a --config that sets SIMWORKLOADTRACEFILE")
    with TemporaryDirectory() as scratch:
        start = max(int(time.time()) - since, 86400) if source else 0
        named = [Path(trace) for trace in traces or ([] if source else [defaults.workload])]
        paths = [file for path in named for file in _files(path, start)]
        configs = [choice for choice in chosen if isinstance(choice, Path)]
        if source == "state":
            folder, shared = find_state(configs[0] if configs else None)
            history = list(read_history(shared or folder / FILE_NAME, start))
            if not history:
                raise WikibridgeError(f"{shared or folder} has no job that ended in that time")
        elif not paths:
            slurm = source == "slurm"
            paths = fetch.slurm_records(Path(scratch), start) if slurm else fetch.pbs_records(start)
        if not (procs or resources) and source in ("slurm", "pbs"):
            resources = (fetch.slurm_nodes if source == "slurm" else fetch.pbs_nodes)(Path(scratch))
        nodes = resources or (None if procs else defaults.resources)
        _check_outputs(outputs, [*paths, *configs, *([Path(nodes)] if nodes else [])])
        workload = Workload(_title(named, source, since), procs=procs)
        if source == "state":
            add_finished(workload, history)
        cluster = _read(workload, paths, nodes, defaults)
    if source == "slurm" and len({entry.job.user for entry in workload.jobs}) == 1:
        workload.note(
            "All jobs are one user's. With PrivateData=jobs, only an operator sees the rest."
        )
    return Study(workload, cluster, simulate_all(workload, cluster, loaded, forecast, progress))


def _files(path: Path, since: int) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / FILE_NAME] if (path / FILE_NAME).is_file() else fetch.daily_logs(path, since)


def _title(traces: Sequence[Path], source: str | None, since: int) -> str:
    if not traces:
        name = {"slurm": "Slurm", "pbs": "PBS"}.get(source or "", "the daemon's history")
        unit, seconds = ("hour", 3600) if since % 86400 else ("day", 86400)
        return f"the last {counted(max(round(since / seconds), 1), unit, ',')} of {name}"
    return traces[0].name + (f" and {len(traces) - 1} more" if len(traces) > 1 else "")


def _policy(choice: str | Path, everything: Sequence[str | Path]) -> Policy:
    if isinstance(choice, str):
        return named_policy(choice)
    # Read as a config, it would run Maui's defaults under the name of the site's own policy.
    if _SLURM_CONF.search(_head(choice, 1 << 20)):
        raise WikibridgeError(
            f"{choice}: this is Slurm's, and --config takes a maui.cfg."
            " To use its nodes, give it with --resources"
        )
    settings = load_settings(choice, keys=False)
    namesakes = sum(Path(other).name == choice.name for other in everything)
    name = choice.name if namesakes == 1 else str(choice.absolute())
    plugins = load_plugins(settings, {})
    settings = replace(settings, warnings=(*settings.warnings, *plugin_warnings(plugins)))
    unused = [plugins]
    return site_policy(
        name, settings, lambda: [*(unused.pop() if unused else load_plugins(settings, {})).values()]
    )


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuse now what would otherwise fail, or do harm, after a long run."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise WikibridgeError(f"{path}: writing it would replace an input or the other output")
        if path.is_dir() or not path.parent.is_dir():
            raise WikibridgeError(f"{path}: not a file in a folder that exists")
        taken.add(path.resolve())


def _read(
    workload: Workload, traces: Sequence[Path], nodes: File | None, defaults: SimulationSettings
) -> Cluster:
    ignore = maui.IGNORABLE if "IGNALL" in defaults.flags else frozenset(defaults.flags)
    cluster = None
    if nodes:
        cluster = read_cluster(Path(nodes), ignore, defaults.node_count, workload.notes)
        workload.procs = cluster.procs
    databases = [path for path in traces if _head(path, len(MAGIC)) == MAGIC]
    for path in databases:
        add_finished(workload, read_history(path))
    add_traces(workload, [path for path in traces if path not in databases], ignore)
    workload.finish()
    return cluster.suited_to(workload) if cluster else pool_for(workload)


def _head(path: Path, size: int) -> bytes:
    """Nothing of a pipe, which can be read only once."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise WikibridgeError(f"{path}: {error.strerror}") from error
