"""Watches the gateway's memory, descriptors, threads and tasks, and checks that they end flat."""

import asyncio
import json
import re
from pathlib import Path
from statistics import median

from book import Broken, until
from loopback import ADMIN_KEY
from rig import Rig

# Parts of the time under load. The first quarter is warm-up, in which the cache, the pools and the allocator fill.
PERIODS = {"warm": (0.25, 0.4), "1/2": (0.45, 0.55), "3/4": (0.7, 0.8), "end": (0.85, 1)}
# How far the median of "end" may exceed that of "warm": a factor, and then an amount. Descriptors and tasks swing with
# the hangs of the moment, so their sharp check is the one at rest.
TOLERANCES = {"RSS MiB": (1.1, 2), "descriptors": (1, 64), "threads": (1, 2), "running": (1, 32)}
# Seconds. A shorter run is not warm when its first quarter ends, so its memory is not judged.
LONG_RUN = 150
# At rest nothing is noise, but for connections to Redis and threads that are made on first use.
SPARE_AT_REST = {"descriptors": 6, "threads": 2}
Sample = dict[str, float]


class Gauges:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.book = rig, rig.book
        self.samples: list[tuple[float, Sample]] = []
        self.columns: dict[str, Sample] = {}
        self.metrics = ""

    def sample(self) -> Sample:
        process = Path(f"/proc/{self.rig.processes['gateway'].pid}")
        figures = dict(re.findall(r"(\w+):\s+(\d+)", (process / "status").read_text()))
        return {
            "RSS MiB": int(figures["VmRSS"]) / 1024,
            "descriptors": len(list((process / "fd").iterdir())),
            "threads": int(figures["Threads"]),
            "running": self.rig.status["running"],
        }

    async def look(self) -> None:
        await self.rig.read_status()
        if "running" not in self.rig.status:
            raise Broken("/status has no `running`")
        if error := self.rig.status["ledger_error"]:
            raise Broken(f"the ledger failed: {error}")
        self.samples.append((self.book.now(), self.sample()))

    async def keep_looking(self) -> None:
        while True:
            self.metrics = (await self.rig.fetch("GET", "/metrics")).decode()
            if races := self.metric("failovers_total", '"race"'):
                self.book.counts["seen"]["race"] = races
            json.loads(await self.rig.fetch("GET", "/report"))
            for _ in range(4):
                await asyncio.sleep(0.25)
                await self.look()

    def metric(self, name: str, label: str = "") -> int:
        lines = (line for line in self.metrics.splitlines() if line.startswith(f"understudy_{name}") and label in line)
        return round(sum(float(line.split()[-1]) for line in lines))

    def busy(self) -> dict[str, int]:
        figures = {"running": self.rig.status["running"]}
        for name, provider in self.rig.providers.items():
            figures |= {f"{name} {field}": self.rig.status_of(name)[field] for field in ("in_flight", "queued")}
            figures[f"{name} open calls"] = sum(line.is_busy for line in provider.lines)
        return {name: figure for name, figure in figures.items() if figure}

    def excess(self) -> dict[str, float]:
        now = self.columns["at rest"] = self.samples[-1][1]
        start = self.columns["start"]
        return {
            name: now[name] - start[name] for name, spare in SPARE_AT_REST.items() if now[name] > start[name] + spare
        }

    async def check_rest(self, seconds: float) -> None:
        try:
            await until(lambda: not self.busy(), "nothing runs")
            if seconds < LONG_RUN:
                # Idle connections are closed within a minute. A reload does it now, and saves a short run the wait.
                await self.rig.fetch("POST", "/admin/reload", ADMIN_KEY)
            await until(lambda: not (self.excess() | self.busy()), "all is as at the start")
        except Broken as error:
            self.book.fail("leak", f"{error}: {self.busy() | self.excess()}")

    def check_flat(self, seconds: float) -> None:
        for period, (begin, end) in PERIODS.items():
            samples = [sample for at, sample in self.samples if begin <= at / seconds <= end]
            if samples:
                self.columns[period] = {name: median(sample[name] for sample in samples) for name in TOLERANCES}
            # In a short run, a pause of the gateway can cover a whole period. Only these two are judged.
            elif period in ("warm", "end"):
                raise Broken(f"nothing was measured in the period {period!r}")
        for name, (factor, amount) in TOLERANCES.items():
            early, late = self.columns["warm"][name], self.columns["end"][name]
            if late > early * factor + amount and (name != "RSS MiB" or seconds >= LONG_RUN):
                self.book.fail("leak", f"{name} grew from {early:.1f} to {late:.1f}")

    def table(self, seconds: float) -> list[str]:
        columns = [column for column in ["start", *PERIODS, "at rest"] if column in self.columns]
        rows = [f"{'':12}" + "".join(f"{column:>9}" for column in columns) + "   end may be"]
        for name, (factor, amount) in TOLERANCES.items():
            is_skipped = name == "RSS MiB" and seconds < LONG_RUN
            rule = "anything: too short to warm up" if is_skipped else f"warm x {factor} + {amount}"
            figures = "".join(f"{round(self.columns[column][name], 1):9g}" for column in columns)
            rows.append(f"{name:12}{figures}   {rule}")
        return rows
