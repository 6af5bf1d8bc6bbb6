"""What commands say of jobs while their manager has never reported."""

from tests.support.daemon import DaemonProcess, free_port


def test_a_job_is_not_denied_before_its_manager_has_listed_any(tmp_path):
    config = f"SERVERPORT {free_port()}\nRMCFG[lab] TYPE=WIKI DIRECTION=IN\n"
    with DaemonProcess(tmp_path, config, f"CLIENTCFG[RM:lab] CSKEY={'k' * 16}") as daemon:
        for words in ("checkjob 7", "showstart 7", "canceljob 7", "sethold 7*", "sethold ALL"):
            ran = daemon.command(*words.split())
            assert ran.returncode == 1
            assert ran.stderr.count("manager lab has not listed its jobs (it has not conn") == 1
