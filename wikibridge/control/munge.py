"""MUNGE's own library, which has munged seal and open credentials. Each call blocks."""

import contextlib
import ctypes
from collections.abc import Iterator
from functools import cache

from wikibridge.errors import WikibridgeError

LIBRARY = "libmunge.so.2"
_OPTION_SOCKET = 8
_NO_DAEMON = (6, 7)
_CLOCKS = "the clocks of the two hosts differ by minutes"
_LIKELY_CAUSES = {14: "the two hosts have different MUNGE keys", 15: _CLOCKS, 16: _CLOCKS}


class MungeError(WikibridgeError):
    """A credential could not be made, or is not valid."""


def encode(payload: bytes, socket: str = "") -> bytes:
    """Return a credential that holds the payload and this process's user id."""
    credential = ctypes.c_void_p()
    with _context(socket) as context:
        status = library().munge_encode(ctypes.byref(credential), context, payload, len(payload))
        sealed = _take(credential)
        _check(status, context)
    return sealed


def decode(credential: bytes, socket: str = "") -> tuple[int, bytes]:
    """Return the id of the user who made a credential, and its payload."""
    payload, length, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint32()
    with _context(socket) as context:
        results = map(ctypes.byref, (payload, length, uid))
        status = library().munge_decode(credential, context, *results, None)
        # A credential that has expired or is replayed comes with its payload too.
        opened = _take(payload, length.value)
        _check(status, context)
    return uid.value, opened


@cache
def library() -> ctypes.CDLL:
    try:
        munge = ctypes.CDLL(LIBRARY)
    except OSError:
        raise MungeError(f"MUNGE is not installed: {LIBRARY} cannot be loaded") from None
    munge.munge_ctx_create.restype = ctypes.c_void_p
    munge.munge_ctx_strerror.restype = ctypes.c_char_p
    return munge


@contextlib.contextmanager
def _context(socket: str) -> Iterator[ctypes.c_void_p]:
    context = ctypes.c_void_p(library().munge_ctx_create())
    if not context:
        raise MemoryError
    try:
        if socket:
            _check(library().munge_ctx_set(context, _OPTION_SOCKET, socket.encode()), context)
        yield context
    finally:
        library().munge_ctx_destroy(context)


def _take(memory: ctypes.c_void_p, length: int = -1) -> bytes:
    """Copy and free what the library has allocated."""
    data = ctypes.string_at(memory, length) if memory else b""
    library().free(memory)
    return data


def _check(status: int, context: ctypes.c_void_p) -> None:
    if not status:
        return
    text = (library().munge_ctx_strerror(context) or b"unknown error").decode(errors="replace")
    if status in _NO_DAEMON:
        raise MungeError(f"munged does not answer ({text})")
    cause = _LIKELY_CAUSES.get(status)
    raise MungeError(f"MUNGE says: {text}" + (f"; probably {cause}" if cause else ""))
