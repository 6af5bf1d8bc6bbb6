"""A real daemon with a pilot pool."""

import subprocess

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, free_port


class PoolDaemon(DaemonProcess):
    """`prefix` puts it inside a private cluster, whose workers can then reach its port."""

    def __init__(self, home, sites, prefix=()):
        config = f"SERVERPORT {free_port()}\nRMCFG[pool] TYPE=PILOT\n{sites}\n"
        super().__init__(home, config, prefix=prefix)

    def start(self):
        return super().start().until_up()

    def submit(self, text, *options):
        """Start `submit --wait` for shell text, and return its process once the jobs are queued."""
        words = ["submit", "--config", self.config, "--wait", *options, "--", "sh", "-c", text]
        process = subprocess.Popen(
            [*WIKIBRIDGE, *words], cwd=self.home, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        assert process.stdout.readline(), process.communicate()[1]
        return process

    def succeeds(self, submitter, timeout=120):
        try:
            complaint = submitter.communicate(timeout=timeout)[1]
        except subprocess.TimeoutExpired:
            submitter.kill()
            complaint = submitter.communicate()[1]
        assert submitter.returncode == 0, (complaint, self.output.read_text()[-3000:])
        return complaint.decode()

    def sites(self):
        return {site["name"]: site for site in self.health().managers[0].details["sites"]}
