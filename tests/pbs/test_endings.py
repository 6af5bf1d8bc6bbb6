"""Following the server's log."""

import pytest

from tests.support.pbs import watching
from wikibridge.adapters.pbs.endings import ServerLog
from wikibridge.model import JobState


def line(job, text):
    return f"01/02/2027 15:08:35;0010;Server@head;Job;{job};{text}\n".encode()


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv("PBS_HOME", str(tmp_path))
    (tmp_path / "server_logs").mkdir()
    return tmp_path / "server_logs"


async def statuses(log):
    await log.read()
    return {job: ending.exit_status for job, ending in log.endings.items()}


async def test_a_line_counts_once_it_is_whole_and_a_new_run_forgets_the_last(logs):
    log, text = ServerLog(logs.parent), line("1.s", "Exit_status=271 resources_used.cput=1")
    (logs / "20270102").write_bytes(text[:-5])
    assert await statuses(log) == {}
    (logs / "20270102").write_bytes(text)
    assert await statuses(log) == {"1.s": 271}
    (logs / "20270102").write_bytes(text + line("1.s", "Job Run at request of root@head"))
    assert await statuses(log) == {}


async def test_a_clock_that_steps_back_to_an_old_file_loses_nothing(logs):
    for day in "1234":
        (logs / f"2027010{day}").write_bytes(line(f"{day}.s", "Exit_status=0"))
    log = ServerLog(logs.parent)
    assert await statuses(log) == {"3.s": 0, "4.s": 0}
    with (logs / "20270101").open("ab") as old:
        old.write(line("5.s", "Exit_status=5"))
    (logs / "20261231").write_bytes(line("6.s", "Exit_status=6"))
    assert await statuses(log) == {"3.s": 0, "4.s": 0, "5.s": 5, "6.s": 6}


async def test_a_jobs_name_cannot_forge_an_ending(logs):
    forged = line("2.s", "Exit_status=0").decode().strip()
    (logs / "20270102").write_bytes(line("1.s", f"Job Queued, job name = {forged}"))
    assert await statuses(ServerLog(logs.parent)) == {}


async def test_what_ended_before_start_up_is_listed_for_a_while(openpbs, logs, mock_clock):
    deleted = line("99.localhost", "Job to be deleted at request of root@head")
    (logs / "20270102").write_bytes(deleted + line("14.localhost", "Exit_status=-11"))
    async with watching(openpbs) as watcher:
        jobs = watcher.view.jobs
        assert jobs["99.localhost"].state is JobState.REMOVED
        assert jobs["14.localhost"].state is JobState.IDLE
        assert (await watcher.poll()).gone_jobs == ()
        mock_clock.jump(301)
        assert (await watcher.poll()).gone_jobs == ("99.localhost",)
