"""Makes the certificate of SERVERPORT, which signs itself, and reads the names in one."""

import contextlib
import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from wikibridge.config.errors import ConfigError
from wikibridge.errors import WikibridgeError
from wikibridge.net.tls import read_certificates

LIFETIME = timedelta(days=7305)
"""Twenty years. Clients trust this one certificate, so its end would only lock them all out."""


def make_certificate(hosts: Sequence[str]) -> tuple[str, str]:
    """Return a certificate for these names and addresses, and its key, both in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    # A store finds certificates by name, so two in one file must not share one.
    label = f"wikibridge {identifier.digest.hex()[:16]}"
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, label)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName(list(map(_name, hosts))), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(identifier, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem).decode(), secret.decode()


def name_warnings(certificate: str, hosts: Sequence[str]) -> list[str]:
    """Say which hosts the certificate does not name, as when a standby has been added since.

    Commands accept it anyway, so nothing else shows the fault before a take-over.
    """
    missing = []
    # A file that cannot be read is the daemon's to refuse.
    with contextlib.suppress(WikibridgeError, ValueError, x509.ExtensionNotFound):
        served = x509.load_pem_x509_certificate(read_certificates(certificate)[0].encode())
        names = served.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        known = {str(name.value).lower() for name in names}
        missing = [host for host in hosts if known.isdisjoint(_spellings(host))]
    return [
        f"{certificate} does not name {host}, so an agent cannot connect to a daemon there. For a"
        " new certificate, run `wikibridge init --login-hosts` on a copy of maui.cfg in another"
        " folder"
        for host in missing
    ]


def _spellings(host: str) -> set[str]:
    """The names in a certificate that would cover this host."""
    name = str(_name(host).value).lower()
    return {name, f"*.{name.partition('.')[2]}"}


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        return x509.DNSName(host.encode("idna").decode())
    except ValueError:
        raise ConfigError(f"{host!r} is not a host's name") from None
