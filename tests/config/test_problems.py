"""Nothing is ignored silently, and every message names its line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wikibridge.config import ConfigError, parse_settings
from wikibridge.config.parameters import legacy
from wikibridge.config.parameters.table import OBJECTS, attributes, parameters
from wikibridge.config.parser.syntax import MAX_SIZE

KEY = "correct-horse#battery"
INBOUND = "RMCFG[a] TYPE=WIKI DIRECTION=IN"


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("ADMINHOST head", "nearest name is ADMINHOSTS"),
        ("ADMIN_HOST head", "nearest name is ADMINHOSTS"),
        ("TARGWEIGHT 5", "nearest name is TARGETWEIGHT"),
        ("LOGFILEROLEDEPTH 5", "nearest name is LOGFILEROLLDEPTH"),
        ("ENFORCERESOURCELIMITS ON", "nearest name is RESOURCELIMITPOLICY"),
        ("GROUPCFG[g] MAXNODES=40,40", "nearest name is MAXNODE"),
        ("CLASSCFG[c] MAXPROCS[USER]=4", "nearest name is MAXPROC"),
        ("RMCFG[x] TYPE=PBS TIMOUT=4", "nearest name is TIMEOUT"),
        ("QOSCFG[q] FLAGS=PREEMPTOR:IGNMAXJOB", "IGNJOBPERUSER"),
        ("SYSCFG PRIORITY=5", "no effect"),
        ("RESDEPTH 64", "no effect"),
        ("NODEPOLLFREQUENCY 5", "no effect"),
        ("SIMAUTOSHUTDOWN 0", "wikibridge simulate"),
        ("USECPUTIME OFF", "always off"),
        ("USERCFG[u] QTWEIGHT=3", "only QOSCFG"),
        ("RMCFG[x] TYPE=LOCAL GATE=g", "no effect on TYPE=LOCAL"),
        ("RMCFG[x] TYPE=WIKI PORT=7321", "key 0"),
        ("USERCFG[u] MAXJOB=0", "sets no limit"),
        ("USERCFG[u] MAXIJOB=1,2", "soft limit is ignored"),
        ("USERCFG[u] FSTARGET=5%", "hard cap"),
        ("USERCFG[u] MAXJOB=1 MAXJOB=2", "replaces"),
        ("CLASSCFG[default] PRIORITY=1", "class of that name"),
        ("HISTORYTIME 5:00", "MM:SS"),
        ("NODESETATTRIBUTE FEATURE", "NODESETPOLICY"),
        ("SRCFG[x] PERIOD=INFINITY", "reserves nothing"),
        ("SRCFG[x] HOSTLIST=^compute-1-[0-13]", "one digit"),
        ("SITECFG[s] PROVIDER=slurm", "TYPE=PILOT"),
        ("USERCFG[u] MAXGPU=4", "nearest name is MAXGRES"),
        ("NODECFG[g1] GPUS=4", "nearest name is GRES"),
        ("USERCFG[u] MAXGRES=gpu:8,4", "soft limit is above"),
        ("USERCFG[u] MAXJOB=8,4", "soft limit is above"),
        ("USERCFG[u] MAXGRES=gres/gpu:4", "write gpu:4"),
        ("GRESRATES gres:gpu:4", "write gpu:4"),
        ("NODECFG[g1] GRES=gpu=4", "write gpu:4"),
        ("NODECFG[GLOBAL] GRES=matlab@10", "write matlab:10"),
        ("NODECFG[global] GRES=matlab:10", "NODECFG[GLOBAL]"),
        ("NODECFG[g1,g2] SWITCH=s", "not a list"),
        ("USERCFG[guest*] MAXJOB=1", "or a pattern"),
        ("STRANDINGWAIT 1:00:00", "QUEUEPOLICY RECOMMENDED"),
        ("SRCFG[x] HOSTLIST=n1 FLAGS=OWNERPREEMPT", "without an OWNER"),
        ("SRCFG[x] HOSTLIST=n1 STARTTIME=8", "write 8:00"),
    ],
)
def test_warnings(line, hint):
    (warning,) = parse_settings(f"# first\n\n{line}").warnings
    assert warning.startswith("maui.cfg:3: ")
    assert hint in warning


def test_a_range_of_nodes_is_refused_for_what_it_is():
    with pytest.raises(ConfigError, match="with one name"):
        parse_settings("NODECFG[g[1-4]] GRES=gpu:4")


def test_what_maui_ignores_sets_nothing():
    settings = parse_settings("TARGWEIGHT 5\nGROUPCFG[g] MAXNODES=40,40")
    assert settings.priority.target.weight == 1
    assert settings.credentials.get("group", "g").limits == {}


def test_the_last_of_two_values_wins():
    settings = parse_settings("DEFERCOUNT 3\nDEFERCOUNT 3\nDEFERCOUNT 4")
    assert settings.jobs.defer_count == 4
    assert settings.warnings == ("maui.cfg:3: DEFERCOUNT: replaces the value given at maui.cfg:2",)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("BACKFILLPOLICY SOMETIMES", "FIRSTFIT, BESTFIT"),
        ("QUEUETIMEWEIGHT lots", "not a number"),
        ("QUEUETIMEWEIGHT nan", "not a number"),
        ("QUEUETIMEWEIGHT 1e999", "largest"),
        ("SERVERMODE", "needs a value"),
        ("FSDECAY 0,8", "not a number"),
        ("FSDECAY 80", "above 1"),
        ("RMPOLLINTERVAL 0", "below 1"),
        ("DEFERTIME 1h", "not a duration"),
        ("SERVERPORT 70000", "65535"),
        ("TIMEZONE ../Mars", "time zone"),
        ("PREEMPTPOLICY CHECKPOINT", "not implemented"),
        ("USECPUTIME ON", "not implemented"),
        ("AMCFG[bank] TYPE=QBANK HOST=h", "TYPE=BUILTIN"),
        ("AMCFG[bank] SERVER=gold://h:7112", "TYPE=BUILTIN"),
        ("RMCFG[x] TYPE=LL", "not implemented"),
        ("RMCFG[x] TYPE=WIKI", "PORT"),
        ("RMCFG[x] TYPE=PILOT", "SITECFG"),
        (INBOUND, "CLIENTCFG[RM:a]"),
        ("SERVERBIND 0.0.0.0", "TLSCERTFILE"),
        ("SERVERBIND", "TLSCERTFILE"),
        ("USERCFG MAXJOB=1", "USERCFG[name]"),
        ("USERCFG[u MAXJOB=1", "USERCFG[name]"),
        ("USERCFG[u] MAXJOB=1,2,3", "SOFT,HARD"),
        ("CLASSCFG[c] MAXJOB[HOST]=1", "USER, GROUP"),
        ("QOSCFG[q] QFLAGS=RUNNOW", "not implemented"),
        ("NODECFG[n] PRIORITYF='__import__(1)'", "JOBCOUNT"),
        ("SRCFG[x] HOSTLIST=n[1", "regular expression"),
        ("SRCFG[x] TASKCOUNT=1 FLAGS=SINGLEUSE", "not implemented"),
        ("SRCFG[x] TASKCOUNT=1 STARTTIME=1:08:00:00", "PERIOD=WEEK"),
        ("ADMIN1 ren\ufffd", "UTF-8"),
    ],
)
def test_errors(line, hint):
    with pytest.raises(ConfigError, match=r"^maui\.cfg:3: [^\n]*$") as caught:
        parse_settings(f"# first\n\n{line}")
    assert hint in str(caught.value)


def test_all_errors_are_shown_up_to_a_limit():
    with pytest.raises(ConfigError, match=r":1: .*\n.*:3: "):
        parse_settings("FSDEPTH x\nFSDEPTH 2\nFSDECAY y")
    with pytest.raises(ConfigError, match=r"stopped after 50 errors$"):
        parse_settings("FSDEPTH x\n" * 1000)


def test_a_huge_file_is_refused():
    with pytest.raises(ConfigError, match="16 MiB"):
        parse_settings("\n" * (MAX_SIZE + 1))


def test_messages_are_safe_for_a_terminal():
    (warning,) = parse_settings("A\x1bc 1").warnings
    assert warning.isprintable()


def test_a_key_is_read_but_never_shown():
    settings = parse_settings(INBOUND, f"clientcfg[rm:a] cskey={KEY} # ours")
    assert settings.managers[0].key.reveal() == KEY
    assert "horse" not in repr(settings)


@pytest.mark.parametrize(
    "private",
    [
        "CLIENTCFG[RM:a] CSKEY=horse",
        f"CLIENTCFG[RM:a] {KEY}",
        f"CLIENTCFG[RM:a] CSKEY={KEY} horse",
        f"[{KEY}",
    ],
)
def test_errors_do_not_quote_the_private_file(private):
    with pytest.raises(ConfigError, match=r"^maui-private\.cfg:1: ") as caught:
        parse_settings(INBOUND, private)
    assert "horse" not in str(caught.value).lower()


def test_warnings_do_not_quote_keys():
    text = f"CLIENTCFG[RM:a] CSKEY={KEY}\nRMCFG[a] TYPE=PBS CSKEY={KEY}"
    warnings = parse_settings(text, f"{KEY}\nCLIENTCFG[RM:b] CSKEY={KEY} horse=1").warnings
    assert len(warnings) == 5
    assert "horse" not in "".join(warnings).lower()


def test_no_name_is_both_read_and_disowned():
    read = {f"{name}.{one}" for name, struct in OBJECTS.items() for one in attributes(struct)}
    assert not (read | set(parameters())) & {*legacy.no_effect(), *legacy.missing()}


VALUES = st.sampled_from(["", "0", "-1", "1,2", "5+", "1:00", "a:b", "'", "ALL", "[NONE]", "x*"])


@given(st.data(), VALUES | st.text(max_size=12))
def test_any_value_is_read_or_refused(data, value):
    name = data.draw(st.sampled_from([*OBJECTS, *legacy.old_attributes(), *parameters()]))
    lines = [f"{name} {value}"]
    if name in OBJECTS:
        lines = [f"{name}[x] {attribute}={value}" for attribute in attributes(OBJECTS[name])]
    for line in lines:
        try:
            messages = parse_settings(line).warnings
        except ConfigError as error:
            messages = str(error).split("\n")
        assert all(message.startswith("maui.cfg") for message in messages)
