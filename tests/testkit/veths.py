"""Pairs of veths inside a sandbox: one end to be moved into a pod, and one for it to ping."""

import json

from bayplan.sandbox import toolchain


class Veths:
    """The pair numbered N is lentN at 198.18.N.2, and farN at 198.18.N.1."""

    def __init__(self, node):
        self._node = node
        self._ip = toolchain.program("ip")

    def ip(self, *commands):
        return self._node.run([self._ip, "-json", "-batch", "-"], stdin="\n".join(commands))

    def make(self, *numbers):
        for n in numbers:
            self.ip(
                f"link add lent{n} address 02:00:00:00:02:{n:02x} type veth peer name far{n}",
                f"link set lent{n} mtu 1400 up",
                f"link set far{n} up",
                f"address add 198.18.{n}.1/24 dev far{n}",
                f"address add 198.18.{n}.2/24 dev lent{n}",
            )

    def names(self):
        return {each["ifname"] for each in json.loads(self.ip("link show"))}

    def state(self, name):
        """All that a return from a pod must restore; None if the host has no such interface."""
        links = [each for each in json.loads(self.ip("address show")) if each["ifname"] == name]
        if not links:
            return None
        [link] = links
        routes = [
            json.dumps(route, sort_keys=True)
            for route in json.loads(self.ip("route show table all"))
            if route.get("protocol") != "kernel"
            if name in (route.get("dev"), *(hop["dev"] for hop in route.get("nexthops", ())))
        ]
        addresses = [
            (each["local"], each["prefixlen"], each.get("label"), each.get("broadcast"))
            for each in link["addr_info"]
            if each["scope"] == "global"
        ]
        fields = {key: link.get(key) for key in ("mtu", "address", "altnames", "txqlen")}
        fields["modes"] = {"NOARP", "PROMISC", "ALLMULTI", "MULTICAST"} & set(link["flags"])
        return fields | {"up": "UP" in link["flags"], "ips": addresses, "routes": sorted(routes)}
