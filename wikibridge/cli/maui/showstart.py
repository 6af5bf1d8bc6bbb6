"""`showstart`: when a job should start, or why that cannot be known."""

import argparse
import re
from collections.abc import Iterator

from wikibridge.cli import arguments, client, display
from wikibridge.cli.maui.showbf import identity
from wikibridge.control.descriptions import likely_lines
from wikibridge.control.formats import date, duration
from wikibridge.control.requests import ShowStart
from wikibridge.control.views import Estimate
from wikibridge.errors import WikibridgeError
from wikibridge.text import counted, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job",
        metavar="JOB",
        help="an id, an array, or PROCS@DURATION for a job that you might submit",
    )
    client.add_options(parser)


def _request(job: str) -> ShowStart:
    if not (size := re.fullmatch(r"([0-9]+)@([0-9:]*|[0-9.]+[smhd])", job)):
        return ShowStart(job)
    try:
        procs, seconds = arguments.count(size[1]), arguments.duration(size[2] or "1")
    except argparse.ArgumentTypeError as error:
        raise WikibridgeError(f"{job} is not PROCS@DURATION: {error}") from None
    if not procs:
        raise WikibridgeError(f"{job} asks for no processors")
    return ShowStart(job, procs, seconds, *identity())


def run(args: argparse.Namespace) -> int:
    def estimate(server: client.Server, job: str) -> Estimate:
        return client.ask(server, _request(job), Estimate)

    return display.each_named(args, estimate, _lines, ended_too=False)


def _lines(job: Estimate) -> Iterator[str]:
    if (start := job.start) is None:
        raise WikibridgeError(printable(f"job {job.id} has no start time: {job.basis}"))
    now, end = display.now(), start + job.wclimit
    wait = start - now if job.started else max(start - now, 0)
    yield f"job {job.id} requires {counted(job.procs, 'proc')} for {duration(job.wclimit)}"
    yield f"Earliest start in      {duration(wait):>11} on {date(start)}"
    yield f"Earliest completion in {duration(wait + job.wclimit):>11} on {date(end)}"
    if job.partition:
        yield f"Best Partition: {job.partition}"
    yield f"Basis: {job.basis}"
    yield from likely_lines(job, now)
