"""Builds the prompts, which are few so that each has a reference, and the mix of requests made
of them.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hybridkv.errors import UsageError
from hybridkv_checks.scenario.records import random_tokens

Kind = Literal[
    "fresh",
    "shared-prefix",
    "growing",
    "decode-only",
    "abort-stream",
    "abort-load",
    "abort-prefill",
    "abandoned",
    "prefill-only",
    "held",
    "repeated",
]

_MIX: dict[Kind, int] = {
    "fresh": 56,
    "shared-prefix": 22,
    "growing": 6,
    "decode-only": 4,
    "abort-stream": 6,
    "abort-load": 4,
    "abort-prefill": 1,
    "abandoned": 1,
}
# A stream that is left has this many still to come, so its abort finds it running.
STREAM_TOKENS = 64
_SHARED_SALT_REQUESTS = 100
_WATCH_EVERY = 16
_LONGEST_WAIT_SECONDS = 0.15


@dataclass(frozen=True, eq=False)
class SoakPrompt:
    tokens: list[int]
    new_tokens: int


@dataclass(frozen=True)
class SoakRequest:
    number: int
    kind: Kind
    case: SoakPrompt
    salt: str
    """Each request has a new salt, except those that are to hit each other's prefix."""
    watched: bool
    hang_up_after: float


class Mix:
    """Threads must not share one."""

    def __init__(self, block: int, max_model_len: int, vocab_size: int, seed: int) -> None:
        if max_model_len < (needed := 5 * block // 2 + STREAM_TOKENS):
            raise UsageError(
                f"With blocks of {block} tokens a soak needs a context of {needed}, "
                f"and the engines have {max_model_len}.",
                "Raise --pool-blocks, or --max-model-len if you gave it.",
            )
        self._rng = rng = random.Random(seed)
        self._vocab_size = vocab_size
        self._numbers = itertools.count(1)

        def case(length: int, new_tokens: int, stem: tuple[int, ...] = ()) -> SoakPrompt:
            return SoakPrompt([*stem, *random_tokens(rng, length, vocab_size)], new_tokens)

        lengths = [2, block - 1, block, block + 1, 2 * block + 1, 5 * block // 2]
        lengths += [rng.randint(3, block) for _ in range(18)]
        self._plain = [case(length, rng.randint(1, 4)) for length in lengths]
        stems = [tuple(random_tokens(rng, block * count, vocab_size)) for count in (1, 1, 2)]
        self._shared = [
            case(rng.randint(1, block // 2), rng.randint(1, 4), stem) for stem in stems * 4
        ]
        self._one_of_each_stem = self._shared[: len(stems)]
        # They need another block while they decode, which is what preempts in a full pool.
        self._growing = [
            case(block * rng.randint(1, 2) - rng.randint(1, 6), rng.randint(10, 14))
            for _ in range(8)
        ]
        self.cases = [*self._plain, *self._shared, *self._growing]

    def control(self, case: SoakPrompt) -> SoakPrompt:
        """Returns the prompt with its middle token changed: a small damage to the state."""
        tokens, middle = list(case.tokens), (len(case.tokens) - 1) // 2
        while tokens[middle] == case.tokens[middle]:
            tokens[middle] = random_tokens(self._rng, 1, self._vocab_size)[0]
        return SoakPrompt(tokens, 1)

    def mixed(self) -> Iterator[SoakRequest]:
        """Every hundred has each kind in its share."""
        deck = [kind for kind, share in _MIX.items() for _ in range(share)]
        while True:
            yield from map(self.one, self._rng.sample(deck, len(deck)))

    def repeated(self) -> list[SoakRequest]:
        """Each call gives the same few prompts and salt. No two of them share a block."""
        return [
            SoakRequest(next(self._numbers), "repeated", case, "repeated", False, 0)
            for case in self._one_of_each_stem
        ]

    def one(self, kind: Kind, *, watched: bool = False) -> SoakRequest:
        number, rng = next(self._numbers), self._rng
        cases = {"shared-prefix": self._shared, "growing": self._growing}.get(kind, self._plain)
        is_shared = kind == "shared-prefix"
        salt = f"shared-{number // _SHARED_SALT_REQUESTS}" if is_shared else f"own-{number}"
        watched |= kind in ("fresh", "shared-prefix", "growing") and number % _WATCH_EVERY == 0
        watched |= kind == "held"
        # Most are early: before the engine has the request, or as it begins to load.
        wait = 0.002 + _LONGEST_WAIT_SECONDS * rng.random() ** 2
        return SoakRequest(number, kind, rng.choice(cases), salt, watched, wait)
