"""The processes under test, Redis and the gateway, and the gateway's settings."""

import asyncio
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from book import PATIENCE, Book, Broken, Deck, until
from loopback import ADMIN_KEY, HOST, KEY, Client, reserve_port
from providers import FAULTS, FLAKY, HAVEN, LONE, SPEAKS_MESSAGES, Provider, key_of

SETTINGS = """
[server]
listen = "{host}:{port}"
workers = 2
api_key_env = "CALLER_KEY"
admin_key_env = "ADMIN_KEY"
[retry]
max_attempts = 12
base_delay = "100ms"
[breaker]
max_open_for = "4s"
[health]
interval = "2s"
[stream]
on_cut = "continue"
[routing]
balance = "{balance}"
[hedge]
after = "{hedge}"
budget = 0.1
[cache]
fresh_for = "1s"
stale_for = "1h"
max_size = "2MiB"
[conversations]
max_size = "2MiB"
[budget]
daily_usd = 100000
per_request_usd = 100
ledger = "soak.ledger"
[redis]
url = "redis://{host}:{redis_port}"
keep_results_for = "5m"
[prices.talker]
input = {price}
output = 2.0
[prices.embedder]
input = 0.1
output = 0.0
"""

PROVIDER = """
[[provider]]
name = "{name}"
base_url = "http://{host}:{port}/v1"
protocol = "{protocol}"
api_key_env = "KEY_{name}"
proxy = false
models = {{ {models} }}
priority = {priority}
weight = {weight}
tries = {tries}
rpm = {rpm}
tpm = 1000000000
max_concurrent = 8
daily_budget_usd = 50000
timeouts = {{ {timeouts} }}
"""


class Rig:
    def __init__(self, book: Book, binary: Path, folder: Path) -> None:
        self.book, self.binary, self.folder = book, binary, folder
        faults = Deck(book.rng, FAULTS)
        self.providers = {name: Provider(name, book, faults) for name in [*FLAKY, HAVEN, LONE]}
        self.holders = reserve_port(), reserve_port()
        self.port, self.redis_port = (holder.getsockname()[1] for holder in self.holders)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.edition = 0
        # The latest `/status`.
        self.status: dict[str, Any] = {}
        # Odd from a kill of Redis until the gateway shares through it again.
        self.redis_epoch = 0

    def write_settings(self) -> str:
        """Writes a new edition, and returns the route that only this edition has."""
        rng = self.book.rng
        self.edition += 1
        own_route = f"edition-{self.edition}"
        text = SETTINGS.format(
            host=HOST,
            port=self.port,
            redis_port=self.redis_port,
            balance=rng.choice(["weight", "latency", "in_flight"]),
            # The longest leaves hangs to the stall detector, and to the timeouts.
            hedge=["5s", "auto", "400ms"][self.edition % 3],
            price=rng.choice([0.5, 1.0, 1.5]),
        )
        for name, provider in self.providers.items():
            routes = {HAVEN: ["chat", own_route], LONE: [LONE]}.get(name, ["chat"])
            models = [f'{route} = "talker"' for route in routes]
            models += ['embed = "embedder"'] * (name not in (SPEAKS_MESSAGES, LONE))
            text += PROVIDER.format(
                name=name,
                host=HOST,
                port=provider.port,
                protocol="anthropic" if name == SPEAKS_MESSAGES else "openai",
                models=", ".join(models),
                priority=rng.choice([1, 1, 2]) if name in FLAKY else 3,
                weight=rng.randint(1, 3),
                tries=rng.choice([1, 1, 2]),
                # One limit is low enough to bind.
                rpm=900 if name == FLAKY[-1] else 60000,
                # The haven keeps the long defaults, so that a slow machine cannot make it fail.
                timeouts='request = "6s", first_token = "6s", idle = "8s"' if name in FLAKY else "",
            )
        (self.folder / "next.toml").write_text(text)
        (self.folder / "next.toml").replace(self.folder / "understudy.toml")
        return own_route

    def spawn(self, name: str, command: list[str], variables: dict[str, str]) -> None:
        # A bare environment keeps real keys, proxies and trace collectors out of it.
        env = {"PATH": os.environ["PATH"]} | variables
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)

    def start_redis(self) -> None:
        options = f"--bind {HOST} --port {self.redis_port} --appendonly yes --appendfsync always"
        options += " --maxmemory-policy noeviction --auto-aof-rewrite-percentage 0"
        self.spawn("redis", ["redis-server", *options.split(), "--save", ""], {})

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes[name].wait()

    async def listening(self, name: str, port: int) -> None:
        async with asyncio.timeout(PATIENCE):
            while self.processes[name].poll() is None:
                try:
                    with Client(port) as client:
                        return await client.connect()
                except ConnectionRefusedError:
                    await asyncio.sleep(0.05)
        raise Broken(f"{name} did not start: {(self.folder / f'{name}.log').read_text()}")

    async def start(self) -> None:
        for provider in self.providers.values():
            await provider.listen()
        self.start_redis()
        await self.listening("redis", self.redis_port)
        self.write_settings()
        keys = {f"KEY_{name}": key_of(name) for name in self.providers}
        self.spawn("gateway", [str(self.binary), "serve"], keys | {"CALLER_KEY": KEY, "ADMIN_KEY": ADMIN_KEY})
        await self.listening("gateway", self.port)

    async def fetch(self, method: str, path: str, key: str = KEY) -> bytes:
        with Client(self.port) as client:
            async with asyncio.timeout(PATIENCE):
                body = await client.fetch(method, path, headers={"authorization": f"Bearer {key}"})
        if client.status not in (200, 204):
            raise Broken(f"{method} {path} gave {client.status}: {body!r}")
        return body

    async def read_status(self) -> None:
        self.status = json.loads(await self.fetch("GET", "/status"))

    def status_of(self, name: str) -> dict[str, Any]:
        return next(provider for provider in self.status["providers"] if provider["name"] == name)

    async def stop_gateway(self) -> None:
        gateway = self.processes["gateway"]
        gateway.terminate()
        await until(lambda: gateway.poll() is not None, "the gateway stops")
        if gateway.returncode:
            raise Broken(f"the gateway exited with {gateway.returncode}")

    def close(self) -> None:
        for name in self.processes:
            self.kill(name)
