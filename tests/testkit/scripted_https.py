"""An HTTPS server on loopback with scripted answers, for faults that real ones will not stage."""

import asyncio
import json
import re
import ssl
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace


@asynccontextmanager
async def scripted_https(authority, script):
    """Each request takes the next (status, body), or "silence". Its certificate is server.crt."""
    steps, requests = iter(script), []
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)

    def reload_certificate():
        tls.load_cert_chain(authority.folder / "server.crt", authority.folder / "server.key")

    async def answer(reader, writer):
        with closing(writer), suppress(OSError, EOFError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            token = re.search(r"Bearer (\S+)", head)
            requests.append((head.split()[1], token and token[1]))
            if (step := next(steps, "silence")) == "silence":
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await reader.read()
                return
            body = json.dumps(step[1]) + "\n"
            headers = f"Connection: close\r\nContent-Length: {len(body)}"
            writer.write(f"HTTP/1.1 {step[0]} X\r\n{headers}\r\n\r\n{body}".encode())
            await writer.drain()

    reload_certificate()
    with closing(await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls)) as server:
        port = server.sockets[0].getsockname()[1]
        yield SimpleNamespace(port=port, requests=requests, reload_certificate=reload_certificate)
