"""showconfig, changeparam and the reference page, which share the parser's table."""

from pathlib import Path

import pytest

from wikibridge.config import ConfigError, change_parameter, parse_settings, show_settings
from wikibridge.config.parameters.credentials import Limit
from wikibridge.config.reference import reference

ROOT = Path(__file__).parents[2]
SITE = (ROOT / "tests" / "data" / "config" / "site.cfg").read_text()
MORE = """
RMCFG[far] TYPE=WIKI DIRECTION=IN
RMCFG[pool] TYPE=PILOT
SITECFG[s] PROVIDER=condor PREFIX="ssh -i 'my key' h" REQUIREMENTS='A == "b"'
AMCFG[b] FALLBACKACCOUNT=+low
USERCFG[bob] MAXJOB=-1 FSTARGET=900^ FLAGS=USERESERVED:night
SRCFG[night] TASKCOUNT=1 STARTTIME=22:00 ENDTIME=6:00 USERLIST=!bob,alice*,carol=
TIMEZONE UTC
PLUGIN own.py:Rule
JOBMAXOVERRUN -1
"""
PRIVATE = "CLIENTCFG[RM:far] CSKEY=correct-horse-battery"


@pytest.mark.parametrize("everything", [False, True])
def test_what_is_shown_reads_back_the_same(everything):
    settings = parse_settings(SITE + MORE, PRIVATE)
    text = "\n".join(map(" ".join, show_settings(settings, everything)))
    assert "horse" not in text
    assert parse_settings(text, PRIVATE) == settings


def test_rows():
    shown = dict(show_settings(parse_settings(SITE + "RMCFG[x] TYPE=mine PASSWORD=horse")))
    assert shown["ADMIN1"] == "maui root"
    assert shown["CLASSCFG[batch]"] == "FLAGS=PREEMPTEE MAXNODE[USER]=8 MAXPROC[USER:alice]=192"
    assert shown["RMCFG[x]"] == "TYPE=MINE PASSWORD=<hidden>"
    assert "SWAPWEIGHT" not in shown


def test_changes_build_on_each_other_and_reach_those_that_inherit():
    settings = parse_settings(SITE + MORE + "MAXPROCPERUSERCOUNT 2", PRIVATE)
    changed = change_parameter(settings, "queuetimeweight 7")
    changed = change_parameter(changed, "USERCFG[DEFAULT] MAXPROC=3")
    changed = change_parameter(changed, "SRCFG[debug] CLASSLIST=other")
    assert changed.priority.queue_time.weight == 7
    assert changed.credentials.get("user", "alice").limits["active", "PROC"] == Limit(3, 3)
    assert [grant.name for grant in changed.standing[0].classes] == ["other"]
    assert changed.managers == settings.managers


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("QUEUETIMEWEIGHT lots", "not a number"),
        ("QUEUETIMEWIEGHT 1", "nearest name is QUEUETIMEWEIGHT"),
        ("RESDEPTH 9", "no effect"),
        ("SERVERPORT 9", "restart"),
        ("PLUGIN os:system", "only in the file"),
        ("RMCFG[head] HOST=other", "only in the file"),
        ("FSDEPTH 1\nFSDECAY 1", "one parameter"),
    ],
)
def test_refused_changes(line, cause):
    with pytest.raises(ConfigError, match=cause):
        change_parameter(parse_settings(SITE), line)


def test_the_reference_page_is_current():
    assert (ROOT / "docs" / "parameters.md").read_text() == reference(), (
        "run: python -m wikibridge.config.reference > docs/parameters.md"
    )
