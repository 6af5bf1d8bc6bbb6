"""How a worker finds the daemon, and knows it."""

import re
import socket
import ssl
from pathlib import Path

from wikibridge.adapters.base import UnfitManagerError
from wikibridge.config.parameters.managers import SiteSettings
from wikibridge.config.parameters.server import ServerSettings
from wikibridge.net.tls import client_context


def callback_host(server: ServerSettings, site: SiteSettings) -> str:
    if site.callback_host:
        return site.callback_host
    if server.bind in ("0.0.0.0", "::"):
        return server.host or socket.getfqdn()
    return server.bind


def own_certificate(server: ServerSettings) -> str:
    """The first certificate in TLSCERTFILE, without the private key that may lie beside it."""
    if not server.tls_certificate:
        return ""
    try:
        text = Path(server.tls_certificate).read_text("latin-1")
    except OSError as error:
        raise UnfitManagerError(f"cannot read TLSCERTFILE: {error}") from error
    if first := re.search(f"{ssl.PEM_HEADER}[^-]+{ssl.PEM_FOOTER}", text):
        return first[0] + "\n"
    raise UnfitManagerError(f"{server.tls_certificate} holds no certificate")


def trusting(certificate: str) -> ssl.SSLContext:
    """Accept that one certificate, under whatever name or tunnel it is reached."""
    context = client_context(certificate)
    context.check_hostname = False
    return context
