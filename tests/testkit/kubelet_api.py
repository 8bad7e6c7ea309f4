"""Kubelet's HTTP API, simulated on a loopback port."""

import asyncio
import json
import ssl
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress


def server_tls(folder, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / f"{name}.crt", folder / f"{name}.key")
    return context


def usage(millicores, memory_bytes):
    """One entry of kubelet's statistics. The page cache is taken to double the memory."""
    memory = dict.fromkeys(("rssBytes", "workingSetBytes"), memory_bytes)
    return {
        "cpu": {"usageNanoCores": millicores * 10**6},
        "memory": {**memory, "usageBytes": 2 * memory_bytes},
    }


class SimulatedKubelet:
    """Answers from its attributes, which may be changed at any time."""

    def __init__(self, address="127.0.0.1"):
        self.address = address
        self.pods = []
        self.config = {"cgroupDriver": "cgroupfs"}
        self.node_usage = usage(1000, 1 << 30)
        self.pod_usage = {}
        """By UID."""
        self.status = 200
        self.hangs = False
        self.delay = 0
        self.requests = Counter()
        self.authorization = None
        self.port = 0
        self._writers = set()

    @asynccontextmanager
    async def serving(self, tls=None):
        server = await asyncio.start_server(self._converse, self.address, self.port, ssl=tls)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()
            for writer in self._writers:
                writer.transport.abort()

    async def _converse(self, reader, writer):
        self._writers.add(writer)
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
                path = first.split()[1].partition("?")[0].rstrip("/")
                named = (header.partition(": ") for header in headers)
                self.authorization = {n.lower(): v for n, _, v in named}.get("authorization")
                self.requests[path] += 1
                if self.delay:
                    await asyncio.sleep(self.delay)
                if not self.hangs:
                    body = json.dumps(self._page(path)).encode()
                    head = f"HTTP/1.1 {self.status} -\r\nContent-Length: {len(body)}\r\n\r\n"
                    writer.write(head.encode() + body)
        self._writers.discard(writer)

    def _page(self, path):
        if path == "/pods":
            return {"items": self.pods}
        if path == "/configz":
            return {"kubeletconfig": self.config}
        pods = [{"podRef": {"uid": uid}, **each} for uid, each in self.pod_usage.items()]
        return {"node": self.node_usage, "pods": pods}
