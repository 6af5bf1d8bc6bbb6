"""Which addresses belong to this machine, so that nobody can read or forge what goes to them."""

import ipaddress
import socket
from typing import Any


def is_this_host(host: str) -> bool:
    """Whether a name or an address means this machine. It may wait for a name server."""
    if host.lower() == socket.gethostname().lower():
        return True
    try:
        return any(is_local(each[4]) for each in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def is_local(address: tuple[Any, ...]) -> bool:
    """Whether a socket address, as `getaddrinfo` gives it, is on an interface of this machine.

    The kernel is asked each time, since an address can move to another machine. Nothing is sent.
    """
    if address[0] == "127.0.0.1":
        return True
    ip = ipaddress.ip_address(address[0].partition("%")[0])
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if ip.is_loopback or ip.is_unspecified:
        return True
    family = socket.AF_INET if ip.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # Only an address of ours has a route from itself to itself. That it can be bound
            # proves nothing: `ip_nonlocal_bind` allows any.
            if family == socket.AF_INET:
                probe.bind((str(ip), 0))
                probe.connect((str(ip), 9))
            else:
                probe.connect((str(ip), 9, *address[2:]))
            source = probe.getsockname()[0].partition("%")[0]
    except OSError:
        return False
    return ipaddress.ip_address(source) == ip and not ip.is_multicast
