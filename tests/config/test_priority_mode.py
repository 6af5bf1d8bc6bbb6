"""MODE=PRIORITY takes the policies that order a queue, and refuses those that stop a job."""

import pytest

from wikibridge.config import ConfigError, load_settings, parse_settings
from wikibridge.config.starter import write_starter

MANAGER = "RMCFG[x] TYPE=SLURM MODE=PRIORITY\n"


def test_priorities_and_fairshare_are_taken():
    settings = parse_settings(
        f"{MANAGER}QUEUEPOLICY RECOMMENDED\nFSPOLICY DEDICATEDPS\nXFACTORWEIGHT 2\n"
        "USERCFG[DEFAULT] FSTARGET=10 PRIORITY=5 QDEF=low\nQOSCFG[low] QTWEIGHT=2\n"
    )
    assert settings.managers[0].mode == "PRIORITY" and not settings.warnings


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("USERCFG[alice] MAXJOB=2", r"USERCFG\[alice\] MAXJOB"),
        ("CLASSCFG[a] MAXPROC[USER]=2", r"CLASSCFG\[a\] limit"),
        ("GROUPCFG[g] FSTARGET=5^", "FSTARGET"),
        ("QOSCFG[high] QFLAGS=PREEMPTOR", "FLAGS"),
        ("SRCFG[day] HOSTLIST=n1", r"SRCFG\[day\]"),
        ("NODECFG[n1] MAXJOB=1", r"NODECFG\[n1\] MAXJOB"),
        ("BACKFILLPOLICY BESTFIT", "BACKFILLPOLICY"),
        ("RESERVATIONDEPTH 4", "RESERVATIONDEPTH"),
        ("NODEALLOCATIONPOLICY CPULOAD", "NODEALLOCATIONPOLICY"),
        ("SYSTEMMAXJOBWALLTIME 100", "SYSTEMMAXJOBWALLTIME"),
        ("REJECTNEGPRIOJOBS TRUE", "REJECTNEGPRIOJOBS"),
        ("RMCFG[x] PARTITIONS=a", "PARTITIONS"),
    ],
)
def test_what_would_not_be_enforced_is_refused_at_its_line(line, named):
    parse_settings(f"{MANAGER.replace('PRIORITY', 'GATE')}{line}\n")
    with pytest.raises(ConfigError, match=rf":2: .*{named}.*MODE=GATE"):
        parse_settings(f"{MANAGER}{line}\n")


@pytest.mark.parametrize("step", ["MODE=PRIORITY", "MODE=GATE PARTITIONS=debug"])
def test_the_starter_file_leads_through_the_steps(tmp_path, step):
    config = write_starter(tmp_path / "maui.cfg", "SLURM")[0]
    assert load_settings(config).server.mode == "TEST"
    text = config.read_text().replace("\nSERVERMODE", "\n#")
    config.write_text(text.replace(f"# RMCFG[base] {step}\n", f"RMCFG[base] {step}\n"))
    settings = load_settings(config)
    assert settings.managers[0].mode in step and settings.server.mode == "NORMAL"
