"""The lease and the session, against a real server that is cut off, restarted or rewound."""

import contextlib

import pytest

from tests.support.daemon import eventually
from tests.support.postgres import PASSWORD, Relay, sql
from wikibridge.errors import StoreError
from wikibridge.storage.database import Migration, Schema
from wikibridge.storage.lease import DeposedError, Lease
from wikibridge.storage.postgres import AwayError, Postgres

SCHEMA = Schema(7, [Migration(["CREATE TABLE notes (text text)"])])


@pytest.fixture
def database(server):
    return server.database()


@pytest.fixture
def lease():
    with contextlib.ExitStack() as stack:
        yield lambda database, name="a", seconds=60, schema=SCHEMA: stack.enter_context(
            contextlib.closing(Lease(database, schema, name, seconds))
        )


def note(text):
    return lambda session: session.execute("INSERT INTO notes VALUES (?)", [text])


def persist(call):
    """Return what the call returns once the database lets it."""

    def attempt():
        with contextlib.suppress(AwayError):
            return [call()]

    return eventually(attempt)[0]


def test_a_lease_that_is_given_up_passes_at_once(database, lease):
    first, second = lease(database), lease(database, "b")
    assert first.contend() and first.held
    assert not second.contend() and second.leader.holder == "a"
    first.commit(note("last"), last=True)
    first.close()
    assert not first.held
    eventually(second.contend, timeout=30)
    assert sql(database, "SELECT * FROM notes") == [("last",)]


def test_a_free_lock_is_not_taken_while_its_holder_may_still_act(database, lease):
    first, second = lease(database, seconds=1), lease(database, "b")
    eventually(lambda: persist(first.contend))
    first.close()
    eventually(second.contend)
    assert not first.held and second.renewed >= first.renewed + 1
    with pytest.raises(DeposedError, match="b has taken over"):
        persist(lambda: first.commit(note("late")))
    assert sql(database, "SELECT * FROM notes") == []


@pytest.mark.parametrize("message", [b"COMMIT", b"INSERT"])
def test_a_write_whose_answer_is_lost_happens_once(server, database, lease, message):
    with Relay(server.port) as relay:
        leader = lease(relay.before(database))
        assert leader.contend()
        relay.drop_answer_to = message
        with pytest.raises(AwayError):
            leader.commit(note("once"))
        persist(lambda: leader.commit(note("once")))
        leader.commit(note("next"))
    assert sql(database, "SELECT * FROM notes") == [("once",), ("next",)]


def test_a_silent_server_is_given_up_on(server, database):
    with Relay(server.port) as relay:
        session = persist(lambda: relay.before(database).connect(1))
        relay.cut = True
        with contextlib.closing(session), pytest.raises(AwayError, match="no answer came within 1"):
            session.execute("SELECT 1")


def test_the_server_ends_a_session_that_freezes_in_a_transaction(database, lease):
    first, second = lease(database, seconds=1), lease(database, "b")
    eventually(lambda: persist(first.contend))

    def freeze(session):
        note("frozen")(session)
        eventually(second.contend)

    with pytest.raises(DeposedError):
        persist(lambda: first.commit(freeze))
    assert sql(database, "SELECT * FROM notes") == []


def test_a_database_that_has_lost_commits_deposes_its_leader(database, lease):
    leader = lease(database)
    assert leader.contend()
    sql(database, "UPDATE leader SET beat = beat - 1")
    with pytest.raises(DeposedError, match="earlier state"):
        leader.commit(note("x"))


def test_only_the_leader_migrates_and_an_older_release_refuses_the_result(database, lease):
    newer = Schema(7, [*SCHEMA.migrations, Migration(["ALTER TABLE notes ADD more text"])])
    old, new = lease(database), lease(database, "b", schema=newer)
    assert old.contend() and not new.contend()
    old.commit(note("kept"), last=True)
    old.close()
    eventually(new.contend)
    assert sql(database, "SELECT * FROM notes") == [("kept", None)]
    with pytest.raises(StoreError, match="newer wikibridge"):
        old.contend()


def test_a_standby_of_an_older_release_refuses_what_a_newer_has_migrated_meanwhile(database, lease):
    leader, standby = lease(database), lease(database, "b")
    assert leader.contend() and not standby.contend()
    leader.commit(lambda session: session.execute("UPDATE leader SET version = 9"), last=True)
    leader.close()
    with pytest.raises(StoreError, match="newer wikibridge"):
        eventually(standby.contend)
    assert sql(database, "SELECT version FROM leader") == [(9,)]


def test_what_is_wrong_with_a_database_is_named_without_the_password(server, database, lease):
    with pytest.raises(AwayError, match="password authentication failed") as wrong:
        lease(Postgres(database.url, PASSWORD + "x")).contend()
    assert PASSWORD not in f"{wrong.value} {database!r}"
    with pytest.raises(StoreError, match="LATIN1, which cannot hold every name"):
        lease(server.database("ENCODING LATIN1 TEMPLATE template0")).contend()
    sql(database, "CREATE TABLE notes AS SELECT 'theirs' AS text")
    with pytest.raises(StoreError, match='"notes" already exists'):
        lease(database).contend()
    assert sql(database, "SELECT * FROM notes") == [("theirs",)]


def test_a_commit_is_flushed_whatever_the_default(database, lease):
    careless = Postgres(f"{database.url}%20-csynchronous_commit%3Doff", PASSWORD)
    assert sql(careless, "SHOW synchronous_commit") == [("off",)]
    leader, seen = lease(careless), []
    assert leader.contend()
    leader.commit(lambda session: seen.extend(session.execute("SHOW synchronous_commit")))
    assert seen == [("on",)]
