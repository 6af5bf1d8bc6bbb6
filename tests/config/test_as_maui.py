"""Doubtful lines mean what they mean to Maui 3.5, whose `showconfig` and `diagnose` say what."""

import pytest
from msgspec.structs import replace

from wikibridge.cli.main import main
from wikibridge.config import ConfigError, parse_settings
from wikibridge.config.differences import differences_from_maui
from wikibridge.config.errors import hint
from wikibridge.config.parameters.table import parameters

LIMIT = "RESOURCELIMITPOLICY"


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("RMCFG[base] PBS TIMEOUT=90", "RMCFG[base] TIMEOUT=90"),
        ("RMCFG[base] WIKI", "RMCFG[base] TYPE=PBS"),
        ("RMCFG[base] TYPE=PBS torque", "RMCFG[base] TYPE=PBS"),
        ("GROUPCFG[g] junk MAXJOB=3 more PRIORITY=1.5", "GROUPCFG[g] MAXJOB=3 PRIORITY=1"),
        ("USERCFG[u] MAXJOB 4 PRIORITY=", "USERCFG[u]"),
        ("QOSCFG[q] QFLAGS=PREEMPTOR:PROVISION", "QOSCFG[q] QFLAGS=PREEMPTOR"),
        ("JOBMAXSTARTTIME 01:00", "JOBMAXSTARTTIME 3600"),
        ("MAXJOBPERITERATION 50", ""),
        ("NODEWEIGHT 7 per node", "NODEWEIGHT 7"),
        ("NODEACCESSPOLICY DEDICATED", "NODEACCESSPOLICY SHARED"),
        ("NODEALLOCATIONPOLICY MACHINEPRIO", "NODEALLOCATIONPOLICY LASTAVAILABLE"),
        ("FSPOLICY PSDEDICATED", "FSPOLICY NONE"),
        ("FSPOLICY DEDICATEDPES\nFSPOLICY PSDEDICATED", "FSPOLICY DEDICATEDPES"),
        ("FSINTERVAL 24:00", "FSINTERVAL 86400"),
        ("SRTASKCOUNT[s] 1\nSRMAXTIME[s] 1:30", "SRCFG[s] TASKCOUNT=1 MAXTIME=5400"),
        ("CLASSCFG[c] MAX.WCLIMIT=2:00", "CLASSCFG[c] MAX.WCLIMIT=7200"),
        ("NODEAVAILABILITYPOLICY DEDICATED:PROCS", "NODEAVAILABILITYPOLICY DEDICATED"),
        ("NODEACCESSPOLICY NONE", ""),
        ("LOGLEVEL 3;", "LOGLEVEL 3"),
        ("DEFERTIME -1", "DEFERTIME 0"),
        ("DEFERCOUNT -1", "DEFERCOUNT 24"),
        ("QUEUETIMEWEIGHT", "QUEUETIMEWEIGHT 1"),
        (f"{LIMIT} WALLTIME:ALWAYS:CANCEL", ""),
        (f"{LIMIT} WALLTIME:ALWAYS:CANCEL MEM:ALWAYS:CANCEL", f"{LIMIT} MEM:ALWAYS:CANCEL"),
        (f"{LIMIT} MEM SWAP:ALWAYS:NOTIFY", f"{LIMIT} MEM:ALWAYS:REQUEUE,SWAP:ALWAYS:REQUEUE"),
        (f"{LIMIT} DISK:ALWAYS,EXTENDEDVIOLATION:NOTIFY,CANCEL", ""),
        (
            f"{LIMIT} PROC:EXTENDEDVIOLATION:CANCEL:00:05",
            f"{LIMIT} PROC:EXTENDEDVIOLATION:CANCEL:300",
        ),
    ],
)
def test_it_loads_with_mauis_meaning_and_a_warning(line, meaning):
    settings, plain = parse_settings(line), parse_settings(meaning)
    assert settings.warnings
    assert replace(settings, warnings=()) == plain


