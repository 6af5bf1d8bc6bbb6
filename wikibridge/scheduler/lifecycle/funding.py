"""Which account pays for a job: its own, or the bank's fallback."""

from msgspec.structs import replace

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import queueing
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.stored import Overrides


def lien_for(cluster: Cluster, record: JobRecord) -> float:
    by_equivalents = cluster.policy.teller.by_equivalents
    size = cluster.accounting.equivalents(record) if by_equivalents else record.shape.procs
    if record.shape.gres:
        size += cluster.policy.teller.surcharge(cluster.accounting.gres_of(record))
    return size * record.wclimit


class Funding:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._teller = cluster, cluster.policy.teller
        self.trial_liens: dict[str, float] = {}
        """The liens that a dry run would have taken, by account."""

    def payer(self, record: JobRecord) -> tuple[str, float | None]:
        """The job's present account unless the other would do better, and its funds."""
        account = record.profile.account
        funds = self._funds(account)
        if funds is not None and funds < lien_for(self._cluster, record):
            own = self._own_account(record)
            other = self._teller.fallback(own) if own == account else own
            if other and (more := self._funds(other) or 0) > funds:
                return other, more
        return account, funds

    def move_for(self, record: JobRecord) -> Overrides | None:
        """The overrides that would move the job, if only its other account can pay."""
        if not (self._teller.enabled and self._teller.settings.fallback_account):
            return None
        account, funds = self.payer(record)
        if account == record.profile.account or (funds or 0) < lien_for(self._cluster, record):
            return None
        back_home = account == self._own_account(record)
        return replace(self._cluster.overrides_of(record), account="" if back_home else account)

    def move(self, record: JobRecord) -> bool:
        """Return whether the job changed accounts, and so perhaps QOS, priority and limits."""
        if overrides := self.move_for(record):
            cluster = self._cluster
            queueing.override(cluster, record, account=overrides.account)
            event = f"job moved to {'the fallback' if overrides.account else 'its own'} account"
            cluster.site.warn(event, cluster.name, record.job.id, account=record.profile.account)
        return overrides is not None

    def _funds(self, account: str) -> float | None:
        funds = self._teller.funds(account)
        return None if funds is None else funds - self.trial_liens.get(account, 0)

    def _own_account(self, record: JobRecord) -> str:
        return self._cluster.intake.profiles.account_of(record.job)[0]
