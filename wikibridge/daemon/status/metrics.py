"""Prometheus metrics. No label holds a job, a user or a node."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from wikibridge.control.requests import Section
from wikibridge.daemon.health import ManagerHealth
from wikibridge.daemon.status.sources import Overview
from wikibridge.daemon.status.tables import BACK_OFF, RULE, Nodes, Queue
from wikibridge.model import NodeState
from wikibridge.scheduler import Steps
from wikibridge.text import printable

_MANAGER_FIGURES = (
    ("polls", "polls_total", "Polls."),
    ("failed_polls", "failed_polls_total", "Polls that got no usable answer."),
    ("passes", "passes_total", "Scheduling cycles."),
    ("starts", "starts_total", "Jobs started."),
    ("failed_starts", "failed_starts_total", "Starts that failed."),
    ("rebuilds", "rebuilds_total", "Times that a bug made the scheduler rebuild its view."),
    ("poll_seconds", "last_poll_seconds", "How long the latest poll took."),
    ("pass_seconds", "last_pass_seconds", "How long the latest cycle took."),
    ("last_report", "last_report_timestamp_seconds", "When it last reported; 0 for never."),
    ("score", "score", "Falls with each failed start. Below 0 the manager backs off."),
)
_SITE_FIGURES = (
    ("score", "score", "The site's score."),
    ("backoff_left_s", "rest_seconds", "What is left of its back-off."),
    ("jobs", "jobs", "Jobs running there."),
    ("workers", "workers", "Workers connected."),
    ("queued_blocks", "queued_blocks", "Blocks that wait in its queue."),
    ("running_blocks", "running_blocks", "Blocks that run."),
)


class _Gathered(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def exposition(overview: Overview, queue: Queue | None, nodes: Nodes | None) -> Steps[bytes]:
    """A snapshot that cannot be had leaves its metrics out."""
    names = [manager.name for manager in overview.managers]
    metrics = [*_daemon(overview), *_managers(overview.managers), *_sites(overview.managers)]
    if queue:
        metrics += _queue(queue, names)
    if nodes:
        labels = {state.value: state.value.lower() for state in NodeState} | {BACK_OFF: "resting"}
        counts = (((m, label), nodes.counts[m, s]) for m in names for s, label in labels.items())
        metrics.append(_family("nodes", "Nodes.", ("manager", "state"), counts))
    yield
    registry = CollectorRegistry()
    registry.register(_Gathered(metrics))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _family(
    name: str, text: str, labels: Sequence[str], samples: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"wikibridge_{name}", text, labels=labels)
    for values, figure in samples:
        family.add_metric([printable(value) for value in values], figure)
    return family


def _single(name: str, text: str, figure: float) -> Metric:
    return _family(name, text, (), [((), figure)])


def _daemon(overview: Overview) -> Iterator[Metric]:
    yield _family("build_info", "The version.", ("version",), [((overview.version,), 1)])
    yield _single("healthy", "1 if /health answers 200.", overview.well)
    yield _single("paused", "1 if scheduling is paused.", overview.paused)
    yield _single("dropped_log_lines_total", "Lines that the log lost.", overview.dropped_log_lines)
    yield _single("processors", "Of the nodes that are up or hold jobs.", overview.usage.procs)
    yield _single("processors_used", "Processors that jobs hold.", overview.usage.active_procs)
    yield _single("gpus", "Of the nodes that are up or hold jobs.", overview.usage.gpus)
    yield _single("gpus_used", "GPUs that jobs hold.", overview.usage.active_gpus)


def _managers(managers: Sequence[ManagerHealth]) -> Iterator[Metric]:
    up = (((each.name,), each.state == "up") for each in managers)
    yield _family("manager_up", "1 if it answers and is not backing off.", ("manager",), up)
    for field, name, text in _MANAGER_FIGURES:
        figures = (((each.name,), getattr(each, field)) for each in managers)
        yield _family(f"manager_{name}", text, ("manager",), figures)
    detail = "jobs started without the scheduler"
    escapes = (((each.name,), each.details.get(detail, 0)) for each in managers)
    text = "Jobs that started without the scheduler."
    yield _family("manager_escaped_jobs_total", text, ("manager",), escapes)


def _sites(managers: Sequence[ManagerHealth]) -> Iterator[Metric]:
    if sites := [
        (pool.name, site)
        for pool in managers
        if pool.elastic
        for site in pool.details.get("sites", ())
    ]:
        for field, name, text in _SITE_FIGURES:
            figures = (((pool, site["name"]), site[field]) for pool, site in sites)
            yield _family(f"site_{name}", text, ("manager", "site"), figures)


def _queue(queue: Queue, managers: Sequence[str]) -> Iterator[Metric]:
    counts = (((m, s), queue.counts[m, s]) for m in managers for s in get_args(Section))
    yield _family("jobs", "Unfinished jobs, as showq divides them.", ("manager", "section"), counts)
    groups = queue.table.groups.items()
    rules = (((n.removeprefix(RULE),), len(rows)) for n, rows in groups if n.startswith(RULE))
    yield _family("waiting_jobs", "Jobs by the rule that keeps them waiting.", ("rule",), rules)
    yield _single("gpus_wanted", "GPUs that idle jobs ask for.", queue.gpus_wanted)
    longest = queue.table.time - queue.waiting_since if queue.waiting_since else 0
    yield _single("longest_wait_seconds", "The wait so far of the oldest idle job.", longest)
