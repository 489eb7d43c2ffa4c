"""Draws scripts from an engine's own edges, and changes those that reached something new."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv_checks.compare.cache_settings import CacheSettings
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.hunt.corpus import LEADING_ANSWER, corpus
from hybridkv_checks.hunt.script import Piece, Script, Turn, Wave
from hybridkv_checks.scenario.default import LONG_ANSWER, SHORT_ANSWER, TAIL
from hybridkv_checks.scenario.records import Edges

_MOST_REQUESTS = 48
_MOST_DRAWS = 200
_EDGES, _EDGES_AT_ONCE = "edges", 16
_LATEST_ARRIVAL = 6


def combination(evidence: RequestEvidence, edges: Edges) -> str:
    """Names the paths that a request took, and where its prompt and its hit ended in a block."""
    block = max(edges.block_sizes)

    def place(tokens: int) -> str:
        return {0: "at", 1: "after", block - 1: "before"}.get(tokens % block, "inside")

    ends = [f"prompt {place(evidence.prompt_tokens)}", f"hit {place(evidence.local_hit)}"]
    return ", ".join([*sorted(set(evidence.paths)), *ends])


@dataclass
class Drawer:
    edges: Edges
    rng: random.Random
    caches: CacheSettings | None
    """Only an engine alone has these."""
    settings: Sequence[str] = ("",)
    """These name what the set-up has that bears on its state."""
    met: dict[str, float] = field(default_factory=dict)
    """This counts how often each scenario has met each of those, over all launches."""
    kept: list[Script] = field(default_factory=list)
    """Each of these reached a combination of paths that no earlier script had."""
    _lengths: list[int] = field(default_factory=list)
    _drawn: int = 0

    def next(self) -> Script:
        for _ in range(_MOST_DRAWS):
            script = self._draw()
            is_small = len(script.turns) <= _MOST_REQUESTS
            if is_small and not any(script.flaws()) and script.longest() < self.edges.max_model_len:
                return script
        raise UsageError(f"No scenario fits a context of {self.edges.max_model_len} tokens.")

    def _draw(self) -> Script:
        rng = self.rng
        self._drawn += 1
        if self._drawn == 1:
            # A fault that strikes every request then costs little to find, and to shrink.
            return self._singles([max(self.edges.block_sizes) + TAIL])
        scripts = corpus(self.edges, rng, self.caches)
        names = rng.sample([*scripts, _EDGES], len(scripts) + 1)
        # The edges come first among equals, since most requests there take only a step or two.
        name = max(names, key=lambda name: (self._novelty(name), name == _EDGES))
        is_stale = self._novelty(name) < 1
        if is_stale and self.kept and rng.random() < 0.6:
            return self._changed(rng.choice(self.kept))
        for setting in self.settings:
            self.met[f"{setting} & {name}"] = self.met.get(f"{setting} & {name}", 0) + 1
        script = scripts.get(name) or self._singles([self._length() for _ in range(_EDGES_AT_ONCE)])
        return self._changed(script) if is_stale else script

    def _novelty(self, name: str) -> float:
        """It is 1 or more while the scenario has yet to meet one of the settings."""
        counts = [self.met.get(f"{setting} & {name}", 0) for setting in self.settings]
        return counts.count(0) or 1 / (2 + sum(counts))

    def _singles(self, lengths: list[int]) -> Script:
        turns = (Turn(prompt=(self._new(length),)) for length in dict.fromkeys(lengths))
        return Script(rounds=(Wave(conversations=tuple((turn,) for turn in turns)),))

    def _length(self) -> int:
        """Lengths are dealt like cards, so that each edge comes before any comes again."""
        if not self._lengths:
            edges = self.edges
            ends = {n * size for size in edges.block_sizes for n in (1, 2, 3)} | {edges.chunk}
            ends |= {w + size for w in edges.windows for size in (0, *edges.block_sizes)}
            lengths = {1, 2, *(end + shift for end in ends for shift in (-1, 0, 1))}
            lengths |= {end + 1 + drafts for end in (0, *ends) for drafts in edges.draft_counts}
            lengths |= {7 * max(edges.block_sizes) + self.rng.randrange(TAIL)}
            fitting = sorted(n for n in lengths if 0 < n < edges.max_model_len - LONG_ANSWER) or [1]
            self._lengths = self.rng.sample(fitting, len(fitting))
        return self._lengths.pop()

    def _new(self, length: int) -> Piece:
        return Piece(seed=self.rng.randrange(1 << 20), length=length)

    def _changed(self, script: Script) -> Script:
        rng, waves = self.rng, list(script.rounds)
        at, way = rng.randrange(len(waves)), rng.random()
        if way < 0.15:
            other = rng.choice([script, *self.kept])
            waves.insert(rng.randint(0, len(waves)), rng.choice(other.rounds))
        elif way < 0.4:
            waves[at] = self._overlapped(waves[at])
        elif way < 0.65:
            # Prompts that share a piece go on sharing it.
            piece = rng.choice(rng.choice(script.turns).prompt)
            return script.with_piece(piece, self._nudged(piece))
        else:
            talks = tuple(
                tuple(self._varied(turn, script) if rng.random() < 0.4 else turn for turn in talk)
                for talk in waves[at].conversations
            )
            waves[at] = replace(waves[at], conversations=talks)
        pool = script.pool_requests
        if self.caches and rng.random() < 0.15:
            pool = rng.choice([0, 1.5, 2, 3])
        return Script(rounds=tuple(waves), pool_requests=pool)

    def _overlapped(self, wave: Wave) -> Wave:
        """Its requests arrive within a few steps of each other, mostly while another decodes."""
        rng = self.rng
        turns = [turn for talk in wave.conversations for turn in talk if not turn.follows]
        arrivals = sorted(rng.randint(0, _LATEST_ARRIVAL) for _ in turns)
        if rng.random() < 0.7:
            turns.insert(0, Turn(prompt=(self._new(self._length()),), new_tokens=LEADING_ANSWER))
            arrivals.insert(0, 0)
        return Wave(conversations=tuple((turn,) for turn in turns), arrivals=tuple(arrivals))

    def _nudged(self, piece: Piece) -> Piece:
        block = self.rng.choice(sorted(self.edges.block_sizes))
        lengths = [piece.length + shift for shift in (-1, 1, -block, block)]
        return replace(piece, length=max(self.rng.choice([*lengths, self._length()]), 1))

    def _varied(self, turn: Turn, script: Script) -> Turn:
        rng, (first, *rest) = self.rng, turn.prompt
        block = max(self.edges.block_sizes)
        to_the_edge = min(-turn.length % block + rng.choice([1, 2, 3]), LONG_ANSWER)
        stem = rng.choice(script.turns).prompt[0]
        choices = [
            replace(turn, prompt=(self._nudged(first), *rest)),
            replace(turn, prompt=(replace(first, seed=stem.seed), *rest)),
            replace(turn, prompt=(*turn.prompt, self._new(rng.choice([1, 2, TAIL, block])))),
            replace(turn, new_tokens=max(to_the_edge, turn.preempt_at + 1)),
            replace(turn, new_tokens=SHORT_ANSWER, preempt_at=rng.randint(1, 8)),
        ]
        if self.caches:
            choices += [replace(turn, keep_cached=rng.choice([0, block])), replace(turn, salt="b")]
            if self.caches.offloader:
                choices.append(replace(turn, new_tokens=LONG_ANSWER, aborted_in_store=True))
        return rng.choice(choices)
