"""`runjob`: start a job ahead of the queue, or suspend, resume or requeue one."""

import argparse

from wikibridge.cli import arguments, display
from wikibridge.control.requests import ControlJobs, RunJob
from wikibridge.errors import WikibridgeError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", dest="nodes", type=arguments.names, default=(), help="choose among these nodes")
    add("-p", dest="partition", default="", help="run it in this partition")
    add("-f", dest="force", action="store_true", help="ignore limits, holds and the start date")
    add("-x", dest="anywhere", action="store_true", help="as -f, and ignore reservations too")
    add("-c", dest="clear", action="store_true", help="first forget its failed starts")
    other = parser.add_mutually_exclusive_group()
    for *flags, action in (("-s", "suspend"), ("resume",), ("requeue",)):
        other.add_argument(
            *flags,
            f"--{action}",
            dest="action",
            action="store_const",
            const=action,
            help=f"{action} it instead",
        )
    arguments.add_jobs(parser, patterns=False)


def run(args: argparse.Namespace) -> int:
    force = args.force or args.anywhere
    request = RunJob(args.jobs, args.nodes, args.partition, force, args.anywhere, args.clear)
    if not args.action:
        return display.change(args, request)
    if request != RunJob(args.jobs):
        raise WikibridgeError(f"--{args.action} takes none of -n, -p, -f, -x and -c")
    return display.change(args, ControlJobs(args.jobs, args.action))
