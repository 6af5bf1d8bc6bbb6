"""FSSECONDARYGROUPS."""

import grp
import pwd

import pytest

from tests.support.bench import Bench, job, nodes, settings
from wikibridge.daemon.plugins import load_plugins
from wikibridge.daemon.secondary_groups import SecondaryGroups

CONFIG = """FSSECONDARYGROUPS TRUE
GROUPCFG[plain] MAXJOB=9
GROUPCFG[gone] FSTARGET=10
GROUPCFG[physics] FSTARGET=40 MAXJOB=1
GROUPCFG[biology] FSTARGET=40"""


@pytest.fixture
def members(monkeypatch):
    listed = {name: ["alice"] for name in ("users", "plain", "physics", "biology")}

    def group(name):
        return grp.struct_group(
            (name, "x", list(listed).index(name) if listed[name] else 9, listed[name])
        )

    monkeypatch.setattr(grp, "getgrnam", group)
    monkeypatch.setattr(pwd, "getpwnam", lambda name: pwd.struct_passwd((name, "", 1, 0, *"abc")))
    return listed


def test_a_job_counts_for_the_first_group_with_a_target(members):
    waiting = [job("a"), job("b"), job("chose", group="biology"), job("bob", user="bob")]
    bench = Bench(CONFIG, nodes(1), waiting, list(load_plugins(settings(CONFIG), {}).values()))
    assert list(bench.starts()) == ["a", "chose", "bob"]
    assert "MAXJOB for group physics" in bench.reason("b").text
    for name in ("a", "chose", "bob"):
        bench.finish(name)
    assert [each.group for each in bench.store()] == ["physics", "biology", "users"]


def test_a_new_member_is_noticed_in_time(members):
    now = 0
    groups = SecondaryGroups(settings(CONFIG), lambda: now)
    assert groups.admit(job("a", user="bob")).group == "users"
    members["biology"].append("bob")
    now = 300
    assert groups.admit(job("a", user="bob")).group == "biology"
