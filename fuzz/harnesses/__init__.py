"""Each harness takes any bytes and raises if a parser breaks a promise. None needs atheris."""

from collections.abc import Callable

from fuzz.harnesses import (
    arguments,
    backup,
    commands,
    config,
    listings,
    pbs,
    slurm_commands,
    traces,
    wire,
)

HARNESSES: dict[str, Callable[[bytes], None]] = {
    "frames": wire.check_frames,
    "envelope": wire.check_envelope,
    "handshake": wire.check_handshake,
    "hosts": listings.check_hosts,
    "records": listings.check_records,
    "records-wiki": listings.check_wiki,
    "records-wiki2": listings.check_wiki2,
    "maui-cfg": config.check_config,
    "priorityf": config.check_formula,
    "slurm": slurm_commands.check_commands,
    "torque": pbs.check_torque,
    "openpbs": pbs.check_openpbs,
    "backup": backup.check_manifest,
    "traces": traces.check_trace,
    "node-lists": traces.check_nodes,
    "arguments": arguments.check_arguments,
    "commands": commands.check_command,
}
