"""`wikibridge submit`: queue a command on this machine or a pilot pool."""

import argparse
import codecs
import re
import sys

from wikibridge.adapters.local.requests import MAX_AMOUNT, MAX_JOBS, MAX_LINES_SIZE
from wikibridge.cli.tools import sweeps
from wikibridge.client import Client
from wikibridge.errors import WikibridgeError
from wikibridge.text import format_duration


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARG...]"
    sweeps.add_options(parser)
    add, positive, whole = parser.add_argument, sweeps.amount(int), sweeps.amount(int, least=0)
    add("--count", type=positive, default=1, metavar="N", help="queue N copies")
    add("--each-line", metavar="FILE", help="a task for each line, put in for {}; - for stdin")
    add("--placeholder", default="{}", metavar="TEXT", help="what the line replaces, if not {}")
    add("--array", type=_indices, metavar="INDICES", help="the tasks' indices: 1-100,205 or 0-99:3")
    add("--retries", type=whole, default=0, metavar="N", help="run a failed task N more times")
    sweeps.add_queueing_options(parser)
    add("--procs", type=positive, default=1, metavar="N", help="processors for each job")
    add("--gpus", type=whole, default=0, metavar="N", help="GPUs for each job")
    add("--name", default="", help="the job's name; the program's by default")
    add(
        "--depend",
        action="append",
        default=[],
        metavar="[KIND:]ID",
        help="wait for a job or sweep: afterok (the default), afterany, afternotok or after",
    )
    add("--account", default="", help="the account to charge")
    add("--class", default="", dest="job_class", metavar="CLASS", help="the job's class")
    add("--qos", default="", help="the quality of service to ask for")
    add("--reservation", default="", metavar="NAME", help="run only inside this reservation")
    add("--feature", action="append", default=[], help="a node feature or a pilot site")
    add("--directory", default=".", metavar="DIR", help="where to run; here by default")
    add("--output", default="", metavar="FILE", help="append output here; %%i index, %%j job id")
    add("--error", default="", metavar="FILE", help="the same for standard error alone")
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments; no shell is used")


def run(args: argparse.Namespace) -> int:
    queue = Client(args.config, args.manager)
    receipt = queue.submit(
        args.command[1:] if args.command[:1] == ["--"] else args.command,
        count=args.count,
        lines=None if args.each_line is None else read_lines(args.each_line),
        placeholder=args.placeholder,
        indices=args.array,
        retries=args.retries,
        max_fails=args.max_fails,
        procs=args.procs,
        memory=args.memory,
        gpus=args.gpus,
        time=args.time,
        depend=args.depend,
        directory=args.directory,
        output=args.output,
        error=args.error,
        name=args.name,
        account=args.account,
        job_class=args.job_class,
        qos=args.qos,
        reservation=args.reservation,
        features=args.feature,
    )
    if receipt.wclimit != args.time:
        print(f"time limit {format_duration(receipt.wclimit)}; --time changes it", file=sys.stderr)
    if args.each_line or args.array:
        return sweeps.acknowledge(args, queue, receipt, receipt.sweep)
    if args.count > 1 and sys.stderr.isatty():
        print(f"sweep {receipt.sweep}", file=sys.stderr)
    return sweeps.acknowledge(args, queue, receipt, "\n".join(receipt.ids))


def read_lines(name: str) -> list[bytes]:
    """Return the lines that are not blank. They stay bytes, as file names may be anything."""
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            content = file.read(MAX_LINES_SIZE + 1)
    except OSError as error:
        raise WikibridgeError(f"cannot read {name}: {error.strerror}") from None
    if len(content) > MAX_LINES_SIZE:
        raise WikibridgeError(f"{name} is larger than {MAX_LINES_SIZE >> 20} MiB")
    lines = (line.removeprefix(codecs.BOM_UTF8) for line in content.splitlines())
    return [line for line in lines if line.strip()]


def _indices(text: str) -> list[int]:
    indices: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,10})(?:-([0-9]{1,10})(?::([1-9][0-9]{0,9}))?)?\s*", part)
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not span or span[-1] > MAX_AMOUNT:
            raise argparse.ArgumentTypeError(f"{part!r} is no index, nor a range such as 1-100")
        if len(indices) + len(span) > MAX_JOBS:
            raise argparse.ArgumentTypeError(f"a sweep has at most {MAX_JOBS:,} tasks")
        indices += span
    return indices
