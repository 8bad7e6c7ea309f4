"""The API's certificate, read again when its files change."""

import ssl
from pathlib import Path

import grpc
import structlog

from bayplan.common.errors import ConfigError
from bayplan.common.files import identify

log = structlog.get_logger()


def reloading_credentials(cert_file: Path, key_file: Path) -> grpc.ServerCredentials:
    """Raises ConfigError. Later, a pair that is half replaced leaves the old one in force."""

    def version() -> object:
        return identify(cert_file), identify(key_file)

    loaded = version()

    def load() -> grpc.ServerCertificateConfiguration:
        try:
            pair = key_file.read_bytes(), cert_file.read_bytes()
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_file, key_file, "")
        except OSError as error:
            raise ConfigError(
                f"cannot use {cert_file} and {key_file} as a PEM certificate and its key: {error}"
            ) from None
        return grpc.ssl_server_certificate_configuration([pair])

    def before_each_handshake() -> grpc.ServerCertificateConfiguration | None:
        nonlocal loaded
        if loaded == (loaded := version()):
            return None
        try:
            renewed = load()
        except ConfigError as error:
            log.warning("keeping the previous certificate", error=str(error))
            return None
        log.info("certificate reloaded")
        return renewed

    return grpc.dynamic_ssl_server_credentials(load(), before_each_handshake)  # type: ignore[arg-type]
