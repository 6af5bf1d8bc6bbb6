"""Gets the records and the nodes from the Slurm or PBS of this machine. It only reads."""

import os
import re
import subprocess
from datetime import datetime
from pathlib import Path

from wikibridge.simulator.readers import sacct
from wikibridge.simulator.workload import TraceError

_PBS_HOMES = ("/var/spool/pbs", "/var/spool/torque")
_ACCOUNTING = "server_priv/accounting"


def _save(path: Path, *command: str, needed: bool = True) -> None:
    """Add the command's output to the file."""
    # Seconds since 1970 are the one form of time that summer time cannot make ambiguous.
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        with path.open("ab") as file:
            done = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, env=environment)
    except OSError as error:
        raise TraceError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode and needed:
        complaint = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise TraceError(
            f"{command[0]} failed: {''.join(complaint) or f'status {done.returncode}'}"
        )


def slurm_records(folder: Path, since: int) -> list[Path]:
    start = f"{datetime.fromtimestamp(since):%Y-%m-%dT%H:%M:%S}"
    path = folder / "sacct"
    _save(path, "sacct", "-a", "-X", "-D", "-P", "--noconvert", "-S", start, "-o", sacct.FORMAT)
    return [path]


def slurm_nodes(folder: Path) -> Path:
    path = folder / "scontrol show nodes"
    _save(path, "scontrol", "--all", "--oneliner", "show", "nodes")
    _save(path, "scontrol", "show", "topology", needed=False)
    return path


def pbs_records(since: int) -> list[Path]:
    homes = [os.environ.get("PBS_HOME"), _configured_home(), *_PBS_HOMES]
    for home in filter(None, homes):
        if os.path.isdir(home):
            return daily_logs(Path(home, _ACCOUNTING), since)
    raise TraceError(f"no PBS home here: run this on the server, or give a copy of {_ACCOUNTING}")


def _configured_home() -> str:
    try:
        text = Path(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf")).read_text(errors="replace")
    except OSError:
        return ""
    return "".join(re.findall(r"(?m)^PBS_HOME=(\S+)", text)[-1:])


def daily_logs(folder: Path, since: int = 0) -> list[Path]:
    """The files named YYYYMMDD, gzipped or not, from the day of `since`."""
    first = f"{datetime.fromtimestamp(since):%Y%m%d}"
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise TraceError(
            f"{folder}: {error.strerror}; give a copy of {_ACCOUNTING} that you can read"
        ) from error
    logs = [folder / n for n in names if re.fullmatch(r"\d{8}(\.gz)?", n) and n >= first]
    if not logs:
        raise TraceError(f"{folder}: no accounting log named YYYYMMDD from {first} on")
    return logs


def pbs_nodes(folder: Path) -> Path:
    path = folder / "pbsnodes"
    try:
        _save(path, "pbsnodes", "-av")
    except TraceError:
        # Torque has no vnodes, and no such option.
        path.unlink()
        _save(path, "pbsnodes", "-a")
    return path
