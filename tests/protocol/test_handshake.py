import hashlib
import hmac

import pytest

from wikibridge.protocol.errors import Code, LocalProtocolError, RemoteProtocolError
from wikibridge.protocol.handshake import REFUSAL, ManagerHandshake, SchedulerHandshake

KEY = "sixteen or more é"
OURS, THEIRS = "a" * 32, "b" * 32


def expected_proof(role):
    text = f"{role}:base:{OURS}:{THEIRS}"
    return hmac.new(KEY.encode(), text.encode(), hashlib.sha256).hexdigest()


def test_the_three_payloads_are_as_documented():
    scheduler, manager = SchedulerHandshake(OURS), ManagerHandshake("base", KEY, THEIRS)
    assert scheduler.hello().decode() == f"CMD=HELLO ARG=1 NONCE={OURS}"
    registration = manager.register(scheduler.hello())
    assert registration.decode() == (
        f"CMD=REGISTER ARG=base NONCE={THEIRS} PROOF={expected_proof('manager')}"
    )
    name, welcome = scheduler.admit(registration, {"base": KEY})
    assert (name, welcome.decode()) == ("base", f"SC=0 PROOF={expected_proof('scheduler')}")
    manager.confirm(welcome)


@pytest.mark.parametrize(("name", "key"), [("base", "wrong"), ("other", KEY), ("other", "")])
def test_a_stranger_is_refused(name, key):
    scheduler = SchedulerHandshake()
    with pytest.raises(RemoteProtocolError) as caught:
        scheduler.admit(ManagerHandshake(name, key).register(scheduler.hello()), {"base": KEY})
    assert caught.value.code == Code.UNAUTHORIZED


def test_a_registration_is_good_for_one_connection_only():
    registration = ManagerHandshake("base", KEY).register(SchedulerHandshake().hello())
    with pytest.raises(RemoteProtocolError, match="key is wrong"):
        SchedulerHandshake().admit(registration, {"base": KEY})


def test_a_command_in_place_of_a_registration_is_refused():
    with pytest.raises(RemoteProtocolError, match="expected CMD=REGISTER"):
        SchedulerHandshake().admit(b"CMD=UPDATEJOBS ARG=0#", {"base": KEY})


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (REFUSAL, "refused us"),
        (b"SC=0", "does not have the key"),
        (f"SC=0 PROOF={expected_proof('manager')}".encode(), "does not have the key"),
    ],
)
def test_the_manager_accepts_only_the_schedulers_proof(answer, problem):
    manager = ManagerHandshake("base", KEY, THEIRS)
    manager.register(SchedulerHandshake(OURS).hello())
    with pytest.raises(RemoteProtocolError, match=problem):
        manager.confirm(answer)


@pytest.mark.parametrize(
    ("hello", "problem"),
    [(b"HTTP/1.1", "expected CMD=HELLO"), (f"CMD=HELLO ARG=2 NONCE={OURS}".encode(), "version 2")],
)
def test_the_manager_answers_only_a_hello_that_it_knows(hello, problem):
    with pytest.raises(RemoteProtocolError, match=problem):
        ManagerHandshake("base", KEY).register(hello)


def test_confirming_before_registering_is_the_callers_mistake():
    with pytest.raises(LocalProtocolError):
        ManagerHandshake("base", KEY).confirm(b"")
