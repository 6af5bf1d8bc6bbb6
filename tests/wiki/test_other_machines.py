"""A classic link stays on this machine unless a site accepts the risk.

The cases run in a second pytest, inside network namespaces that reach nothing else.
"""

import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import trio

from tests.support.contract import background, wiki_adapter
from tests.support.daemon import DaemonProcess, free_port
from tests.support.memory_manager import MemoryManager
from tests.support.wiki_peers import ClassicPeer, classic, start
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.agent.connections import serve_classic
from wikibridge.config import load_settings
from wikibridge.daemon.preflight import preflight
from wikibridge.errors import WikibridgeError
from wikibridge.model import Status
from wikibridge.net.interfaces import is_local

HERE, SECOND, FAR = "192.0.2.1", "192.0.2.2", "192.0.2.9"
HERE6, FAR6 = "2001:db8::1", "2001:db8::9"
INSIDE = "WIKIBRIDGE_TEST_NAMESPACE"


def test_in_a_namespace():
    private = ["unshare", "--map-root-user", "--net"]
    probe = subprocess.run(["sh", "-c", '"$@" ip link add type veth', "-", *private])
    if probe.returncode:
        pytest.skip("needs `ip`, and leave to make network namespaces")
    argv = [sys.executable, "-m", "pytest", "-q", "-o", "python_functions=case_*", __file__]
    done = subprocess.run([*private, *argv], env=os.environ | {INSIDE: "1"}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def ip(*commands, netns=None):
    enter = ["nsenter", f"--net=/proc/{netns}/ns/net"] if netns else []
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture(scope="module")
def far():
    """Wire this namespace to another, and yield the id of a process in that."""
    assert INSIDE in os.environ
    argv = ["unshare", "-n", "sh", "-c", "echo; read line"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        ip("link set lo up", f"link add near type veth peer name far netns {holder.pid}")
        ip(*(f"addr add {each}/24 dev near" for each in (HERE, SECOND)), "link set near up")
        ip(f"addr add {HERE6}/64 dev near nodad", "addr add fe80::1/64 dev near nodad")
        ip(f"addr add {FAR}/24 dev far", "link set far up", netns=holder.pid)
        yield holder.pid


@pytest.fixture
def names(far, monkeypatch):
    """What names resolve to."""
    table, resolve = {}, socket.getaddrinfo

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        host = host.decode() if isinstance(host, bytes) else host
        flags |= socket.AI_NUMERICHOST
        addresses = table.get(host, [host])
        return [it for each in addresses for it in resolve(each, port, family, type, proto, flags)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    table |= {"localhost": ["127.0.0.1", "::1"], "head": [HERE, HERE6], "both": [HERE, FAR]}
    return table


def check(folder, config, private=""):
    (folder / "maui.cfg").write_text(config)
    (folder / "maui-private.cfg").write_text(private)
    preflight(load_settings(folder / "maui.cfg"))


def packets_sent():
    """IPv4 packets that left this namespace or looped back in it."""
    with open("/proc/net/snmp") as counters:
        heads, values = next(counters).split(), next(counters).split()
    return values[heads.index("OutRequests")]


@pytest.mark.parametrize("nonlocal_bind", "10")
def case_the_kernel_says_which_addresses_are_ours(far, nonlocal_bind):
    for version in "46":
        with open(f"/proc/sys/net/ipv{version}/ip_nonlocal_bind", "w") as setting:
            setting.write(nonlocal_bind)
    ours = [HERE, SECOND, HERE6, f"::ffff:{HERE}", "fe80::1%near", "127.0.1.1", "::1", "0.0.0.0"]
    others = [FAR, FAR6, f"::ffff:{FAR}", "fe80::9%near", "192.0.2.255", "224.0.0.1", "203.0.113.1"]
    assert [each for each in ours + others if is_local(socket.getaddrinfo(each, 1)[0][4])] == ours


@pytest.mark.parametrize("host", ["localhost", "head", HERE, SECOND, HERE6, socket.gethostname()])
def case_this_machine_is_accepted(names, tmp_path, host):
    check(tmp_path, f"RMCFG[a] TYPE=WIKI HOST={host} PORT=7321\n")


@pytest.mark.parametrize("host", [FAR, FAR6, "both", "unknown"])
@pytest.mark.parametrize(
    ("more", "key", "risk"),
    [("", "42", "reveals its key"), ("", "", "believed"), ("AUTHTYPE=NONE", "42", "believed")],
)
def case_another_is_refused_at_its_line(names, tmp_path, host, more, key, risk):
    line = f"TYPE=WIKI HOST={host} PORT=7321 {more}"
    config = f"# A comment\nRMCFG[a] {line}\nRMCFG[b] {line} ALLOWINSECURE=TRUE\n"
    private = f"CLIENTCFG[RM:a] CSKEY={key}\n" * bool(key)
    with pytest.raises(WikibridgeError, match=rf"cfg:2: .*{risk}.*agent.*TLS.*ALLOWINSECURE=TRUE"):
        check(tmp_path, config, private)
    check(tmp_path, config + "RMCFG[a] ALLOWINSECURE=TRUE\n", private)


def case_the_advice_works_on_a_config_in_the_old_style(names, tmp_path):
    config = f"RMNAME[0] base\nRMTYPE[0] WIKI\nRMHOST[0] {FAR}\nRMPORT[0] 7321\n"
    with pytest.raises(WikibridgeError, match=r"cfg:3: .*RMCFG\[base\] ALLOWINSECURE=TRUE"):
        check(tmp_path, config)
    check(tmp_path, config + "RMCFG[base] ALLOWINSECURE=TRUE\n")


def case_a_reload_needs_no_name_server_for_a_manager_that_is_running(names, tmp_path):
    check(tmp_path, "RMCFG[a] TYPE=WIKI HOST=head PORT=7321\n")
    del names["head"]
    settings = load_settings(tmp_path / "maui.cfg")
    assert preflight(settings, running=settings.managers) == {}
    with pytest.raises(WikibridgeError, match="does not resolve"):
        preflight(settings)


def case_serve_and_a_reload_refuse_it(far, tmp_path):
    config = f"RMCFG[a] TYPE=WIKI HOST={FAR} PORT=7321\n"
    refused = DaemonProcess(tmp_path, config).launch()
    assert refused.process.wait(60) == 1 and "ALLOWINSECURE" in refused.output.read_text()
    with DaemonProcess(tmp_path, config.replace(FAR, HERE)) as daemon:
        assert "ALLOWINSECURE" in daemon.reload(config)["problem"]


@pytest.mark.parametrize("later", [[FAR], ["127.0.0.1", FAR]])
async def case_a_name_that_comes_to_mean_another_machine_gets_no_packet(names, later):
    adapter = wiki_adapter(host="head", port=free_port())
    with pytest.raises(ManagerError, match="cannot connect"):
        await adapter.poll()
    names["head"], before = later, packets_sent()
    with pytest.raises(ManagerError, match="another machine"):
        await adapter.poll()
    assert [outcome.status for outcome in await adapter.execute([start(1)])] == [Status.UNSENT]
    assert packets_sent() == before


async def case_an_address_that_moves_to_another_machine_gets_no_packet(far):
    floating = "192.0.2.50"
    ip(f"addr add {floating}/24 dev near")
    async with background() as nursery:
        port = await nursery.start(serve_classic, MemoryManager(), "0.0.0.0", 0, "42")
        adapter = wiki_adapter(host=floating, port=port)
        assert (await adapter.poll()).nodes
        await trio.sleep(0.1)
        ip(f"addr del {floating}/24 dev near")
        before = packets_sent()
        with pytest.raises(ManagerError, match="another machine"):
            await adapter.poll()
        assert packets_sent() == before


async def run_there(far, code):
    argv = ["nsenter", f"--net=/proc/{far}/ns/net", sys.executable, "-c", code]
    return await trio.run_process(argv, capture_stderr=True, check=False)


@pytest.mark.parametrize("allow", [False, True])
async def case_an_agent_obeys_another_machine_only_if_told_to(far, allow):
    async with background() as nursery:
        serve = partial(serve_classic, allow_insecure=allow)
        port = await nursery.start(serve, MemoryManager(), HERE, 0, "42")
        assert (await wiki_adapter(host=HERE, port=port).poll()).nodes
        done = await run_there(
            far,
            "import trio; from tests.support.contract import wiki_adapter;"
            f"trio.run(wiki_adapter(host='{HERE}', port={port}, allow_insecure=True).poll)",
        )
    assert (done.returncode, b"--allow-insecure" in done.stderr) == (not allow, not allow)


@pytest.mark.parametrize("allow", [False, True])
async def case_the_event_port_heeds_another_machine_only_if_told_to(far, allow):
    port = free_port()
    async with classic(ClassicPeer(), host=HERE, event_port=port, allow_insecure=allow) as adapter:
        call = f"import socket; s = socket.create_connection(('{HERE}', {port})); s.send(b'1')"
        assert (await run_there(far, f"{call}; s.recv(1)")).returncode == 0
        with trio.move_on_after(0.05) as quiet:
            await adapter.changed()
        assert quiet.cancelled_caught != allow
        async with await trio.open_tcp_stream(HERE, port):
            await adapter.changed()
