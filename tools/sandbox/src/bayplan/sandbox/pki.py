"""A throwaway certificate authority, and the kubeconfigs that trust it."""

import ipaddress
import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from bayplan.common.files import write_atomically

LIFETIME = timedelta(days=365)


class Authority:
    """Writes ca.crt, and NAME.crt and NAME.key for each certificate, into one folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("bayplan sandbox")
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        builder = (
            self._builder(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .add_extension(usage, critical=True)
        )
        self._sign("ca", builder)

    def issue(
        self, name: str, *, user: str = "", group: str = "", hosts: Iterable[str] = ()
    ) -> None:
        """For a client named `user`, or a server at `hosts`, or both."""
        key = ec.generate_private_key(ec.SECP256R1())
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        builder = self._builder(_name(user or name, group), key).add_extension(
            x509.ExtendedKeyUsage(purposes), critical=False
        )
        if names := [_host(host) for host in hosts]:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        self._sign(name, builder)
        pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        write_atomically(self.folder / f"{name}.key", pem, durable=False)

    def _builder(self, name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False
            )
        )

    def _sign(self, name: str, builder: x509.CertificateBuilder) -> None:
        pem = builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        write_atomically(self.folder / f"{name}.crt", pem, mode=0o644, durable=False)


def _name(user: str, group: str = "") -> x509.Name:
    parts = {NameOID.ORGANIZATION_NAME: group, NameOID.COMMON_NAME: user}
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in parts.items() if value])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def certificate_user(pki: Path, name: str) -> dict[str, str]:
    return {"client-certificate": f"{pki}/{name}.crt", "client-key": f"{pki}/{name}.key"}


def write_kubeconfig(path: Path, *, server: str, pki: Path, user: Mapping[str, str]) -> Path:
    cluster = {"server": server, "certificate-authority": f"{pki}/ca.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": user}],
        "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
    }
    write_atomically(path, json.dumps(config, indent=2).encode(), durable=False)
    return path
