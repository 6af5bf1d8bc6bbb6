"""`wikibridge conform`: check a resource manager against the protocol."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import trio

from wikibridge.cli import endpoints
from wikibridge.cli.display import show
from wikibridge.cli.tools.managers import add_manager, announce, inbound_key, manager_address
from wikibridge.conformance import output
from wikibridge.conformance.findings import Report
from wikibridge.conformance.suite import DEFAULTS, Options, check_classic, check_inbound
from wikibridge.errors import WikibridgeError
from wikibridge.net.tls import server_context
from wikibridge.protocol.dialects import DIALECTS, dialect_named
from wikibridge.text import printable_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_manager(parser)
    add = parser.add_argument
    add("--polls-only", action="store_true", help="send no query that Maui would not")
    add("--dialect", type=str.lower, choices=[one.name for one in DIALECTS], help="as in RMCFG")
    add("--json", action="store_true", help="print the report as JSON")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML; - prints only that")
    add("--tls-cert", metavar="FILE", help="a PEM certificate, to listen off loopback")
    add("--tls-key", default="", metavar="FILE", help="its key, if that is in another file")

    add = parser.add_argument_group(
        "to test commands",
        "Name four Idle jobs such as `sleep 600`, of two or three tasks, that together overfill a"
        " node. It also helps to have a node out of service, and a job whose name has # ; : \\ and"
        " a letter that is not ASCII.",
    ).add_argument
    add("--job", action="append", default=[], metavar="ID", help="RUN, ALTER AND CANCEL this job")
    meaning = "RUN a job that ends well after about 5 s, such as `sleep 5`; two are best"
    add("--short-job", action="append", default=[], metavar="ID", help=meaning)
    meaning = "RUN one that fails after about 5 s"
    add("--failing-job", action="append", default=[], metavar="ID", help=meaning)
    add("--node", action="append", default=[], help="where it may run (default: any free node)")
    meaning = "how long a job is watched after a command (default: 4)"
    add("--watch", type=endpoints.seconds, default=DEFAULTS.watch, metavar="SECONDS", help=meaning)
    meaning = "follow the jobs at least this long; 320 sees that finished ones stay five minutes"
    add("--seconds", type=endpoints.seconds, help=meaning)


def run(args: argparse.Namespace) -> int:
    options = Options(
        timeout=args.timeout,
        jobs=tuple(args.job),
        short_jobs=tuple(args.short_job),
        failing_jobs=tuple(args.failing_job),
        nodes=tuple(args.node),
        watch=args.watch,
        seconds=args.seconds,
        probes=not args.polls_only,
        dialect=dialect_named(args.dialect) if args.dialect else None,
        warn=partial(print, file=sys.stderr),
    )
    host, port = manager_address(args)
    with _interruptible() if options.named else contextlib.nullcontext():
        if args.listen is None:
            check = partial(check_classic, host, port, endpoints.signing_key(args), options)
            report = trio.run(check, restrict_keyboard_interrupt_to_checkpoints=True)
        else:
            report = _listen(host, port, args, options)
    _publish(report, args)
    if report.conforms:
        return 0
    sys.stdout.flush()
    first = next(result for result in report.checks if result.name == report.first_failure)
    raise WikibridgeError(f"{first.name} failed: {first.examples[0].message}")


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Have SIGTERM act as Ctrl-C does under trio, so that the named jobs are cancelled."""
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, terminate)
        signal.signal(signal.SIGINT, interrupt)


def _listen(host: str, port: int, args: argparse.Namespace, options: Options) -> Report:
    key, listening = inbound_key(args), partial(announce, args, host)
    tls = server_context(args.tls_cert, args.tls_key) if args.tls_cert else None
    check = partial(check_inbound, name=args.name, wait=args.wait, tls=tls, listening=listening)
    return trio.run(
        check, host, port, key, options, restrict_keyboard_interrupt_to_checkpoints=True
    )


def _publish(report: Report, args: argparse.Namespace) -> None:
    if args.junit == Path("-"):
        sys.stdout.buffer.write(output.junit(report))
        return
    if args.json:
        sys.stdout.buffer.write(
            printable_json(msgspec.json.format(msgspec.json.encode(report))) + b"\n"
        )
    else:
        show(output.text_lines(report))
    if args.junit:
        try:
            args.junit.write_bytes(output.junit(report))
        except OSError as error:
            raise WikibridgeError(f"cannot write {args.junit}: {error.strerror}") from None
