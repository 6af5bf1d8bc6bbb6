"""The HTML report: one file, with no script and no outside asset."""

import jinja2

from wikibridge.simulator import charts, tables
from wikibridge.simulator.results import SLOWDOWN_THRESHOLD
from wikibridge.simulator.study import Study
from wikibridge.text import printable

_COLOURS = ("#6b7a8c", "#0b74de", "#e0781a", "#1f9d6b", "#b5489a", "#d43f3f", "#21b8c7", "#7d5ce0")
_RECORDED = "#c9a227"
_GOLDEN_ANGLE = 137.5
"""Steps of this many degrees keep any number of hues apart."""


def _colours(policies: int) -> list[str]:
    more = range(policies - len(_COLOURS))
    return [*_COLOURS, *(f"hsl({(90 + n * _GOLDEN_ANGLE) % 360:.0f} 55% 38%)" for n in more)]


def render(study: Study, users: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    results = study.columns
    colours = [_RECORDED] * bool(study.recorded) + _colours(len(study.results))
    overall, *details = tables.compare(study, users)
    return environment.get_template("report.html").render(
        title=printable(study.workload.name),
        introduction=tables.introduce(study),
        conclusions=tables.conclude(study),
        policies=[printable(result.name) for result in results],
        colours=colours,
        overall=overall,
        details=details,
        charts=charts.draw(results),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        threshold=SLOWDOWN_THRESHOLD,
    )
