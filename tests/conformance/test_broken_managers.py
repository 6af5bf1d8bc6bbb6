"""Managers that are each broken in one way fail the matching check, and no other MUST."""

import math
import re

import pytest

from tests.support.conform import classic_report, failures, inbound_report, result
from tests.support.wiki_peers import listing
from wikibridge.conformance import listings
from wikibridge.conformance.checks import MUST, Check, reference
from wikibridge.conformance.fake import Fault

DONE = Fault(reply="SC=0 RESPONSE=done")
REFUSED = Fault(reply="SC=-1 RESPONSE=no")
SHORT_TIMEOUT = 0.3


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    """They show faults of the connection, which are not those of these managers."""
    for pause in ("tap._PAUSE", "probes._PAUSE_TO_DIE", "redials._SECOND_CALL_SECONDS"):
        monkeypatch.setattr(f"wikibridge.conformance.{pause}", 0)


def edit(old, new):
    return Fault(replace=(old, new))


def header(change):
    return Fault(frame=lambda frame: b"%08d" % (int(frame[:8]) + change) + frame[8:])


def jobs(*records):
    return Fault(reply=listing(*records))


def upper_case_checksum(frame):
    return re.sub(rb"CK=\w+", lambda found: found[0].upper().replace(b"0", b"A"), frame)


CLASSIC_ONLY = [
    ("frame.length", "GETJOBS", header(+5)),
    ("frame.length", "GETJOBS", header(-5)),
    ("frame.length", "GETJOBS", Fault(frame=lambda frame: b"99999999\n" + frame[9:] * 20_000)),
    ("signature.envelope", "GET", Fault(unsigned=True)),
    ("signature.envelope", "GET", Fault(frame=lambda frame: frame.replace(b"AUTH=", b"USER="))),
    ("signature.checksum", "GETJOBS", Fault(key="43")),
    ("signature.checksum", "GETJOBS", Fault(frame=upper_case_checksum)),
    ("signature.time", "GET", Fault(skew=-4000)),
    ("signature.time", "GET", Fault(skew=4000)),
    ("signature.clock", "GET", Fault(skew=400)),
    ("frame.alone", "GET", Fault(frame=lambda frame: frame + b"\n")),
    ("frame.size", "GETJOBS ARG=0:ALL", edit("IWD=", "IWD=" + "x" * (2 << 20))),
]
EITHER = [
    ("connection.answers", "GETJOBS", Fault(hang_up=True)),
    ("frame.header", "GETJOBS", Fault(frame=lambda frame: frame[9:])),
    ("frame.header", "GETNODES", Fault(frame=lambda frame: bytes(range(256)))),
    ("frame.header", "GETNODES", Fault(frame=lambda frame: frame.lstrip(b"0"))),
    ("reply.status", "GETJOBS", edit("SC=0 ", "")),
    ("reply.status", "GETJOBS", edit("SC=0", "SC=ok")),
    ("reply.listing", "GETJOBS", REFUSED),
    ("reply.listing", "GETNODES", DONE),
    ("reply.count", "GETJOBS", edit("ARG=2", "ARG=3")),
    ("reply.count", "GETNODES", edit("ARG=2", "ARG=1")),
    ("reply.count", "GETNODES", edit("ARG=2#", "ARG=")),
    ("record.id", "GETJOBS", edit("#2:", "#")),
    ("record.id", "GETJOBS", edit("#1:", "#")),
    ("record.unique", "GETJOBS", edit("#2:", "#1:")),
    ("record.unique", "GETNODES", edit("#n2:", "#n1:")),
    ("escape.hash", "GETJOBS", edit("\\#", "#")),
    ("escape.semicolon", "GETJOBS", edit("\\;", ";")),
    ("escape.semicolon", "GETJOBS", edit("\\;c", "; echo a=b")),
    ("field.once", "GETJOBS", edit("\\;c", ";TASKS=1")),
    ("field.state", "GETJOBS", edit("STATE=Idle;", "")),
    ("field.state", "GETNODES", edit("STATE=Idle;", "")),
    ("field.state", "GETNODES", edit("STATE=Idle", "state=Idle")),
    ("field.known-state", "GETJOBS", edit("Idle", "Pending")),
    ("field.known-state", "GETNODES", edit("Idle", "idle")),
    ("field.user", "GETJOBS", edit("UNAME=bob;", "")),
    ("field.types", "GETNODES", edit("CPROC=2", "CPROC=two")),
    ("field.types", "GETNODES", edit("CMEMORY=8000", "CMEMORY=-1")),
    ("field.types", "GETJOBS", edit("UPDATETIME=", "UPDATETIME=T")),
    ("field.types", "GETJOBS", edit("TASKLIST=n1:n1", "TASKLIST=n[1-999999999]")),
    ("cluster.known-nodes", "GETJOBS", edit("TASKLIST=n1:n1", "TASKLIST=n1:n9")),
    ("cluster.capacity", "GETJOBS", edit("TASKS=2;", "TASKS=2;DPROCS=3;")),
    ("error.no-false-success", "NOSUCH", DONE),
    ("record.form", "GETNODES", edit(";#n2", "#n2")),
    ("escape.colon", "GETJOBS", edit("IWD=", "IWD=C:")),
    ("escape.backslash", "GETJOBS", edit("IWD=", "IWD=\\dir")),
    ("escape.backslash", "GETJOBS", edit(";#2:", ";COMMENT=\\;#2:")),
    ("field.values", "GETJOBS", edit("UNAME=bob", "UNAME=undefined")),
    ("reply.form", "NOSUCH", Fault(reply="SC=-1 no such command")),
    ("field.required", "GETJOBS", edit("WCLIMIT=60;", "")),
    ("field.names", "GETJOBS", edit("IWD=", "NAME=")),
    ("field.names", "GETNODES", edit("STATE=", "A2=")),
    ("field.values", "GETJOBS", edit("UNAME=bob", 'UNAME="bob"')),
    ("field.values", "GETNODES", edit("CMEMORY=8000", "CMEMORY=8000000000")),
    ("cluster.task-lists", "GETJOBS", edit("TASKLIST=n1:n1;", "")),
    ("cluster.node-states", "GETNODES", edit("Running", "Idle")),
    ("cluster.amounts", "GETNODES", edit("APROC=2", "APROC=5")),
    ("cluster.amounts", "GETNODES", edit("APROC=2", "APROC=4")),
    ("cluster.amounts", "GETJOBS", edit("TASKS=2;", "TASKS=2;DMEM=5000;")),
    ("query.node-by-id", "GETNODES ARG=0:n", Fault(reply="SC=0 ARG=0#")),
    ("query.job-by-id", "GETJOBS ARG=0:1", jobs("1:STATE=Idle;", "2:STATE=Idle;")),
    ("query.unknown-job", "GETJOBS ARG=0:9", jobs("(null)")),
    ("query.old-time", "GETJOBS ARG=9:", jobs()),
    ("query.new-time", "GETJOBS", edit("ARG=0#", "ARG=1#1:STATE=Idle;")),
    ("error.unknown-command", "NOSUCH", Fault(reply="SC=-1")),
    ("error.malformed", "GETJOBS ARG=non", jobs()),
]


