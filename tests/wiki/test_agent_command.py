"""`wikibridge agent` and `wikibridge serve` as processes."""

import contextlib
import json
import os
import subprocess

import pytest
import trustme

from tests.support.daemon import PATIENCE, WIKIBRIDGE, DaemonProcess, free_port
from wikibridge.cli.main import main

KEY = "4242424242 and enough other text"


@contextlib.contextmanager
def agent(daemon, *words, **options):
    argv = [*WIKIBRIDGE, "agent", "local", "PROCS=2", *words]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield daemon.until_up()
        finally:
            process.terminate()
            log = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, log
    assert all(json.loads(line)["manager"] for line in log.splitlines()), log
    assert "4242424242" not in log + daemon.output.read_text()


@pytest.mark.parametrize("way", ["inbound", "tls", "classic"])
def test_an_agent_finds_all_that_it_needs_in_the_daemons_config(tmp_path, way):
    config = f"SERVERPORT {free_port()}\nRMCFG[here] TYPE=WIKI DIRECTION=IN\n"
    if way == "classic":
        config = f"RMPOLLINTERVAL 1\nRMCFG[here] TYPE=WIKI PORT={free_port()}\n"
    elif way == "tls":
        issued = trustme.CA().issue_cert("head.example.org")
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
        config += "TLSCERTFILE server.pem\n"
    daemon = DaemonProcess(tmp_path, config, f'CLIENTCFG[RM:here] CSKEY="{KEY}"\n')
    with daemon, agent(daemon, "--config", daemon.config):
        done = daemon.command("submit", "--wait", "--", "echo", "ran", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "wikibridge-1.out").read_text() == "ran\n"


def test_an_agent_needs_no_config(tmp_path):
    port, key_file = free_port(), tmp_path / "key"
    key_file.write_text(f"\ufeff{KEY}\r\n\r\n")
    config = f"SERVERPORT {port}\nRMCFG[far] TYPE=WIKI DIRECTION=IN\n"
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    words = "--name", "far", "--connect", f"localhost:{port}", "--key-file", key_file
    daemon = DaemonProcess(tmp_path, config, f'CLIENTCFG[RM:far] CSKEY="{KEY}"\n')
    with daemon, agent(daemon, *words, env=env):
        assert daemon.events("manager connected")[0]["manager"] == "far"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("LOCAL", "choose one with --name"),
        ("LOCAL --name a", "no key"),
        ("LOCAL --name a --key-file /nonexistent", "cannot read /nonexistent"),
        ("LOCAL --name a --key 1 --connect host:port", "not an address"),
        ("LOCAL --name a --key 1 --listen 1 --tls", "has no TLS"),
        ("LOCAL PROCS=many --name a --key 1", "PROCS"),
        ("LOCAL --name a --key 1 --connect localhost --allow-insecure", "is for --listen"),
        ("WIKI --name a", "needs no agent"),
    ],
)
def test_a_mistake_is_one_message(tmp_path, capsys, monkeypatch, words, cause):
    monkeypatch.delenv("WIKIBRIDGE_KEY", raising=False)
    config = tmp_path / "maui.cfg"
    config.write_text("RMCFG[a] TYPE=WIKI PORT=1\nRMCFG[b] TYPE=WIKI PORT=2\n")
    assert main(["agent", *words.split(), "--config", str(config)]) == 1
    assert cause in capsys.readouterr().err
