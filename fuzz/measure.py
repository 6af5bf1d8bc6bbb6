"""Report how much of each parser the inputs that its harness has gathered reach."""

import io
import sys

import coverage

from fuzz import corpus

_SLURM = ("protocol/slurm_*.py",)
_PBS = tuple(
    f"adapters/pbs/{name}.py" for name in ("jobs", "limits", "queues", "resources", "values")
)
PARSERS = {
    "frames": ("protocol/frames.py",),
    "envelope": ("protocol/envelope.py", "protocol/codec.py", "protocol/requests.py"),
    "handshake": ("protocol/handshake.py",),
    "hosts": ("protocol/hosts.py",),
    "records": tuple(
        f"protocol/{name}.py"
        for name in ("records", "jobs", "nodes", "shapes", "values", "extensions")
    ),
    "records-wiki": _SLURM,
    "records-wiki2": _SLURM,
    "maui-cfg": ("config/*.py",),
    "priorityf": ("config/parameters/formula.py",),
    "slurm": tuple(
        f"adapters/slurm/{name}.py"
        for name in ("text", "records", "jobs", "nodes", "site", "accounting", "choices")
    ),
    "torque": ("adapters/pbs/torque*.py", *_PBS),
    "openpbs": ("adapters/pbs/openpbs/[!l]*.py", "adapters/pbs/openpbs/listings.py", *_PBS),
    "backup": ("storage/backup.py",),
    "traces": tuple(f"simulator/readers/{name}.py" for name in ("files", "sacct", "pbs", "swf")),
    "node-lists": ("simulator/readers/nodes.py",),
    "arguments": ("cli/tools/submit.py", "scheduler/state/job_arrays.py"),
    "commands": ("control/network.py", "control/server.py"),
}


def measure(harness: str) -> float:
    """The percentage of lines and branches. Needs a fresh process, to count the imports."""
    include = [f"*/wikibridge/{pattern}" for pattern in PARSERS[harness]]
    tracer = coverage.Coverage(data_file=None, branch=True, include=include)
    with tracer.collect():
        from fuzz.harnesses import HARNESSES

        for path in [*corpus.kept_inputs(harness), *corpus.grown(harness).glob("*")]:
            HARNESSES[harness](path.read_bytes())
    return tracer.report(file=io.StringIO())


if __name__ == "__main__":
    print(f"{measure(sys.argv[1]):.0f}%")
