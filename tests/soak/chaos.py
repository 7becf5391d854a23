"""What befalls whole providers, the settings and Redis. Each begins early, so that a short run has them all."""

import asyncio
import signal

from book import Ask, Deck, until
from callers import Callers
from loopback import ADMIN_KEY, Client
from providers import EPISODES, FLAKY, Provider
from rig import Rig

DEEDS = ["reload by SIGHUP", "reload by /admin", "drain", "pause", "Redis restart"]


class Chaos:
    def __init__(self, rig: Rig, callers: Callers) -> None:
        self.rig, self.callers, self.book, self.rng = rig, callers, rig.book, rig.book.rng
        self.episodes = Deck(self.rng, EPISODES)

    async def keep_breaking(self, provider: Provider) -> None:
        await self.book.rest(2, 4)
        while self.book.is_loading:
            await self.episode(provider, self.episodes.deal())
            # The haven would hide a provider that is never taken back.
            await self.recovery(provider)
            await self.book.rest(*((1, 2) if len(self.book.counts["episodes"]) < len(EPISODES) else (3, 20)))

    async def episode(self, provider: Provider, kind: str) -> None:
        struck, provider.episode = provider.struck, kind
        if kind == "crash":
            provider.crash()
        else:
            await until(lambda: provider.struck > struck or not self.book.is_loading, f"{provider.name} is called")
        await self.book.rest(*((4, 7) if kind == "hang" else (1, 3)))
        provider.episode = None
        if kind == "crash":
            await provider.listen()
        if kind == "crash" or provider.struck > struck:
            self.book.count("episodes", kind)

    async def recovery(self, provider: Provider) -> None:
        served = provider.served
        await until(lambda: provider.served > served + 5 or not self.book.is_loading, f"{provider.name} is used again")

    async def keep_reloading(self) -> None:
        while await self.book.rest(2, 5):
            await self.reload(by_signal=self.rig.edition % 2 == 1)

    async def reload(self, by_signal: bool) -> None:
        route = self.rig.write_settings()
        if by_signal:
            self.rig.processes["gateway"].send_signal(signal.SIGHUP)
        else:
            await self.rig.fetch("POST", "/admin/reload", ADMIN_KEY)
        await until(lambda: route in self.rig.status["routes"], f"the reload brings {route}")
        with Client(self.rig.port) as client:
            await self.callers.call(self.book.ask("chat", route=route), client)
        self.book.count("deeds", "reload by SIGHUP" if by_signal else "reload by /admin")

    async def keep_draining(self) -> None:
        await self.book.rest(3, 8)
        while self.book.is_loading:
            await self.drain(self.rng.choice(FLAKY))
            await self.book.rest(5, 20)

    async def drain(self, name: str) -> None:
        await self.rig.fetch("POST", f"/admin/providers/{name}/drain", ADMIN_KEY)
        await until(lambda: self.rig.status_of(name)["is_drained"], f"{name} is drained")
        await self.book.rest(0.5, 2)
        await self.rig.fetch("POST", f"/admin/providers/{name}/enable", ADMIN_KEY)
        await until(lambda: not self.rig.status_of(name)["is_drained"], f"{name} is enabled")
        self.book.count("deeds", "drain")

    async def keep_pausing(self) -> None:
        """The gateway is stopped for longer than its shortest timeouts, which must be nobody's fault."""
        await self.book.rest(6, 10)
        while self.book.is_loading:
            self.rig.processes["gateway"].send_signal(signal.SIGSTOP)
            await asyncio.sleep(self.rng.uniform(2, 4))
            self.rig.processes["gateway"].send_signal(signal.SIGCONT)
            self.book.count("deeds", "pause")
            await self.book.rest(20, 60)

    async def keep_killing_redis(self) -> None:
        await self.book.rest(4, 7)
        while self.book.is_loading:
            await self.restart_redis()
            await self.book.rest(15, 45)

    async def restart_redis(self) -> None:
        """Two jobs are held at their providers: one is answered while Redis is down, and one once it is back."""
        rig, asks = self.rig, [self.callers.draw(stream=False) for _ in range(2)]
        accepted: list[Ask] = []
        for ask in asks:
            ask.gate = asyncio.Event()
        jobs = asyncio.gather(*(self.callers.job(ask, accepted) for ask in asks))
        await until(lambda: len(accepted) == len(asks) and all(ask.calls for ask in asks), "the held jobs are running")
        rig.redis_epoch += 1
        rig.kill("redis")
        asks[0].gate.set()
        await until(lambda: not rig.status["redis"]["is_sharing"], "the gateway misses Redis")
        await self.book.rest(0.2, 3)
        rig.start_redis()
        await rig.listening("redis", rig.redis_port)
        asks[1].gate.set()
        await until(lambda: rig.status["redis"]["is_sharing"], "the gateway shares through Redis again")
        rig.redis_epoch += 1
        await jobs
        self.book.count("deeds", "Redis restart")
