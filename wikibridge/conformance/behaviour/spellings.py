"""Other ways to write a command, which the reference allows and the daemon seldom uses."""

from itertools import chain, zip_longest

from wikibridge.conformance.behaviour.jobs import Subject
from wikibridge.conformance.behaviour.moves import RERUN, SPARE, Move
from wikibridge.model import Placement, Share, Start
from wikibridge.protocol.codec import encode
from wikibridge.protocol.values import needs_shares


def respell(subject: Subject, move: Move, tasks: Placement) -> tuple[bytes, str] | None:
    """The move's request in another spelling and what is odd about it, if it is due one."""
    plain = encode(move.request(subject.job, tasks))
    if move is Move.CANCEL and subject.route is SPARE:
        return plain.removesuffix(b" TYPE=ADMIN"), "a cancel with no TYPE"
    if move is Move.EXPIRE or (move is Move.START and subject.route is RERUN and not subject.made):
        if b"\\" not in plain:
            escaped = plain.replace(b"ARG=", b"ARG=\\")
            if move is Move.START and plain.isascii() and b" SHARES=" not in plain:
                escaped = escaped[:-1] + b"\\" + escaped[-1:]
            return escaped, "a backslash before a character that needs none"
    elif move is Move.START and not needs_shares(tasks):
        turns = zip_longest(*([Share(share.node, 1)] * share.tasks for share in tasks))
        mixed = encode(Start(subject.job.id, tuple(filter(None, chain.from_iterable(turns)))))
        if mixed != plain and b" SHARES=" not in mixed:
            return mixed, "a task list that returns to a node"
    return None
