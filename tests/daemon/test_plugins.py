import collections

import pytest
from structlog.testing import capture_logs

from wikibridge.daemon.plugins import load_plugins
from wikibridge.errors import WikibridgeError


@pytest.fixture
def _installed(tmp_path, monkeypatch):
    info = tmp_path / "site_policy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: site-policy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[wikibridge.plugins]\ngood = collections:Counter\nbroken = no_such_module:Policy\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize("named", [[], ["good"], ["collections:Counter"]])
def test_an_installed_plugin_loads_once_and_a_broken_one_is_left_out(named):
    with capture_logs() as events:
        assert load_plugins(named, {}) == {"good": collections.Counter()}
    assert [event["plugin"] for event in events] == ["broken"]


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize("name", ["broken", "absent", "collections:Absent", "/absent.py:Policy"])
def test_a_named_plugin_must_load(name):
    with pytest.raises(WikibridgeError, match=f"PLUGIN {name} does not load"):
        load_plugins([name], {})


def test_a_reload_keeps_the_instances_that_are_still_named():
    first = load_plugins(["collections:Counter", "collections:deque"], {})
    second = load_plugins(["collections:Counter"], first)
    assert list(second) == ["collections:Counter"]
    assert second["collections:Counter"] is first["collections:Counter"]
