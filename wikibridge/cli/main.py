"""Finds the command that was asked for and runs it.

A command is a module with `configure(parser)` and `run(args) -> int`. Only the chosen one is
imported, since scripts call the client commands in loops.
"""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from wikibridge.errors import WikibridgeError
from wikibridge.text import printable

PACKAGES = {
    "tools": {
        "demo": "run sample jobs on this machine and watch the queue",
        "submit": "queue a command on this machine or a pilot pool",
        "wait": "wait for a sweep or a job that was submitted here",
        "tasks": "list the tasks of a sweep, or those that failed",
        "retry": "run the failed tasks of a sweep again",
        "simulate": "try a policy on a recorded workload",
        "conform": "check a resource manager against the protocol",
        "fuzz": "send malformed requests to a resource manager on this machine",
        "wire": "send, decode and record Wiki frames",
    },
    "admin": {
        "init": "write a starter maui.cfg and a private key file",
        "serve": "run the scheduler in the foreground",
        "check-config": "check a maui.cfg without starting anything",
        "agent": "serve a resource manager over a Wiki connection",
        "setup": "print what a resource manager needs, or hand its jobs back",
        "link": "link the client commands under their bare names",
        "backup": "copy the state, also while the daemon runs",
        "restore": "put a backup in place of the state",
        "bank": "deposit to and inspect allocation accounts",
        "worker": "run pilot jobs (started by the daemon inside a batch job)",
    },
    "maui": {
        "showq": "list the unfinished jobs",
        "checkjob": "describe a job and say why it waits",
        "checknode": "describe a node",
        "showstart": "estimate when a job will start",
        "showbf": "show what a job could use at once",
        "showres": "list reservations",
        "showstats": "show usage statistics",
        "showconfig": "show the settings in force",
        "diagnose": "explain priorities, fairshare, blocked jobs, nodes and reservations",
        "mdiag": "another name for diagnose",
        "showstate": "map the nodes and the jobs on them",
        "mjobctl": "cancel, hold, suspend or otherwise change jobs",
        "canceljob": "cancel jobs",
        "sethold": "hold jobs",
        "releasehold": "release held or deferred jobs",
        "setspri": "set a job's system priority",
        "setqos": "change a job's QOS",
        "runjob": "start a job now",
        "setres": "reserve nodes",
        "releaseres": "remove reservations",
        "changeparam": "change a setting until the next reload",
        "schedctl": "pause, resume, reload or stop the scheduler",
    },
}
COMMANDS = {name: text for commands in PACKAGES.values() for name, text in commands.items()}
AUDIENCES = {
    "To see and manage your jobs": """
        showq checkjob showstart showbf showres checknode showstate canceljob sethold releasehold
        setqos mjobctl
    """,
    "To run jobs on this machine or a pilot pool": "demo submit wait tasks retry",
    "For operators": """
        diagnose mdiag showstats showconfig setspri runjob setres releaseres bank changeparam
        schedctl
    """,
    "To set up and run the scheduler": """
        init check-config serve setup link agent worker backup restore
    """,
    "To study a policy": "simulate",
    "For authors of resource managers": "conform fuzz wire",
}
"""The groups of `--help`. A command that is in none comes last."""
PLUGIN_GROUP = "wikibridge.commands"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    linked_as = os.path.basename(sys.argv[0])
    if argv is None and linked_as in COMMANDS:
        words.insert(0, linked_as)
    name = words[0] if words else ""
    # NumPy's BLAS threads would only spin here. But these two hand their environment to jobs.
    if name not in ("submit", "retry"):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    command = importlib.import_module(_built_in(name) or _plugin(words))
    parser = argparse.ArgumentParser(
        f"wikibridge {name}", description=COMMANDS.get(name), conflict_handler="resolve"
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    command.configure(parser)
    try:
        with _ungrouped():
            status: int = command.run(parser.parse_args(words[1:]))
        sys.stdout.flush()
    except WikibridgeError as error:
        lines = str(error).split("\n")
        print(f"wikibridge {name}:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return status


@contextlib.contextmanager
def _ungrouped() -> Iterator[None]:
    """Take an interrupt or a user's error out of the groups that trio's nurseries put it in.

    A group that also holds a bug is left whole, for its traceback.
    """
    try:
        yield
    except BaseExceptionGroup as errors:
        if errors.split((KeyboardInterrupt, WikibridgeError, BrokenPipeError))[1]:
            raise
        error: BaseException = errors.subgroup(KeyboardInterrupt) or errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


class _Version(argparse.Action):
    """Finding the version is slow, so that is done only if it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("wikibridge client version", version("wikibridge"))
        parser.exit()


def _overview(summaries: Mapping[str, str]) -> str:
    groups = {title: names.split() for title, names in AUDIENCES.items()}
    groups["Others"] = [name for name in summaries if not any(name in g for g in groups.values())]
    return "\n\n".join(
        "\n".join([f"{title}:", *(f"  {name:<14}{summaries[name]}" for name in names)])
        for title, names in groups.items()
        if names
    )


def _built_in(name: str) -> str:
    for package, commands in PACKAGES.items():
        if name in commands:
            return f"wikibridge.cli.{package}.{name.replace('-', '_')}"
    return ""


def _plugin(words: Sequence[str]) -> str:
    """Return the module of an installed plugin's command, or exit with the usage."""
    from difflib import get_close_matches
    from importlib.metadata import entry_points, version

    plugins = {entry.name: entry.module for entry in entry_points(group=PLUGIN_GROUP)}
    summaries = dict.fromkeys(plugins, "(plugin)") | COMMANDS
    parser = argparse.ArgumentParser(
        "wikibridge",
        description="A batch scheduler. `wikibridge COMMAND --help` lists a command's flags.",
        epilog=_overview(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("wikibridge"))
    parser.add_argument("command", metavar="COMMAND", help="one of those below")
    word = words[0] if words and words[0] != "help" else "--help"
    if word not in plugins and not word.startswith("-"):
        nearest = get_close_matches(word.lower(), summaries, 1)
        hint = f"the nearest is {nearest[0]}" if nearest else "--help lists them"
        parser.error(f"there is no command {word!r}; {hint}")
    if (name := parser.parse_args([word]).command) not in plugins:
        parser.error(f"there is no command {name!r}; --help lists them")
    return plugins[name]
