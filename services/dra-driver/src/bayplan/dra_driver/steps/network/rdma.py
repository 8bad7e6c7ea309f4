"""Moves an RDMA device between network namespaces."""

import errno

from bayplan.hardware.sources.netlink import DUMP, ask

_NETLINK_RDMA = 20
_GET, _SET = (5 << 10) + 1, (5 << 10) + 2


def move(name: str, namespace: int) -> None:
    """From this thread's namespace to that of the descriptor, if the kernel keeps them apart.

    By default it does not, and every namespace sees every RDMA device. Blocks.
    """
    from pyroute2.netlink import nlmsg

    class Message(nlmsg):  # type: ignore[misc]
        """pyroute2 has no class for RDMA's messages."""

        nla_map = ((1, "DEV_INDEX", "uint32"), (2, "DEV_NAME", "asciiz"), (68, "NS_FD", "uint32"))

    for device in ask(Message(), _GET, DUMP, protocol=_NETLINK_RDMA):
        if device.get_attr("DEV_NAME") == name:
            fields = [("DEV_INDEX", device.get_attr("DEV_INDEX")), ("NS_FD", namespace)]
            try:
                ask(Message().load({"attrs": fields}), _SET, protocol=_NETLINK_RDMA)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
