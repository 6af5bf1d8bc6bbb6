import os
import shlex

import pytest

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pilot.gateway import Gateway
from wikibridge.adapters.pilot.messages import Ticket
from wikibridge.adapters.pilot.providers import Condor, Shape
from wikibridge.config import SiteSettings

BLOCK = Shape("wb-0123456789", 2, 3720)
TICKET = Ticket(BLOCK.name, "the-secret-key", "127.0.0.1", 1, "", 3720, 300)
SUBMITTERS = {"SLURM": "sbatch", "PBS": "qsub", "CONDOR": "condor_submit"}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Puts a shell script on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))

    def install(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize("provider", SUBMITTERS)
@pytest.mark.parametrize("prefix", [("env",), ("like-ssh", "login")])
async def test_the_key_is_only_in_the_private_ticket(tmp_path, command, provider, prefix):
    seen = shlex.quote(str(tmp_path / "seen"))
    command("like-ssh", f'echo "$@" >>{seen}; shift; echo Welcome; exec sh -c "$*"')
    command(SUBMITTERS[provider], f'{{ printf "%s\\n" "$@"; env; cat; }} >>{seen}')
    site = SiteSettings("s", provider=provider, prefix=prefix, account="it's $HOME")
    await Gateway(site, tmp_path / "unused").submit(BLOCK, TICKET)

    shown = (tmp_path / "seen").read_text()
    assert "it's $HOME" in shown and TICKET.key not in shown + repr(TICKET)
    [ticket] = [file for file in tmp_path.glob(".wikibridge/*") if TICKET.key in file.read_text()]
    assert ticket.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("provider", "lister"), [("SLURM", "squeue"), ("PBS", "qselect"), ("CONDOR", "condor_q")]
)
async def test_a_failed_listing_is_not_an_empty_one(tmp_path, command, provider, lister):
    gateway = Gateway(SiteSettings("s", provider=provider), tmp_path)
    command(lister, f"echo {BLOCK.name}")
    assert await gateway.alive([BLOCK.name]) == {BLOCK.name}
    command(lister, "true")
    assert await gateway.alive([BLOCK.name]) == set()
    command(lister, "echo cannot connect >&2; exit 1")
    with pytest.raises(ManagerError, match="cannot connect"):
        await gateway.alive([BLOCK.name])


async def test_a_prefix_that_swallows_the_script_is_noticed(tmp_path):
    with pytest.raises(ManagerError, match="standard input"):
        await Gateway(SiteSettings("s", prefix=("true",)), tmp_path).alive([BLOCK.name])


def test_htcondor_reads_the_description_as_meant(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDOR_CONFIG", "/dev/null")
    htcondor = pytest.importorskip("htcondor2", reason="needs HTCondor's Python bindings")
    classad = pytest.importorskip("classad2")
    site = SiteSettings(
        "grid",
        provider="CONDOR",
        jobs_per_node=4,
        memory=2000,
        account="physics",
        requirements='(Arch == "X86_64") && Memory > 1024',
        options='+ProjectName = "pilots"; request_disk = 1GB',
    )
    submit = htcondor.Submit(Condor(site).description(BLOCK))

    assert submit.getQArgs() == "2"
    assert (submit["request_cpus"], submit["request_memory"]) == ("4", "2000")
    assert (submit["batch_name"], submit["accounting_group"]) == (BLOCK.name, "physics")
    assert (submit["MY.ProjectName"], submit["request_disk"]) == ('"pilots"', "1GB")

    def holds(command, **attributes):
        return classad.ExprTree(submit[command]).eval(classad.ClassAd(attributes))

    assert holds("requirements", Arch="X86_64", Memory=2048)
    assert not holds("requirements", Arch="ppc64le", Memory=2048)
    states = [(1, 0), (2, 1), (1, 1), (5, 0)]
    removed = [holds("periodic_remove", JobStatus=s, NumJobStarts=n) for s, n in states]
    assert removed == [False, False, True, True]
