"""A real OpenPBS cluster, in namespaces of its own with only loopback.

OPENPBS_PREFIX names the installation. The server is `head`, with the queue `workq`. The hosts n1
and n2 have 4 processors and 4gb each, and n3 has two such vnodes. The users alice, bob and maui
exist only inside the cluster.
"""

import contextlib
import json

from tests.support import torque
from tests.support.daemon import eventually


class Cluster(torque.Cluster):
    def field(self, job, name):
        listing = self.run(f"qstat -f -F json {job}", check=False).stdout
        return str(json.loads(listing or "{}").get("Jobs", {}).get(job, {}).get(name, ""))

    def start_server(self):
        self.run("sh -c 'pbs_server >/dev/null 2>&1'")
        eventually(lambda: "state = free" in self.run("pbsnodes -av", check=False).stdout, "a mom")


@contextlib.contextmanager
def private_cluster():
    """Start a cluster that has no scheduler, or skip the test if that cannot be done."""
    with torque.hosted("OpenPBS", "openpbs-up.sh", {}) as (first_pid, path):
        yield Cluster(first_pid, path)
