"""Turns the scenarios of the other checks into scripts for a hunt to change."""

import random
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hybridkv_checks.compare.cache_settings import CacheSettings
from hybridkv_checks.hunt.script import MOST_TOKENS, Piece, Script, Turn, Wave
from hybridkv_checks.scenario.caches import SCENARIOS, CacheWriter
from hybridkv_checks.scenario.default import Writer
from hybridkv_checks.scenario.records import Edges, Request, Round, longest_of

_SEEDS = 1 << 20
# Others join at known steps, so an answer that leads need not be long.
LEADING_ANSWER = 24


class _PieceWriter(Writer):
    """In place of each token it writes its piece's seed and its place in that piece."""

    def _draw(self, length: int) -> list[int]:
        first = self._rng.randrange(_SEEDS) * MOST_TOKENS
        return list(range(first, first + length))


class _CachePieceWriter(_PieceWriter, CacheWriter):
    pass


def corpus(edges: Edges, rng: random.Random, caches: CacheSettings | None) -> dict[str, Script]:
    """Only an engine alone has `caches`, and gets the scenarios about them too."""
    rounds = _PieceWriter(edges, rng).rounds().items()
    scripts = {name: _script([round_]) for name, round_ in rounds if round_.conversations}
    return scripts | (_cache_scripts(edges, rng, caches) if caches else {})


def _cache_scripts(edges: Edges, rng: random.Random, caches: CacheSettings) -> dict[str, Script]:
    writer, scripts = _CachePieceWriter(edges, rng, caches), {}
    for name in SCENARIOS:
        if rounds := (scenario := writer.write(name)).rounds:
            longest = max(max(longest_of(one)) for r in rounds for one in r.conversations)
            pool = (scenario.pool_blocks or 0) / caches.most_blocks(longest)
            scripts[name] = _script(rounds, pool_requests=pool and max(pool, 1))
    return scripts


def _script(rounds: Sequence[Round], pool_requests: float = 0) -> Script:
    return Script(rounds=tuple(map(_wave, rounds)), pool_requests=pool_requests)


def _wave(round_: Round) -> Wave:
    """Conversations go one after another, unless the round is about their overlap."""
    talks = tuple(tuple(map(_turn, one)) for one in round_.conversations)
    if round_.leaders:
        turns = (turn for talk in talks for turn in talk)
        singles = tuple((replace(t, new_tokens=min(t.new_tokens, LEADING_ANSWER)),) for t in turns)
        joiners = range(2, 2 * (len(singles) - round_.leaders + 1), 2)
        return Wave(conversations=singles, arrivals=(*[0] * round_.leaders, *joiners))
    if round_.in_flight >= len(talks) > 1 and all(len(talk) == 1 for talk in talks):
        return Wave(conversations=talks, arrivals=(0,) * len(talks))
    return Wave(conversations=talks)


def _turn(request: Request) -> Turn:
    fields = {name: getattr(request, name) for name in Turn.__struct_fields__}
    fields["prompt"] = tuple(_pieces(fields["prompt"]))
    return Turn(**fields)


def _pieces(marks: Sequence[int]) -> Iterator[Piece]:
    """The writers cut a piece only at its end, so each begins at its first token."""
    starts = [at for at, mark in enumerate(marks) if mark % MOST_TOKENS == 0]
    for start, stop in zip(starts, [*starts[1:], len(marks)], strict=True):
        yield Piece(seed=marks[start] // MOST_TOKENS, length=stop - start)
