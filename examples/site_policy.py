"""A site's own policy. Load it with `PLUGIN site_policy.py:SitePolicy` in maui.cfg."""

from msgspec.structs import replace

from wikibridge.model import Job
from wikibridge.scheduler import Refusal
from wikibridge.scheduler.arrays import Floats
from wikibridge.scheduler.interfaces import JobColumns


class SitePolicy:
    def admit(self, job: Job) -> Job | Refusal:
        """A Wiki field of our own names the account. A job of over a day must have it."""
        if project := dict(job.extra).get("PROJECT"):
            return replace(job, account=project)
        if job.wclimit > 86400:
            return Refusal("project", "it names no PROJECT", never=True)
        return job

    def prioritize(self, jobs: JobColumns, priority: Floats) -> Floats:
        """Jobs of up to half an hour count as having waited a day longer."""
        return priority + 1440 * (jobs.wclimit <= 1800)
