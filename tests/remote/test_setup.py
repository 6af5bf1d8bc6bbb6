"""`init --login-hosts`, and what `check-config` says about commands from other hosts."""

import re

import pytest

from tests.support.hosts import require
from wikibridge.cli.main import main
from wikibridge.config import load_settings
from wikibridge.config.certificate import make_certificate
from wikibridge.net.tls import server_context


@pytest.mark.parametrize(
    "text",
    [
        None,
        "SERVERHOST 192.0.2.7\nUSERCFG[u] MAXJOB=1 \\",
        "SERVERHOST head\nCLIENTAUTH MUNGE\nSERVERBIND ::\nTLSCERTFILE a.crt\nTLSKEYFILE a.key",
    ],
)
def test_init_adds_what_is_missing_and_only_once(tmp_path, text):
    config = tmp_path / "maui.cfg"
    if text:
        config.write_text(f"RMCFG[a] TYPE=LOCAL\n{text}")
    assert main(["init", "--login-hosts", str(tmp_path)]) == 0
    settings = load_settings(config)
    server = settings.server
    assert (server.client_auth, settings.warnings) == ("MUNGE", ())
    assert server.hosts and server.bind in ("0.0.0.0", "::")
    server_context(server.tls_certificate, server.tls_key)
    assert (tmp_path / server.tls_key).stat().st_mode & 0o777 == 0o600
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["init", "--login-hosts", str(tmp_path)]) == 0
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_check_config_names_what_would_keep_users_out(tmp_path, capsys):
    require("munged")
    main(["init", "--login-hosts", str(tmp_path)])
    pair = "".join((tmp_path / name).read_text() for name in ("server.pem", "server.key"))
    (tmp_path / "both.pem").write_text(pair)
    (tmp_path / "maui.cfg").write_text(
        "RMCFG[a] TYPE=LOCAL\nSERVERHOST h\nCLIENTAUTH MUNGE\nMUNGESOCKET x\nTLSCERTFILE both.pem"
    )
    assert main(["check-config", str(tmp_path)]) == 0
    warnings = capsys.readouterr().err
    for cause in ("SERVERBIND is 127.0.0.1", "munged does not answer", "holds its private key"):
        assert cause in warnings


@pytest.mark.parametrize(
    ("named", "missing"),
    [
        (["head1.lab"], ["Head2.lab", "192.0.2.7"]),
        (["head1.lab", "head2.LAB", "192.0.2.7"], []),
        (["*.lab"], ["192.0.2.7"]),
    ],
)
def test_a_standby_that_the_certificate_lacks_is_named(tmp_path, capsys, named, missing):
    for name, text in zip(("server.pem", "server.key"), make_certificate(named), strict=True):
        (tmp_path / name).write_text(text)
    (tmp_path / "maui-private.cfg").write_text(f"CLIENTCFG[RM:a] CSKEY={'k' * 16}")
    (tmp_path / "maui.cfg").write_text(
        "RMCFG[a] TYPE=WIKI DIRECTION=IN\nSERVERHOST head1.lab Head2.lab:7000 192.0.2.7\n"
        "TLSCERTFILE server.pem\nTLSKEYFILE server.key\n"
    )
    for words in (["check-config"], ["init", "--login-hosts"]):
        assert main([*words, str(tmp_path)]) == 0
        assert re.findall(r"does not name (\S+),", "".join(capsys.readouterr())) == missing


@pytest.mark.parametrize("manager", ["TYPE=WIKI DIRECTION=IN", "TYPE=PBS"])
def test_a_login_host_is_told_where_to_run_the_daemons_commands(tmp_path, capsys, manager):
    (tmp_path / "maui.cfg").write_text(
        f"RMCFG[a] {manager}\nSERVERHOST 192.0.2.7\nCLIENTAUTH MUNGE\n"
        "TLSCERTFILE server.pem\nTLSKEYFILE server.key\n"
    )
    for words in (["check-config"], ["backup", f"{tmp_path}/b"], ["restore", f"{tmp_path}/b"]):
        assert main([*words, "--config", str(tmp_path)]) == 1
        assert capsys.readouterr().err.endswith("does not have: run it on 192.0.2.7\n")
    (tmp_path / "maui-private.cfg").touch(0o600)
    assert main(["check-config", str(tmp_path)]) == 1
    assert "login host" not in capsys.readouterr().err
