"""`wikibridge submit`: queue a command on this machine or a pilot pool."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any, get_args, get_type_hints

from wikibridge.adapters.local.requests import (
    MAX_AMOUNT,
    Program,
    Receipt,
    Result,
    Submit,
    Trouble,
    Wait,
)
from wikibridge.cli import client
from wikibridge.errors import WikibridgeError
from wikibridge.model import Dependency
from wikibridge.text import format_duration, parse_duration, printable

START_PATIENCE = 3
"""Seconds for which it looks for a daemon, so that it can follow `serve &` in a script."""
RESTART_PATIENCE = 20
"""Seconds for which --wait looks for a daemon that has gone away."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARG...]"
    client.add_options(parser)
    add = parser.add_argument
    add("--count", type=_amount(int), default=1, metavar="N", help="queue N copies")
    add("--wait", action="store_true", help="wait for the end; exit 0 if all succeeded")
    add("--procs", type=_amount(int), default=1, metavar="N", help="processors for each job")
    add("--memory", type=_amount(_megabytes), default=0, metavar="SIZE", help="MB, or such as 4G")
    add(
        "--time",
        type=_amount(parse_duration),
        default=0,
        metavar="DURATION",
        help="the time limit: [[[DD:]HH:]MM:]SS",
    )
    add("--name", default="", help="the job's name; the program's by default")
    add(
        "--depend",
        type=_dependencies,
        action="extend",
        default=[],
        metavar="[KIND:]ID",
        help="wait for another job: afterok (the default), afterany, afternotok or after",
    )
    add("--account", default="", help="the account to charge")
    add("--class", default="", dest="job_class", metavar="CLASS", help="the job's class")
    add("--qos", default="", help="the quality of service to ask for")
    add("--reservation", default="", metavar="NAME", help="run only inside this reservation")
    add("--feature", action="append", default=[], help="a node feature or a pilot site")
    add("--directory", default=".", metavar="DIR", help="where to run; here by default")
    add("--output", default="", metavar="FILE", help="append output here; %%j is the job's id")
    add("--error", default="", metavar="FILE", help="the same for standard error alone")
    add("--manager", metavar="NAME", help="the RMCFG name, if several take jobs")
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments; no shell is used")


def run(args: argparse.Namespace) -> int:
    submit = Submit(
        _program(args),
        count=args.count,
        procs=args.procs,
        memory=args.memory,
        wclimit=args.time,
        name=args.name,
        account=args.account,
        job_class=args.job_class,
        qos=args.qos,
        reservation=args.reservation,
        features=frozenset(args.feature),
        depends=tuple(args.depend),
    )
    queue = _find_queue(args)
    # Checked here as well, so that the environment never reaches another user's process.
    if queue.path.stat().st_uid != os.geteuid():
        raise WikibridgeError("only the user who runs this queue may submit jobs to it")
    receipt = client.ask(queue, submit, Receipt)
    if args.json:
        client.print_json({"ids": receipt.ids, "wclimit": receipt.wclimit})
    else:
        print("\n".join(receipt.ids))
    sys.stdout.flush()
    if receipt.wclimit != args.time and sys.stderr.isatty():
        print(f"time limit {format_duration(receipt.wclimit)}; --time changes it", file=sys.stderr)
    if args.wait and (result := _wait(queue, receipt)).failed:
        lines = [f"job {failure.job}: {failure.why}" for failure in result.failures]
        if args.count > 1:
            lines.insert(0, f"{result.failed} of {args.count} jobs failed")
        raise WikibridgeError("\n".join(lines))
    return 0


def _find_queue(args: argparse.Namespace) -> client.Server:
    give_up = time.monotonic() + START_PATIENCE
    while True:
        try:
            return client.find_submit_socket(args, args.manager)
        except client.NotRunningError:
            if time.monotonic() > give_up:
                raise
        time.sleep(0.05)


def _program(args: argparse.Namespace) -> Program:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words or not words[0]:
        raise WikibridgeError("give the command to run, as in: wikibridge submit -- sleep 10")
    try:
        directory = os.path.abspath(args.directory)
    except FileNotFoundError:
        raise WikibridgeError("the current directory no longer exists") from None
    if not args.output and os.path.isdir(directory) and not os.access(directory, os.W_OK):
        raise WikibridgeError(f"cannot write the job's output in {directory}: give --output FILE")
    umask = os.umask(0)
    os.umask(umask)
    return Program(
        tuple(map(os.fsencode, words)),
        os.fsencode(directory),
        tuple(os.environb.items()),
        umask,
        os.fsencode(args.output),
        os.fsencode(args.error),
    )


def _wait(queue: client.Server, receipt: Receipt) -> Result:
    """Wait for the jobs, also across a restart of the daemon."""
    answer: Any = Result | Trouble
    give_up = 0.0
    while True:
        try:
            for part in client.stream(queue, Wait(receipt), answer, patient=True):
                if isinstance(part, Result):
                    return part
                print(f"wikibridge submit: {printable(part.text)}", file=sys.stderr)
        except client.HungUpError:
            give_up = time.monotonic() + RESTART_PATIENCE
        except client.NotRunningError:
            give_up = give_up or time.monotonic() + RESTART_PATIENCE
            if time.monotonic() > give_up:
                raise WikibridgeError("the daemon has stopped; the jobs stay queued") from None
        time.sleep(0.2)


def _amount(parse: Callable[[str], int]) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            amount = parse(text)
        except ValueError as error:
            cause = f"{text!r} is not a whole number" if parse is int else str(error)
            raise argparse.ArgumentTypeError(cause) from None
        if not 1 <= amount <= MAX_AMOUNT:
            raise argparse.ArgumentTypeError(f"{text!r} is not between 1 and {MAX_AMOUNT}")
        return amount

    return convert


def _megabytes(text: str) -> int:
    size = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([MGT])I?B?)?", text.upper())
    if not size:
        raise ValueError(f"{text!r} is not a size: write 500, 500M or 4G")
    return round(float(size[1]) * (1 << 10 * "MGT".index(size[2] or "M")))


def _dependencies(text: str) -> list[Dependency]:
    """Read such as `7`, `afterany:7:8` or `afterok:7,after:8`; `submit`'s output will do."""
    kinds = get_args(get_type_hints(Dependency)["kind"])
    kind: Any = "afterok"
    depends = []
    for word in re.findall(r"[^\s,:]+", text.lower()):
        if word in kinds:
            kind = word
        elif word.isdecimal():
            depends.append(Dependency(kind, word))
        else:
            raise argparse.ArgumentTypeError(f"{word!r} is no job id, nor {', '.join(kinds)}")
    if not depends:
        raise argparse.ArgumentTypeError("give a job id")
    return depends
