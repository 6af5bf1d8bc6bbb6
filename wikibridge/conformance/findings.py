"""What the checks have found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from wikibridge.conformance.checks import MUST, Check
from wikibridge.conformance.evidence import shown
from wikibridge.errors import WikibridgeError

MAX_EXAMPLES = 3


class BreachError(WikibridgeError):
    """A rule is broken so that the work in hand cannot go on."""

    def __init__(self, check: Check, message: str, sent: bytes = b"", received: bytes = b""):
        super().__init__(message)
        self.check = check
        self.sent = sent
        self.received = received


class Example(Struct, frozen=True):
    """One breach. Its texts are fit to print."""

    message: str
    sent: str
    received: str
    sequence: list[str] = []
    """The commands that came before, each with its reply."""


class Result(Struct):
    name: str
    level: str
    rule: str
    source: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    reason: str = ""
    """Why it was skipped."""
    breaches: int = 0
    examples: list[Example] = []


class Report(Struct, frozen=True):
    manager: str
    dialect: str
    conforms: bool
    """No MUST has failed."""
    checks: list[Result]
    first_failure: str = ""
    """The MUST that failed first, which is often the cause of the others."""

    def failed(self, level: str = MUST) -> list[str]:
        return [one.name for one in self.checks if one.status == "failed" and one.level == level]


class Findings:
    """A check that has failed once stays failed, and one that never ran is skipped."""

    def __init__(self) -> None:
        self._results = {one: Result(one.label, one.level, one.rule, one.source) for one in Check}
        self._told: set[tuple[Check, str]] = set()
        self._untried: dict[Check, str] = {}
        self._first_failure = ""

    def ran(self, *checks: Check) -> None:
        for check in checks:
            result = self._results.get(check)
            if result and result.status == "skipped":
                result.status, result.reason = "passed", ""

    def skip(self, reason: str, *checks: Check) -> None:
        for check in checks:
            result = self._results.get(check)
            if result and result.status == "skipped" and not result.reason:
                result.reason = shown(reason.encode(errors="replace"))

    def leave_untried(self, reason: str, *checks: Check) -> None:
        """Some of their trials will not run, so these checks may fail and cannot pass."""
        self._untried = dict.fromkeys(checks, reason) | self._untried

    def omit(self, *checks: Check) -> None:
        """Leave out of the report checks that have no meaning on this kind of connection."""
        for check in checks:
            self._results.pop(check, None)

    def has_failed(self, *checks: Check) -> bool:
        """Whether any of them has."""
        return any(self._results[one].status == "failed" for one in checks if one in self._results)

    def fail(
        self,
        check: Check,
        message: str,
        sent: bytes = b"",
        received: bytes = b"",
        sequence: Sequence[bytes] = (),
    ) -> None:
        """The examples that are kept are those with the shortest sequences."""
        result = self._results[check]
        result.status, result.reason = "failed", ""
        if check.level == MUST:
            self._first_failure = self._first_failure or check.label
        if (check, message) in self._told:
            return
        self._told.add((check, message))
        result.breaches += 1
        examples = result.examples
        if len(examples) < MAX_EXAMPLES or len(sequence) < len(examples[-1].sequence):
            text, steps = shown(message.encode(errors="replace")), [*map(shown, sequence)]
            examples.append(Example(text, shown(sent), shown(received), steps))
            examples.sort(key=lambda example: len(example.sequence))
            del examples[MAX_EXAMPLES:]

    def note(self, breach: BreachError) -> None:
        self.fail(breach.check, str(breach), breach.sent, breach.received)

    @contextmanager
    def trying(self, check: Check) -> Iterator[None]:
        """Blame a check for whatever goes wrong in the block, which may also skip it."""
        self._results[check].reason = ""
        try:
            yield
        except BreachError as breach:
            self.fail(check, str(breach), breach.sent, breach.received)
        else:
            if not self._results[check].reason:
                self.ran(check)

    def report(self, manager: str, dialect: str) -> Report:
        for check, reason in self._untried.items():
            if (result := self._results.get(check)) and result.status != "failed":
                result.status = "skipped"
                self.skip(reason, check)
        self.skip("an earlier failure left nothing to check", *self._results)
        results = list(self._results.values())
        return Report(manager, dialect, not self._first_failure, results, self._first_failure)
