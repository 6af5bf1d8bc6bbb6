"""What each spelling means."""

from pathlib import Path

import pytest

from wikibridge.config import Settings, load_settings, parse_settings
from wikibridge.config.parameters.credentials import (
    UNLIMITED,
    AccessList,
    FairshareTarget,
    Flags,
    Limit,
)
from wikibridge.config.parameters.declare import FOREVER
from wikibridge.config.parameters.nodes import Availability, match_hosts
from wikibridge.config.parameters.policy import ReservationBucket, ResourceLimit
from wikibridge.config.parameters.priority import Factor
from wikibridge.config.parameters.standing import DAY, Grant
from wikibridge.config.parameters.table import parameters

DATA = Path(__file__).parents[1] / "data" / "config"
JOBS, PROCS, NODES = ("active", "JOB"), ("active", "PROC"), ("active", "NODE")
HOUR = 3600


def clean(text, private=""):
    settings = parse_settings(text, private, "/site/maui.cfg")
    assert settings.warnings == ()
    return settings


def test_a_sites_file():
    settings = load_settings(DATA / "site.cfg")
    assert settings.warnings == ()
    assert settings.server.admin1 == ("maui", "root")
    assert settings.server.bind == "127.0.0.1"
    assert settings.log.file == str(DATA / "log" / "maui.log")
    assert settings.queue.backfill == "FIRSTFIT"
    assert settings.fairshare.policy == "DEDICATEDPS"
    assert (settings.fairshare.interval, settings.fairshare.decay) == (DAY, 0.8)
    assert settings.jobs.multi_request
    assert settings.jobs.resource_limits == (ResourceLimit("MEM", "ALWAYS", "CANCEL"),)
    assert settings.nodes.availability == Availability("DEDICATED", "COMBINED", "UTILIZED")
    assert settings.credentials.system.partition_list == AccessList(())
    lab = settings.credentials.get("group", "bio-lab")
    assert lab.partition_list == AccessList(("general", "test"), "&")
    batch = settings.credentials.get("class", "batch")
    assert "PREEMPTEE" in batch.flags
    assert batch.limits_for("user", "alice") == {NODES: Limit(8, 8), PROCS: Limit(192, 192)}
    assert batch.limits_for("user", "bob") == {NODES: Limit(8, 8)}
    assert settings.credentials.get("qos", "high").overrides == {JOBS: Limit(20, 20)}
    node = settings.nodes.get("compute-1-0")
    assert (node.partition, node.gres) == ("test", (("tape", 2),))
    assert node.formula.names == {"CMEM", "LOAD"}
    (debug,) = settings.standing
    assert (debug.days, debug.start, debug.end) == ({0, 4}, 8 * HOUR, 17 * HOUR)
    assert debug.classes == (Grant("debug"), Grant("batch", "-"))
    assert debug.resources == (("procs", 4),)


def test_defaults_are_those_that_a_running_maui_shows():
    recorded = (DATA / "maui-showconfig.txt").read_text().splitlines()
    # Sets are off until both NODESET lines are given, and Maui's simulator is not ours.
    # Jobs of several requests are allowed here unless a site says otherwise.
    lines = [
        line.replace(":[DEFAULT]", "")
        for line in recorded
        if line.split()[0].removesuffix("[0]") in parameters()
        and not line.startswith(("SIM", "NODESETPOLICY", "ENABLEMULTIREQ"))
    ]
    assert len(lines) > 70
    assert clean("\n".join(lines)) == clean("")


def test_named_credentials_take_the_rest_from_default_in_any_order():
    credentials = clean(
        "USERCFG[alice] MAXJOB=8 MAXIJOB=-1\nUSERCFG[DEFAULT] MAXJOB=4 MAXIJOB=2 MAXPROC=9 QDEF=low"
    ).credentials
    alice = credentials.get("user", "alice")
    assert alice.qos_default == "low"
    assert alice.limits == {
        JOBS: Limit(8, 8),
        PROCS: Limit(9, 9),
        ("idle", "JOB"): Limit(UNLIMITED, UNLIMITED),
    }
    assert credentials.get("user", "Alice").limits[JOBS] == Limit(4, 4)
    assert credentials.get("group", "alice").limits == {}


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("5,10", Limit(5, 10)),
        ("5, 10", Limit(5, 10)),
        ("5,-1", Limit(5, UNLIMITED)),
    ],
)
def test_soft_and_hard_limits(text, limit):
    assert clean(f"USERCFG[bob] MAXJOB={text}").credentials.get("user", "bob").limits[JOBS] == limit


