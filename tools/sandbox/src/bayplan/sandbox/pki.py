"""A throwaway certificate authority, and the kubeconfigs that trust it."""

import json
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from bayplan.common.certificates import CertificateAuthority
from bayplan.common.files import write_atomically

LIFETIME = timedelta(days=365)


class Authority:
    """Writes ca.crt, and NAME.crt and NAME.key for each certificate, into one folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder
        self._authority = CertificateAuthority("bayplan sandbox", LIFETIME)
        write_atomically(folder / "ca.crt", self._authority.certificate, mode=0o644, durable=False)

    def issue(
        self, name: str, *, user: str = "", group: str = "", hosts: Iterable[str] = ()
    ) -> None:
        """For a client named `user`, or a server at `hosts`, or both."""
        certificate, key = self._authority.issue(
            user or name, group=group, hosts=hosts, for_clients=True
        )
        write_atomically(self.folder / f"{name}.crt", certificate, mode=0o644, durable=False)
        write_atomically(self.folder / f"{name}.key", key, durable=False)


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
