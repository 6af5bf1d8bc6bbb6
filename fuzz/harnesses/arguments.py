"""What people type: a sweep's indices, lines, command and dependencies, and an array's elements."""

import argparse
import contextlib
import tempfile

from wikibridge import client
from wikibridge.cli.tools import submit
from wikibridge.errors import WikibridgeError
from wikibridge.scheduler.state.job_arrays import read_elements


def _check_sweep(array: str, content: bytes) -> None:
    indices = None
    with contextlib.suppress(argparse.ArgumentTypeError):
        indices = submit._indices(array)
        assert 0 < len(indices) <= submit.MAX_JOBS and min(indices) >= 0
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        lines = submit.read_lines(file.name)
    assert all(line.strip() and b"\n" not in line and b"\r" not in line for line in lines)
    with contextlib.suppress(WikibridgeError):
        picked, texts = client._choose_tasks(lines or None, indices)
        assert len(set(picked)) == len(picked)
        if lines:
            assert texts == [lines[index] for index in picked or range(len(lines))]


def _check_command(words: tuple[bytes, ...]) -> None:
    with contextlib.suppress(WikibridgeError):
        argv, places = client._place_line(words, b"{}")
        assert places and all(b"{}" in argv[place] for place in places)


def _check_elements(word: str) -> None:
    if elements := read_elements(word):
        assert elements.array
        assert not elements.is_one or elements.spans
        for index in (span[at] for span in elements.spans or () if span for at in (0, -1)):
            assert elements.wants_after(index - 1)
            for job in (f"{elements.array}_{index}", f"{elements.array}[{index}]"):
                assert elements.includes(job + elements.server)


def check_arguments(data: bytes) -> None:
    """The first line is tried as each kind of argument, and the rest as a file of lines."""
    first, _, rest = data.partition(b"\n")
    word = first.decode(errors="surrogateescape")
    _check_sweep(word, rest)
    _check_command(tuple(first.split(b"\t")))
    _check_elements(word)
    with contextlib.suppress(WikibridgeError):
        assert client.parse_dependencies(word)