def named(rows):
    return pytest.mark.parametrize(("name", "command", "fault"), rows, ids=[row[0] for row in rows])


def assert_fails_only(report, name):
    found = result(report, name)
    assert found.status == "failed", failures(report)
    assert found.examples[0].sent or found.examples[0].received
    # An edit of the first match can hit another record in each view.
    assert {*report.failed(MUST)} - {"view.agree"} <= {name}, failures(report)
    assert report.conforms == (not report.failed(MUST))
    assert not re.search(r"CK=[0-9a-fA-F]", repr(report))


@named(CLASSIC_ONLY + EITHER)
def test_a_broken_classic_manager(manager, name, command, fault):
    manager.script(command, fault)
    assert_fails_only(classic_report(manager.port), name)


@named(EITHER)
def test_a_broken_inbound_manager(manager, name, command, fault):
    manager.script(command, fault)
    assert_fails_only(inbound_report(manager.dial), name)


def test_a_wrong_checksum_is_put_down_to_what_is_new_in_its_reply(manager):
    manager.script("GETJOBS", Fault(key="43", replace=("bob", "b\u00f6b")))
    message = failures(classic_report(manager.port))["signature.checksum"][0].message
    assert "not ASCII" in message and "keys" not in message


def test_a_short_checksum_is_counted(manager):
    def shorten(frame):
        return b"%08d\nCK=" % (int(frame[:8]) - 1) + frame[13:]

    manager.script("GET", Fault(frame=shorten))
    assert "15 digits" in failures(classic_report(manager.port))["signature.envelope"][0].message


def test_a_hang_ends_at_the_timeout(manager):
    manager.script("", Fault(delay=math.inf))
    assert_fails_only(classic_report(manager.port, timeout=SHORT_TIMEOUT), "connection.answers")


def test_an_inbound_frame_that_stays_short_ends_at_the_timeout(manager):
    manager.script("GETNODES", header(+5))
    assert_fails_only(inbound_report(manager.dial, timeout=2), "frame.length")


def test_a_fault_in_the_second_poll_counts(manager):
    manager.script("GETJOBS", Fault(), times=1)
    manager.script("GETJOBS", edit("TASKS=3", "TASKS=three"))
    assert_fails_only(classic_report(manager.port), "field.types")


def test_a_conflict_that_passes_is_a_race(manager):
    manager.script("GETJOBS", edit("TASKLIST=n1:n1", "TASKLIST=n1:n9"), times=1)
    assert not failures(classic_report(manager.port))


def test_many_breaches_are_counted_and_few_are_shown(manager):
    manager.script("GETJOBS ARG=0:ALL", jobs(*(f"{n}:STATE=Idle;" for n in range(50))))
    found = result(classic_report(manager.port), "field.user")
    assert (found.breaches, len(found.examples)) == (50, 3)


@pytest.mark.parametrize("limit", ["MAX_RECORDS", "MAX_ITEMS"])
def test_a_reply_past_the_limits_is_refused(manager, monkeypatch, limit):
    monkeypatch.setattr(listings, limit, 1)
    assert "conform reads 1 " in str(failures(classic_report(manager.port)))


def test_every_check_is_in_the_docs(request):
    assert len(Check) == len(Check.__members__), "two equal rules would be one check"
    assert reference() in (request.config.rootpath / "docs/conformance-checks.md").read_text()
