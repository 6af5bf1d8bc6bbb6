"""The status port of a real daemon."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import DaemonProcess, ScriptedManager, job
from tests.support.pilots import PoolDaemon
from tests.support.status import MARKUP, SECRET, StatusPort
from wikibridge.daemon.status.server import MOST_CONNECTIONS

PATHS = ["/", "/main.js", "/health", "/metrics"]
PATHS += [f"/api/{name}" for name in ("overview", "jobs", "nodes", "fairshare", "timeline")]
PATHS += ["/api/reservations", "/api/details?job=huge&verbose=true", "/api/details?node=n1"]


def samples(port):
    families = text_string_to_metric_families(port.fetch("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def ids(page):
    return [row["id"] for row in page["rows"]]


def test_the_jobs_are_those_of_showq(site):
    def facts(rows):
        return [(row["id"], row["section"], row["rule"], row["backfilled"]) for row in rows]

    shown = site.port.api("jobs", limit=200)["rows"]
    told = json.loads(site.daemon.command("showq", "--json").stdout)
    assert sorted(facts(shown)) == sorted(facts(told))
    assert all(row["reason"] for row in shown if row["section"] != "active")


def test_paging_and_search(site):
    port = site.port
    waiting = ids(port.api("jobs", only="waiting", limit=200))
    assert len(waiting) == 42
    assert ids(port.api("jobs", only="waiting", offset=10, limit=5)) == waiting[10:15]
    assert ids(port.api("jobs", only="waiting", offset=10**12, limit=5)) == waiting[40:]
    assert ids(port.api("jobs", only="blocked")) == ["huge"]
    assert ids(port.api("jobs", search=" CAROL  <img")) == ["short"]
    assert port.api("jobs", search=".*")["total"] == 0
    assert [node["name"] for node in port.api("nodes", only="Down")["rows"]] == ["n5"]


def test_the_timeline_has_every_kind_of_claim(site):
    chart = site.port.api("timeline", span=3 * 3600)
    claims = {claim["id"].partition(".")[0]: claim for claim in chart["claims"].values()}
    assert {name: claim["kind"] for name, claim in claims.items()} == {
        "long": "running",
        "short": "backfilled",
        "wide": "priority",
        "repair": "administrative",
        "debug": "standing",
    }
    assert claims["short"]["name"] == MARKUP
    assert claims["short"]["end"] < claims["long"]["end"] == claims["wide"]["start"]
    assert chart["procs"] == 20
    assert {kind: (levels[0], max(levels)) for kind, levels in chart["profile"].items()} == {
        "running": (8, 8),
        "backfilled": (4, 4),
        "priority": (0, 16),
        "administrative": (0, 4),
        "standing": (4, 4),
    }


def test_metrics(site):
    found = samples(site.port)
    expected = {
        ("wikibridge_healthy",): 1,
        ("wikibridge_processors",): 20,
        ("wikibridge_processors_used",): 12,
        ("wikibridge_jobs", "base", "active"): 2,
        ("wikibridge_jobs", "base", "idle"): 41,
        ("wikibridge_jobs", "base", "blocked"): 1,
        ("wikibridge_nodes", "base", "down"): 1,
        ("wikibridge_manager_starts_total", "base"): 1,
    }
    assert {key: found[key] for key in expected} == expected
    assert 9000 <= found["wikibridge_longest_wait_seconds",] < 9600
    assert sum(n for key, n in found.items() if key[0] == "wikibridge_waiting_jobs") == 42
    assert not {label for key in found for label in key} & {"alice", "dave", "n1", "wide"}


@pytest.mark.parametrize("path", PATHS)
def test_every_path_is_read_only_and_confined(site, path):
    answer, head = site.port.fetch(path), site.port.fetch(path, "HEAD")
    assert (answer.status, head.status, head.text) == (200, 200, "")
    assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in answer.headers["Content-Security-Policy"]
    assert SECRET not in answer.text
    assert {site.port.fetch(path, method).status for method in ("POST", "PUT", "DELETE")} == {405}
    assert site.port.fetch(path, Host="rebound.example").status == 421


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9999", 200),
        ("LOCALHOST", 200),
        ("[::1]:80", 200),
        ("localhost.example", 421),
        ("127.0.0.1.example:80", 421),
        ("[::1", 421),
    ],
)
def test_host_names(site, host, status):
    assert site.port.fetch("/health", Host=host).status == status


@pytest.mark.parametrize(
    "path",
    [
        "/api/jobs?limit=201",
        "/api/jobs?offset=-1",
        "/api/nodes?limit=many",
        "/api/timeline?span=99999999999999999999",
        "/api/jobs?search=" + "x" * 201,
    ],
)
def test_a_bad_query_is_told_which_part(site, path):
    answer = site.port.fetch(path)
    assert answer.status == 400
    assert path.partition("?")[2].partition("=")[0] in json.loads(answer.text)["error"]


@pytest.mark.parametrize("kind", ["job", "node", "reservation"])
def test_details_of_what_does_not_exist(site, kind):
    answer = site.port.fetch(f"/api/details?{kind}=x%1By")
    assert (answer.status, json.loads(answer.text)) == (
        404,
        {"error": f"there is no {kind} x\\x1by"},
    )


def test_only_the_page_is_served(site):
    assert {site.port.fetch(p).status for p in ("/app.py", "/../app.py", "/maui.cfg")} == {404}


def test_idle_and_broken_clients_stop_neither_the_page_nor_starts_nor_the_stop(tmp_path):
    port = StatusPort()
    openings = (b"", b"GET / HT", b"\x16\x03\x01\xff\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nx")
    with (
        ScriptedManager(["n1:STATE=Idle;CPROC=2;"]) as manager,
        manager.daemon(tmp_path, port.config) as daemon,
        contextlib.ExitStack() as stack,
    ):
        for number in range(MOST_CONNECTIONS * 2):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port.number)))
            client.sendall(openings[number % len(openings)])
        manager.add(job(1))
        daemon.until(lambda: manager.started)
        assert port.fetch("/health").status == 200
        assert daemon.stop() == 0


def test_names_are_spelled_out_and_cut(tmp_path):
    port, jobs = StatusPort(), [job(1, NAME="a\x1bb"), job(2, NAME="x" * 1500)]
    with (
        ScriptedManager(["n1:STATE=Down;CPROC=2;"], jobs) as manager,
        manager.daemon(tmp_path, port.config) as daemon,
    ):
        daemon.until_up()
        assert [row["name"] for row in port.api("jobs")["rows"]] == ["a\\x1bb", "x" * 1000 + "…"]


def test_an_absent_manager_is_unhealthy_and_keys_stay_private(tmp_path):
    port = StatusPort()
    config = f"SERVERPORT {StatusPort().number}\nRMCFG[far] TYPE=WIKI DIRECTION=IN\n{port.config}"
    with DaemonProcess(tmp_path, config, f"CLIENTCFG[RM:far] CSKEY={SECRET}\n") as daemon:
        assert "refused" in daemon.reload(f"{config}RMPOLLINTERVAL {SECRET}\n")["event"]
        daemon.until(lambda: daemon.health().managers[0].state == "down")
        health = port.fetch("/health")
        assert (health.status, json.loads(health.text)["managers"]) == (503, {"far": "down"})
        assert "reload was refused" in port.api("overview")["usage"]["warnings"][-1]
        assert port.api("timeline")["lanes"] == port.api("jobs")["rows"] == []
        assert samples(port)["wikibridge_manager_up", "far"] == 0
        assert "far has not listed its jobs" in port.fetch("/api/details?job=1").text
        assert not [path for path in PATHS if SECRET in port.fetch(path).text]


def test_the_sites_of_a_pool_have_metrics(tmp_path):
    port = StatusPort()
    with PoolDaemon(tmp_path, f"SITECFG[here] PROVIDER=local INITIALSCORE=-3\n{port.config}"):
        assert samples(port)["wikibridge_site_score", "pool", "here"] == -3


def test_a_busy_port_is_one_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        daemon = DaemonProcess(tmp_path, f"RMCFG[x] TYPE=LOCAL\nSTATUSPORT {port}\n").launch()
        assert daemon.process.wait(60) != 0
    output = daemon.output.read_text()
    assert f"status page on 127.0.0.1 port {port}: Address already in use" in output
    assert "Traceback" not in output


def test_a_daemon_without_the_page_imports_no_web_library():
    code = "import sys, wikibridge.daemon.process; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"hypercorn", "starlette", "prometheus_client"}.intersection(loaded)
