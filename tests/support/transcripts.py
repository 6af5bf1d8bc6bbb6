"""Frames recorded from Slurm 16.05's Wiki plugins and from Maui."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from wikibridge.protocol.codec import decode_reply, listing_of
from wikibridge.protocol.envelope import unseal
from wikibridge.protocol.frames import HEADER_SIZE

DATA = Path(__file__).parent.parent / "data" / "protocol"
NAMES = sorted(path.stem for path in (DATA / "transcripts").glob("*.jsonl"))


class Exchange(NamedTuple):
    name: str
    note: str
    key: str
    request: bytes
    """This and the next are whole frames, or empty."""
    reply: bytes

    @property
    def listing(self):
        return listing_of(decode_reply(unseal(self.reply[HEADER_SIZE:]).payload))


@cache
def transcript(name):
    lines = (DATA / "transcripts" / f"{name}.jsonl").read_text().splitlines()
    return [
        Exchange(
            line["name"],
            line["note"],
            line["key"],
            line["request"].encode("latin-1"),
            line["reply"].encode("latin-1"),
        )
        for line in map(json.loads, lines)
    ]


def exchange(transcript_name, name):
    return next(one for one in transcript(transcript_name) if one.name == name)
