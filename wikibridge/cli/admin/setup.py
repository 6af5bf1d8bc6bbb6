"""wikibridge setup slurm: what a site must add, whether it has, and the way back."""

import argparse
import os
import re

import trio

from wikibridge.adapters.slurm import SlurmAdapter
from wikibridge.adapters.slurm.checks import (
    PROLOG,
    SCHEDULER_PARAMETERS,
    lock_command,
    lua_script,
    prolog_script,
    runs_lua,
)
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.cluster import Cluster
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.handback import hand_back
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.cli import client
from wikibridge.config import ManagerSettings, load_settings
from wikibridge.config.parser.files import find_config
from wikibridge.errors import WikibridgeError
from wikibridge.text import counted, printable

TIMEOUT = 60
FOLLOW_EVERY = 15
"""Seconds between looks under --follow. A requeued job waits two minutes before it can start."""
STEPS = """\
These steps put jobs behind the gate. To watch first, or only to order Slurm's queue, nothing in
Slurm needs to change: see the maui.cfg that `wikibridge init --type slurm` writes.

1. Save this as job_submit.lua beside slurm.conf on the controller, or merge it into yours.
   `wikibridge setup slurm --lua {options}` prints it alone.

{script}
2. Put the prolog on the controller. If you have a PrologSlurmctld, call it from there.

wikibridge setup slurm --prolog {options} > /etc/slurm/{prolog}
chmod 755 /etc/slurm/{prolog}

3. Add these to slurm.conf, joining any list that is already there, and restart slurmctld.
   SchedulerParameters must not have bf_licenses.

JobSubmitPlugins=lua
Licenses={gate}:1
PrologSlurmctld=/etc/slurm/{prolog}
SchedulerParameters={parameters}

4. Lock the licence away. From then on, new jobs wait for wikibridge.

{lock}

5. In maui.cfg, put this in place of the RMCFG lines for Slurm, and remove any SERVERMODE TEST.
   Check with `wikibridge setup slurm --check {options}`, and run
   `wikibridge serve` as root, or as SlurmUser if that user owns the folder of maui.cfg.

RMCFG[base] TYPE=SLURM GATE={gate}{attribute}

To go back: stop wikibridge, take lua and the prolog out of slurm.conf, restart slurmctld, and run
`wikibridge setup slurm --hand-back --follow --gate {gate}`.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manager", type=str.lower, choices=["slurm"], help="the resource manager")
    client.add_options(parser, json=False, host=False)
    add = parser.add_argument
    add("--gate", metavar="LICENCE", help="default: GATE in maui.cfg, or gate")
    add("--partitions", metavar="A,B", help="gate only these; default: PARTITIONS in maui.cfg")
    add("--follow", action="store_true", help="with --hand-back, stay until our last job has ended")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--lua", action="store_true", help="print only job_submit.lua")
    action("--prolog", action="store_true", help="print only the PrologSlurmctld script")
    action("--check", action="store_true", help="name what the running Slurm still lacks")
    action("--hand-back", action="store_true", help="give every job back to Slurm's scheduler")


def run(args: argparse.Namespace) -> int:
    manager = _configured(args)
    partitions = args.partitions.split(",") if args.partitions else manager.partitions
    gate = Gate(args.gate or manager.gate, partitions)
    for kind, name in [("licence", gate.licence), *(("partition", name) for name in partitions)]:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise WikibridgeError(f"the {kind} {name!r} must be letters, digits, '_', '.' and '-'")
    if args.follow and not args.hand_back:
        raise WikibridgeError("--follow goes with --hand-back")
    if args.check:
        trio.run(_check, gate, manager)
    elif args.hand_back:
        if client.listens(client.find_daemon(args).path):
            raise WikibridgeError("stop the daemon first, or it will take every job back")
        trio.run(_hand_back, gate, args.follow)
    elif args.lua or args.prolog:
        slurm_conf = os.environ.get("SLURM_CONF", "")
        print(lua_script(gate) if args.lua else prolog_script(gate, slurm_conf), end="")
    else:
        print(_steps(gate), end="")
    return 0


def _configured(args: argparse.Namespace) -> ManagerSettings:
    """Slurm's RMCFG. With --gate, a config in a usual place is not read, so it may be broken."""
    config = find_config(args.config)
    wanted = args.config or (not args.gate and os.path.exists(config))
    managers = load_settings(config).managers if wanted else ()
    return next((each for each in managers if each.type == "SLURM"), ManagerSettings())


def _steps(gate: Gate) -> str:
    listed = ",".join(sorted(gate.partitions))
    return STEPS.format(
        gate=gate.licence,
        options=f"--gate {gate.licence}" + (listed and f" --partitions {listed}"),
        attribute=listed and f" PARTITIONS={listed}",
        script=lua_script(gate),
        prolog=PROLOG,
        parameters=SCHEDULER_PARAMETERS,
        lock=lock_command(gate.licence),
    )


async def _check(gate: Gate, manager: ManagerSettings) -> None:
    adapter = SlurmAdapter(Client(TIMEOUT), gate, os.geteuid(), manager.mode)
    for warning in await adapter.check():
        print(printable(f"warning: {warning}"))
    how = f"jobs wait behind the licence {gate.licence}"
    how = how if manager.mode == "GATE" else "wikibridge can order its queue"
    print(printable(f"Slurm {adapter.details()['version']} is ready: {how}."))


async def _hand_back(gate: Gate, follow: bool) -> None:
    slurm = Client(TIMEOUT)
    cluster, listing = Cluster(slurm), Listing(slurm)
    await cluster.read_setup()
    if os.geteuid() not in (0, cluster.config.slurm_uid):
        raise WikibridgeError("only root and SlurmUser can take the gate off jobs")
    result = await hand_back(slurm, gate, listing)
    noun = "job or array" if result.freed == 1 else "jobs and arrays"
    print(f"Handed back to Slurm: {result.freed} {noun}.")
    if runs_lua(cluster.config):
        print(
            "JobSubmitPlugins still has lua. If that adds the gate, remove it and run this again."
        )
    elif gate.licence in cluster.site.licences:
        print(f"You may delete the reservation and the licence {gate.licence} when this is done.")
    if result.pinned:
        advice = "Waiting to free any that is." if follow else "--follow stays to free any that is."
        print(
            f"Slurm cannot unpin a job while it runs, so {counted(result.pinned, 'job')} would"
            f" return to the same nodes if requeued. {advice}",
            flush=True,
        )
    while follow and result.pinned:
        await trio.sleep(FOLLOW_EVERY)
        result = await hand_back(slurm, gate, listing)
