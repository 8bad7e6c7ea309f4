"""Makes TLS certificates, signed by an authority whose own key is never stored."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

CLOCK_SKEW = timedelta(days=1)
_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=False,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class CertificateAuthority:
    """A new authority. Once this object is gone, nothing more can be signed in its name."""

    def __init__(self, name: str, lifetime: timedelta) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(name)
        self._lifetime = lifetime
        uses = x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES
        self.certificate = self._sign(self._name, self._key, uses)

    def issue(
        self, name: str, *, group: str = "", hosts: Iterable[str] = (), for_clients: bool = False
    ) -> tuple[bytes, bytes]:
        """A certificate for a server at `hosts`, and its key, both as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH] + [
            ExtendedKeyUsageOID.CLIENT_AUTH
        ] * for_clients
        uses: list[x509.ExtensionType] = [x509.ExtendedKeyUsage(purposes)]
        if names := list(map(_host, hosts)):
            uses.append(x509.SubjectAlternativeName(names))
        # kube-apiserver takes a service account's public key from no other form of an EC key.
        pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        return self._sign(_name(name, group), key, uses), pem

    def _sign(
        self, name: x509.Name, key: ec.EllipticCurvePrivateKey, uses: Iterable[x509.ExtensionType]
    ) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name, name, key.public_key(), x509.random_serial_number()
        )
        builder = builder.not_valid_before(now - CLOCK_SKEW).not_valid_after(now + self._lifetime)
        for extension in (
            *uses,
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _name(name: str, group: str = "") -> x509.Name:
    parts = {NameOID.ORGANIZATION_NAME: group, NameOID.COMMON_NAME: name}
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts.items() if value])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
