"""`wikibridge wire`: send one command, decode frames, relay and record them, or replay them."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from io import BufferedReader
from typing import BinaryIO, cast

import msgspec
import trio

from wikibridge.cli import endpoints
from wikibridge.cli.display import show
from wikibridge.cli.tools.managers import add_manager, open_target
from wikibridge.conformance import wire
from wikibridge.conformance.classic import ClassicPeer
from wikibridge.conformance.evidence import conceal, shown, shown_text
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.fuzzing.inputs import Input
from wikibridge.conformance.fuzzing.oracle import Oracle
from wikibridge.conformance.hazards import hazard
from wikibridge.conformance.relay import Relay
from wikibridge.errors import WikibridgeError
from wikibridge.net.acceptor import Acceptor
from wikibridge.protocol.envelope import parse_key
from wikibridge.protocol.frames import encode_frame
from wikibridge.text import printable, printable_json


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    send = actions.add_parser("send", help="send one command to a classic manager")
    send.set_defaults(action=_send)
    send.add_argument("address", metavar="HOST:PORT")
    meaning = "a payload such as 'CMD=GETJOBS ARG=0:ALL', or for short: GETJOBS [0:ALL]"
    send.add_argument("words", nargs="+", metavar="COMMAND", help=meaning)
    send.add_argument("--force", action="store_true", help="send it even if it harms Slurm")
    endpoints.add_key(send)
    endpoints.add_timeout(send)

    decode = actions.add_parser("decode", help="show frames or a recording; a key verifies them")
    decode.set_defaults(action=_decode)
    decode.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: stdin")
    endpoints.add_key(decode, unsigned=False)

    relay = actions.add_parser("relay", help="pass connections on, and show what they carry")
    relay.set_defaults(action=_relay)
    relay.add_argument("listen", metavar="[HOST:]PORT", help="for the end that dials")
    relay.add_argument("address", metavar="HOST:PORT", help="the end that listens")
    relay.add_argument("--record", metavar="FILE", help="append the frames to it, and show none")

    replay = actions.add_parser("replay", help="send what fuzz has found to a manager on loopback")
    replay.set_defaults(action=_replay)
    replay.add_argument("file", metavar="FILE", help="- for stdin")
    add_manager(replay)
    meaning = "the frames may CHANGE this job"
    replay.add_argument("--job", action="append", default=[], metavar="ID", help=meaning)

    for action in (send, decode, relay, replay):
        action.add_argument("--json", action="store_true", help="one object a line for each frame")
        action.add_argument("--show-checksums", action="store_true", help="they reveal the key")


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _print(passage: wire.Passage, key: int | None, args: argparse.Namespace) -> wire.Decoded:
    decoded = wire.decode(passage, key, reveal=args.show_checksums)
    if args.json:
        sys.stdout.buffer.write(printable_json(msgspec.json.encode(decoded)) + b"\n")
    else:
        show(wire.lines(decoded))
    sys.stdout.flush()
    return decoded


def _problem(decoded: wire.Decoded) -> str:
    wrong = decoded.verified is False
    return "the checksum is wrong, or the keys differ" if wrong else decoded.problem


def _send(args: argparse.Namespace) -> None:
    text = endpoints.signing_key(args)
    key = None if text is None else parse_key(text)
    peer = ClassicPeer(*endpoints.address(args.address), key, args.timeout)
    payload = _payload(" ".join(args.words))
    try:
        if not args.force and (harm := trio.run(hazard, peer, payload)):
            raise WikibridgeError(f"not sent: {harm}. --force sends it anyway")
        exchange = trio.run(peer.exchange, peer.sign(payload), Findings())
    except BreachError as breach:
        received = f"; received {shown(breach.received)}" if breach.received else ""
        raise WikibridgeError(f"{shown_text(breach)}{received}") from None
    decoded = _print(wire.Passage(encode_frame(exchange.body).decode("latin-1")), key, args)
    if problem := _problem(decoded):
        raise WikibridgeError(problem)
    if decoded.code is None or decoded.code < 0:
        raise WikibridgeError(f"the manager refused, with status {decoded.code}")
    if key is not None and decoded.time is None:
        raise WikibridgeError("the reply is not signed")


def _payload(text: str) -> bytes:
    if not text.startswith("CMD="):
        command, _, rest = text.partition(" ")
        command = command.upper()
        rest = rest.removeprefix("ARG=") or ("0:ALL" if command.startswith("GET") else "")
        text = f"CMD={command} ARG={rest}"
    return os.fsencode(text)


def _decode(args: argparse.Namespace) -> None:
    text = endpoints.given_key(args)
    key, first_problem, number = parse_key(text) if text else None, "", 0
    for number, passage in enumerate(_read(args.file), 1):
        if (problem := _problem(_print(passage, key, args))) and not first_problem:
            first_problem = f"frame {number}: {problem}"
    if first_problem or not number:
        raise WikibridgeError(first_problem or "there are no frames")


def _read(file: str) -> Iterator[wire.Passage]:
    with contextlib.ExitStack() as stack:
        source = cast(BufferedReader, sys.stdin.buffer)
        if file != "-":
            try:
                source = stack.enter_context(open(file, "rb"))
            except OSError as error:
                raise WikibridgeError(f"cannot read {file}: {error.strerror}") from None
        yield from wire.read_passages(source)


def _replay(args: argparse.Namespace) -> None:
    passages = [*_read(args.file)]
    if not passages or any(passage.sender for passage in passages):
        raise WikibridgeError(f"{args.file} must hold requests alone, as a finding of fuzz does")
    trio.run(_send_again, passages, args)


async def _send_again(passages: list[wire.Passage], args: argparse.Namespace) -> None:
    async with open_target(args) as target:

        def tell(body: bytes) -> None:
            _print(wire.Passage(encode_frame(body).decode("latin-1")), target.key, args)

        oracle = Oracle(target, args.job)
        await target.ready(args.wait)
        await oracle.begin(args.timeout)
        inputs = [Input.of(passage, target.signed) for passage in passages]
        if jobs := sorted({job for given in inputs for job in oracle.endangered(given)}):
            listed = shown_text(", ".join(jobs))
            raise WikibridgeError(f"not sent: it could change job {listed}. --job ID allows that")
        for number, given in enumerate(inputs, 1):
            if harm := await oracle.try_input(given, args.timeout, tell):
                raise WikibridgeError(f"frame {number}: {harm.kind}: {harm.message}")


def _relay(args: argparse.Namespace) -> None:
    listen, server = endpoints.local_address(args.listen), endpoints.address(args.address)
    with contextlib.ExitStack() as stack:
        recording = stack.enter_context(_open_recording(args.record)) if args.record else None

        def tell(passage: wire.Passage) -> None:
            if recording:
                _record(passage, recording, args.show_checksums)
            else:
                _print(passage, None, args)

        trio.run(_relay_until_stopped, listen, server, tell)


def _open_recording(path: str) -> BinaryIO:
    try:
        return open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        raise WikibridgeError(f"cannot write {path}: {error.strerror}") from None


def _record(passage: wire.Passage, recording: BinaryIO, reveal: bool) -> None:
    if not reveal:
        frame = conceal(passage.frame.encode("latin-1")).decode("latin-1")
        passage = msgspec.structs.replace(passage, frame=frame)
    try:
        recording.write(msgspec.json.encode(passage) + b"\n")
    except OSError as error:
        # The traffic matters more than its record.
        _tell_user(f"cannot write {recording.name}: {error.strerror}")


async def _relay_until_stopped(
    listen: tuple[str, int], server: tuple[str, int], tell: Callable[[wire.Passage], None]
) -> None:
    acceptor = Acceptor.on_port(*listen)
    if (listen[0], acceptor.port) == server:
        raise WikibridgeError("the relay would dial itself")
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        _tell_user(f"relaying to {server[0]}:{server[1]} from {listen[0]}:{acceptor.port}")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Relay(*server, tell, _tell_user).serve, acceptor)
            await anext(signals)
            nursery.cancel_scope.cancel()


def _tell_user(text: str) -> None:
    print(printable(text), file=sys.stderr)
