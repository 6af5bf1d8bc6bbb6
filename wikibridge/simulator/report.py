"""The HTML report: one file, with no script and no outside asset."""

from collections.abc import Sequence

import jinja2

from wikibridge.simulator import charts, tables
from wikibridge.simulator.results import SLOWDOWN_THRESHOLD, Result
from wikibridge.simulator.workload import Workload
from wikibridge.text import printable

_COLOURS = ("#6b7a8c", "#0b74de", "#e0781a", "#1f9d6b", "#b5489a", "#a08a00")


def render(workload: Workload, results: Sequence[Result], users: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    overall, *details = tables.compare(results, users)
    return environment.get_template("report.html").render(
        title=printable(workload.name),
        introduction=tables.introduce(workload, results),
        policies=[printable(result.name) for result in results],
        colours=[_COLOURS[index % len(_COLOURS)] for index in range(len(results))],
        overall=overall,
        details=details,
        charts=charts.draw(results),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        threshold=SLOWDOWN_THRESHOLD,
    )
