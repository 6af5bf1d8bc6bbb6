"""Seeds and keywords for a fuzzer in another language, such as libFuzzer, AFL++ or Go's."""

import re
from pathlib import Path
from random import Random

from wikibridge.conformance.fuzzing.inputs import Input, broken_frames, requests, single_faults
from wikibridge.conformance.wire import UNSIGNED_HEAD, sign_again

KEY = 42
"""It signs the classic seeds. A signed frame reveals its key, so no real one is used."""
TIME = 1_800_000_000
FAULTY_SEEDS = 200
_SHORT = 400


def export(folder: Path, seed: int) -> int:
    """Write one file for each input, and return how many. Raises OSError."""
    good = requests(b"1", b"n1")
    faulty = {one for r in good for group in single_faults(r) for one in group if len(one) < _SHORT}
    inputs = [*map(Input, good + Random(seed).sample(sorted(faulty), FAULTY_SEEDS))]
    classic = inputs + broken_frames(signed=True, inbound=False)
    inbound = inputs + broken_frames(signed=False, inbound=True)
    kinds = {
        "payloads": [given.data for given in inputs],
        "classic": [sign_again(given.frame(True), KEY, TIME) for given in classic],
        "inbound": [given.frame(False) for given in inbound],
    }
    for kind, seeds in kinds.items():
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(seeds):
            (folder / kind / f"{number:04}").write_bytes(data)
    words = re.findall(rb"[A-Z]{2,}=?", b" ".join([*good, UNSIGNED_HEAD, b"HELLO NONCE= PROOF="]))
    (folder / "wiki.dict").write_bytes(b"".join(b'"%s"\n' % word for word in sorted({*words})))
    return sum(map(len, kinds.values()))
