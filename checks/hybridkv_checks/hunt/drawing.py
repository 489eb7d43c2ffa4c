"""Draws scripts from an engine's own edges, and changes those that reached something new."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.hunt.script import Piece, Script, Talk, Turn, Wave
from hybridkv_checks.scenario.default import LONG_ANSWER, SHORT_ANSWER, TAIL
from hybridkv_checks.scenario.records import Edges

_MOST_REQUESTS = 20
_MOST_DRAWS = 200
_STEMS = (0, 1)
_LEADING_ANSWER = 32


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
    one_engine: bool
    has_offloader: bool
    kept: list[Script] = field(default_factory=list)
    """Each of these reached a combination of paths that no earlier script had."""
    _deck: list[int] = field(default_factory=list)
    _motifs: list[Callable[[], list[Wave]]] = field(default_factory=list)

    def next(self) -> Script:
        """Each kind of traffic is drawn once before any script is changed."""
        for _ in range(_MOST_DRAWS):
            if self.kept and not self._motifs and self.rng.random() < 0.7:
                script = self._changed(self.rng.choice(self.kept))
            else:
                script = self._fresh()
            is_small = len(script.turns) <= _MOST_REQUESTS
            if is_small and not any(script.flaws()) and script.longest() < self.edges.max_model_len:
                return script
        raise UsageError(f"No scenario fits a context of {self.edges.max_model_len} tokens.")

    def _fresh(self) -> Script:
        if not self._motifs:
            self._motifs = [self._joiners, self._turns, self._branches, self._preemptions]
            self._motifs += [self._evictions] * 2 if self.one_engine else [self._singles]
            self.rng.shuffle(self._motifs)
        motif = self._motifs.pop()
        is_tight = motif == self._evictions and self.rng.random() < 0.4
        return Script(rounds=tuple(motif()), has_small_pool=is_tight)

    def _shuffled_lengths(self) -> list[int]:
        edges = self.edges
        ends = {n * size for size in edges.block_sizes for n in (1, 2, 3)} | {edges.chunk}
        ends |= {w + size for w in edges.windows for size in (0, *edges.block_sizes)}
        lengths = {end + shift for end in ends for shift in (-1, 0, 1)}
        lengths |= {end + 1 + drafts for end in ends for drafts in edges.draft_counts}
        lengths |= {7 * max(edges.block_sizes) + self.rng.randrange(TAIL)}
        fitting = sorted(n for n in lengths if 0 < n < edges.max_model_len - LONG_ANSWER) or [1]
        return self.rng.sample(fitting, len(fitting))

    def _length(self) -> int:
        """Lengths are dealt like cards, so that each edge comes before any comes again."""
        self._deck = self._deck or self._shuffled_lengths()
        return self._deck.pop()

    def _short_length(self) -> int:
        return self.rng.choice([1, 1, 2, 3, *(drafts + 1 for drafts in self.edges.draft_counts)])

    def _new(self, length: int) -> Piece:
        return Piece(seed=self.rng.randrange(len(_STEMS), 1 << 20), length=length)

    def _on_a_stem(self, shared: int | None = None) -> Turn:
        stem = Piece(seed=_STEMS[self.rng.random() < 0.15], length=shared or self._length())
        tail = self.rng.choice([0, 0, 1, 2, TAIL, max(self.edges.block_sizes)])
        return Turn(prompt=(stem, self._new(tail)) if tail else (stem,))

    def _singles(self) -> list[Wave]:
        lengths = self._shuffled_lengths()[:_MOST_REQUESTS]
        return [Wave(conversations=tuple((Turn(prompt=(self._new(n),)),) for n in lengths))]

    def _branches(self) -> list[Wave]:
        first, edge = self._on_a_stem(), self._length()
        talk = (first, self._on_a_stem(edge), self._on_a_stem(edge), self._on_a_stem(), first)
        together = tuple((self._on_a_stem(),) for _ in range(3))
        waves = [Wave(conversations=(talk,)), Wave(conversations=together, in_flight=3)]
        return self.rng.sample(waves, 2)

    def _joiners(self) -> list[Wave]:
        leader = replace(self._on_a_stem(), new_tokens=_LEADING_ANSWER)
        short = tuple(Turn(prompt=(self._new(self._short_length()),)) for _ in range(3))
        talks = ((leader,), short, (self._on_a_stem(), self._on_a_stem()))
        return [Wave(conversations=talks, in_flight=3, leaders=1)]

    def _turns(self) -> list[Wave]:
        def talk(dropped: int) -> Talk:
            first = Turn(prompt=(self._new(self._length()),), new_tokens=LONG_ANSWER)
            return first, Turn(prompt=(self._new(dropped + TAIL),), follows=True, dropped=dropped)

        return [Wave(conversations=(talk(0), talk(self.rng.choice([1, 20]))), in_flight=2)]

    def _preemptions(self) -> list[Wave]:
        turn = self._on_a_stem(max(self._length() - self.rng.choice([0, 3]), 1))
        at = self.rng.choice([1, 2, 3, 4, 8])
        preempted = replace(turn, new_tokens=SHORT_ANSWER, preempt_at=at)
        if self.has_offloader and self.rng.random() < 0.6:
            preempted = replace(preempted, keep_cached=0)
        left = self._on_a_stem()
        aborted = replace(left, new_tokens=LONG_ANSWER, hangs_up=True)
        return [Wave(conversations=((preempted, turn, aborted, left),))]

    def _evictions(self) -> list[Wave]:
        stored = [Turn(prompt=(self._new(self._length()),)) for _ in range(4)]
        pause = Turn(prompt=(self._new(TAIL),), new_tokens=SHORT_ANSWER)
        kept = [0, 0, 0, max(self.edges.block_sizes)]
        back = [replace(turn, keep_cached=self.rng.choice(kept)) for turn in stored]
        if self.has_offloader and self.rng.random() < 0.3:
            back.insert(0, replace(back[0], keep_cached=0, aborted_in_load=True))
        return [
            Wave(conversations=((*stored, pause),)),
            Wave(conversations=tuple((t,) for t in back), in_flight=self.rng.choice([1, 3])),
        ]

    def _changed(self, script: Script) -> Script:
        rng, waves = self.rng, list(script.rounds)
        at = rng.randrange(len(waves))
        wave, way = waves[at], rng.random()
        if way < 0.2:
            waves.insert(rng.randint(0, len(waves)), rng.choice(rng.choice(self.kept).rounds))
        elif way < 0.35:
            talks: tuple[Talk, ...] = tuple(
                (t,) for talk in wave.conversations for t in talk if not t.follows
            )
            leader = replace(self._on_a_stem(), new_tokens=_LEADING_ANSWER)
            waves[at] = Wave(conversations=((leader,), *talks), in_flight=4, leaders=1)
        else:
            talks = tuple(
                tuple(self._varied(turn) if rng.random() < 0.5 else turn for turn in talk)
                for talk in wave.conversations
            )
            waves[at] = replace(wave, conversations=talks)
        is_tight = self.one_engine and script.has_small_pool != (rng.random() < 0.15)
        return Script(rounds=tuple(waves), has_small_pool=is_tight)

    def _varied(self, turn: Turn) -> Turn:
        rng, (first, *rest) = self.rng, turn.prompt
        block = max(self.edges.block_sizes)
        nudged = max(first.length + rng.choice([-1, 1, -block, block]), 1)
        to_the_edge = min(-turn.length % block + rng.choice([1, 2, 3]), LONG_ANSWER)
        choices = [
            replace(turn, prompt=(replace(first, length=self._length()), *rest)),
            replace(turn, prompt=(replace(first, length=nudged), *rest)),
            replace(turn, prompt=(replace(first, seed=_STEMS[0]), *rest)),
            replace(turn, new_tokens=max(to_the_edge, turn.preempt_at + 1)),
            replace(turn, new_tokens=SHORT_ANSWER, preempt_at=rng.randint(1, 8)),
        ]
        if self.one_engine:
            choices += [replace(turn, keep_cached=rng.choice([0, block])), replace(turn, salt="b")]
        if self.has_offloader:
            choices.append(replace(turn, new_tokens=LONG_ANSWER, aborted_in_store=True))
        return rng.choice(choices)
