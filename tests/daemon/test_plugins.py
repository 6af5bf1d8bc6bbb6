import pytest
from structlog.testing import capture_logs

from wikibridge.config import ConfigError, parse_settings, show_settings
from wikibridge.daemon.plugins import load_plugins, plugin_warnings
from wikibridge.errors import WikibridgeError

SOURCE = """
from pathlib import Path

class Good:
    def prioritize(self, jobs, priority):
        return priority

class Other(Good):
    pass

class Takes(Good):
    def __init__(self, watts: int, table: Path | None = None, dry: bool = False, note=""):
        self.given = watts, table, dry, note

class Empty:
    pass

class British:
    def prioritise(self, jobs, priority):
        return priority

class HalfRight(Good):
    def score_node(self, offer):
        pass

    def funds(self, account):
        pass

    def load_prices(self):
        pass

instance = Good()
"""


@pytest.fixture(autouse=True)
def load(tmp_path, monkeypatch):
    (tmp_path / "site_plugins.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def load(*lines, loaded=None):
        text = "".join(f"PLUGIN {line}\n" for line in lines)
        return load_plugins(parse_settings(text, "", tmp_path / "maui.cfg"), loaded or {})

    return load


@pytest.fixture
def _installed(tmp_path):
    info = tmp_path / "site_policy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: site-policy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[wikibridge.plugins]\ngood = site_plugins:Good\nbroken = no_such_module:Policy\n"
    )


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize("named", [[], ["good"], ["site_plugins:Good"]])
def test_an_installed_plugin_loads_once_and_a_broken_one_is_left_out(named, load):
    with capture_logs() as events:
        assert list(load(*named)) == ["good"]
    assert [event["plugin"] for event in events] == ["broken"]


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize("name", ["broken", "absent", "collections:Absent", "/absent.py:Policy"])
def test_a_named_plugin_must_load(name, load):
    with pytest.raises(WikibridgeError, match=f"PLUGIN {name} does not load"):
        load(name)


def test_a_reload_keeps_the_instances_whose_lines_are_unchanged(load):
    first = load("site_plugins:Good, site_plugins:Other", "site_plugins:Takes watts=1")
    second = load("site_plugins:Good", "site_plugins:Takes watts=2", loaded=first)
    kept, renewed = second.values()
    assert kept is first["site_plugins:Good"]
    assert renewed.given[0] == 2


def test_arguments_take_the_types_of_the_constructor(load, tmp_path):
    line = 'site_plugins.py:Takes WATTS=500 table=prices.csv dry=TRUE note="a, b" site_plugins:Good'
    takes, _ = load(line).values()
    assert takes.given == (500, tmp_path / "prices.csv", True, "a, b")


def test_arguments_survive_showconfig():
    settings = parse_settings('PLUGIN a:B x=1,2 note="a b"\nPLUGIN c:D')
    shown = dict(show_settings(settings))["PLUGIN"]
    assert parse_settings(f"PLUGIN {shown}").server.plugins == settings.server.plugins


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("site_plugins:Takes watts=many", "its argument watts is wrong: Expected `int`"),
        ("site_plugins:Takes", "missing 1 required positional argument: 'watts'"),
        ("site_plugins:Takes watts=1 colour=red", "unexpected keyword argument 'colour'"),
        ("site_plugins.py", "name its class too, as in site_plugins.py:MyPolicy"),
        ("site_plugins:instance watts=1", "it is no class"),
        ("site_plugins:Empty", "it has no hook: the hooks are admit, "),
        ("site_plugins:British", "no hook: prioritise is never called; the hook is prioritize"),
    ],
)
def test_a_plugin_that_cannot_work_is_refused_with_the_cause(line, cause, load):
    with pytest.raises(WikibridgeError, match=cause):
        load(line)


def test_an_argument_needs_a_plugin(load):
    with pytest.raises(ConfigError, match="name the plugin before its argument watts=1"):
        load("watts=1")


def test_an_edit_that_a_reload_does_not_read_is_a_warning(load, tmp_path):
    plugins = load("site_plugins.py:Good")
    (tmp_path / "site_plugins.py").write_text(SOURCE)
    assert not plugin_warnings(plugins)
    (tmp_path / "site_plugins.py").write_text(SOURCE.replace("return priority", "return -priority"))
    (warning,) = plugin_warnings(load("site_plugins.py:Good", loaded=plugins))
    assert "the old code runs until the daemon is restarted" in warning


def test_a_near_miss_is_a_warning(load):
    assert plugin_warnings(load("site_plugins:HalfRight", "site_plugins:Good")) == [
        "PLUGIN site_plugins:HalfRight: score_node is never called; the hook is score_nodes",
        "PLUGIN site_plugins:HalfRight: it is no bank without lien and debit",
    ]


@pytest.mark.parametrize(
    "hook", ["def check(self, job): pass", "async def admit(self, job): pass", "backfill = True"]
)
def test_a_hook_that_cannot_be_called_is_refused_at_its_own_line(hook, load, tmp_path):
    (tmp_path / "odd.py").write_text(f"class Odd:\n    {hook}\n")
    with pytest.raises(WikibridgeError, match=r"maui.cfg:1: .* def \w+\(self, job"):
        load("odd.py:Odd", "site_plugins:Good")
