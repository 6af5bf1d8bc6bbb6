"""`init` and `check-config`."""

import json

import pytest

from wikibridge.cli.main import main
from wikibridge.config import load_settings
from wikibridge.config.starter import MANAGERS


@pytest.mark.parametrize("kind", MANAGERS)
def test_init_writes_what_check_config_accepts(tmp_path, kind):
    config = tmp_path / "new" / "maui.cfg"
    assert main(["init", str(config.parent), "--type", kind.lower()]) == 0
    assert main(["check-config", str(config)]) == 0
    settings = load_settings(config)
    assert settings.warnings == ()
    assert settings.queue.policy == "RECOMMENDED"
    assert [manager.type for manager in settings.managers] == [kind]
    assert config.with_name("maui-private.cfg").stat().st_mode & 0o077 == 0


def test_init_overwrites_nothing(tmp_path, capsys):
    config, private = tmp_path / "maui.cfg", tmp_path / "maui-private.cfg"
    private.write_text("# mine")
    assert main(["init", "--config", str(config)]) == 0
    config.write_text("# mine")
    assert main(["init", "--config", str(config)]) == 1
    assert "exists" in capsys.readouterr().err
    assert config.read_text() == private.read_text() == "# mine"


def test_warnings_do_not_fail_the_check(tmp_path, capsys):
    config = tmp_path / "maui.cfg"
    config.write_text("RMCFG[x] TYPE=LOCAL\nTARGWEIGHT 2")
    assert main(["check-config", "--config", str(config), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["settings"]["TARGETWEIGHT"] == "1"
    assert f"{config}:2: " in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("FSDEPTH many", "maui.cfg:2: "),
        ("PLUGIN absent.py:Rule", "absent.py"),
        ("RMCFG[y] TYPE=UNHEARD", "UNHEARD"),
        ("TLSCERTFILE absent.pem", "absent.pem"),
        (
            "PREEMPTPOLICY SUSPEND\nRMCFG[y] TYPE=WIKI PORT=1 DIALECT=wiki2",
            "maui.cfg:2: the policy",
        ),
        ("SERVERMODE SIMULATION", "wikibridge simulate"),
    ],
)
def test_what_serve_would_refuse_fails_the_check(tmp_path, capsys, line, cause):
    config = tmp_path / "maui.cfg"
    config.write_text(f"RMCFG[x] TYPE=LOCAL\n{line}")
    assert main(["check-config", str(config)]) == 1
    assert cause in capsys.readouterr().err
