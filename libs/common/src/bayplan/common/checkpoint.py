"""Durable local state: versioned, checksummed, and replaced atomically.

A checkpoint is one JSON object: {"kind", "version", "checksum", "data"}. The checksum is the XXH3
of the bytes of "data". This envelope never changes; "version" describes "data" alone.
"""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import structlog
import xxhash

from bayplan.common.errors import ConfigError
from bayplan.common.files import sync_folder, write_atomically

T = TypeVar("T")
Migration = Callable[[Any], Any]
MAX_BYTES = 64 << 20
log = structlog.get_logger()


class DamagedCheckpointError(Exception):
    """The file has been set aside. The caller rebuilds its state from the source of truth."""


class NewerCheckpointError(ConfigError):
    """A later release wrote the file. It is untouched."""


class _Header(msgspec.Struct):
    version: int


class _Envelope(msgspec.Struct):
    kind: str
    version: int
    checksum: str
    data: msgspec.Raw


@dataclass(eq=False)
class Checkpoint(Generic[T]):
    """One file holding one `schema`. The methods block: call them through `asyncio.to_thread`.

    `migrations[n]` turns the plain data of version n into that of version n + 1.
    """

    path: Path
    schema: type[T]
    _: KW_ONLY
    kind: str
    version: int = 1
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def load(self) -> T | None:
        """None if nothing was ever saved."""
        try:
            with self.path.open("rb") as file:
                # The open file's size: another process may have replaced the one at the path.
                content = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
        except FileNotFoundError:
            return None
        try:
            return self._decode(content)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise DamagedCheckpointError(
                f"{self.path} is damaged ({error}); {self._set_aside()}"
            ) from error

    def load_if_sound(self, consequence: str) -> T | None:
        """Like `load`, but None for a damaged file too. The log then gives the `consequence`."""
        try:
            return self.load()
        except DamagedCheckpointError as error:
            log.error(consequence, error=str(error))
            return None

    def save(self, value: T, *, durable: bool = True) -> None:
        """Returns once the value is on disk, unless it need not outlast a power cut."""
        data = msgspec.json.encode(value, order="deterministic")
        if len(data) > MAX_BYTES - 1024:
            raise OSError(f"{self.path} would pass the limit of {MAX_BYTES >> 20} MiB")
        envelope = _Envelope(self.kind, self.version, _checksum(data), msgspec.Raw(data))
        write_atomically(self.path, msgspec.json.encode(envelope) + b"\n", durable=durable)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        sync_folder(self.path.parent)

    def _decode(self, content: bytes) -> T:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        version = msgspec.json.decode(content, type=_Header).version
        if version > self.version:
            raise NewerCheckpointError(
                f"{self.path} has format {version}, and this release reads up to {self.version}; "
                "run the release that wrote it, or move the file away to rebuild the state"
            )
        envelope = msgspec.json.decode(content, type=_Envelope)
        if envelope.kind != self.kind:
            raise ValueError(f"it holds {envelope.kind!r}, not {self.kind!r}")
        if envelope.checksum != _checksum(bytes(envelope.data)):
            raise ValueError("its checksum does not match")
        if version == self.version:
            return msgspec.json.decode(envelope.data, type=self.schema)
        data = msgspec.json.decode(envelope.data)
        for step in range(version, self.version):
            if step not in self.migrations:
                raise ValueError(f"no release wrote format {version}")
            data = self.migrations[step](data)
        return msgspec.convert(data, self.schema)

    def _set_aside(self) -> str:
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        try:
            self.path.rename(aside)
        except OSError as error:
            return f"it could not be set aside: {error.strerror}"
        return f"it is kept as {aside.name}"


def _checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
