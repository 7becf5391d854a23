"""The callers, each of whom judges what it gets."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import protocols
from book import PATIENCE, Ask, Broken, Deck, until
from loopback import NETWORK_ERRORS, Client
from providers import FLAKY, HAVEN, LONE
from rig import Rig

CALLERS = 24
SHAPES = ["chat", "chat stream", "messages", "messages stream", "responses", "responses stream", "embeddings"]
HABITS = ["large prompt", "slow reader", "leaves waiting", "leaves mid-stream", "twins", "repeat", "job"]


class Callers:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.book, self.rng = rig, rig.book, rig.book.rng
        self.shapes = Deck(self.rng, [*SHAPES, "chat stream"])
        self.habits = Deck(self.rng, [*HABITS, "job", "job", *["usual"] * 30])
        self.numbers = itertools.count()

    def draw(self, stream: bool | None = None) -> Ask:
        shape = self.shapes.deal() if stream is None else None
        shape = shape or self.rng.choice([shape for shape in SHAPES if shape.endswith("stream") == stream])
        ask = self.book.ask(shape.split()[0], shape.endswith("stream"))
        for chance, name, value in [
            # Whatever the priorities are, every provider gets calls. The haven is always allowed.
            (0.4, "x-understudy-providers", f"{self.rng.choice(FLAKY)},{HAVEN}"),
            (0.3, "cache-control", self.rng.choice(["no-store", "no-cache"])),
            (0.1, "x-understudy-priority", "background"),
            (0.1, "x-understudy-affinity", ask.mark),
        ]:
            if self.rng.random() < chance:
                ask.headers[name] = value
        return ask

    async def keep_calling(self) -> None:
        """Each caller waits for its answer, so a slow machine gets less load instead of a backlog."""
        with Client(self.rig.port) as client:
            while await self.book.rest(0, 0.25):
                habit = self.habits.deal()
                await self.act(habit, client)
                self.book.count("habits", habit)

    async def act(self, habit: str, client: Client) -> None:
        ask = self.draw({"slow reader": True, "leaves mid-stream": True, "job": False}.get(habit))
        if habit == "job":
            return await self.job(ask)
        if habit == "slow reader":
            ask.words, ask.width = 200, 1500
            # Or it would flush the cache of the copies that `keep_leaning_on_one` counts on.
            ask.headers["cache-control"] = "no-store"
            with Client(self.rig.port, is_narrow=True) as narrow:
                return await self.call(ask, narrow)
        if habit == "large prompt":
            ask.padding = self.rng.randint(20_000, 300_000)
        elif habit.startswith("leaves"):
            ask.think = 0.3
        elif habit in ("twins", "repeat"):
            ask.headers.pop("cache-control", None)
        if habit == "twins":
            with Client(self.rig.port) as other:
                first = self.rng.choice(["usual", "leaves waiting"])
                await asyncio.gather(self.call(ask, client, first), self.call(ask, other))
            return
        for _ in range(2 if habit == "repeat" else 1):
            await self.call(ask, client, habit)

    async def keep_leaning_on_one(self) -> None:
        """With one provider on the route, only a retry or a stale copy can hide a failure."""
        with Client(self.rig.port) as client:
            while await self.book.rest(0, 0.5):
                # Enough successes that its breaker stays closed.
                asks = [self.book.ask("chat", self.rng.random() < 0.5, LONE) for _ in range(16)]
                asks[0].failures = 1
                for ask in asks:
                    await self.call(ask, client)
                await asyncio.sleep(1.2)
                asks[-1].failures = 1000
                await self.call(asks[-1], client)

    @asynccontextmanager
    async def watched(self, kind: str, name: str) -> AsyncIterator[None]:
        """Whatever keeps a caller from its answer is a loss, and so is an answer that never comes."""
        try:
            async with asyncio.timeout(PATIENCE):
                yield
        except (Broken, *NETWORK_ERRORS, LookupError, TypeError, ValueError) as error:
            self.book.count(kind, "lost")
            self.book.fail("lost", f"{name} ({kind}): {error!r}")

    async def call(self, ask: Ask, client: Client, habit: str = "usual") -> None:
        kind, request_id = ask.api + " stream" * ask.stream, f"{ask.mark}.{next(self.numbers)}"
        async with self.watched(kind, request_id):
            headers = ask.headers | {"x-request-id": request_id}
            await client.send("POST", protocols.PATHS[ask.api], protocols.request(ask), headers)
            if habit == "leaves waiting":
                # Some leave before any call has been made.
                if self.rng.random() < 0.8:
                    await until(lambda: ask.calls, "a provider is called")
                ending = "left"
            else:
                ending = await self.hear(ask, client, request_id, leaves=habit == "leaves mid-stream")
            self.book.count(kind, ending)
        if client.idle_since is None:
            client.close()

    async def hear(self, ask: Ask, client: Client, request_id: str, leaves: bool) -> str:
        heard, body = protocols.Heard(), b""
        async with aclosing(client.receive()) as pieces:
            async for piece in pieces:
                if not ask.stream or client.status != 200:
                    body += piece
                    continue
                heard.feed(piece)
                if leaves and heard.text:
                    return "left" if self.book.judge(ask, heard.text, is_whole=False) else "wrong"
        if client.status != 200:
            raise Broken(f"status {client.status}: {body.decode()}")
        if client.headers.get("x-request-id", request_id) != request_id:
            self.book.fail("foreign", f"{request_id} got the head of {client.headers['x-request-id']}")
        text = heard.text if ask.stream else protocols.text_of(ask.api, json.loads(body))
        if not self.book.judge(ask, text, is_whole=not heard.error):
            return "wrong"
        if heard.error:
            raise Broken(f"after {len(text)} characters came {heard.error}")
        if ask.stream and (heard.finishes != 1 or not heard.is_ended or heard.rest):
            raise Broken(f"the stream did not end properly: {heard}")
        if heard.is_continued:
            self.book.count("seen", "continued stream")
        if copy := client.headers.get("x-understudy-cache"):
            self.book.count("seen", f"{copy} copy")
        elif int(client.headers.get("x-understudy-attempts", 1)) > 1:
            self.book.count("seen", "retry" if ask.route == LONE else "failover")
        return "whole"

    async def job(self, ask: Ask, accepted: list[Ask] | None = None) -> None:
        async with self.watched("job", ask.mark):
            with Client(self.rig.port) as client:
                order = {"url": protocols.PATHS[ask.api], "body": protocols.request(ask)}
                headers = ask.headers | {"idempotency-key": ask.mark}
                path = f"/v1/jobs/{(await self.through_redis(client, 'POST', '/v1/jobs', order, headers))['id']}"
                if accepted is not None:
                    accepted.append(ask)
                job = {"state": "queued"}
                while job["state"] in ("queued", "running"):
                    job = await self.through_redis(client, "GET", f"{path}?wait=2s")
            if job["state"] != "succeeded":
                raise Broken(f"it ended as {job}")
            is_right = self.book.judge(ask, protocols.text_of(ask.api, job["result"]))
            self.book.count("job", "whole" if is_right else "wrong")

    async def through_redis(self, client: Client, method: str, path: str, *rest: protocols.Json) -> protocols.Json:
        """The queue may say 503 only while we have Redis down, and is then asked again."""
        while True:
            epoch = self.rig.redis_epoch
            body = await client.fetch(method, path, *rest)
            if client.status in (200, 202):
                return json.loads(body)
            if client.status != 503 or (epoch == self.rig.redis_epoch and epoch % 2 == 0):
                raise Broken(f"{method} {path} gave {client.status}: {body.decode()}")
            self.book.count("seen", "queue refusal without Redis")
            await asyncio.sleep(0.3)
