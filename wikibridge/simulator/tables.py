"""The side-by-side tables, as text cells that the terminal and the HTML report both show."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from wikibridge.simulator import findings
from wikibridge.simulator.results import Result, Waits, size_classes
from wikibridge.simulator.study import Study
from wikibridge.simulator.workload import describe_counts
from wikibridge.text import counted, format_duration, printable


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    """In each row, as in the header, the first `labels` cells are words and the rest figures."""
    labels: int = 1


_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "jobs": ("Jobs", "{:,}".format),
    "mean_wait_s": ("Mean wait", format_duration),
    "median_wait_s": ("Median wait", format_duration),
    "p90_wait_s": ("90th percentile", format_duration),
    "p99_wait_s": ("99th percentile", format_duration),
    "max_wait_s": ("Longest wait", format_duration),
    "mean_bounded_slowdown": ("Slowdown", "{:,.1f}".format),
    "utilisation": ("Utilisation", "{:.1%}".format),
    "gpu_jobs": ("GPU jobs", "{:,}".format),
    "gpu_mean_wait_s": ("GPU jobs' mean wait", format_duration),
    "gpu_hours": ("GPU hours", "{:,.1f}".format),
    "gpu_utilisation": ("GPU utilisation", "{:.1%}".format),
}
_GROUP_FIGURES = ("jobs", "mean_wait_s", "max_wait_s", "mean_bounded_slowdown", "utilisation")


def introduce(study: Study) -> list[str]:
    """Say what was simulated, and whatever a reader must know to trust the figures."""
    workload, results, gpus = study.workload, study.results, study.cluster.gpus
    with_gpus = f" and {gpus:,} GPU{'s' * (gpus > 1)}" if gpus else ""
    lines = [
        f"{counted(len(workload.jobs), 'job', ',')} on"
        f" {counted(results[0].cluster_procs, 'processor', ',')}{with_gpus}"
        f" ({describe_counts(workload.counts)}).",
        *workload.notes,
        *(f"{result.name}: {note}" for result in results for note in result.notes),
    ]
    lines += [
        f"{result.name}: no likely start, since too few jobs had finished before those sampled."
        for result in results
        if result.forecasts and not result.summary.forecast
    ]
    return [printable(line) for line in lines]


def conclude(study: Study) -> list[str]:
    return [printable(line) for line in findings.in_words(study.fit, study.results)]


def compare(study: Study, users: int, changes: int | None = None) -> list[Table]:
    """Every table that has rows.

    `users` is how many of the busiest to show, and `changes` how many who gain or lose, if not all.
    """
    results = study.columns
    sizes = [label for label, _, _ in size_classes(results[0].cluster_procs)]
    jobs_of = Counter(entry.job.user for entry in study.workload.jobs)
    everyone = [user for user, _ in jobs_of.most_common()]
    tables = [
        _overall(results),
        _never_ran(results),
        _forecasts(results),
        *(table for effect in findings.effects(study.results) for table in _who(effect, changes)),
        _groups(
            "By job size",
            "Processors",
            sizes,
            [(each.name, each.summary.by_size, each.never_ran_by_size()) for each in results],
        ),
        _groups(
            "By user" if len(everyone) <= users else f"By user (the {users} with most jobs)",
            "User",
            everyone[:users],
            [(each.name, each.summary.by_user, each.never_ran_by_user()) for each in results],
        ),
    ]
    return [table for table in tables if table.rows]


def _cell(figures: Waits, name: str) -> str:
    value = getattr(figures, name)
    return "-" if value is None else _FIGURES[name][1](value)


def _overall(results: Sequence[Result]) -> Table:
    summaries = [result.summary for result in results]
    rows = [
        [title, *(_cell(summary, name) for summary in summaries)]
        for name, (title, _) in _FIGURES.items()
        if not name.startswith("gpu") or any(each.gpu_jobs for each in summaries)
    ]
    if any(result.stopped for result in results):
        rows.append(["Never ran", *(f"{len(result.stopped):,}" for result in results)])
    if any(result.preemptions for result in results):
        rows.append(["Preemptions", *(f"{result.preemptions:,}" for result in results)])
    return Table("All jobs", ["", *(printable(result.name) for result in results)], rows)


def _forecasts(results: Sequence[Result]) -> Table:
    rows = [
        [
            *(printable(result.name), f"{told.jobs:,}", format_duration(told.limit_mean_error_s)),
            *(format_duration(told.mean_error_s), f"{told.within_range:.0%}"),
        ]
        for result in results
        if (told := result.summary.forecast)
    ]
    header = ["Policy", "Jobs", "Start on limits off by", "Likely start off by", "In range"]
    return Table("Forecasts, and their mean errors", header, rows)


def _who(effect: findings.Effect, most: int | None) -> Iterator[Table]:
    policy, baseline = printable(effect.policy), printable(effect.baseline)
    for verb, changes in (("longer", effect.lose), ("less", effect.gain)):
        rows = [
            [
                *(printable(each.user) or "(unknown)", f"{each.jobs:,}"),
                *map(format_duration, (each.before_s, each.after_s, each.after_s - each.before_s)),
            ]
            for each in changes[:most]
        ]
        count = f"{len(changes):,} of {effect.users:,}"
        count += f"; the {len(rows)} most affected" if len(rows) < len(changes) else ""
        header = ["User", "Jobs", f"Mean wait, {baseline}", policy, "Change"]
        yield Table(f"Users who wait {verb} under {policy} ({count})", header, rows)


def _never_ran(results: Sequence[Result]) -> Table:
    rows = []
    for result in results:
        examples = dict(reversed(result.stopped.values()))
        for rule, count in result.summary.never_ran.items():
            rows.append([*map(printable, (result.name, rule, examples[rule])), f"{count:,}"])
    title = "Jobs that never ran, and are in no wait or slowdown"
    return Table(title, ["Policy", "Rule", "For example", "Jobs"], rows, labels=3)


def _groups(
    title: str,
    kind: str,
    names: Sequence[str],
    policies: Sequence[tuple[str, dict[str, Waits], Counter[str]]],
) -> Table:
    """Each policy comes with its groups' figures, and how many jobs of each never ran."""
    rows, any_lost = [], any(lost for _, _, lost in policies)
    for name in names:
        label = printable(name) or "(unknown)"
        for policy, groups, lost in policies:
            if name in groups or lost[name]:
                cells = [_cell(groups.get(name, Waits()), figure) for figure in _GROUP_FIGURES]
                rows.append([label, printable(policy), *cells, *[f"{lost[name]:,}"] * any_lost])
                label = ""
    header = [kind, "Policy", *(_FIGURES[figure][0] for figure in _GROUP_FIGURES)]
    return Table(title, header + ["Never ran"] * any_lost, rows, labels=2)
