"""`checkjob`: one job, and why it waits or how it ended."""

import argparse
from collections.abc import Iterator

from wikibridge.cli import client, display
from wikibridge.control.descriptions import job_lines
from wikibridge.control.formats import NONE, bracketed, short_id
from wikibridge.control.requests import CheckJob
from wikibridge.control.views import EndedJob, JobDetail


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="an id, or an array or a range of one")
    parser.add_argument(
        "-v", dest="verbose", action="store_true", help="say why each node fits or not"
    )
    parser.add_argument(
        "-A", dest="attributes", action="store_true", help="one line of NAME=value;"
    )
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    def lines(job: JobDetail | EndedJob) -> Iterator[str]:
        if args.attributes:
            return _attributes(job)
        return job_lines(job, display.now())

    return display.each_named(args, lambda server, job: describe(server, job, args.verbose), lines)


def describe(server: client.Server, job: str, verbose: bool = False) -> JobDetail | EndedJob:
    return client.ask(server, CheckJob(job, verbose), JobDetail | EndedJob)  # type: ignore[arg-type]


def _attributes(job: JobDetail | EndedJob) -> Iterator[str]:
    requests, flags = (job.requests, job.flags) if isinstance(job, JobDetail) else ([], [])
    features = requests[0].conditions.get("Features", "") if requests else ""
    values = {
        "NAME": short_id(job.id),
        "STATE": job.state,
        "UNAME": job.user or NONE,
        "GNAME": job.group or NONE,
        "ACCOUNT": job.account or NONE,
        "RCLASS": job.job_class or NONE,
        "WCLIMIT": job.wclimit,
        "QUEUETIME": job.queue_time,
        "STARTTIME": job.start_time,
        "TASKS": sum(request.tasks for request in requests) or job.procs,
        "NODES": sum(request.nodes for request in requests),
        "RFEATURES": bracketed(filter(None, features.split(":"))),
        "FLAGS": ":".join(flags),
    }
    line = "".join(f"{name}={str(value).replace(';', '_')};" for name, value in values.items())
    yield from ("", "", line, "")
