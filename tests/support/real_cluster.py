"""What must hold on every real resource manager, under the real daemon.

Subclass `RealClusterScenarios` and give it a `site` fixture that returns a `Site`.
"""

import time

from tests.support.daemon import eventually

WAITING, RUNNING, ENDED = "waiting", "running", "ended"
PREEMPTION = """
QOSWEIGHT 1
CREDWEIGHT 1
QOSCFG[high] QFLAGS=PREEMPTOR PRIORITY=1000
QOSCFG[low] QFLAGS=PREEMPTEE
USERCFG[bob] QDEF=high QLIST=high
USERCFG[alice] QDEF=low QLIST=low
"""


class Site:
    """Four idle nodes of four processors, the users alice and bob, and no jobs."""

    def daemon(self, lines=""):
        """Return a `DaemonProcess`, not yet started, with these lines added to its maui.cfg."""
        raise NotImplementedError

    def submit(self, *, nodes=1, minutes=60, user="alice", held=False, after=None, script=None):
        """Queue a job for whole nodes and return its id. With no script it sleeps for long."""
        raise NotImplementedError

    def submit_array(self, size, at_once):
        """Queue an array of sleeping one-processor jobs, and return their ids."""
        raise NotImplementedError

    def states(self):
        """Map each job's id to WAITING, RUNNING or ENDED, as the manager has it."""
        raise NotImplementedError

    def nodes_of(self, job):
        """Return the set of nodes that the manager gave to a running job."""
        raise NotImplementedError

    def starts_of(self, job):
        """Count the times that the manager has started a running job."""
        raise NotImplementedError

    def release(self, job):
        raise NotImplementedError

    def cancel(self, job):
        raise NotImplementedError

    def requeue(self, job):
        raise NotImplementedError

    def stop_server(self):
        raise NotImplementedError

    def start_server(self):
        raise NotImplementedError

    def are(self, state, *jobs):
        states = self.states()
        return all(states.get(job, ENDED) == state for job in jobs)

    def wait_for(self, state, *jobs):
        eventually(lambda: self.are(state, *jobs), f"{jobs} to be {state}")


def started(daemon):
    """List the jobs that the daemon has started, in order."""
    return [event["job"] for event in daemon.events("start") if event["outcome"] == "done"]


def reason(daemon, job, words):
    """Wait until checkjob gives these words, which also shows that the job has been considered."""
    daemon.until(lambda: words in daemon.command("checkjob", job).stdout.lower(), words)


class RealClusterScenarios:
    def test_nothing_starts_without_it_and_then_all_in_its_order_on_its_nodes(self, site):
        low = [site.submit(nodes=2) for _ in range(2)]
        high = site.submit(nodes=2, user="bob")
        time.sleep(3)
        assert site.are(WAITING, *low, high)
        with site.daemon("CREDWEIGHT 1\nUSERWEIGHT 1\nUSERCFG[bob] PRIORITY=1000") as daemon:
            site.wait_for(RUNNING, high, low[0])
            daemon.until(lambda: started(daemon) == [high, low[0]])
            for event in daemon.events("start"):
                chosen = {share.partition("*")[0] for share in event["nodes"].split()}
                assert site.nodes_of(event["job"]) == chosen
            assert site.are(WAITING, low[1])

    def test_backfill_takes_only_the_job_that_delays_nobody(self, site):
        first = site.submit(nodes=3, minutes=30)
        with site.daemon() as daemon:
            site.wait_for(RUNNING, first)
            wide, long, short = site.submit(nodes=4), site.submit(), site.submit(minutes=10)
            site.wait_for(RUNNING, short)
            site.cancel(short)
            site.cancel(first)
            site.wait_for(RUNNING, wide)
            assert long not in started(daemon)

    def test_a_limit(self, site):
        first, second, other = site.submit(), site.submit(), site.submit(user="bob")
        with site.daemon("USERCFG[alice] MAXJOB=1") as daemon:
            site.wait_for(RUNNING, first, other)
            reason(daemon, second, "maxjob")
            site.cancel(first)
            site.wait_for(RUNNING, second)

    def test_a_users_hold(self, site):
        held, other = site.submit(held=True), site.submit()
        with site.daemon() as daemon:
            site.wait_for(RUNNING, other)
            reason(daemon, held, "held")
            site.release(held)
            site.wait_for(RUNNING, held)

    def test_an_array_with_a_slot_limit(self, site):
        one, two, three = site.submit_array(3, at_once=2)
        with site.daemon():
            site.wait_for(RUNNING, one, two, site.submit())
            assert site.are(WAITING, three)
            site.cancel(one)
            site.wait_for(RUNNING, two, three)

    def test_a_dependency(self, site):
        first = site.submit(held=True, script="true")
        second = site.submit(after=first)
        with site.daemon() as daemon:
            reason(daemon, second, "depend")
            site.release(first)
            site.wait_for(RUNNING, second)
            daemon.until(lambda: started(daemon) == [first, second])

    def test_canceljob_makes_room_for_the_next(self, site):
        first, second = site.submit(nodes=4), site.submit(nodes=4)
        with site.daemon() as daemon:
            site.wait_for(RUNNING, first)
            daemon.command("canceljob", first, check=True)
            site.wait_for(ENDED, first)
            site.wait_for(RUNNING, second)

    def test_a_requeued_job_runs_again(self, site):
        job = site.submit()
        with site.daemon() as daemon:
            site.wait_for(RUNNING, job)
            site.requeue(job)
            daemon.until(lambda: started(daemon) == [job, job])
            site.wait_for(RUNNING, job)
            assert site.starts_of(job) == 2

    def test_a_crash_of_the_daemon(self, site):
        first, second = site.submit(nodes=3), site.submit(nodes=2)
        with site.daemon() as daemon:
            site.wait_for(RUNNING, first)
            daemon.kill()
            small = site.submit(minutes=1)
            daemon.start()
            site.wait_for(RUNNING, first, small)
            assert site.starts_of(first) == 1 and site.are(WAITING, second)
            site.cancel(first)
            site.wait_for(RUNNING, second)

    def test_a_restart_of_the_manager(self, site):
        first, second = site.submit(nodes=3), site.submit(nodes=2)
        with site.daemon("RMPOLLINTERVAL 1") as daemon:
            site.wait_for(RUNNING, first)
            site.stop_server()
            daemon.until(lambda: daemon.events("manager down"))
            assert first in daemon.command("showq", "--json").stdout
            site.start_server()
            site.cancel(first)
            site.wait_for(RUNNING, second)
            daemon.until(lambda: started(daemon) == [first, second])
