"""What to tell each batch system, as shell text to be run in the site's work folder.

Blocks are found by their random names, which are known before they are submitted. So one whose
submission was cut short can still be cancelled.
"""

import shlex
from abc import ABC, abstractmethod

from msgspec import Struct

from wikibridge.config import SiteSettings


class Shape(Struct, frozen=True):
    """A block to ask for. `<name>.sh` starts one worker, and output belongs in `<name>.log`."""

    name: str
    nodes: int
    seconds: int


class Provider(ABC):
    def __init__(self, site: SiteSettings) -> None:
        self.site = site

    @abstractmethod
    def submit(self, block: Shape) -> str: ...

    @abstractmethod
    def cancel(self, name: str) -> str:
        """Its exit status is ignored: only a listing proves that a block is gone."""

    @abstractmethod
    def listing(self, names: list[str]) -> str:
        """Print at least those of the names that are queued or running, or else fail."""

    def log(self, name: str) -> str:
        """Print what the block has printed, as far as that has arrived, or else fail."""
        return f"cat {name}.log* || :"

    def clean(self, name: str) -> str:
        """Remove the files of a block that is gone."""
        return f"rm -f {name}.*"


class Local(Provider):
    def submit(self, block: Shape) -> str:
        name = block.name
        return f"(sh ./{name}.sh || :; rm -f {name}.pid) >{name}.log 2>&1 &\necho $! >{name}.pid"

    def cancel(self, name: str) -> str:
        # A worker leaves by itself when its connection closes. An old pid may be a stranger's.
        return ":"

    def listing(self, names: list[str]) -> str:
        alive = 'kill -0 "$(cat "$name.pid")"'
        return f'for name in {" ".join(names)}; do if {alive}; then echo "$name"; fi; done 2>&-'


class Slurm(Provider):
    def submit(self, block: Shape) -> str:
        site = self.site
        layout = [f"--nodes={block.nodes}", "--ntasks-per-node=1"]
        layout.append(f"--cpus-per-task={site.jobs_per_node}")
        command = ["sbatch", f"--job-name={block.name}", f"--output={block.name}.log", *layout]
        command += [f"--time={-(-block.seconds // 60)}", "--no-requeue"]
        command += [f"--partition={site.queue}"] if site.queue else []
        command += [f"--account={site.account}"] if site.account else []
        command += [f"--mem={site.memory}M"] if site.memory else []
        command += [f"--gres=gpu:{site.gpus}"] if site.gpus else []
        spread = ["srun", *layout, "--kill-on-bad-exit=0", "--wait=0"] if block.nodes > 1 else []
        start = shlex.join(["exec", *spread, "/bin/sh", f"./{block.name}.sh"])
        # Slurm passes our environment on, and our devices are not the block's.
        line = f"env -u CUDA_VISIBLE_DEVICES {shlex.join(command)} {site.options}"
        return feed(line, f"#!/bin/sh\n{start}")

    def cancel(self, name: str) -> str:
        return f'{_without("SCANCEL")}; scancel --user="$(id -u)" --name={name}'

    def listing(self, names: list[str]) -> str:
        listing = f"squeue --all --noheader --format=%j --name={','.join(names)}"
        return f"{_without('SQUEUE')}; {listing}"


class Pbs(Provider):
    def submit(self, block: Shape) -> str:
        site = self.site
        minutes, second = divmod(block.seconds, 60)
        walltime = f"{minutes // 60}:{minutes % 60:02}:{second:02}"
        gpus = f":gpus={site.gpus}" if site.gpus else ""
        command = ["qsub", "-N", block.name, "-j", "oe", "-o", f"{block.name}.log", "-r", "n"]
        command += ["-S", "/bin/sh", "-l", f"walltime={walltime}"]
        command += ["-l", f"nodes={block.nodes}:ppn={site.jobs_per_node}{gpus}"]
        command += ["-q", site.queue] if site.queue else []
        command += ["-A", site.account] if site.account else []
        command += ["-l", f"mem={site.memory * block.nodes}mb"] if site.memory else []
        start = f'/bin/sh "$PBS_O_WORKDIR/{block.name}.sh"'
        # pbsdsh counts the lines of the node file, of which each node has as many as the next.
        each = f'each=$(($(wc -l <"$PBS_NODEFILE") / {block.nodes}))\n'
        others = "".join(
            f'pbsdsh -n $(({node} * each)) -- /usr/bin/env "PATH=$PATH" {start} &\n'
            for node in range(1, block.nodes)
        )
        script = f"{each}{others}{start}\nwait" if others else f"exec {start}"
        return feed(f"{shlex.join(command)} {site.options}", f'PATH="$PBS_O_PATH"\n{script}')

    def cancel(self, name: str) -> str:
        return f"qdel $(qselect -N {name})"

    def listing(self, names: list[str]) -> str:
        ask = 'ids=$(qselect -N "$name" -s EHQRTW); [ -z "$ids" ] || echo "$name"'
        return f"for name in {' '.join(names)}; do {ask}; done"


class Condor(Provider):
    def submit(self, block: Shape) -> str:
        return feed("condor_submit -terse", self.description(block))

    def description(self, block: Shape) -> str:
        site = self.site
        commands = {
            "universe": "vanilla",
            "batch_name": block.name,
            "executable": f"{block.name}.sh",
            "output": f"{block.name}.log$(Process)",
            "error": f"{block.name}.log$(Process)",
            "should_transfer_files": "YES",
            "when_to_transfer_output": "ON_EXIT",
            "transfer_input_files": f"{block.name}.ticket",
            "transfer_output_files": '""',
            "request_cpus": site.jobs_per_node,
            "request_memory": site.memory,
            "request_gpus": site.gpus,
            "accounting_group": site.account,
            "requirements": site.requirements,
            # The worker leaves first, since the log of a removed job is not brought back.
            "allowed_execute_duration": block.seconds + 30,
            # A held block would wait for ever, and an evicted one would start again.
            "periodic_remove": "JobStatus == 5 || (JobStatus == 1 && NumJobStarts > 0)",
        }
        lines = [f"{command} = {value}" for command, value in commands.items() if value]
        lines += [line.strip() for line in site.options.split(";") if line.strip()]
        return "\n".join([*lines, f"queue {block.nodes}"])

    def cancel(self, name: str) -> str:
        return f"condor_rm -constraint 'JobBatchName == \"{name}\"'"

    def listing(self, names: list[str]) -> str:
        return "condor_q -constraint 'JobStatus != 4' -autoformat JobBatchName"


def _without(prefix: str) -> str:
    """Unset the variables in which a user keeps their own defaults for a command."""
    return f"unset _ $(env | sed -n 's/^\\({prefix}_[A-Za-z0-9_]*\\)=.*/\\1/p')"


def feed(command: str, text: str) -> str:
    """Give a command its standard input, unexpanded and on no command line."""
    return f"<<'END_OF_INPUT' {command}\n{text}\nEND_OF_INPUT"
