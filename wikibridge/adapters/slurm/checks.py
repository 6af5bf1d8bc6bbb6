"""What a site must add to Slurm, and whether it has."""

import contextlib
import re
from importlib.resources import files
from pathlib import Path

from wikibridge.adapters.slurm.site import Config, Site

OLDEST = (22, 5)
SCHEDULER_PARAMETERS = "batch_sched_delay=0,default_queue_depth=100000"
_BARE_MODIFY = re.compile(r"function slurm_job_modify\s*\([^)]*\)\s*return slurm.SUCCESS\s*end")


def lua_script(gate: str) -> str:
    script = files("wikibridge.adapters.slurm").joinpath("job_submit.lua").read_text()
    return script.replace('GATE = "gate"', f'GATE = "{gate}"')


def lock_command(gate: str, units: int = 1) -> str:
    return (
        f"scontrol create reservation ReservationName={gate} Users=root StartTime=now"
        f" Duration=infinite Licenses={gate}:{units} Flags=LICENSE_ONLY"
    )


def runs_lua(config: Config) -> bool:
    return any(name.rpartition("/")[2] == "lua" for name in config.submit_plugins)


def find_faults(config: Config, site: Site, gate: str, now: float) -> list[str]:
    """Whatever lets jobs start without the scheduler, or keeps it from starting them."""
    faults = []
    if tuple(map(int, re.findall(r"\d+", config.version)[:2])) < OLDEST:
        faults.append(f"Slurm {config.version} is too old: 22.05 or later is needed")
    if not runs_lua(config):
        faults.append("slurm.conf lacks JobSubmitPlugins=lua, which puts jobs behind the gate")
    if "bf_licenses" in config.scheduler_parameters:
        faults.append(
            "SchedulerParameters has bf_licenses, with which Slurm stops at the first gated job"
        )
    total = site.licences[gate].total if gate in site.licences else 0
    locked = sum(holder.licences[gate] for holder in site.holders(gate, now))
    if not total:
        faults.append(f"slurm.conf lacks Licenses={gate}:1")
    if locked < max(total, 1):
        command = lock_command(gate, max(total, 1) - locked)
        faults.append(f"no reservation locks the licence {gate} away; run: {command}")
    return faults


def find_script_faults(config: Config, gate: str) -> list[str]:
    """Look at the Lua beside slurm.conf, if this machine has it: slurmctld's may be elsewhere."""
    path = Path(config.path).with_name("job_submit.lua") if config.path else None
    if not (path and runs_lua(config)):
        return []
    with contextlib.suppress(OSError):
        text = path.read_text(errors="replace")
        if re.search(r"\b(dofile|require|loadfile)\b", text):
            return []
        if "licenses" not in text or not re.search(rf"\b{re.escape(gate)}\b[\"',:]", text):
            return [f"{path} does not add the licence {gate} to jobs"]
        if _BARE_MODIFY.search(text):
            return [f"slurm_job_modify in {path} lets owners take the licence {gate} off"]
    return []


def find_slowness(config: Config) -> list[str]:
    """Settings under which starts work, but late."""
    parameters = config.scheduler_parameters
    advice = []
    if parameters.get("batch_sched_delay") != "0":
        advice.append("without SchedulerParameters=batch_sched_delay=0, a start takes up to 3 s")
    depth = parameters.get("default_queue_depth", "")
    if not depth.isdigit() or int(depth) < 1000:
        advice.append(
            "without SchedulerParameters=default_queue_depth=100000,"
            " starts beyond the first 100 wait up to a minute"
        )
    if "defer" in parameters:
        advice.append("with SchedulerParameters=defer, a start may wait up to a minute")
    return advice
