"""Which account pays for a job: its own, or the bank's fallback."""

from msgspec.structs import replace

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.stored import Marks


def lien_for(cluster: Cluster, entry: Entry) -> float:
    by_equivalents = cluster.site.teller.by_equivalents
    size = cluster.books.equivalents(entry) if by_equivalents else entry.shape.procs
    return size * entry.wclimit


class Funding:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._teller = cluster, cluster.site.teller
        self.rehearsed: dict[str, float] = {}
        """The liens that a rehearsal would have taken, by account."""

    def payer(self, entry: Entry) -> tuple[str, float | None]:
        """The job's present account unless the other would do better, and its funds."""
        account = entry.profile.account
        funds = self._funds(account)
        if funds is not None and funds < lien_for(self._cluster, entry):
            own = self._own_account(entry)
            other = self._teller.fallback(own) if own == account else own
            if other and (more := self._funds(other) or 0) > funds:
                return other, more
        return account, funds

    def move_for(self, entry: Entry) -> Marks | None:
        """The marks that would move the job, if only its other account can pay."""
        if not (self._teller.enabled and self._teller.settings.fallback_account):
            return None
        account, funds = self.payer(entry)
        if account == entry.profile.account or (funds or 0) < lien_for(self._cluster, entry):
            return None
        back_home = account == self._own_account(entry)
        return replace(self._cluster.marks_of(entry), account="" if back_home else account)

    def move(self, entry: Entry) -> bool:
        """Return whether the job changed accounts, and so perhaps QOS, priority and limits."""
        if marks := self.move_for(entry):
            cluster = self._cluster
            cluster.mark(entry, account=marks.account)
            event = f"job moved to {'the fallback' if marks.account else 'its own'} account"
            cluster.site.note(event, cluster.name, entry.job.id, account=entry.profile.account)
        return marks is not None

    def _funds(self, account: str) -> float | None:
        funds = self._teller.funds(account)
        return None if funds is None else funds - self.rehearsed.get(account, 0)

    def _own_account(self, entry: Entry) -> str:
        return self._cluster.intake.profiles.of(entry.job).account