def test_a_soft_limit_above_the_hard_one_comes_down_to_it():
    settings = parse_settings("USERCFG[bob] MAXJOB=10,5")
    assert settings.credentials.get("user", "bob").limits[JOBS] == Limit(5, 5)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("25.0", FairshareTarget(25)),
        ("5+", FairshareTarget(5, "floor")),
        ("10.5-", FairshareTarget(10.5, "ceiling")),
        ("7200^", FairshareTarget(7200, "cap", absolute=True)),
    ],
)
def test_fairshare_targets(text, target):
    assert clean(f"QOSCFG[q] FSTARGET={text}").credentials.get("qos", "q").fs_target == target


def test_flags_add_up_and_may_name_a_reservation():
    settings = clean("QOSCFG[q] QFLAGS=USERESERVED:Chem\nQOSCFG[q] FLAGS=nobf,DEDICATEDNODE")
    names = frozenset({"USERESERVED", "NOBF", "DEDICATED"})
    assert settings.credentials.get("qos", "q").flags == Flags(names, "Chem")


def test_weights_and_caps():
    priority = clean("QUEUETIMEWEIGHT[0] 20\nQUEUETIMECAP = 100\nUFSWEIGHT -3\nRESCAP=5").priority
    assert priority.queue_time == Factor(20, 100)
    assert priority.fs_user == Factor(-3)
    assert priority.res == Factor(1, 5)


def test_no_limit_words():
    jobs = clean("JOBMAXOVERRUN -1\nSYSTEMMAXJOBWALLTIME -1\nDEFERTIME INFINITY").jobs
    assert (jobs.max_overrun, jobs.max_wclimit, jobs.defer_time) == (FOREVER, 0, FOREVER)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "RMTYPE[0] PBS\nRMSERVER[0] head\nRMPORT[0] 15001\nRMNAME[0] base",
            "RMCFG[base] TYPE=PBS HOST=head PORT=15001",
        ),
        (
            "RMPORT 7321\nRMCFG[base] TYPE=WIKI\nRMHOST head\nRMAUTHTYPE[base] CHECKSUM",
            "RMCFG[base] TYPE=WIKI HOST=head PORT=7321",
        ),
        ("RMCFG[base] SERVER=wiki://head:7321", "RMCFG[base]TYPE=WIKI HOST = head \\\n PORT=7321"),
        ("RMCFG[base] TYPE=PBS@RMNMHOST@", "RMCFG[base] TYPE=PBS EPORT=15004"),
        (
            "SCHEDCFG[x] SERVER=head:42559 MODE=TEST",
            "SERVERHOST head\nSERVERPORT 42559\nSERVERMODE TEST",
        ),
        (
            "SRHOSTLIST[0] n1 n3\nSRNAME[0] lab\nSRUSERLIST[0] alice bob-\nSRMAXTIME[0] 1:00:00\n"
            "SRTIMELOGIC[0] AND\nSRRESOURCES[0] PROCS=1;MEM=512\nSRDAYS[0] Mon Tue",
            "SRCFG[lab] HOSTLIST=n1,n3 USERLIST=alice TIMELIMIT=1:00:00* DAYS=monday,TUE\n"
            "SRCFG[lab] USERLIST=bob- RESOURCES=PROCS:1,MEM:512",
        ),
        (
            "QOSNAME[1] hi\nQOSPRIORITY[1] 9\nQOSFLAGS[1] NOBF IGNALL",
            "QOSCFG[hi] PRIORITY=9 QFLAGS=NOBF:IGNALL",
        ),
        (
            "MAXJOBPERUSERPOLICY ON\nMAXJOBPERUSERCOUNT 8\nSMAXJOBPERUSERCOUNT 4\n"
            "MAXJOBQUEUEDPERGROUPCOUNT 2",
            "USERCFG[DEFAULT] MAXJOB=4,8\nGROUPCFG[DEFAULT] MAXIJOB=2",
        ),
        ("FSPOLICY DEDICATEDPS%", "FSPOLICY DEDICATEDPS\nFSRATIO TRUE"),
        ("BANKTYPE BUILTIN\nBANKDEFERONJOBFAILURE TRUE", "AMCFG[b] TYPE=BUILTIN JFACTION=DEFER"),
        ("usercfg[default] maxjob=1\nADMIN3 all", "USERCFG[DEFAULT] MAXJOB=1\nADMIN3 ALL"),
    ],
)
def test_spellings_that_mean_the_same(old, new):
    private = "CLIENTCFG[RM:base] CSKEY=42" if "[base]" in new else ""
    assert clean(old, private) == clean(new, private) != clean("")


