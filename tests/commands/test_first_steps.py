"""What a new user types first, with no config anywhere."""

import subprocess

import pytest

from tests.support.daemon import WIKIBRIDGE
from wikibridge.cli.main import main
from wikibridge.config.parser import files


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SYSTEM_CONFIG", str(tmp_path / "absent.cfg"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("MAUIHOMEDIR", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["shwoq"], 2, "no command 'shwoq'; the nearest is showq\n"),
        (["xyzzy"], 2, "--help lists them\n"),
        (["help"], 0, "list the unfinished jobs"),
        (["agent"], 2, "required: TYPE\n"),
    ],
)
def test_usage(words, status, said, capsys):
    with pytest.raises(SystemExit) as ending:
        main(words)
    assert ending.value.code == status
    assert said in "".join(capsys.readouterr())


def test_a_misspelt_agent_is_named(capsys):
    assert main(["agent", "slrum"]) == 1
    assert "SLRUM" in capsys.readouterr().err


def test_check_config_accepts_no_file_that_is_not_there(capsys):
    assert main(["check-config"]) == 0
    assert capsys.readouterr().out.startswith("there is no maui.cfg")


def test_submit_may_follow_serve_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("wikibridge.client.START_PATIENCE", 60)
    (tmp_path / "maui.cfg").write_text("RMCFG[local] TYPE=LOCAL\n")
    with subprocess.Popen([*WIKIBRIDGE, "serve", "--config", "maui.cfg"]) as daemon:
        try:
            assert main(["submit", "--config", "maui.cfg", "--wait", "--", "echo", "hello"]) == 0
        finally:
            daemon.terminate()
    assert (tmp_path / "wikibridge-1.out").read_text() == "hello\n"


def test_submit_gives_up_without_a_daemon(monkeypatch, capsys):
    monkeypatch.setattr("wikibridge.client.START_PATIENCE", 0)
    assert main(["submit", "--", "true"]) == 1
    assert "no daemon is listening" in capsys.readouterr().err
