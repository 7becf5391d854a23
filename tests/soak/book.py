"""What was asked, what each answer must say, and what happened: the one record that callers and providers share."""

import asyncio
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

MARK = re.compile(r"mark-\d{8}")
# Far beyond any timeout in the settings, so it tells "never" from "slowly" and asserts no speed.
PATIENCE = 120


class Broken(Exception):
    """A promise was not kept."""


@dataclass
class Ask:
    """A request. Its repeats have the same mark and body, and are told apart by their `x-request-id`."""

    mark: str
    api: str
    stream: bool
    route: str
    words: int
    width: int = 0
    padding: int = 0
    think: float = 0
    headers: dict[str, str] = field(default_factory=dict)
    # Providers hold their answer until this is set.
    gate: asyncio.Event | None = None
    # How many of the next calls get a 500.
    failures: int = 0
    calls: int = 0

    def pieces(self) -> list[str]:
        """Each piece has the mark and its place, so that a foreign, missing or repeated one shows."""
        return [f"{place} {self.mark} é🎭{'x' * self.width};" for place in range(self.words)]

    def text(self) -> str:
        return "".join(self.pieces())


class Book:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.began = time.monotonic()
        self.is_loading = True
        self.asks: dict[str, Ask] = {}
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.problems: list[str] = []

    def ask(self, api: str, stream: bool = False, route: str = "chat") -> Ask:
        route = "embed" if api == "embeddings" else route
        ask = Ask(f"mark-{len(self.asks):08}", api, stream, route, self.rng.randint(3, 10))
        self.asks[ask.mark] = ask
        return ask

    def count(self, group: str, name: str) -> None:
        self.counts[group][name] += 1

    def now(self) -> float:
        return time.monotonic() - self.began

    def fail(self, kind: str, detail: str) -> None:
        self.count("problems", kind)
        self.problems.append(f"{self.now():.1f} s, {kind}: {detail[:700]}")

    def judge(self, ask: Ask, text: str, is_whole: bool = True) -> bool:
        """Whether `text` is this request's answer, or else the beginning of it where that is all that is due."""
        expected = ask.text()
        if foreign := set(MARK.findall(text)) - {ask.mark}:
            self.fail("foreign", f"{ask.mark} ({ask.api}) got the answer to {sorted(foreign)}")
        elif text != expected if is_whole else not expected.startswith(text):
            self.fail("damaged", f"{ask.mark} ({ask.api}) got {len(text)} of {len(expected)} characters: {text!r}")
        else:
            return True
        return False

    async def rest(self, least: float, most: float) -> bool:
        """Pauses, and says whether the load is still on."""
        end = self.now() + self.rng.uniform(least, most)
        while self.is_loading and (left := end - self.now()) > 0:
            await asyncio.sleep(min(left, 0.5))
        return self.is_loading


class Deck:
    """Deals every card once before any comes again: the order is random, but no kind is left to luck."""

    def __init__(self, rng: random.Random, cards: list[str]) -> None:
        self.rng, self.cards = rng, cards
        self.left: list[str] = []

    def deal(self, fits: Callable[[str], bool] = lambda _: True) -> str | None:
        self.left = self.left or self.rng.sample(self.cards, len(self.cards))
        card = next(filter(fits, self.left), None)
        if card:
            self.left.remove(card)
        return card


async def until(holds: Callable[[], object], what: str) -> None:
    end = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > end:
            raise Broken(f"waited {PATIENCE} s in vain until {what}")
        await asyncio.sleep(0.05)
