"""Just enough HTTP/1.1 on loopback, by hand, since a library would mend or hide what the soak must do and see."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from typing import Any, Self

HOST = "127.0.0.1"
KEY, ADMIN_KEY = "soak-caller-key-0123456789", "soak-admin-key-0123456789"
NETWORK_ERRORS = (OSError, asyncio.IncompleteReadError)
Headers = dict[str, str]


def reserve_port() -> socket.socket:
    """Bound but not listening, so the port stays ours and refuses connections while its server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    return holder


def head(first: str, headers: Headers) -> bytes:
    return "".join([first, "\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items()), "\r\n"]).encode()


async def read_head(reader: asyncio.StreamReader) -> tuple[list[str], Headers]:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    return first.split(), {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


class Client:
    """A caller's connection. It is kept alive, because that is where one answer could run into the next."""

    def __init__(self, port: int, is_narrow: bool = False) -> None:
        self.port, self.is_narrow = port, is_narrow
        self.writer: asyncio.StreamWriter | None = None
        self.status = 0
        self.headers: Headers = {}
        self.idle_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.writer:
            self.writer.transport.abort()
        self.writer = self.idle_since = None

    async def connect(self) -> None:
        self.close()
        connection = socket.socket()
        if self.is_narrow:
            # Or loopback's buffers would swallow the whole answer, and the gateway would never feel a slow reader.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connection, (HOST, self.port))
        except OSError:
            connection.close()
            raise
        self.reader, self.writer = await asyncio.open_connection(sock=connection, limit=8192)

    async def send(self, method: str, path: str, body: Any = None, headers: Headers | None = None) -> None:
        # A connection that has been idle for long may be closed just as it is used, which would be nobody's fault.
        if self.idle_since is None or time.monotonic() - self.idle_since > 1:
            await self.connect()
        self.idle_since = None
        data = b"" if body is None else json.dumps(body).encode()
        usual = {"host": HOST, "authorization": f"Bearer {KEY}", "content-length": str(len(data))}
        self.writer.write(head(f"{method} {path} HTTP/1.1", usual | (headers or {})) + data)

    async def receive(self) -> AsyncIterator[bytes]:
        """The body in pieces. One that is not properly ended raises."""
        first, self.headers = await read_head(self.reader)
        self.status = int(first[1])
        if self.headers.get("transfer-encoding") == "chunked":
            while size := int(await self.reader.readuntil(b"\r\n"), 16):
                async for piece in self.take(size):
                    yield piece
                await self.reader.readexactly(2)
            await self.reader.readexactly(2)
        else:
            async for piece in self.take(int(self.headers.get("content-length", 0))):
                yield piece
        if self.headers.get("connection") != "close":
            self.idle_since = time.monotonic()

    async def take(self, size: int) -> AsyncIterator[bytes]:
        for start in range(0, size, 8192):
            piece = await self.reader.readexactly(min(8192, size - start))
            if self.is_narrow:
                await asyncio.sleep(len(piece) / 200_000)
            yield piece

    async def fetch(self, method: str, path: str, body: Any = None, headers: Headers | None = None) -> bytes:
        await self.send(method, path, body, headers)
        return b"".join([piece async for piece in self.receive()])
