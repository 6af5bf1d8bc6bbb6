"""The policies in examples/, and every example in the pages on plugins."""

import random
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.bench import HOUR, MANAGER, Bench, nodes
from tests.support.bench import job as bench_job
from tests.support.daemon import ScriptedManager, job
from wikibridge.config import parse_settings
from wikibridge.daemon.plugins import load_plugins, plugin_warnings
from wikibridge.model import Node
from wikibridge.scheduler.interfaces import HOOKS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def loaded(name):
    """As the PLUGIN line at the top of the example loads it."""
    [line] = re.findall("PLUGIN .*", (EXAMPLES / name).read_text())
    plugins = load_plugins(parse_settings(line, "", EXAMPLES / "maui.cfg"), {})
    assert not plugin_warnings(plugins)
    return list(plugins.values())


def test_the_example_steers_a_real_daemon(tmp_path):
    shutil.copy(EXAMPLES / "site_policy.py", tmp_path)
    jobs = [
        job("nameless", WCLIMIT=90000),
        job("long", WCLIMIT=7200, PROJECT="climate"),
        job("short", WCLIMIT=600, PROJECT="climate"),
    ]
    with (
        ScriptedManager(["n1:STATE=Idle;CPROC=4;"], jobs) as manager,
        manager.daemon(tmp_path, "PLUGIN site_policy.py:SitePolicy") as daemon,
    ):
        daemon.until(lambda: len(manager.started) == 2)
        assert list(manager.started) == ["short", "long"]


def test_the_power_cap_holds_in_every_hour_and_is_used():
    pick, midnight = random.Random(1), int(datetime(2027, 1, 5).timestamp())
    jobs = [bench_job(f"j{n}", pick.choice((5, 10)), pick.randint(1, 5) * HOUR) for n in range(200)]
    bench = Bench("", nodes(30, 10), jobs, loaded("power_cap.py"), now=midnight)
    load = []
    for _ in range(24):
        bench.step()
        load.append(bench.cluster.accounting.procs)
        assert bench.scheduler.next_wakeup(MANAGER, bench.now) <= bench.now + HOUR
        bench.now += HOUR
        for name in [name for name, r in bench.cluster.started.items() if r.end <= bench.now]:
            bench.finish(name)
    assert load == [200] * 7 + [100] * 10 + [50] * 4 + [200] * 3


def test_predicted_backfill_starts_a_job_whose_limit_alone_would_not_fit():
    def backfilled(plugins):
        bench = Bench("", nodes(1, 2), [bench_job("old", ran=60, on={"n1": 1})], plugins)
        bench.finish("old")
        others = [bench_job("r", user="bob", on={"n1": 1}), bench_job("top", 2, waited=60)]
        bench.report(jobs=[*others, bench_job("a", 1, 9 * HOUR)])
        return list(bench.starts())

    assert (backfilled([]), backfilled(loaded("predicted_backfill.py"))) == ([], ["a"])


@pytest.mark.parametrize(
    ("wanted", "switches"),
    [
        ({"tasks": 8}, {"switch2"}),
        ({"tasks": 12}, {"switch0"}),
        ({"tasks": 16}, {"switch1", "switch2"}),
        ({"tasks": 3, "nodes": 3}, {"switch0"}),
        ({"tasks": 32}, {"switch0", "switch1", "switch2"}),
    ],
)
def test_a_job_lies_under_the_fewest_and_smallest_switches(wanted, switches):
    cluster = [Node(f"n{n}", procs=4, features=frozenset({f"switch{n % 3}"})) for n in range(8)]
    bench = Bench("NODEALLOCATIONPOLICY FIRSTAVAILABLE", cluster, [], loaded("few_switches.py"))
    bench.report(jobs=[bench_job("a", **wanted)])
    assert {f"switch{int(name[1:]) % 3}" for name in bench.starts()["a"]} == switches


def test_the_guide_has_a_working_example_of_every_hook():
    names = {}
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("plugin*.md"))
    for block in re.findall(r"```python\n(.*?)```", pages, re.S):
        exec(block, names)
    plugins = [
        each() for name, each in names.items() if isinstance(each, type) and name != "Refusal"
    ]
    assert all(any(hasattr(plugin, hook) for plugin in plugins) for hook in HOOKS)
    sizes = {"first": 5, "wide": 8, "wider": 8, "a": 1, "b": 2}
    extra = (("PROJECT", "lab"),)
    jobs = [bench_job(name, n, 300 if n > 2 else 60, extra=extra) for name, n in sizes.items()]
    for plugin in plugins:
        bench = Bench("", nodes(2), jobs, [plugin])
        assert "first" in bench.starts()
        bench.finish("first")
        assert not bench.scheduler.take_notices(), plugin
