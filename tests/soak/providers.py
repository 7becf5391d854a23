"""The fake providers, and every way in which they misbehave.

The oracle is exact because of who may fail. The `FLAKY` ones fail at random. `HAVEN` serves every shared route, is asked
last and never fails, so somebody could always have answered. `LONE` has a route to itself and fails only on a caller's
order, which is the way to a retry and to a stale copy.
"""

import asyncio
import gzip
import json
import socket
import struct
import zlib
from dataclasses import dataclass

import protocols
from book import MARK, Ask, Book, Deck
from loopback import HOST, NETWORK_ERRORS, Headers, chunk, head, read_head, reserve_port

FLAKY, HAVEN, LONE = ["alpha", "beta", "gamma"], "haven", "lone"
SPEAKS_MESSAGES = "beta"
APIS = {path: api for api, path in protocols.PATHS.items()}

AFTER_CONTENT = ["cut after content", "end after content", "error after content", "hang after content"]
FAULTS = ["5xx", "429", "error in 200", "reset", "hang", "hang after head", "cut before content", *AFTER_CONTENT]
# Odd but lawful, so they must cost nothing even at the haven.
QUIRKS = ["1xx", "gzip", "split", "close"]
EPISODES = ["hang", "5xx", "429", "bad key", "crash", "few slots"]
# How many calls a provider runs at once in that episode.
FEW_SLOTS = 1
FAULT_RATE, QUIRK_RATE = 0.12, 0.15


def key_of(name: str) -> str:
    return f"soak-key-of-{name}-0123456789"


