"""Where an instance's two sockets are, and which other instances have some."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from bayplan.common.errors import ConfigError
from bayplan.common.kubelet.layout import KubeletLayout
from bayplan.common.rpc.server import MAX_SOCKET_PATH


@dataclass(frozen=True)
class Sockets:
    """The paths of one instance's two sockets: its endpoint, and its registration with kubelet."""

    layout: KubeletLayout
    driver: str
    tag: str = ""
    """Tells instances apart: empty, or a dash and an id."""

    @classmethod
    def of_instance(cls, layout: KubeletLayout, driver: str, instance_id: str) -> Self:
        """Names that would not fit are hashed. Raises ConfigError if even those do not."""
        for tag in (f"-{instance_id}", f"-{_digest(instance_id)}") if instance_id else ("",):
            sockets = cls(layout, driver, tag)
            if _fits(sockets.endpoint) and _fits(sockets.registration):
                return sockets
        raise ConfigError(
            f"{sockets.endpoint} is too long for a socket; shorten --kubelet-dir or --driver-name"
        )

    @property
    def endpoint(self) -> Path:
        return self.layout.plugins / self.driver / f"dra{self.tag}.sock"

    @property
    def registration(self) -> Path:
        plain = self.layout.plugins_registry / f"{self.driver}{self.tag}-reg.sock"
        return plain if _fits(plain) else plain.with_name(f"{_digest(plain.name)}-reg.sock")

    def instances(self) -> set["Sockets"]:
        """Every instance of this driver that has an endpoint, alive or not."""
        endpoints = self.endpoint.parent.glob("dra*.sock")
        return {Sockets(self.layout, self.driver, p.stem.removeprefix("dra")) for p in endpoints}

    def make_folders(self) -> None:
        for path in (self.endpoint, self.registration):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o750)

    def remove(self) -> None:
        # The endpoint goes last, since it is how the other one is found.
        self.registration.unlink(missing_ok=True)
        self.endpoint.unlink(missing_ok=True)


def _fits(path: Path) -> bool:
    return len(os.fsencode(path)) <= MAX_SOCKET_PATH


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())[:8]
