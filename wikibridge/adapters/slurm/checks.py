"""What a site must add to Slurm, whether it has, and what is known to go wrong."""

import contextlib
import re
import shlex
import shutil
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.site import Config, Setup

OLDEST = (22, 5)
LOSES_LICENCES = ((25, 5, 0), (25, 11, 6))
"""The first and the last release in which a requeued job needs none of its licences."""
SCHEDULER_PARAMETERS = "batch_sched_delay=0,default_queue_depth=100000"
PROLOG = "wikibridge-prolog"
_BARE_MODIFY = re.compile(r"function slurm_job_modify\s*\([^)]*\)\s*return slurm.SUCCESS\s*end")
_PARTITIONS = re.compile(r'^local PARTITIONS = "(.*)"', re.MULTILINE)


def lua_script(gate: Gate) -> str:
    script = _template("job_submit.lua").replace('GATE = "gate"', f'GATE = "{gate.licence}"')
    return _PARTITIONS.sub(f'local PARTITIONS = "{",".join(sorted(gate.partitions))}"', script)


def prolog_script(gate: Gate, slurm_conf: str) -> str:
    """slurmctld gives it no environment, so it names scontrol's folder, and any SLURM_CONF."""
    script = _template("prolog.sh").replace('GATE="gate"', f'GATE="{gate.licence}"')
    if slurm_conf:
        setting = f"SLURM_CONF={shlex.quote(str(Path(slurm_conf).absolute()))}"
        script = script.replace("export PATH", f"export PATH {setting}")
    folder = Path(shutil.which("scontrol") or "/usr/bin/scontrol").parent
    return script.replace('PATH="/usr/bin:/bin"', f"PATH={shlex.quote(f'{folder}:/usr/bin:/bin')}")


def _template(name: str) -> str:
    return files("wikibridge.adapters.slurm").joinpath(name).read_text()


def lock_command(gate: str, units: int = 1) -> str:
    return (
        f"scontrol create reservation ReservationName={gate} Users=root StartTime=now"
        f" Duration=infinite Licenses={gate}:{units} Flags=LICENSE_ONLY"
    )


def runs_lua(config: Config) -> bool:
    return any(name.rpartition("/")[2] == "lua" for name in config.submit_plugins)


def only_backfills(config: Config) -> bool:
    """Without a database, the main scheduler of 23.11 takes every account for invalid."""
    return config.release[:2] == (23, 11) and not config.has_database


def common_faults(config: Config, uid: int) -> Iterator[str]:
    if config.release[:2] < OLDEST:
        yield f"Slurm {config.version} is too old: 22.05 or later is needed"
    if uid not in (0, config.slurm_uid):
        yield "only root and SlurmUser may change other users' jobs, so run this as one of them"
    if only_backfills(config) and not config.backfill_interval:
        yield "Slurm 23.11 without slurmdbd starts jobs only by backfill, which is turned off"


def gate_faults(config: Config, site: Setup, gate: Gate, uid: int, now: float) -> Iterator[str]:
    """Whatever lets jobs start without the scheduler, or keeps it from starting them."""
    licence = gate.licence
    if not runs_lua(config):
        yield "slurm.conf lacks JobSubmitPlugins=lua, which puts jobs behind the gate"
    if "bf_licenses" in config.scheduler_parameters:
        yield "SchedulerParameters has bf_licenses, with which Slurm stops at the first gated job"
    total = site.licences.get(licence, 0)
    # The reservation may have been made since Slurm's clock was read.
    locked = sum(holder.licences[licence] for holder in site.holders(licence, now + 60))
    if not total:
        yield f"slurm.conf lacks Licenses={licence}:1"
    if locked < max(total, 1):
        command = lock_command(licence, max(total, 1) - locked)
        yield f"no reservation locks the licence {licence} away; run: {command}"
    if unknown := sorted(gate.partitions.difference(site.partitions)):
        yield f"PARTITIONS names {', '.join(unknown)}, and Slurm has {', '.join(site.partitions)}"
    yield from _script_faults(config, gate, uid)


