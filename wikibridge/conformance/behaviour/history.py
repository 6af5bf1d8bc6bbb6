"""The commands that have been sent, so that a breach can be shown with those that led to it."""

from typing import NamedTuple

from wikibridge.conformance.checks import MUST, Check
from wikibridge.conformance.findings import Findings
from wikibridge.protocol.codec import encode
from wikibridge.protocol.messages import Reply


class Step(NamedTuple):
    job: str
    request: bytes
    reply: Reply | None
    """None if none came."""
    effective: bool
    """It was meant to change the job. The others are left out of a sequence, unless to blame."""
    remark: str = "no proper reply"
    """What is shown if there is no reply."""

    def line(self) -> bytes:
        return (
            self.request + b"  ->  " + (encode(self.reply) if self.reply else self.remark.encode())
        )


class History:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.steps: list[Step] = []
        self.nodes_of: dict[str, set[str]] = {}
        """Where each job was last started."""
        self.suspects: set[str] = set()
        """The jobs whose moves have been the first to break a MUST."""

    def fail(
        self,
        check: Check,
        message: str,
        job: str = "",
        *,
        culprit: Step | None = None,
        query: bytes = b"",
        record: bytes = b"",
    ) -> None:
        """Report a breach that `query` shows, with the steps that changed `job` and the culprit's.

        If `job` is a node, or neither is given, the sequence is that of the job that was changed
        last, on that node if there is one.
        """
        past = self.steps
        while culprit and past[-1] is not culprit:
            past = past[:-1]
        changes = [step for step in past if step.effective]
        jobs = {job, culprit.job if culprit else ""}
        if changes and not culprit and not any(step.job == job for step in changes):
            there = [step for step in changes if job in self.nodes_of.get(step.job, ())]
            jobs = {(there or changes)[-1].job}
        if check.level == MUST and not self.findings.has_failed(check):
            self.suspects |= jobs
        if check is Check.LIFE_REFUSAL and culprit and culprit.reply and not culprit.reply.ok:
            command = culprit.request.decode().partition(" ")[0].removeprefix("CMD=")
            message = f"after a refused {command}, {message}"
        steps = (s for s in past if s is culprit or (s.effective and s.job in jobs))
        self.findings.fail(check, message, query, record, [step.line() for step in steps])
