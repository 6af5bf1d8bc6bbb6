"""How a worker finds the daemon, and knows it."""

import socket
import ssl

from wikibridge.config.parameters.managers import SiteSettings
from wikibridge.config.parameters.server import ServerSettings
from wikibridge.net.tls import client_context, read_certificates


def callback_host(server: ServerSettings, site: SiteSettings) -> str:
    if site.callback_host:
        return site.callback_host
    if server.bind in ("0.0.0.0", "::"):
        return server.host or socket.getfqdn()
    return server.bind


def own_certificate(server: ServerSettings) -> str:
    """The first certificate in TLSCERTFILE, without the private key that may lie beside it."""
    return read_certificates(server.tls_certificate)[0] if server.tls_certificate else ""


def trusting(certificate: str) -> ssl.SSLContext:
    """Accept that one certificate, under whatever name or tunnel it is reached."""
    context = client_context(certificate)
    context.check_hostname = False
    return context
