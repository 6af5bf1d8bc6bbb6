"""The inputs: the protocol's requests, the faults that are put in them, and broken frames."""

import itertools
import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import Literal, NamedTuple

from wikibridge.conformance.wire import UNSIGNED_HEAD, Passage
from wikibridge.protocol.frames import HEADER_SIZE, encode_frame

UNKNOWN_JOB = b"999999999"
LONG = 1 << 16
"""A manager may hang up on a request of more bytes than this."""

# INITIALIZE has no EPORT here, since a manager would then connect to whatever port it became.
_REQUESTS = (
    b"CMD=GETNODES ARG=0:ALL",
    b"CMD=GETJOBS ARG=0:ALL",
    b"CMD=GETNODES ARG=1:{node}:{node}",
    b"CMD=GETJOBS ARG=1:{job}:{job}",
    b"CMD=STARTJOB ARG={job} TASKLIST={node}:{node}",
    b"CMD=STARTJOB ARG={job} TASKLIST={node} SHARES={node},1,0,0,0",
    b"CMD=SUSPENDJOB ARG={job}",
    b"CMD=RESUMEJOB ARG={job}",
    b"CMD=REQUEUEJOB ARG={job}",
    b"CMD=JOBADDTASK ARG={job} DEFAULT {node}",
    b"CMD=JOBRELEASETASK ARG={job} 0",
    b'CMD=MODIFYJOB ARG={job} TIMELIMIT=20 BANK="a b"',
    b"CMD=SIGNALJOB ARG={job} VALUE=CONT",
    b"CMD=NOTIFYJOB ARG={job} MSG=hello",
    b"CMD=ANNOTATEJOB ARG={job} MSG=waiting",
    b"CMD=JOBWILLRUN ARG={job} STARTTIME=0 NODES={node}",
    b"CMD=JOBWILLRUN ARG=JOBID={job}@0,{node}",
    b"CMD=INITIALIZE ARG=USEHOSTEXP=F",
    b"CMD=GETFACTS ARG=0",
    b"CMD=CANCELJOB ARG={job} TYPE=ADMIN",
    b"CMD=CANCELJOB ARG={job} TYPE=WALLCLOCK",
)
_REQUIRED = b"CMD=GETNODES", b"CMD=GETJOBS", b"CMD=STARTJOB", b"CMD=CANCELJOB"
_KINDS_OF_VALUES = (
    (b"",),
    (b"-1",),
    (b"x", b"0", b"1.5", b"1e999", b"NaN", b"0x10"),
    (b"18446744073709551616", b"2147483648", b"4294967296"),
    (b"\\", b"x\\", b"\\\\", b'"', b"'", b"\\#"),
    (b":", b"#", b";", b"=", b",", b"x;STATE=Idle;#x:", b" ", b"\t", b"\n", b"\r\n", b"\0"),
    (b"%s%s%n", b"%", b"%zz", b"{}", b"(", b"*", b"[", b"]"),
    (b"n[1-999999999]", b"n*999999999", b"n[]", b"n[2-1]", b"n[1-", b"n[[1]]", b"n*0", b"n*-1"),
    (b"__proto__", b"constructor", b"null", b"../x"),
    (b"\xff", b"\xc3", b"\xed\xa0\x80", *(text.encode() for text in "é😀²٣\ufeff")),
)
"""The first of each kind is the likeliest to do harm."""
VALUES = tuple(itertools.chain(*_KINDS_OF_VALUES))
_FILLERS = b"A", b"9", b"x:", b"\\", b"[", b" "
_LENGTHS = 70, 300, 1100, 5000, 70_000
_TOKEN = re.compile(rb"[\w.-]+|.", re.DOTALL)


class Input(NamedTuple):
    data: bytes
    kind: Literal["payload", "bytes", "greeting"] = "payload"
    """A payload is framed and signed. Bytes go as they are, and a greeting in place of HELLO."""

    def frame(self, signed: bool) -> bytes:
        """What is sent, with a blank where the checksum goes."""
        if self.kind != "payload":
            return self.data
        # A reader drops one final NUL, which must not be the payload's own.
        end = b"\0" * self.data.endswith(b"\0")
        return encode_frame(UNSIGNED_HEAD + self.data + end if signed else self.data)

    def passage(self, signed: bool) -> Passage:
        """It as a line of a recording, which holds no key."""
        return Passage(self.frame(signed).decode("latin-1"), greeting=self.kind == "greeting")

    @classmethod
    def of(cls, passage: Passage, signed: bool) -> "Input":
        frame = passage.frame.encode("latin-1")
        if passage.greeting:
            return cls(frame, "greeting")
        body = frame[HEADER_SIZE:]
        given = cls(body.removeprefix(UNSIGNED_HEAD).removesuffix(b"\0") if signed else body)
        return given if given.frame(signed) == frame else cls(frame, "bytes")

    @property
    def needs_reply(self) -> bool:
        """Whether it is enough of a request that to hang up on it is a fault."""
        text = self.data.decode(errors="replace")
        legible = text.isprintable() and "\ufffd" not in text and len(self.data) <= LONG
        return self.kind == "payload" and legible and bool(re.match(r"CMD=\w+ ARG=", text))


def requests(job: bytes, node: bytes) -> list[bytes]:
    """One good request of each form."""
    return [form.replace(b"{job}", job).replace(b"{node}", node) for form in _REQUESTS]


