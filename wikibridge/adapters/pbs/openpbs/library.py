"""A program that makes one call to OpenPBS's C library, for what no command does.

    library.py LIBRARY reservations        prints them as JSON
    library.py LIBRARY run JOB             reads the list of vnodes from standard input
    library.py LIBRARY confirm RESERVATION the same; with no vnodes, it denies the reservation

It runs apart from the daemon, so that it can be timed out and cannot bring that down. It fails
in the words that qrun would use. It needs nothing but Python's own library.
"""

import ctypes
import json
import sys
from collections.abc import Iterator
from typing import Any

_FAILED = 2


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("resource", ctypes.c_char_p),
        ("value", ctypes.c_char_p),
    )


class _Status(ctypes.Structure):
    _fields_ = (("next", ctypes.c_void_p), ("name", ctypes.c_char_p), ("first", ctypes.c_void_p))


def _chain(address: int | None, kind: type[ctypes.Structure]) -> Iterator[Any]:
    while address:
        yield (item := kind.from_address(address))
        address = item.next


def _text(*parts: bytes | None) -> str:
    return b".".join(filter(None, parts)).decode(errors="replace")


def main(path: str, verb: str, name: str = "") -> int:
    try:
        pbs = ctypes.CDLL(path)
    except OSError as error:
        sys.stderr.write(f"libpbs: cannot be loaded: {error}\n")
        return _FAILED
    locate = pbs["__pbs_errno_location"]
    locate.restype = ctypes.POINTER(ctypes.c_int)
    pbs.pbs_statresv.restype = ctypes.c_void_p
    pbs.pbs_geterrmsg.restype = ctypes.c_char_p
    vnodes = sys.stdin.buffer.read()
    if (server := pbs.pbs_connect(None)) < 0:
        sys.stderr.write(f"libpbs: could not connect to server ({locate()[0]})\n")
        return _FAILED
    if verb == "reservations":
        found = pbs.pbs_statresv(server, None, None, None)
        failure = 0 if found else locate()[0]
        listing = {
            _text(each.name): {
                _text(one.name, one.resource): _text(one.value)
                for one in _chain(each.first, _Attribute)
                if one.name != b"Variable_List"
            }
            for each in _chain(found, _Status)
        }
        json.dump(listing, sys.stdout)
    elif verb == "run":
        failure = pbs.pbs_runjob(server, name.encode(), vnodes, None)
    else:
        answer = b"PBS_RESV_CONFIRM_SUCCESS" if vnodes else b"PBS_RESV_CONFIRM_FAIL"
        failure = pbs.pbs_confirmresv(
            server, name.encode(), vnodes or b"null", ctypes.c_ulong(0), answer
        )
    if failure:
        said = _text(pbs.pbs_geterrmsg(server)) or f"Server returned error {failure} for job"
        sys.stderr.write(f"libpbs: {said} {name}\n")
    pbs.pbs_disconnect(server)
    return _FAILED if failure else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