@pytest.mark.parametrize(
    ("attributes", "start", "end"),
    [
        ("", 0, DAY),
        ("STARTTIME=8:30 ENDTIME=24:00:00", 8 * HOUR + 1800, DAY),
        ("STARTTIME=22:00:00 ENDTIME=6:00:00", 22 * HOUR, DAY + 6 * HOUR),
        (
            "PERIOD=WEEK STARTTIME=1:08:00:00 ENDTIME=5:17:00:00",
            DAY + 8 * HOUR,
            5 * DAY + 17 * HOUR,
        ),
        ("PERIOD=WEEK WSTARTTIME=6:00:00:00 WENDTIME=1:00:00:00", 6 * DAY, 8 * DAY),
    ],
)
def test_standing_times(attributes, start, end):
    (standing,) = clean(f"SRCFG[x] TASKCOUNT=1 {attributes}").standing
    assert (standing.start, standing.end) == (start, end)


def test_access_list_marks():
    (standing,) = clean(
        "SRCFG[x] TASKCOUNT=1 QOSLIST=high,low-end= special- ACCOUNTLIST=!a,b*"
    ).standing
    assert standing.qos == (Grant("high"), Grant("low-end", "="), Grant("special", "-"))
    assert standing.accounts == (Grant("a", rule="deny"), Grant("b", rule="require"))


@pytest.mark.parametrize(
    ("hosts", "chosen"),
    [
        ("n1", ["n1"]),
        ("N2,n10", ["n10", "n2.example.org"]),
        ("^n[12]$", ["n1"]),
        ("n[[:digit:]]{2,3}", ["n10"]),
        ("gpu", ["gpu-1"]),
        ("all", ["n1", "n10", "n2.example.org", "gpu-1"]),
    ],
)
def test_host_lists(hosts, chosen):
    (standing,) = clean(f"SRCFG[x] HOSTLIST={hosts}").standing
    assert match_hosts(standing.hosts, ["n1", "n10", "n2.example.org", "gpu-1"]) == chosen


@pytest.mark.parametrize(
    ("text", "buckets"),
    [
        ("RESERVATIONDEPTH 3", [(3, ())]),
        ("RESERVATIONDEPTH[1] 4\nRESERVATIONQOSLIST[1] a b", [(4, ("a", "b")), (1, ())]),
        ("RESERVATIONDEPTH[0] 4\nRESERVATIONQOSLIST[0] a", [(4, ("a",)), (0, ())]),
    ],
)
def test_reservation_buckets(text, buckets):
    assert clean(text).queue.buckets == tuple(ReservationBucket(*bucket) for bucket in buckets)


def test_quoted_text_is_kept_whole():
    (site,) = clean(
        'RMCFG[pool] TYPE=PILOT\nSITECFG[far] PROVIDER=condor PREFIX="ssh -o User=bob far" '
        "REQUIREMENTS='(Arch == \"X86_64\") && Tag=#1' # it's far"
    ).sites
    assert site.prefix == ("ssh", "-o", "User=bob", "far")
    assert site.requirements == '(Arch == "X86_64") && Tag=#1'


def test_plugins_and_their_options():
    settings = clean(
        "PLUGIN a.b:c\nPLUGIN own.py:Rule\nRMCFG[x] TYPE=mine Colour='dark red' PORT=9"
    )
    assert settings.server.plugins == ("a.b:c", "/site/own.py:Rule")
    (manager,) = settings.managers
    assert (manager.type, manager.port, manager.options) == ("MINE", 9, {"COLOUR": "dark red"})


def test_suspends_needs_a_policy_that_acts():
    assert not Settings().suspends
    assert not clean("PREEMPTPOLICY SUSPEND").suspends
    assert clean("PREEMPTPOLICY SUSPEND\nQOSCFG[q] QFLAGS=PREEMPTOR").suspends
    assert clean("RESOURCELIMITPOLICY PROC:EXTENDEDVIOLATION:SUSPEND:00:05:00").suspends


def test_none_in_brackets_is_none():
    assert clean("FSPOLICY [NONE]").fairshare == clean("FSPOLICY NONE").fairshare
