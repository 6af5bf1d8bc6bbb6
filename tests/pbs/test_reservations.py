"""OpenPBS's reservations in the forms that only its own scheduler, or a moment, gives them."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from wikibridge.adapters.pbs.openpbs.reservations import read_reservation
from wikibridge.adapters.pbs.openpbs.vnodes import Vnode
from wikibridge.adapters.pbs.resources import Resource
from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.model import Node

PARIS = ZoneInfo("Europe/Paris")
FRIDAY = int(datetime(2027, 3, 26, 9, tzinfo=PARIS).timestamp())
VNODES = {name: Vnode(Node(name, host=name[0])) for name in ("a0", "a1", "b0")}
SITE = PbsSite(resources={"ncpus": Resource("long", "hnq")})
STANDING = {
    "reserve_rrule": "FREQ=WEEKLY;BYDAY=MO,FR;UNTIL=20270403T000000",
    "reserve_timezone": "Europe/Paris",
    "reserve_count": "4",
    "reserve_index": "2",
    "reserve_execvnodes": "4#(a0:ncpus=1){0-1, 3}(b0:ncpus=1){2}",
}


def read(queue="S1", **attributes):
    times = {"reserve_start": str(FRIDAY), "reserve_end": str(FRIDAY + 600)}
    usual = {"queue": queue, "reserve_state": "2", "resv_nodes": "(a0:ncpus=1)"}
    return read_reservation(f"{queue}.s", usual | times | attributes, VNODES, SITE)


def test_later_periods_keep_their_own_vnodes_and_the_hour_across_summer_time():
    periods = read(**STANDING).periods
    starts = [f"{datetime.fromtimestamp(period.start, PARIS):%a %H}" for period in periods]
    assert starts == ["Fri 09", "Mon 09", "Fri 09"]
    assert [(p.name, *p.nodes) for p in periods] == [("S1", "a0"), ("S1#1", "b0"), ("S1", "a0")]


@pytest.mark.parametrize("odd", [{"reserve_timezone": "Mars/Olympus"}, {"reserve_rrule": "FREQ=X"}])
def test_a_rule_that_cannot_be_read_is_denied_or_else_kept_a_period_at_a_time(odd):
    assert [period.nodes for period in read(**STANDING | odd).periods] == [("a0",)]
    assert read(**STANDING | odd, reserve_state="1").asked.job.blocked


def test_an_exclusive_host_is_kept_whole():
    (period,) = read(**{"Resource_List.place": "exclhost"}).periods
    assert (period.nodes, period.parts) == (("a0", "a1"), ())


def test_a_maintenance_reservation_is_never_answered():
    assert read("M1", reserve_state="1").asked is None
