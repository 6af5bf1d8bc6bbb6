"""A client command, and the plugin that answers it inside the daemon. See docs/plugins.md."""

import argparse

from wikibridge.cli import client
from wikibridge.control.messages import Query
from wikibridge.daemon.handlers import Authority, Caller, Handler
from wikibridge.errors import WikibridgeError


class CountJobs(Query, frozen=True):
    manager: str


async def count(request: CountJobs, caller: Caller) -> int:
    scheduler = caller.daemon.scheduler
    if request.manager not in scheduler.clusters:
        raise WikibridgeError(f"there is no manager {request.manager}")
    _nodes, jobs = scheduler.known(request.manager)
    return len(jobs)


class Plugin:
    handlers = (Handler(CountJobs, count, Authority.ANYONE),)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manager", help="its RMCFG name")
    client.add_options(parser, json=False)


def run(args: argparse.Namespace) -> int:
    print(client.ask(client.find_daemon(args), CountJobs(args.manager), int))
    return 0
