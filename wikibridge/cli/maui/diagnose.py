"""`diagnose`: the figures behind the scheduler's decisions."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

from wikibridge.cli import client, display
from wikibridge.cli.maui import checkjob, cluster_tables, credential_tables, diagnosis
from wikibridge.control import requests, views
from wikibridge.control.messages import Query
from wikibridge.daemon.health import DaemonHealth, Health
from wikibridge.errors import WikibridgeError

_SUBJECTS = {
    "priority": (["-p"], "each eligible job's priority, by component"),
    "fairshare": (["-f"], "fairshare usage and targets"),
    "queue": (["-q"], "why jobs are blocked"),
    "nodes": (["-n"], "each node's free and configured resources"),
    "reservations": (["-r", "-s"], "reservations and whom they admit"),
    "jobs": (["-j"], "what each job asks for"),
    "user": (["-u"], "users' priorities and limits"),
    "group": (["-g"], "groups' priorities and limits"),
    "account": (["-a"], "accounts' priorities and limits"),
    "class": (["-c"], "classes' priorities and limits"),
    "qos": (["-Q"], "each QOS, and who may use it"),
    "partitions": (["-t"], "what each partition has, and has in use"),
    "frames": (["-m"], "Maui's table of frames (racks)"),
    "managers": (["-R", "-S"], "the daemon and its resource managers (the default)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group()
    for subject, (flags, meaning) in _SUBJECTS.items():
        one.add_argument(*flags, dest="subject", action="store_const", const=subject, help=meaning)
    parser.add_argument("name", nargs="?", default="", help="only this job, node and so on")
    parser.add_argument("-v", action="store_true", help="accepted for Maui's scripts")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)

    def listing(request: Query, row: type, lines: Callable[[Any], Iterator[str]]) -> None:
        if args.json:
            display.print_json_rows(server, request)
        else:
            display.show([*lines(display.rows(server, request, row)), ""])

    def whole(answer: Any, lines: Callable[[Any], Iterator[str]]) -> None:
        if args.json:
            client.print_json(answer)
        else:
            display.show([*lines(answer), ""])

    if args.name and args.subject in (None, "priority", "queue", "frames", "managers"):
        raise WikibridgeError("-p, -q, -m, -R and -S take no name")
    match args.subject:
        case "priority":
            weights = client.ask(server, requests.ShowWeights(), list[views.Component])
            request = requests.ShowPriorities()
            listing(request, views.PriorityRow, lambda rows: diagnosis.priorities(weights, rows))
        case "fairshare":
            table = client.ask(server, requests.ShowFairshare(), views.FairshareTable)
            kind = args.name.lower().replace("acct", "account")
            if kind not in ("", *get_args(requests.Credential)):
                raise WikibridgeError("-f takes user, group, acct, class or qos")
            table.shares = [share for share in table.shares if kind in ("", share.kind)]
            whole(table, diagnosis.fairshare)
        case "queue":
            listing(requests.ShowQueue(frozenset(["blocked"])), views.JobRow, diagnosis.blocked)
        case "nodes":
            listing(requests.ShowNodes(args.name), views.NodeRow, diagnosis.nodes)
        case "reservations":
            wanted = requests.ShowReservations(args.name)
            listing(wanted, views.ReservationRow, cluster_tables.reservations)
        case "jobs" if args.name:
            whole(_named_jobs(server, args.name), partial(cluster_tables.jobs, totals=False))
        case "jobs":
            lines = partial(cluster_tables.jobs, totals=True)
            listing(requests.ShowQueue(requests=True), views.JobRow, lines)
        case "user" | "group" | "account" | "class" | "qos":
            people = partial(credential_tables.people, args.subject)
            layout = {"class": credential_tables.classes, "qos": credential_tables.qos}
            asked = requests.ShowCredentials(args.subject, args.name)
            listing(asked, views.CredentialRow, layout.get(args.subject, people))
        case "partitions" | "frames":
            nodes = display.rows(server, requests.ShowNodes(), views.NodeRow)
            inside = [node for node in nodes if args.name in ("", "ALL", node.partition)]
            if not inside and args.name not in ("", "ALL"):
                raise WikibridgeError(f"no node is in partition {args.name}")
            whole(inside, getattr(cluster_tables, args.subject))
        case _:
            whole(client.ask(server, Health(), DaemonHealth), diagnosis.health)
    return 0


def _named_jobs(server: client.Server, word: str) -> list[views.JobDetail]:
    named = client.ask(server, requests.NameJobs(word), views.Named)
    found = (checkjob.describe(server, job) for job in named.jobs)
    jobs = [job for job in found if isinstance(job, views.JobDetail)]
    if not jobs:
        raise WikibridgeError(f"job {word} has ended")
    for job in jobs:
        job.first_request = job.requests[0]
    return jobs
