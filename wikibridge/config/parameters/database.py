"""Reads STATEDB's URL. No message here quotes it: any part of a mistyped one may be a password."""

import re
from urllib.parse import unquote

_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?://)"
    r"(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?"
    r"(?P<place>(?>(?:(?>(?:\[[^\]@/]*\]|[^:,/?@]*+)(?::[0-9]{1,5})?(?:,|(?=[/?]|$))))+)(?:/[^?@]*)?)"
    r"(?:\?(?P<options>\w+=[^&]*(?:&\w+=[^&]*)*))?"
)


def split_password(text: str) -> tuple[str, str]:
    """Give a libpq URL without its password, and the password. Raises ValueError."""
    if not text:
        return "", ""
    if re.search(r"\s", text) or not (url := _URL.fullmatch(text)):
        raise ValueError(
            "write postgresql://user@host:port/database, and put a password in maui-private.cfg"
            " as CLIENTCFG[STATEDB] PASSWORD=..."
        )
    password, options = url["password"] or "", []
    for option in url["options"].split("&") if url["options"] else ():
        name, _, value = option.partition("=")
        if name == "password":
            password = value
        elif re.search("(?i)password|secret|_key", name):
            raise ValueError("of libpq's secrets, only the user's password may be given")
        else:
            options.append(option)
    user = f"{url['user']}@" if url["user"] else ""
    query = f"?{'&'.join(options)}" if options else ""
    return url["scheme"] + user + url["place"] + query, unquote(password)