def one_fault_each(random: Random, jobs: Sequence[bytes], node: bytes) -> list[Input]:
    """Good requests, and then each with each single fault, so that a finding is small already.

    `jobs` may be changed. They are not cancelled, since little can be done to them after that.
    """
    good = requests(UNKNOWN_JOB, node)
    named = [r for job in jobs for r in requests(job, node) if r not in good]
    named = [request for request in named if b"CANCELJOB" not in request]
    # Each form meets one fault of each kind before any meets a second, as time may run out.
    # The commands that every manager has go first, and each further job waits a turn more.
    delays = dict.fromkeys(good, 0) | {r: at // len(good) for at, r in enumerate(named)}
    turns = [
        (rank + delay, not request.startswith(_REQUIRED), random.random(), group)
        for request, delay in delays.items()
        for kind in _kinds_of_faults(request)
        for rank, group in enumerate(kind)
    ]
    groups = (group for *_, group in sorted(turns))
    return [*map(Input, dict.fromkeys(itertools.chain(good, *groups)))]


def mixtures(random: Random, jobs: Sequence[bytes], nodes: Sequence[bytes]) -> Iterator[Input]:
    """An endless series of requests with any number of faults."""
    while True:
        choices = requests(random.choice([UNKNOWN_JOB, *jobs]), random.choice(nodes))
        tokens = _TOKEN.findall(random.choice(choices))
        for _ in range(random.choice((0, 1, 2, 2, 3, 3, 6))):
            _mutate(tokens, random, random.choice(choices))
        yield Input(b"".join(tokens))


def single_faults(request: bytes) -> Iterator[list[bytes]]:
    """The request with one thing wrong, in groups. A group grows, and must be sent in order."""
    return itertools.chain.from_iterable(_kinds_of_faults(request))


def _kinds_of_faults(request: bytes) -> Iterator[list[list[bytes]]]:
    """The groups of each kind. Each value in the request has kinds of its own."""
    tokens = _TOKEN.findall(request)
    cut, dropped, doubled, recased = [], [], [], []
    for at, token in reversed([*enumerate(tokens)]):
        before, after = b"".join(tokens[:at]), b"".join(tokens[at + 1 :])
        cut.append([before])
        dropped.append([before + after])
        doubled.append([before + token * 2 + after])
        if token == b" ":  # A whole option is left out, or given twice.
            option, space, rest = after.partition(b" ")
            yield [[before + space + rest], [request + b" " + option]]
        elif token[:1].isalnum() and after[:1] != b"=":
            if at > 2 or request == _REQUESTS[0]:
                for values in _KINDS_OF_VALUES:
                    yield [[before + value + after] for value in values]
                yield [
                    [before + filler * (size // len(filler)) + after for size in _LENGTHS]
                    for filler in _FILLERS
                ]
            recased.append([before + token.swapcase() + after])
    yield from (cut, dropped, doubled, recased)


def _mutate(tokens: list[bytes], random: Random, other: bytes) -> None:
    # Most requests keep their command, or few would get past it.
    first = 0 if random.random() < 0.1 else min(6, len(tokens))
    at = random.randint(first, len(tokens))
    match random.randrange(8):
        case 0 | 1:
            tokens[at : at + 1] = [random.choice(VALUES)]
        case 2:
            tokens.insert(at, random.choice(VALUES))
        case 3:
            del tokens[at : at + random.randint(1, 3)]
        case 4:
            tokens.insert(at, b"".join(tokens[at : at + 2])[:64] * random.choice((1, 9, 300, 9000)))
        case 5:
            tokens[at:] = _TOKEN.findall(other)[random.randrange(8) :]
        case 6:
            tokens.insert(at, random.randbytes(random.randint(1, 4)))
        case _:
            tokens[at : at + 1] = [b"%d" % (random.choice((1, -1)) << random.randrange(70))]


def broken_frames(*, signed: bool, inbound: bool) -> list[Input]:
    """Faults below the payload. They hold only queries."""
    frame = Input(_REQUESTS[0]).frame(signed)
    body = frame[9:]
    headers = b"99999999", b"-0000001", b"0000000x", b"        ", b"0x000016", b"1e000009", b"22"
    inputs = [b"", b"\n", b"\0", frame[:4], frame[:9], frame[:-1], body, frame + b"x", frame * 2]
    inputs += [header + b"\n" + body for header in (b"00000000", b"00000001", *headers)]
    inputs += [frame.replace(b"\n", b"\r\n"), frame.replace(b"\n", b" "), b"\xff" * 9 + body]
    inputs += [b"GET / HTTP/1.0\r\n\r\n", b"0" * 100_000]
    if signed:
        checksum, _, text = body.partition(b" ")
        texts = [b"".join(group) for group in single_faults(text) if len(group) == 1]
        inputs += [encode_frame(checksum + b" " + spoilt) for spoilt in texts]
        inputs += [encode_frame(b"CK=" + value + b" " + text) for value in (*VALUES, b"0" * 300)]
        inputs += [encode_frame(body.replace(body[23:33], value)) for value in VALUES]
        inputs += [encode_frame(body[:size]) for size in range(len(UNSIGNED_HEAD))]
    found = [Input(data, "bytes") for data in dict.fromkeys(inputs)]
    if inbound:
        hello = b"CMD=HELLO ARG=1 NONCE=" + b"0" * 32
        spoilt = [b"", b"\xff", hello[:15], hello[:22], hello + b"0" * 5000, _REQUESTS[0]]
        greetings = [b"0000000x\n", *map(encode_frame, spoilt)]
        welcomes = b"", b"SC=0", b"SC=0 PROOF=x"
        greetings += [encode_frame(hello) + encode_frame(welcome) for welcome in welcomes]
        found += [Input(data, "greeting") for data in greetings]
    return found
