"""What commands say of jobs while their manager has never reported."""

from tests.support.daemon import DaemonProcess, free_port
from tests.support.office import JOBS, open_office


def test_a_job_is_not_denied_before_its_manager_has_listed_any(tmp_path):
    config = f"SERVERPORT {free_port()}\nRMCFG[lab] TYPE=WIKI DIRECTION=IN\n"
    with DaemonProcess(tmp_path, config, f"CLIENTCFG[RM:lab] CSKEY={'k' * 16}") as daemon:
        for words in ("checkjob 7", "showstart 7", "canceljob 7", "sethold 7*", "sethold ALL"):
            ran = daemon.command(*words.split())
            assert ran.returncode == 1
            assert ran.stderr.count("manager lab has not listed its jobs (it has not conn") == 1
        assert "connection: inbound" in (shown := daemon.command("diagnose").stdout)
        assert "None" not in shown and "[]" not in shown


def test_showres_keeps_running_jobs_on_their_nodes_until_the_first_report(tmp_path):
    def of_jobs():
        return [row["procs"] for row in office.json("showres") if row["kind"] == "job"]

    with open_office(tmp_path, jobs=JOBS[:2]) as office:
        assert of_jobs() == [{"n1": 8, "n2": 8}, {"n3": 8}]
        assert not office.run("showres").err
    with office.daemon:
        assert of_jobs() == [{"n1": 8, "n2": 8}, {"n3": 8}]
        assert "resource manager base has not reported yet" in office.run("showres").err
