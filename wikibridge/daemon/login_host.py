"""Tells a login host, which has only a copy of maui.cfg, from a host of the scheduler."""

import os

from wikibridge.config import Location
from wikibridge.config.parser.keys import PRIVATE_FILE
from wikibridge.daemon.database import FILE_NAME
from wikibridge.errors import WikibridgeError
from wikibridge.net.interfaces import is_this_host


def refuse_login_host(location: Location) -> None:
    """Raise if SERVERHOST names only other hosts, and this one has neither keys nor state."""
    server = location.server
    own = [str(location.config.with_name(PRIVATE_FILE)), str(location.state_dir / FILE_NAME)]
    own.append(server.tls_key)
    if server.client_auth != "MUNGE" or not server.hosts or any(map(os.path.exists, own)):
        return
    if not any(is_this_host(host) for host, _ in server.addresses):
        raise WikibridgeError(
            "this command needs the scheduler's keys and state, which a login host does not have:"
            f" run it on {' or '.join(host for host, _ in server.addresses)}"
        )
