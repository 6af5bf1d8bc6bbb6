"""A job's AdminComment, which users can read but not write, and which survives any crash.

It holds the site's own text, which is kept, and up to five parts of ours:

    wikibridge:"..."            why the job waits
    wikibridge(...)             its original request, once a start has overwritten that
    wikibridge-licences(a|b)    alternative licences, which Slurm cannot combine with the gate
    wikibridge-queued(...)      when it was submitted, once we have requeued it
    wikibridge-rank(...)        what has been done to its priority, without a gate
"""

import re

from wikibridge.text import printable

LONGEST_REASON = 300


class Part:
    def __init__(self, opening: str, closing: str) -> None:
        self._opening, self._closing = opening, closing
        self._pattern = re.compile(f"{re.escape(opening)}(.*?){re.escape(closing)}")

    def read(self, comment: str) -> str:
        found = comment and self._pattern.search(comment)
        return found[1] if found else ""

    def write(self, comment: str, text: str) -> str:
        """Return the comment with this text in place of the part's last. Empty removes it."""
        return self._pattern.sub("", comment) + (text and f"{self._opening}{text}{self._closing}")


REASON = Part('wikibridge:"', '"')
ORIGINAL = Part("wikibridge(", ")")
LICENCES = Part("wikibridge-licences(", ")")
QUEUED = Part("wikibridge-queued(", ")")
RANK = Part("wikibridge-rank(", ")")


def with_reason(comment: str, reason: str) -> str:
    """A reason may quote what a user wrote, which must not end it or pass for another part."""
    text = printable(reason[:LONGEST_REASON]).encode("ascii", "replace").decode()
    text = re.sub(r"(wikibridge\S*?)\(", r"\1 (", re.sub("[\"']", "`", text))
    return REASON.write(comment, text)