def ordering_faults(config: Config, site: Setup, gate: Gate, now: float) -> Iterator[str]:
    """Without the scheduler to lift it, a gate that is still in place would stop every job."""
    if (
        runs_lua(config)
        and site.holders(gate.licence, now)
        and _adds(_script(config), gate.licence)
    ):
        yield "jobs still go behind the gate, which MODE=PRIORITY never lifts; go back first"


def _script(config: Config) -> str | None:
    """The Lua beside slurm.conf, if this machine has all of it: slurmctld may be elsewhere."""
    with contextlib.suppress(OSError, ValueError):
        text = Path(config.path).with_name("job_submit.lua").read_text(errors="replace")
        return None if re.search(r"\b(dofile|require|loadfile)\b", text) else text
    return None


def _adds(script: str | None, licence: str) -> bool:
    named = rf"\b{re.escape(licence)}\b[\"',:]"
    return script is None or ("licenses" in script and bool(re.search(named, script)))


def _script_faults(config: Config, gate: Gate, uid: int) -> Iterator[str]:
    if not runs_lua(config) or (text := _script(config)) is None:
        return
    path = Path(config.path).with_name("job_submit.lua")
    listed = _PARTITIONS.search(text)
    covered = frozenset(listed[1].split(",")) if listed and listed[1] else None
    if not _adds(text, gate.licence):
        yield f"{path} does not add the licence {gate.licence} to jobs"
    elif _BARE_MODIFY.search(text):
        yield f"slurm_job_modify in {path} lets owners take the licence {gate.licence} off"
    elif uid and "SLURM_UID" not in text and str(uid) not in text:
        yield f"{path} lets only root lift the gate; replace it with `setup slurm --lua`"
    elif covered and not (gate.partitions and gate.partitions <= covered):
        yield f"{path} gates only {listed and listed[1]}; replace it with `setup slurm --lua`"


def gate_warnings(config: Config, site: Setup) -> Iterator[str]:
    """Releases and settings under which the gate works, but not in every case or not promptly."""
    if LOSES_LICENCES[0] <= config.release <= LOSES_LICENCES[1]:
        yield (
            f"Slurm {config.version} disregards the licences of a requeued job, so one that is"
            " requeued while the scheduler is down starts by itself; 25.11.7 mends that"
        )
    if not has_prolog(config, if_unreadable=True):
        yield (
            "without the PrologSlurmctld of `setup slurm --prolog`, a job that ends within a second"
            " or two, and is requeued while the scheduler is down, starts by itself"
        )
    if (text := _script(config)) and runs_lua(config) and "het_job_offset" not in text:
        yield (
            "job_submit.lua is an older one, under which heterogeneous jobs, scrontab jobs and"
            " alternative licences do not run; replace it with `setup slurm --lua`"
        )
    if config.preempts:
        yield "Slurm's own PreemptMode is on, so it may stop jobs that the scheduler counts on"
    if only_backfills(config):
        yield (
            "Slurm 23.11 without slurmdbd starts jobs only by backfill, so a start takes up to"
            f" {config.backfill_interval} s; lower bf_interval"
        )
    if not config.backfill_interval:
        yield "Slurm's backfill is off, and nothing else starts heterogeneous jobs"
    parameters = config.scheduler_parameters
    if parameters.get("batch_sched_delay") != "0":
        yield "without SchedulerParameters=batch_sched_delay=0, a start takes up to 3 s"
    depth = parameters.get("default_queue_depth", "")
    if not depth.isdigit() or int(depth) < 1000:
        yield (
            "without SchedulerParameters=default_queue_depth=100000,"
            " starts beyond the first 100 wait up to a minute"
        )
    if "defer" in parameters or "defer_batch" in parameters:
        yield "with SchedulerParameters=defer, a start may wait up to a minute"
    yield from tier_warnings(site)


def tier_warnings(site: Setup) -> Iterator[str]:
    if len({partition.tier for partition in site.partitions.values()}) > 1:
        yield "where partitions share nodes, their PriorityTier overrides the scheduler's order"


def has_prolog(config: Config, *, if_unreadable: bool) -> bool:
    """slurmctld may be elsewhere, and its scripts with it."""

    def is_ours(path: str) -> bool:
        try:
            return "wikibridge" in path or "wikibridge" in Path(path).read_text(errors="replace")
        except OSError:
            return if_unreadable

    return any(map(is_ours, config.prologs))
