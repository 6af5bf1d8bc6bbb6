"""Finding and reading the files, however they were saved."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from wikibridge.config import ConfigError, load_settings, locate
from wikibridge.config.history import parse_fairshare, read_fairshare

DATA = Path(__file__).parents[1] / "data" / "config"
SITE = (DATA / "site.cfg").read_bytes()


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("MAUIHOMEDIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("wikibridge.config.parser.files.SYSTEM_CONFIG", str(tmp_path / "etc.cfg"))
    return tmp_path / "maui.cfg"


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(SITE.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(SITE.replace(b"\n", b"\r"), id="cr"),
        pytest.param(b"\xef\xbb\xbf" + SITE.partition(b"\n")[2], id="bom"),
        pytest.param(SITE.lower(), id="lower case"),
        pytest.param(re.sub(rb" +", b"\t", SITE), id="tabs"),
        pytest.param(SITE.replace(b"\n", b" # caf\xe9 \x85 l'\xe9t\xe9\n"), id="latin-1 comments"),
        pytest.param(SITE.replace(b"\n", b" \n\n  ").rstrip(), id="blanks"),
    ],
)
def test_the_form_of_a_file_does_not_matter(config, saved):
    config.write_bytes(SITE)
    expected = load_settings(config)
    config.write_bytes(saved)
    assert load_settings(config) == expected


def test_utf16_is_named_as_the_cause(config):
    config.write_text(SITE.decode(), encoding="utf-16")
    with pytest.raises(ConfigError, match="UTF-16"):
        load_settings(config)


def test_a_missing_file_is_an_error(config):
    with pytest.raises(ConfigError, match="cannot read"):
        load_settings(config)


def test_included_files_are_read_last_and_once(config):
    config.write_text("#INCLUDE more.cfg\nRMCFG[x] TYPE=LOCAL\nFSDEPTH 2\n#INCLUDE gone.cfg")
    config.with_name("more.cfg").write_text("FSDEPTH 3\n#INCLUDE maui.cfg")
    settings = load_settings(config)
    assert settings.fairshare.depth == 3
    assert [text.split(": ")[0] for text in settings.warnings] == [
        f"{config.parent}/{place}" for place in ("more.cfg:2", "maui.cfg:4", "more.cfg:1")
    ]


def test_without_a_config_this_machine_is_scheduled(config):
    settings = load_settings()
    assert [manager.type for manager in settings.managers] == ["LOCAL"]
    assert settings.server.state_dir == str(config.parent / "state" / "wikibridge")
    assert locate().state_dir == Path(settings.server.state_dir)


def test_the_default_config(config, monkeypatch):
    config.with_name("etc.cfg").touch()
    assert locate().config == config.with_name("etc.cfg")
    config.touch()
    monkeypatch.setenv("MAUIHOMEDIR", str(config.parent))
    assert locate().config == config


def test_a_file_without_a_manager_gets_mauis_default(config):
    config.touch()
    settings = load_settings(config)
    assert [manager.type for manager in settings.managers] == ["PBS"]
    assert "TYPE=LOCAL" in settings.warnings[0]


def test_clients_find_the_daemon_despite_a_bad_config(config):
    config.write_text("FSDEPTH many\nstatedir run\nCLIENTTIMEOUT 90\n[")
    config.with_name("maui-private.cfg").mkdir()
    assert locate(config)[:3] == (config, config.with_name("run"), 90)


def test_policy_can_be_loaded_without_the_keys(config):
    config.write_text("RMCFG[a] TYPE=WIKI DIRECTION=IN\nFSDEPTH 3")
    config.with_name("maui-private.cfg").mkdir()
    assert load_settings(config, keys=False).fairshare.depth == 3
    with pytest.raises(ConfigError, match="cannot read"):
        load_settings(config)


@pytest.mark.parametrize(("mode", "warnings"), [(0o600, 0), (0o640, 0), (0o644, 1)])
def test_a_key_file_that_everyone_can_read(config, mode, warnings):
    config.write_text("RMCFG[a] TYPE=WIKI PORT=7321")
    private = config.with_name("maui-private.cfg")
    private.write_bytes(b"\xef\xbb\xbfCLIENTCFG[RM:a]\tCSKEY=42\r\n")
    private.chmod(mode)
    settings = load_settings(config)
    assert settings.managers[0].key.reveal() == "42"
    assert ["chmod 600" in text for text in settings.warnings] == [True] * warnings


def test_importing_is_light():
    heavy = "{'trio', 'numpy', 'construct', 'structlog', 'rich'}"
    code = f"import sys, wikibridge.config; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fairshare_files_that_maui_wrote():
    first, second = read_fairshare(DATA)
    assert (first.start, first.until, second.start) == (1798885254, 1798885256, 1798885256)
    assert second.usage == {
        **dict.fromkeys(("user:carol", "user:bob", "user:dave"), 2),
        "group:users": 4,
        "group:staff": 2,
        "account:climate": 2,
        "total": 6,
    }


def test_older_fairshare_files():
    window = parse_fairshare("User alice 1.5\r\nUser bob 2 # late\r\n", 7)
    assert window == (7, 7, {"user:alice": 1.5, "user:bob": 2, "total": 3.5})
    assert parse_fairshare("TOTAL 9", 7).usage == {"total": 9}


def test_one_bad_fairshare_file_does_not_stop_the_rest(tmp_path):
    (tmp_path / "FS.1").write_text("user alice 1\nuser bob nan\n")
    (tmp_path / "FS.2").write_text("user alice 1\n")
    (tmp_path / "FS.2.bak").write_text("other")
    problems = []
    assert [window.start for window in read_fairshare(tmp_path, problems)] == [2]
    assert "FS.1: line 2" in problems[0]
    with pytest.raises(ConfigError, match="line 2"):
        read_fairshare(tmp_path)
