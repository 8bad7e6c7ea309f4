"""Tells systemd which CPUs the slices of the QoS classes may use.

On cgroup v2 systemd writes a slice's cpuset whenever kubelet updates the slice, as it does for each
new pod. A drop-in would be read too late. Slices have no device rules, so D-Bus is safe for them.
"""

from contextlib import closing
from pathlib import Path

from jeepney import DBusAddress, HeaderFields, Message, MessageType, Parser, new_method_call
from jeepney.auth import AuthenticationError
from jeepney.io.blocking import prep_socket

ANSWER_SECONDS = 1.0
_MANAGER = DBusAddress(
    "/org/freedesktop/systemd1", "org.freedesktop.systemd1", "org.freedesktop.systemd1.Manager"
)


class QosSlices:
    """Keeps each slice's `AllowedCPUs`, until the next boot. Everything here blocks."""

    def __init__(self, socket: Path) -> None:
        """systemd's own `socket` needs no bus daemon, which AppArmor would keep a pod from."""
        self._socket = socket
        self._told: dict[str, frozenset[int]] = {}

    def allow(self, path: str, cpus: frozenset[int]) -> None:
        """No CPUs stands for all. Does nothing where systemd has no such slice. Raises OSError."""
        unit = path.rpartition("/")[2]
        if self._told.get(path) == cpus or not (unit.endswith(".slice") and self._socket.exists()):
            return
        mask = sum(1 << cpu for cpu in cpus).to_bytes(max(cpus, default=-1) // 8 + 1, "little")
        arguments = unit, True, [("AllowedCPUs", ("ay", mask))]
        self._told.pop(path, None)
        try:
            self._call(new_method_call(_MANAGER, "SetUnitProperties", "sba(sv)", arguments))
        except AuthenticationError as error:
            raise OSError(f"systemd refuses: {error}") from None
        self._told[path] = cpus

    def add(self, path: str, cpus: frozenset[int]) -> None:
        """Allows these too, in a slice that was confined. Raises OSError."""
        if told := self._told.get(path):
            self.allow(path, told | cpus)

    def _call(self, call: Message) -> None:
        parser = Parser()
        with closing(prep_socket(str(self._socket), timeout=ANSWER_SECONDS)) as connection:
            # Some releases leave a call unread that arrives with the end of the login, until more
            # does. The call is idempotent, so it is repeated.
            for patience in (0.05, ANSWER_SECONDS):
                connection.settimeout(patience)
                connection.sendall(call.serialise(serial=1))
                try:
                    while data := connection.recv(1 << 16):
                        for message in parser.feed(data):
                            if message.header.message_type is MessageType.error:
                                raise OSError(f"systemd refuses: {message.body}")
                            if HeaderFields.reply_serial in message.header.fields:
                                return
                except TimeoutError:
                    continue
        raise OSError("systemd does not answer")