@pytest.mark.parametrize(
    "text",
    [
        "SYSCFG[base] PLIST=\nGROUPCFG[DEFAULT] PLIST=DEFAULT",
        "SYSCFG PLIST=a\nUSERCFG[DEFAULT] PLIST=a:b",
        "\nUSERCFG[DEFAULT] PLIST=a&",
        "\nADMIN1 root all",
    ],
)
def test_what_could_be_meant_either_way_is_asked(text):
    with pytest.raises(ConfigError, match=r"^maui\.cfg:2: .*Maui"):
        parse_settings(text)


def test_a_policy_may_be_switched_with_any_boolean():
    switched = parse_settings("FSPOLICY TRUE\nBACKFILLPOLICY FALSE")
    assert switched == parse_settings("FSPOLICY DEDICATEDPS\nBACKFILLPOLICY NONE")


def test_default_partitions_that_change_nothing_load():
    assert not parse_settings("USERCFG[DEFAULT] PLIST=a").warnings
    assert not parse_settings("SYSCFG PLIST=a:b\nUSERCFG[DEFAULT] PLIST=a").warnings


@pytest.mark.parametrize(
    ("line", "reading"),
    [
        ("memweight 5", "not in capitals"),
        ("  MEMWEIGHT 5", "indented"),
        ("BACKFILLPOLICY bestfit", "not in capitals"),
        ("ENABLENEGJOBPRIORITY on", "not in capitals"),
        ("XFACTORWEIGHT 0.5", "reads 0"),
        ("PROCWEIGHT 010", "reads 8"),
        ("WALLTIMEWEIGHT -1", "ignores a value of -1"),
        ("CLASSCFG[c] FLAGS=PREEMPTEE", "reads JOBFLAGS"),
        ("GROUPCFG[g] QLIST=a b", "only QLIST=a"),
        ("GROUPCFG[g] MAXPROC = 4", "space"),
        ("USERCFG[u] MAXWC=2:00:00", "2 seconds"),
    ],
)
def test_what_counts_only_here_is_pointed_out(line, reading):
    (note,) = differences_from_maui(parse_settings(line))
    assert note.startswith("maui.cfg:1: ") and reading in note
    assert not differences_from_maui(parse_settings(f"{line}\nQUEUEPOLICY MAUI"))


def test_what_both_read_alike_is_not():
    text = """
ENABLEMULTIREQJOBS true
FSWEIGHT -1
FSDECAY 0.8
  QOSCFG[q] QFLAGS=NOBF PLIST= MAXPROC[USER:alice]=4
NODECFG[n] PRIORITYF='CMEM - LOAD'
"""
    assert not differences_from_maui(parse_settings(text))


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("QUEUETIMEWIEGHT", "QUEUETIMEWEIGHT"),
        ("BACKFILPOLICY", "BACKFILLPOLICY"),
        ("CPUWEIGHT", "PROCWEIGHT"),
        *[(name, "") for name in ("SRCFGWEIGHT", "NODEIDLEPOLICY", "USEDATABASE", "HELLO")],
    ],
)
def test_only_a_near_name_is_offered(name, nearest):
    assert hint(name, parameters()).rpartition(" ")[2] == nearest


def test_errors_do_not_hide_warnings(tmp_path, capsys):
    text = "TARGWEIGHT 1\nSRCFG[bad] HOSTLIST=n[1\nSRCFG[empty] PERIOD=INFINITY"
    (tmp_path / "maui.cfg").write_text(text)
    assert main(["check-config", str(tmp_path)]) == 1
    first, second, error = capsys.readouterr().err.splitlines()
    assert "TARGETWEIGHT" in first and "SRCFG[empty]" in second and "SRCFG[bad]" in error


@pytest.mark.parametrize("line", ["LOGFILE /var/log/maui.log", "LOGDIR /var/log\nLOGFILE maui.log"])
def test_watching_leaves_the_live_log_alone(line):
    settings = parse_settings(f"{line}\nSCHEDCFG[x] MODE=TEST", path="/copy/maui.cfg")
    assert settings.log.file == "/copy/wikibridge-watch.log"
    assert parse_settings(line).log.file == "/var/log/maui.log"