@dataclass(eq=False)
class Line:
    """A connection from the gateway, and the call that is on it or was last."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    is_busy: bool = False
    quirk: str | None = None
    request_id: str = ""

    async def write(self, data: bytes) -> None:
        # The first bytes go singly and the rest in sevens, to split lines, chunk sizes and characters.
        cuts = [*range(12), *range(12, min(len(data), 250), 7)] if self.quirk == "split" else [0]
        for start, end in zip(cuts, [*cuts[1:], None], strict=True):
            if self.writer.is_closing():
                raise ConnectionResetError
            self.writer.write(data[start:end])
            await self.writer.drain()
            if end:
                await asyncio.sleep(0.001 if start % 8 == 0 else 0)

    async def begin(self, status: int, headers: Headers) -> None:
        interim = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </>\r\n\r\n"
        closing = {"connection": "close"} if self.quirk == "close" else {}
        await self.write(interim * (self.quirk == "1xx") + head(f"HTTP/1.1 {status} Soak", headers | closing))

    async def send(self, status: int, body: protocols.Json, headers: Headers | None = None, part: float = 1) -> None:
        data, headers = json.dumps(body, ensure_ascii=False).encode(), dict(headers or {})
        if self.quirk == "gzip":
            data, headers["content-encoding"] = gzip.compress(data, 1), "gzip"
        await self.begin(status, headers | {"content-type": "application/json", "content-length": str(len(data))})
        await self.write(data[: int(len(data) * part)])

    async def hang(self) -> None:
        """Only the gateway can end this, so a call that it forgets is still open at the end."""
        await self.reader.read()
        self.writer.close()

    def reset(self) -> None:
        if not self.writer.is_closing():
            linger = struct.pack("ii", 1, 0)
            self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.writer.transport.abort()


class Provider:
    def __init__(self, name: str, book: Book, faults: Deck) -> None:
        self.name, self.book, self.rng, self.faults = name, book, book.rng, faults
        self.quirks = Deck(book.rng, QUIRKS)
        self.holder = reserve_port()
        self.port: int = self.holder.getsockname()[1]
        self.lines: set[Line] = set()
        self.episode: str | None = None
        # Calls that met an episode, and requests that were answered whole.
        self.struck = self.served = 0

    async def listen(self) -> None:
        self.server = await asyncio.start_server(self.serve, HOST, self.port)

    def crash(self) -> None:
        self.server.close()
        for line in self.lines:
            line.reset()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = Line(reader, writer)
        self.lines.add(line)
        try:
            while not writer.is_closing() and line.quirk != "close":
                (method, path, _), headers = await read_head(reader)
                line.is_busy, line.request_id = True, headers.get("x-request-id", "")
                line.quirk = None
                await self.call(line, method, path, headers)
                line.is_busy = False
        except NETWORK_ERRORS:
            pass
        except (LookupError, TypeError, ValueError) as error:
            self.book.fail("damaged", f"{self.name} could not read a call: {error!r}")
        finally:
            self.lines.remove(line)
            writer.close()

    async def call(self, line: Line, method: str, path: str, headers: Headers) -> None:
        data = (await line.reader.readexactly(int(headers.get("content-length", 0)))).decode()
        if headers.get("x-api-key", headers.get("authorization", "").removeprefix("Bearer ")) != key_of(self.name):
            self.book.fail("foreign", f"{self.name} was not sent its own key")
        if method == "GET":
            return await line.send(200, {"object": "list", "data": []})
        marks = set(MARK.findall(data + line.request_id))
        if len(marks) > 1:
            self.book.fail("foreign", f"one call to {self.name} mixed {sorted(marks)}")
        ask = self.book.asks[min(marks)] if marks else None
        api, body = APIS[path], json.loads(data)
        if ask:
            ask.calls += 1
        else:
            self.book.count("seen", "probe")
        if self.episode == "few slots":
            if sum(other.is_busy for other in self.lines) > FEW_SLOTS:
                self.struck += 1
                return await line.send(self.rng.choice([429, 503]), protocols.ERROR)
        elif self.episode:
            self.struck += 1
            return await self.turn_away(line, self.episode)
        if not ask:
            return await line.send(200, protocols.reply(api, "probe", body["model"], "ok"))
        if ask.failures:
            ask.failures -= 1
            return await line.send(500, protocols.ERROR)
        await self.answer(line, ask, api, body)

    async def turn_away(self, line: Line, how: str) -> None:
        if how == "hang":
            await line.hang()
        elif how == "5xx":
            await line.send(self.rng.choice([500, 502, 503, 529]), protocols.ERROR)
        elif how == "429":
            hint = self.rng.choice([{"retry-after": "1"}, {"retry-after-ms": "200"}])
            await line.send(429, {"error": {"type": "rate_limit_error", "message": "slow down"}}, hint)
        elif how == "bad key":
            await line.send(401, {"error": {"type": "authentication_error", "message": "invalid api key"}})
        else:
            line.reset()

    async def answer(self, line: Line, ask: Ask, api: str, body: protocols.Json) -> None:
        pieces = self.pieces(ask, protocols.said_so_far(body))
        if ask.gate:
            await ask.gate.wait()
        await asyncio.sleep(ask.think + self.rng.uniform(0, 0.03))
        if line.reader.at_eof() or line.writer.is_closing():
            raise ConnectionResetError
        fault = None
        if self.name in FLAKY and self.rng.random() < FAULT_RATE:
            fault = self.faults.deal(lambda card: card not in AFTER_CONTENT or (ask.stream and len(pieces) > 1))
        if fault:
            self.book.count("faults", fault)
        if fault in ("5xx", "429", "reset", "hang"):
            return await self.turn_away(line, fault)
        if self.rng.random() < QUIRK_RATE and (quirk := self.quirks.deal()):
            line.quirk = quirk
            self.book.count("quirks", quirk)
        name = f"resp_{ask.mark[5:]}_{ask.calls}"
        if ask.stream:
            await self.flow(line, ask, api, protocols.stream(api, name, body["model"], pieces), fault)
        elif fault == "error in 200":
            await line.send(200, protocols.ERROR)
        else:
            await line.send(200, protocols.reply(api, name, body["model"], "".join(pieces)), part=0.5 if fault else 1)
        if fault and fault.startswith("hang"):
            await line.hang()
        elif fault and fault.startswith("cut"):
            self.rng.choice([line.reset, line.writer.close])()
        self.served += not fault

    def pieces(self, ask: Ask, said: str) -> list[str]:
        """Asked to continue, it goes on, repeats its tail or starts over, as real models do."""
        if not said or not self.book.judge(ask, said, is_whole=False):
            return ask.pieces()
        done = said.count(";")
        return ask.pieces()[self.rng.choice([done, done - 1, 0]) :]

    async def flow(self, line: Line, ask: Ask, api: str, runs: list[bytes], fault: str | None) -> None:
        if fault:
            runs = runs[: self.rng.randint(2, len(runs) - 2) if fault in AFTER_CONTENT else 1]
        if fault and fault.startswith("error"):
            runs.append(protocols.event(api, protocols.ERROR))
        elif fault and fault.startswith("cut") and self.rng.random() < 0.5:
            runs.append(b'data: {"half of an ev')
        headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        packer = zlib.compressobj(1, wbits=31) if line.quirk == "gzip" else None
        await line.begin(200, headers | ({"content-encoding": "gzip"} if packer else {}))
        for place, run in enumerate(runs):
            if place == 3 and line.quirk == "split":
                # Splitting a long answer throughout would cost more CPU than the rest of the soak.
                line.quirk = None
            await line.write(chunk(packer.compress(run) + packer.flush(zlib.Z_SYNC_FLUSH) if packer else run))
            if place < 12:
                await asyncio.sleep(self.rng.uniform(0, 0.01) + ask.think / 5)
        if not fault or fault.startswith(("end", "error")):
            await line.write((chunk(packer.flush()) if packer else b"") + chunk(b""))
