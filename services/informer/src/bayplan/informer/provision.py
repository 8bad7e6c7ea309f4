"""Makes a deployment's credentials inside the cluster, once. deploy/ runs this as a Job.

It fills Secrets that were shipped empty and never changes one that is filled, so it needs no right
to create anything, and credentials that an operator brought are left alone.
"""

import asyncio
import hashlib
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import msgspec
import structlog

from bayplan.common.aio.retry import retrying
from bayplan.common.certificates import CertificateAuthority
from bayplan.common.errors import ConfigError
from bayplan.common.flags import flag, parse_flags
from bayplan.common.kube.client import ApiError, KubeClient, has_status, is_transient
from bayplan.common.kube.credentials import load_credentials
from bayplan.common.kube.resources import CONFIG_MAPS, Resource
from bayplan.common.logs import configure_logging

SECRETS = Resource("", "v1", "secrets")
VALID_FOR = timedelta(days=3650)

Data = dict[str, bytes]
log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fills empty Secrets with new credentials."""

    password_in: tuple[str, ...] = flag((), "A Secret that is to hold a password.")
    certificate_for: str = flag("", "A Service; its certificate goes in the Secret NAME-tls.")
    ca_config_map: str = flag("", "A ConfigMap that is to publish that certificate's CA.")
    namespace: str = flag("", "Where they all are. Without it: the pod's own namespace.")
    kubeconfig: Path | None = flag(None, "Without it: $KUBECONFIG, else the pod's own account.")


class _Secret(msgspec.Struct):
    metadata: dict[str, object]
    data: Data = {}


def new_password() -> Data:
    """Redis is given only the hash, since it takes its users from its command line."""
    password = secrets.token_urlsafe(32).encode()
    return {"password": password, "sha256": hashlib.sha256(password).hexdigest().encode()}


def new_certificate(host: str) -> Data:
    """Signed by a CA of its own whose key is thrown away, so the CA vouches for nothing else."""
    authority = CertificateAuthority("bayplan CA", VALID_FOR)
    certificate, key = authority.issue(host.partition(".")[0], hosts=[host])
    return {"ca.crt": authority.certificate, "tls.crt": certificate, "tls.key": key}


async def fill(kube: KubeClient, namespace: str, name: str, make: Callable[[], Data]) -> Data:
    """The Secret's content, made now if it had none."""
    secret, fresh = await kube.get(SECRETS, name, _Secret, namespace=namespace), make()
    if secret.data:
        if missing := fresh.keys() - secret.data.keys():
            raise ConfigError(f"Secret {name} lacks {', '.join(sorted(missing))}; add or empty it")
        return secret.data
    # With the version, only one of two Jobs that race can win.
    unchanged = {"resourceVersion": secret.metadata["resourceVersion"]}
    await kube.patch(SECRETS, name, {"metadata": unchanged, "data": fresh}, namespace=namespace)
    log.info("filled", secret=name)
    return fresh


async def provision(kube: KubeClient, settings: Settings) -> None:
    namespace = settings.namespace or kube.credentials.namespace
    for name in settings.password_in:
        await fill(kube, namespace, name, new_password)
    if service := settings.certificate_for:
        host = f"{service}.{namespace}.svc"
        tls = await fill(kube, namespace, f"{service}-tls", lambda: new_certificate(host))
        if settings.ca_config_map:
            published = {"data": {"ca.crt": tls["ca.crt"].decode()}}
            await kube.patch(CONFIG_MAPS, settings.ca_config_map, published, namespace=namespace)


async def _run(settings: Settings) -> None:
    patiently = retrying(
        "make credentials", when=lambda e: is_transient(e) or has_status(e, 409), attempts=10
    )
    async with KubeClient(load_credentials(settings.kubeconfig)) as kube:
        await patiently(provision, kube, settings)


def main() -> None:
    configure_logging("provision")
    try:
        asyncio.run(_run(parse_flags(Settings, program="bayplan.informer.provision")))
    except (ConfigError, ApiError) as error:
        print(f"provision: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
