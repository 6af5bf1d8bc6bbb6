import shutil
from pathlib import Path

from tests.support.daemon import ScriptedManager, job

EXAMPLE = Path(__file__).parents[2] / "examples" / "site_policy.py"


def test_the_example_steers_a_real_daemon(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    jobs = [
        job("nameless", WCLIMIT=90000),
        job("long", WCLIMIT=7200, PROJECT="climate"),
        job("short", WCLIMIT=600, PROJECT="climate"),
    ]
    with (
        ScriptedManager(["n1:STATE=Idle;CPROC=4;"], jobs) as manager,
        manager.daemon(tmp_path, "PLUGIN site_policy.py:SitePolicy") as daemon,
    ):
        daemon.until(lambda: len(manager.started) == 2)
        assert list(manager.started) == ["short", "long"]
