"""TLS for SERVERPORT, which needs it anywhere but on loopback."""

import re
import ssl
from pathlib import Path

from wikibridge.errors import UnfitManagerError


def server_context(certificate: str, key: str = "") -> ssl.SSLContext:
    """Both are paths of PEM files. Raises UnfitManagerError."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, an encrypted key would wait for one at the terminal.
        context.load_cert_chain(certificate, key or None, password="")
    except OSError as error:
        files = " and ".join(filter(None, (certificate, key)))
        raise UnfitManagerError(
            f"cannot load a TLS certificate and its unencrypted key from {files}: {error}"
        ) from error
    return context


def client_context(pem: str | None = None, *, file: str | None = None) -> ssl.SSLContext:
    """Trust the given authority or server certificate; with neither, the system's authorities."""
    try:
        context = ssl.create_default_context(cafile=file, cadata=pem or None)
    except (OSError, ValueError) as error:
        source = f" from {file}" if file else ""
        raise UnfitManagerError(f"cannot load certificates{source}: {error}") from error
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def read_certificates(path: str) -> list[str]:
    """Those in a PEM file, in order, without a key that lies among them. There is at least one."""
    try:
        text = Path(path).read_text("latin-1")
    except OSError as error:
        raise UnfitManagerError(f"cannot read TLSCERTFILE {path}: {error.strerror}") from None
    if found := re.findall(f"{ssl.PEM_HEADER}[^-]+{ssl.PEM_FOOTER}", text):
        return [each + "\n" for each in found]
    raise UnfitManagerError(f"{path} holds no certificate")
