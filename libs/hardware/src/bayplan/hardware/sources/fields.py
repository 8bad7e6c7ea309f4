"""Kinds of value that several sources take."""

import posixpath
import re
from dataclasses import dataclass
from typing import Annotated

from bayplan.common.flags import matching, whole_number
from bayplan.hardware.device import DeviceNode
from bayplan.hardware.host import MAX_PATH_LENGTH


def hex_digits(text: str, *lengths: int) -> str:
    """Lower case, with the leading zeros that bring it to the next of `lengths`."""
    digits = text.strip().lower().removeprefix("0x")
    if not re.fullmatch(f"[0-9a-f]{{1,{max(lengths)}}}", digits):
        raise ValueError(
            f"{text[:80]!r} is not an id of up to {max(lengths)} hex digits; write it like 046d"
        )
    return digits.zfill(min(length for length in lengths if length >= len(digits)))


def parse_path(text: str) -> str:
    """A trailing slash is kept: in a container path it means "into this folder"."""
    text = text.strip()
    if not text.startswith("/") or len(text) > MAX_PATH_LENGTH:
        raise ValueError(f"{text[:80]!r} is not an absolute path; write it like /dev/ttyUSB0")
    path = "/" + posixpath.normpath(text).lstrip("/")
    return path.rstrip("/") + "/" if text.endswith("/") else path


def parse_file_mode(text: str) -> int:
    if not (match := re.fullmatch("(?:0o?)?([0-7]{3})", text)):
        raise ValueError(f"{text[:80]!r} is not a file mode; write it like 0666")
    return int(match[1], 8)


def _parse_owner(text: str) -> int:
    if (number := whole_number(text)) >= 1 << 32:
        raise ValueError(f"{number} is too large for a user or group id")
    return number


HexId = Annotated[str, lambda text: hex_digits(text, 4)]
AbsolutePath = Annotated[str, parse_path]
Permissions = Annotated[
    str, matching("[rwm]{1,3}", "must be letters out of r, w and m, such as rw")
]


@dataclass(frozen=True, kw_only=True)
class Access:
    """The keys that say who may open a device node in the container."""

    permissions: Permissions = "rw"
    """What the container may do: read, write, mknod."""
    file_mode: Annotated[int, parse_file_mode] | None = None
    """The node's mode in the container, in octal. Needs CDI."""
    uid: Annotated[int, _parse_owner] | None = None
    """The node's owner in the container. Needs CDI."""
    gid: Annotated[int, _parse_owner] | None = None
    """The node's group in the container. Needs CDI."""

    def node(self, host_path: str, container_path: str = "") -> DeviceNode:
        inside = container_path or host_path
        return DeviceNode(host_path, inside, self.permissions, self.file_mode, self.uid, self.gid)


def placed(host_path: str, container_path: str) -> str:
    """Where a path goes in the container. Ending in a slash, it goes into that folder."""
    if container_path.endswith("/"):
        return container_path + posixpath.basename(host_path)
    return container_path or host_path
