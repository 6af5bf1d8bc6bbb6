"""STATEDB and its password, several server hosts, and the folders and programs for scripts."""

import pytest

from wikibridge.config import ConfigError, change_parameter, parse_settings, show_settings
from wikibridge.config.parser.load import changed_lines

URL = "postgresql://maui@db1:5432,db2/state?sslmode=require"


@pytest.mark.parametrize(
    ("public", "private", "warnings"),
    [
        (f"STATEDB {URL}", "CLIENTCFG[STATEDB] PASSWORD=h@rse", 0),
        (f"STATEDB {URL}", "clientcfg[statedb] password = 'h@rse' # rotated in May", 0),
        ("", f"STATEDB {URL.replace('maui', 'maui:h%40rse')}", 0),
        (f"STATEDB {URL.replace('maui', 'maui:h@rse')}", "", 1),
        (f"STATEDB {URL}&password=h%40rse", "", 1),
    ],
)
def test_the_password_is_kept_apart_wherever_it_was_written(public, private, warnings):
    settings = parse_settings(public, private)
    assert settings.server.state_db == URL
    assert settings.server.state_db_password.reveal() == "h@rse"
    assert len(settings.warnings) == warnings
    assert "rse" not in f"{settings.server} {settings.warnings} {show_settings(settings, True)}"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://maui:horse/x@db/state",
        "postgresql://maui:12/horse@db/state",
        "postgresql://maui:horse x@db/state",
        "postgresql://db/state?sslpassword=horse",
        "postgresql://db/state?oauth_client_secret=horse",
        "postgresql://db/state?scram_client_key=horse",
        "mysql://maui:horse@db/state",
        "host=db password=horse",
    ],
)
def test_a_bad_url_is_not_quoted(url):
    for files in ((f"STATEDB {url}", ""), ("", f"STATEDB {url}")):
        with pytest.raises(ConfigError, match=r"cfg:1: STATEDB") as raised:
            parse_settings(*files)
        assert "horse" not in str(raised.value)


@pytest.mark.parametrize("url", ["postgresql:///state?host=/run/pg", "postgres://[::1]:5/a"])
def test_other_forms_of_url(url):
    settings = parse_settings(f"STATEDB {url}")
    assert settings.server.state_db == url
    with pytest.raises(ConfigError, match="only in the file"):
        change_parameter(settings, f"STATEDB {url}")


def test_a_second_server_host_without_statedb_draws_a_warning():
    assert "each would schedule" in parse_settings("SERVERHOST a b").warnings[0]
    assert not parse_settings("SERVERHOST a b", f"STATEDB {URL}").warnings


def test_several_server_hosts():
    server = parse_settings("SERVERHOST a, b:7 fd00::1 [::1]:8\nSERVERPORT 9").server
    assert server.addresses == [("a", 9), ("b", 7), ("fd00::1", 9), ("::1", 8)]
    assert (server.host, parse_settings("SERVERHOST a").server.host) == ("", "a")
    with pytest.raises(ConfigError, match="is not a host"):
        parse_settings("SERVERHOST a:b")


@pytest.mark.parametrize(
    ("text", "read", "written"),
    [
        ("", "/m/stats", ""),
        ("STATDIR s", "/m/s", "/m/s"),
        ("STATDIR s\nSERVERMODE TEST", "/m/s", ""),
    ],
)
def test_statistics_are_written_only_where_asked(text, read, written):
    server = parse_settings(text, path="/m/maui.cfg").server
    assert (server.stat_dir, server.stat_output) == (read, written)


def test_programs_are_sought_in_toolsdir():
    text = "NOTIFICATIONPROGRAM tell.pl\nFEEDBACKPROGRAM /bin/fb"
    server = parse_settings(text, path="/m/maui.cfg").server
    assert (server.notification_program, server.feedback_program) == ("/m/tools/tell.pl", "/bin/fb")


def test_what_changeparam_did_can_be_done_again_by_a_standby():
    base = settings = parse_settings("USERCFG[bob] MAXJOB=1\nDEFERCOUNT 3")
    for line in (
        "DEFERCOUNT 4",
        "usercfg[bob] MAXJOB=2 QLIST=a,b",
        "DEFERCOUNT = 5",
        "DEFERCOUNT 4",
        "SERVERNAME 'iron'  # a comment",
        "BACKFILLPOLICY[left] NONE",
        "SRCFG[night] HOSTLIST=n[1-2] \\\n PERIOD=DAY",
        "FSINTERVAL 12:00:00",
    ):
        settings = change_parameter(settings, line)
    assert len(changed_lines(settings)) == 7 and not changed_lines(base)
    assert change_parameter(base, *changed_lines(settings)) == settings != base
