"""`wikibridge wait`: wait for sweeps or jobs of a local queue or a pilot pool."""

import argparse

from wikibridge.cli import client
from wikibridge.cli.tools import sweeps
from wikibridge.client import NotRunningError
from wikibridge.errors import WikibridgeError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It exits 0 if all succeeded, 1 if any failed or is not known to the queue, and"
        f" {sweeps.OUTCOME_UNKNOWN} if the daemon is away. Interrupting it cancels nothing."
    )
    parser.add_argument(
        "names", nargs="+", metavar="ID", help="a job, or a sweep such as s12 or 's12[4-6]'"
    )
    sweeps.add_options(parser)


def run(args: argparse.Namespace) -> int:
    tasks, complaints = [], []
    for word in " ".join(args.names).split() or [""]:
        queue, name = sweeps.connect(args, word)
        try:
            if (result := sweeps.watch(queue, name)).failed:
                complaints.append(sweeps.complaint(name, result))
            tasks += sweeps.for_json(queue.tasks(name)) if args.json else []
        except NotRunningError as error:
            return sweeps.give_up(name, error)
        except WikibridgeError as error:
            # The caller takes our exit to mean that the others have ended too.
            complaints.append(str(error))
    if args.json:
        client.print_json({"tasks": tasks})
    if complaints:
        raise WikibridgeError("\n".join(complaints))
    return 0
