"""How addresses are written, and which stay on this machine and so need no TLS."""

import ipaddress
import re


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def list_addresses(text: str) -> tuple[str, ...]:
    """Split at commas and spaces. Raises ValueError for what is no address."""
    addresses = tuple(dict.fromkeys(re.findall(r"[^\s,]+", text)))
    for address in addresses:
        split_address(address, 0)
    return addresses


def split_address(text: str, default_port: int) -> tuple[str, int]:
    """Read `host`, `host:port`, `::1` or `[::1]:port`. Raises ValueError."""
    bare = text.count(":") > 1 and not text.startswith("[")
    found = re.fullmatch(
        r"(?:\[([\w:.%]+)\]|([^\s:/\[\]]+))(?::([0-9]{1,5}))?", f"[{text}]" if bare else text
    )
    if not found or int(found[3] or 0) > 65535:
        raise ValueError(f"{text!r} is not a host, or an address such as host:40559")
    return found[1] or found[2], int(found[3] or default_port)
