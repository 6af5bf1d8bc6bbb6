"""`wikibridge demo`: watch the daemon schedule a few real processes."""

import argparse
import signal
import tempfile
from pathlib import Path

import trio
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from wikibridge.cli.tools.demo_cluster import PROCS, DemoCluster, Row, open_cluster
from wikibridge.errors import WikibridgeError
from wikibridge.model import JobState
from wikibridge.text import format_duration

PATIENCE = 120
_STYLES = {JobState.IDLE: "yellow", JobState.RUNNING: "bold green", JobState.COMPLETED: "dim"}
INTRODUCTION = f"""\
A scheduler is starting. This machine dials in over the Wiki protocol, proves
its key, and offers one node of {PROCS} processors. The jobs are real processes.
"""
CONCLUSION = """\
{backfilled} jumped the queue: its time limit showed that it would end
before the processors were due to a job ahead of it. That is backfill.

To run your own jobs:     wikibridge serve
and in another terminal:  wikibridge submit --wait -- echo hello"""


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options, and reads no maui.cfg."""


def run(args: argparse.Namespace) -> int:
    console = Console(highlight=False, markup=False)
    console.print(INTRODUCTION)
    with tempfile.TemporaryDirectory(prefix="wikibridge-demo-") as folder:
        rows = trio.run(_demonstrate, console, Path(folder))
    if rows is None:
        return 130
    if failed := [row.job.name for row in rows if row.job.exit_code != 0]:
        raise WikibridgeError(f"these jobs did not succeed: {', '.join(failed)}")
    console.print(f"\nAll {len(rows)} jobs completed.\n")
    if backfilled := " and ".join(row.job.name for row in rows if row.backfilled):
        console.print(CONCLUSION.format(backfilled=backfilled))
    return 0


async def _demonstrate(console: Console, folder: Path) -> list[Row] | None:
    """Return the jobs as they ended, or None if a signal came first."""
    rows = None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with open_cluster(folder) as cluster, trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            await _watch(console, cluster)
            rows = cluster.rows()
            nursery.cancel_scope.cancel()
    return rows


async def _watch(console: Console, cluster: DemoCluster) -> None:
    """Redraw the queue on a terminal; elsewhere, print a line for each change."""
    began = trio.current_time()
    told: dict[str, JobState] = {}
    with Live(console=console, auto_refresh=False) as live:
        while True:
            rows, elapsed = cluster.rows(), trio.current_time() - began
            live.update(_table(rows), refresh=True)
            for row in () if console.is_interactive else rows:
                if row.note and told.get(row.job.id) is not row.job.state:
                    told[row.job.id] = row.job.state
                    note = f"exit code {row.job.exit_code}" if row.job.state.finished else row.note
                    line = f"{elapsed:4.1f} s  {row.job.name:<11} {row.job.state:<9} {note}"
                    console.print(line, soft_wrap=True)
            if cluster.finished or elapsed > PATIENCE:
                return
            await trio.sleep(0.1)


def _table(rows: list[Row]) -> Table:
    busy = sum(row.job.procs for row in rows if row.job.state is JobState.RUNNING)
    table = Table(box=box.SIMPLE_HEAD, caption=f"{busy} of {PROCS} processors busy")
    for heading in ("Job", "Name", "Procs", "Limit"):
        table.add_column(heading, no_wrap=True)
    table.add_column("State", width=len(JobState.COMPLETED))
    table.add_column("Why", ratio=1)
    for job, note, backfilled in rows:
        table.add_row(
            job.id,
            job.name,
            str(job.procs),
            format_duration(job.wclimit),
            Text(job.state, _STYLES.get(job.state, "red")),
            Text(note, "bold cyan" if backfilled else ""),
        )
    return table
