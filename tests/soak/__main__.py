"""The soak: the gateway with every feature on, under random faults, with an exact check of every answer.

    python3 -B tests/soak [--seconds 1800] [--seed N] [--binary target/release/understudy]

It needs Linux and redis-server, and exits 0 only if every check holds. A seed fixes the dice but not the timing.
"""

import argparse
import asyncio
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from book import PATIENCE, Book, Broken, until
from callers import CALLERS, HABITS, SHAPES, Callers
from chaos import DEEDS, Chaos
from gauges import Gauges
from providers import EPISODES, FAULTS, FLAKY, QUIRKS
from rig import Rig

# A run that lacks any of these has not tested what it claims to.
REQUIRED = {
    **{kind: ["whole"] for kind in [*SHAPES, "job"]},
    "habits": HABITS,
    "faults": FAULTS,
    "quirks": QUIRKS,
    "episodes": EPISODES,
    "deeds": DEEDS,
    "seen": ["failover", "race", "retry", "continued stream", "fresh copy", "stale copy", "probe"],
}
ENOUGH_PROBLEMS = 20


def missing(book: Book) -> list[str]:
    return [f"{group}: {name}" for group, names in REQUIRED.items() for name in names if name not in book.counts[group]]


async def load(rig: Rig, seconds: float) -> float:
    """Runs callers and chaos, and returns for how long."""
    book, callers = rig.book, Callers(rig)
    chaos = Chaos(rig, callers)
    async with asyncio.TaskGroup() as group:
        for work in [
            *(callers.keep_calling() for _ in range(CALLERS)),
            callers.keep_leaning_on_one(),
            *(chaos.keep_breaking(rig.providers[name]) for name in FLAKY),
            chaos.keep_reloading(),
            chaos.keep_draining(),
            chaos.keep_pausing(),
            chaos.keep_killing_redis(),
        ]:
            group.create_task(work)
        # A slow machine gets longer to go through the schedule.
        while book.now() < seconds + (PATIENCE if missing(book) else 0):
            if len(book.problems) >= ENOUGH_PROBLEMS:
                raise Broken("stopped early")
            await asyncio.sleep(0.2)
        book.is_loading, loaded_for = False, book.now()
    return loaded_for


async def soak(rig: Rig, gauges: Gauges, seconds: float) -> None:
    book = rig.book
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    await rig.start()
    await gauges.look()
    async with asyncio.TaskGroup() as group:
        looking = group.create_task(gauges.keep_looking())
        await until(lambda: rig.status["redis"]["is_sharing"], "the gateway shares through Redis")
        gauges.columns["start"] = gauges.samples[-1][1]
        book.began += book.now()
        gauges.samples.clear()
        gauges.check_flat(await load(rig, seconds))
        await gauges.check_rest(seconds)
        looking.cancel()
    if lacking := missing(book):
        book.fail("untested", ", ".join(lacking))
    # The gateway's own count also covers the callers who left.
    if lost := rig.status["requests"]["lost"]:
        book.fail("lost", f"the gateway counts {lost} lost")
    await rig.stop_gateway()


def note(book: Book, error: BaseException) -> None:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            note(book, inner)
    else:
        book.fail("broken", str(error) if isinstance(error, Broken) else repr(error))


def report(rig: Rig, gauges: Gauges, seconds: float) -> None:
    book = rig.book

    def row(name: str, figures: dict[str, int]) -> None:
        print(f"{name:17}", ", ".join(f"{count} {what}" for what, count in sorted(figures.items())))

    total = sum(book.counts[kind].total() for kind in [*SHAPES, "job"])
    print(f"{total} requests in {book.now():.0f} s")
    for group in REQUIRED:
        row(group, book.counts[group])
    row("gateway's count", rig.status.get("requests", {}) | {"stalls": gauges.metric("stalls_total")})
    print("", *gauges.table(seconds), "", sep="\n")
    row("problems", {kind: 0 for kind in ("lost", "foreign", "damaged", "leak")} | book.counts["problems"])
    for problem in book.problems[: ENOUGH_PROBLEMS * 2]:
        print(" ", problem)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--binary", type=Path, default=os.environ.get("UNDERSTUDY", "target/release/understudy"))
    options = parser.parse_args()
    if not options.binary.is_file() or not shutil.which("redis-server"):
        parser.error(f"it needs {options.binary} and redis-server")
    print(f"Soaking {options.binary} for {options.seconds:g} s with seed {options.seed}", flush=True)

    book, folder = Book(options.seed), Path(tempfile.mkdtemp(prefix="understudy-soak-"))
    rig = Rig(book, options.binary.resolve(), folder)
    gauges = Gauges(rig)
    try:
        asyncio.run(soak(rig, gauges, options.seconds))
    except (Broken, OSError, ExceptionGroup, asyncio.CancelledError, KeyboardInterrupt) as error:
        note(book, error)
    finally:
        rig.close()
    # A panic in one task need not stop the process.
    for log in folder.glob("gateway.log"):
        if panics := [line for line in log.read_text().splitlines() if "panicked" in line]:
            book.fail("broken", panics[0])
    report(rig, gauges, options.seconds)
    if book.problems:
        print(f"FAILED. The logs and settings are in {folder}")
        return 1
    shutil.rmtree(folder)
    print("Passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
