"""Which job, node or reservation a name stands for, where two managers use the same names."""

import json

import pytest

from tests.support.daemon import DaemonProcess, ScriptedManager, job
from tests.support.status import StatusPort

NODES = ["n1:STATE=Down;CPROC=2;"]
JOBS = [job("7_1"), job("7_2"), job("8", DEPEND="afterok:7")]
POLICY = """
SRCFG[both] PERIOD=INFINITY HOSTLIST=n1
SRCFG[typo] PERIOD=INFINITY HOSTLIST=nowhere
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port, home = StatusPort(), tmp_path_factory.mktemp("twins")
    with ScriptedManager(NODES, JOBS, "east") as east, ScriptedManager(NODES, (), "west") as west:
        config = east.config + west.config + POLICY + port.config
        with DaemonProcess(home, config, east.private + west.private) as daemon:
            daemon.until_up()
            yield port


@pytest.mark.parametrize(("kind", "name"), [("node", "n1"), ("reservation", "both.0.0")])
def test_a_name_that_two_managers_have_needs_one_of_them(port, kind, name):
    answer = port.fetch(f"/api/details?{kind}={name}")
    assert answer.status == 404
    assert f"?{kind}={name}&manager=west" in json.loads(answer.text)["error"]
    assert port.api("details", manager="west", **{kind: name})["manager"] == "west"


def test_a_dependency_on_an_array_leads_to_its_jobs(port):
    assert ["Depends on", "job", ["7"]] in port.api("details", job="8")["links"]
    array = port.api("details", job="7", manager="east")
    assert (array["manager"], array["links"]) == ("east", [["Jobs", "job", ["7_1", "7_2"]]])
    assert port.api("details", job="7[2]")["lines"][0] == "checking job 7_2"


def test_the_warnings_of_diagnose_are_shown(port):
    (warning,) = port.api("overview")["usage"]["warnings"]
    assert warning.startswith("SRCFG[typo] reserves nothing")
