"""`wikibridge fuzz`: send malformed requests to a resource manager on this machine."""

import argparse
import os
import secrets
import shlex
import signal
import sys
from pathlib import Path

import msgspec
import trio

from wikibridge.cli import endpoints
from wikibridge.cli.display import show
from wikibridge.cli.tools.managers import add_manager, open_target
from wikibridge.conformance.evidence import shown
from wikibridge.conformance.fuzzing import corpus
from wikibridge.conformance.fuzzing.campaign import Bounds, Campaign, Finding
from wikibridge.conformance.fuzzing.process import ManagerProcess
from wikibridge.errors import WikibridgeError
from wikibridge.text import counted, printable_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_manager(parser)
    add, seconds, bounds = parser.add_argument, endpoints.seconds, Bounds()
    add(
        "--run",
        metavar="COMMAND",
        help="start the manager with this, and again after a crash or hang",
    )
    add("--job", action="append", default=[], metavar="ID", help="commands may CHANGE this job")
    add("--seed", type=int, help="repeat the inputs of an earlier run (default: a new one)")
    add("--count", type=_count, default=bounds.count, help="the most inputs (default: 1000000)")
    add("--seconds", type=seconds, default=bounds.seconds, help="how long to send (default: 60)")
    meaning = "how long to shrink a finding (default: 30)"
    add(
        "--shrink-seconds",
        type=seconds,
        default=bounds.shrink_seconds,
        metavar="SECONDS",
        help=meaning,
    )
    add("--out", type=Path, metavar="FILE", help="for a finding (default: fuzz-SEED.jsonl)")
    add("--json", action="store_true", help="print the result as JSON")
    add("--export", type=Path, metavar="DIR", help="only write a seed corpus for another fuzzer")


def _count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return number


def run(args: argparse.Namespace) -> int:
    if args.export:
        return _export(args.export, args.seed or 0)
    bounds = Bounds(
        seed=secrets.randbelow(10**6) if args.seed is None else args.seed,
        count=args.count,
        seconds=args.seconds,
        shrink_seconds=args.shrink_seconds,
        timeout=args.timeout,
        wait=args.wait,
        jobs=tuple(args.job),
    )
    # The environment is copied before the key is taken out of it, since the manager needs that too.
    process = ManagerProcess(args.run, dict(os.environ)) if args.run else None
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        campaign, finding, signed = trio.run(_fuzz, args, bounds, process)
    finally:
        signal.signal(signal.SIGTERM, previous)
        if process:
            process.stop()
    path = args.out or Path(f"fuzz-{bounds.seed}.jsonl")
    _publish(campaign, finding, bounds.seed, path, args)
    if finding is None:
        return 0
    _save(finding, signed, path)
    sys.stdout.flush()
    raise WikibridgeError(f"{finding.harm.kind}: {finding.harm.message}")


async def _fuzz(
    args: argparse.Namespace, bounds: Bounds, process: ManagerProcess | None
) -> tuple[Campaign, Finding | None, bool]:
    async with open_target(args) as target:
        campaign = Campaign(target, bounds, process)
        return campaign, await campaign.run(), target.signed


def _export(folder: Path, seed: int) -> int:
    try:
        print(f"wrote {counted(corpus.export(folder, seed), 'seed')} and wiki.dict")
    except OSError as error:
        raise WikibridgeError(f"cannot write {error.filename}: {error.strerror}") from None
    return 0


def _save(finding: Finding, signed: bool, path: Path) -> None:
    passages = (given.passage(signed) for given in finding.inputs)
    try:
        path.write_bytes(b"".join(msgspec.json.encode(passage) + b"\n" for passage in passages))
    except OSError as error:
        raise WikibridgeError(f"cannot write {path}: {error.strerror}") from None


def _publish(
    campaign: Campaign, finding: Finding | None, seed: int, path: Path, args: argparse.Namespace
) -> None:
    inputs = [shown(given.data) for given in finding.inputs] if finding else []
    if args.json:
        found = finding and {
            **msgspec.structs.asdict(finding.harm),
            "inputs": inputs,
            "reproduced": finding.reproduced,
            "file": str(path),
        }
        result = {"seed": seed, "sent": campaign.sent, "remark": campaign.remark, "finding": found}
        sys.stdout.buffer.write(printable_json(msgspec.json.encode(result)) + b"\n")
        return
    lines = [f"seed {seed}: {counted(campaign.sent, 'input')}, {'a' if finding else 'no'} finding"]
    lines += [campaign.remark] * bool(campaign.remark)
    if finding:
        lines.append(f"{finding.harm.kind}: {finding.harm.message}")
        lines += [f"  input  {text}" for text in inputs]
        if not finding.reproduced:
            cure = (
                "the failure did not recur" if args.run else "--run lets fuzz restart the manager"
            )
            lines.append(f"This is the last input as it was sent, not shrunk: {cure}.")
        where = [args.address] if args.listen is None else ["--listen", args.listen or args.address]
        key = ["--key-file", args.key_file] if args.key_file else ["--key", "KEY"] * bool(args.key)
        words = ["wire", "replay", path, *where, *(["--unsigned"] if args.unsigned else key)]
        words += ["--timeout", f"{args.timeout:g}"] * (args.timeout != Bounds().timeout)
        words += ["--name", args.name] * bool(args.name)
        words += [word for job in args.job for word in ("--job", job)]
        lines.append("Replay it with: wikibridge " + shlex.join(str(w) for w in words if w))
    show(lines)
