"""wikibridge setup slurm: what a site must add, whether it has, and the way back."""

import argparse
import os
import re

import trio

from wikibridge.adapters.slurm.adapter import check
from wikibridge.adapters.slurm.checks import (
    SCHEDULER_PARAMETERS,
    find_slowness,
    lock_command,
    lua_script,
    runs_lua,
)
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.handback import hand_back
from wikibridge.cli import client
from wikibridge.config import ManagerSettings, load_settings
from wikibridge.errors import WikibridgeError
from wikibridge.text import printable

TIMEOUT = 60
STEPS = """\
1. Save this as job_submit.lua beside slurm.conf on the controller, or merge it into yours.
   `wikibridge setup slurm --lua --gate {gate}` prints it alone.

{script}
2. Add these to slurm.conf, joining any list that is already there, and restart slurmctld.
   SchedulerParameters must not have bf_licenses.

JobSubmitPlugins=lua
Licenses={gate}:1
SchedulerParameters={parameters}

3. Lock the licence away, as root. From then on, new jobs wait for wikibridge.

{lock}

4. Add this to maui.cfg, check with `wikibridge setup slurm --check --gate {gate}`, and run
   `wikibridge serve` as root.

RMCFG[slurm] TYPE=SLURM GATE={gate}

To go back: stop wikibridge, take lua out of JobSubmitPlugins, restart slurmctld, and run
`wikibridge setup slurm --hand-back --gate {gate}`.
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manager", type=str.lower, choices=["slurm"])
    client.add_options(parser, json=False)
    parser.add_argument("--gate", metavar="LICENCE", help="default: GATE in --config, or gate")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--lua", action="store_true", help="print only job_submit.lua")
    action("--check", action="store_true", help="name what the running Slurm still lacks")
    action("--hand-back", action="store_true", help="give every job back to Slurm's scheduler")


def run(args: argparse.Namespace) -> int:
    gate = args.gate or _configured_gate(args)
    if not re.fullmatch(r"[\w.-]+", gate, re.ASCII):
        raise WikibridgeError(f"the licence {gate!r} must be letters, digits, '_', '.' and '-'")
    if args.check:
        config, _ = trio.run(check, Client(TIMEOUT), gate, os.geteuid())
        for advice in find_slowness(config):
            print(f"warning: {advice}")
        print(f"Slurm {printable(config.version)} is ready: jobs wait behind the licence {gate}.")
    elif args.hand_back:
        _hand_back(args, gate)
    elif args.lua:
        print(lua_script(gate), end="")
    else:
        parts = {"script": lua_script(gate), "lock": lock_command(gate)}
        print(STEPS.format(gate=gate, parameters=SCHEDULER_PARAMETERS, **parts), end="")
    return 0


def _configured_gate(args: argparse.Namespace) -> str:
    managers = load_settings(args.config).managers if args.config else ()
    gates = (manager.gate for manager in managers if manager.type == "SLURM")
    return next(gates, ManagerSettings().gate)


def _hand_back(args: argparse.Namespace, gate: str) -> None:
    if os.geteuid() != 0:
        raise WikibridgeError("only root can take the gate off jobs")
    if client.listens(client.find_daemon(args).path):
        raise WikibridgeError("stop the daemon first, or it will put the gate back on every job")
    slurm = Client(TIMEOUT)
    count = trio.run(hand_back, slurm, Gate(gate))
    print(f"Handed back to Slurm: {count} {'job or array' if count == 1 else 'jobs and arrays'}.")
    if runs_lua(trio.run(slurm.setup)[0]):
        print(
            "JobSubmitPlugins still has lua. If that adds the gate, remove it and run this again."
        )
    else:
        print(f"You may now delete the reservation and the licence {gate}.")
