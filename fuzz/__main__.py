"""Fuzz the parsers. A finding is saved under fuzz/findings, where the tests replay it."""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import corpus
from fuzz.harnesses import HARNESSES
from wikibridge.config.parameters.table import parameters
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS


def write_dictionary(harness: str, path: Path) -> None:
    """Give libFuzzer the keywords, which it cannot learn through regular expressions."""
    text = b" ".join(seed.read_bytes() for seed in corpus.kept_inputs(harness)).decode("latin-1")
    words = set(re.findall(r"[A-Za-z_]{2,30}[=:\[]?", text))
    if harness.startswith("records"):
        words |= {f";{field.name}=" for field in (*NODE_FIELDS, *JOB_FIELDS)}
    if harness == "maui-cfg":
        words |= {f"{name} " for name in parameters()}
    path.write_text("".join(f'"{word}"\n' for word in sorted(words)))


def run(harness: str, seconds: int) -> bool:
    grown = corpus.grown(harness)
    log, dictionary = grown.with_suffix(".log"), grown.with_suffix(".dict")
    for folder in (grown, corpus.findings(harness)):
        folder.mkdir(parents=True, exist_ok=True)
    write_dictionary(harness, dictionary)
    command = [
        *(sys.executable, "-m", "fuzz.worker", harness),
        *(grown, corpus.seeds(harness), corpus.findings(harness)),
        f"-max_total_time={seconds}",
        f"-artifact_prefix={corpus.findings(harness)}/",
        f"-dict={dictionary}",
        *("-max_len=4096", "-rss_limit_mb=512", "-timeout=300", "-report_slow_units=300"),
        "-print_final_stats=1",
    ]
    with log.open("wb") as output:
        worker = subprocess.run(command, stdout=output, stderr=output, cwd=corpus.ROOT.parent)
    text = log.read_text(errors="replace")
    runs = (["0", *re.findall(r"number_of_executed_units: (\d+)", text)])[-1]
    edges = (["0", *re.findall(r" cov: (\d+)", text)])[-1]
    verdict = f"FAILED, see {log}" if worker.returncode else "ok"
    print(f"{harness:14} {int(runs):>12,} executions {edges:>5} edges  {verdict}", flush=True)
    return worker.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("harnesses", nargs="*", help=f"default: all of {', '.join(HARNESSES)}")
    parser.add_argument("--seconds", type=int, default=600, help="for each harness (600)")
    parser.add_argument("--jobs", type=int, default=1, help="harnesses at a time (1)")
    args = parser.parse_args()
    if unknown := set(args.harnesses) - set(HARNESSES):
        parser.error(f"no such harness: {', '.join(sorted(unknown))}")
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(lambda name: run(name, args.seconds), args.harnesses or HARNESSES))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
