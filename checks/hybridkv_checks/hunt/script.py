"""A script is a scenario that can be stored: its prompts are seeds and lengths, and no tokens."""

import dataclasses
import random
import secrets
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec.structs import replace

from hybridkv.probe.capture.watch import Arrival
from hybridkv_checks.scenario.records import Request, Round, longest_of, random_tokens

MOST_TOKENS = 1 << 20
Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_TOKENS)]
Length = Annotated[int, msgspec.Meta(ge=1, le=MOST_TOKENS)]
_FEW = msgspec.Meta(min_length=1, max_length=64)


class Record(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """A field that this release does not know could change what a case means."""


class Piece(Record, frozen=True, kw_only=True):
    """Pieces with one seed begin with the same tokens."""

    seed: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
    length: Length


class Turn(Record, frozen=True, kw_only=True):
    """One request. All fields but `prompt` mean what they do in `Request`."""

    prompt: Annotated[tuple[Piece, ...], _FEW]
    new_tokens: Length = 2
    follows: bool = False
    dropped: Count = 0
    hangs_up: bool = False
    preempt_at: Count = 0
    aborted_in_load: bool = False
    aborted_in_store: bool = False
    keep_cached: Count | None = None
    salt: Annotated[str, msgspec.Meta(pattern=r"^[a-z]{0,8}\Z")] = ""

    @property
    def length(self) -> int:
        return sum(piece.length for piece in self.prompt)

    @property
    def needs_one_engine(self) -> bool:
        return self.aborted_in_load or self.aborted_in_store or self.keep_cached is not None

    def request(self, label: str, vocab_size: int) -> Request:
        fields = msgspec.structs.asdict(self)
        fields["prompt"] = [
            token
            for piece in self.prompt
            for token in random_tokens(random.Random(piece.seed), piece.length, vocab_size)
        ]
        return Request(label, **fields)


Talk = Annotated[tuple[Turn, ...], _FEW]


class Wave(Record, frozen=True, kw_only=True):
    """With no `arrivals`, its conversations go one after another."""

    conversations: Annotated[tuple[Talk, ...], _FEW]
    arrivals: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)] = ()
    """Each conversation is one request, and reaches an engine's scheduler at this step."""

    def to_round(self, label: str, vocab_size: int) -> Round:
        talks = [
            [
                turn.request(f"{label}, conversation {c}, turn {t}", vocab_size)
                for t, turn in enumerate(talk, 1)
            ]
            for c, talk in enumerate(self.conversations, 1)
        ]
        group = secrets.token_hex(8)
        for place, step in enumerate(self.arrivals):
            arrival = Arrival(group=group, size=len(talks), place=place, step=step)
            talks[place] = [dataclasses.replace(talks[place][0], arrival=arrival)]
        return Round(talks, in_flight=len(self.arrivals) or 1)


class Script(Record, frozen=True, kw_only=True):
    rounds: Annotated[tuple[Wave, ...], _FEW]
    pool_requests: Annotated[float, msgspec.Meta(ge=0, le=64)] = 0
    """It means what it does in `Workload`."""

    @property
    def turns(self) -> list[Turn]:
        return [turn for wave in self.rounds for talk in wave.conversations for turn in talk]

    @property
    def tokens(self) -> int:
        return sum(turn.length + turn.new_tokens for turn in self.turns)

    @property
    def needs_one_engine(self) -> bool:
        return bool(self.pool_requests) or any(turn.needs_one_engine for turn in self.turns)

    @property
    def is_timed(self) -> bool:
        """The clock decides at which step a client's hanging up, or the end of a load, is heard."""
        return any(wave.arrivals for wave in self.rounds) or any(t.hangs_up for t in self.turns)

    def to_rounds(self, vocab_size: int) -> list[Round]:
        return [wave.to_round(f"round {r}", vocab_size) for r, wave in enumerate(self.rounds, 1)]

    def with_piece(self, old: Piece, new: Piece) -> "Script":
        def changed(turn: Turn) -> Turn:
            return replace(turn, prompt=tuple(new if one == old else one for one in turn.prompt))

        waves = (
            replace(wave, conversations=tuple(tuple(map(changed, t)) for t in wave.conversations))
            for wave in self.rounds
        )
        return replace(self, rounds=tuple(waves))

    def longest(self) -> int:
        """Returns the most tokens that a request comes to, with its history and its answer."""
        return max(max(longest_of(talk)) for wave in self.rounds for talk in wave.conversations)

    def flaws(self) -> Iterator[str]:
        """Names what no runner could send as it is written."""
        if 0 < self.pool_requests < 1:
            yield "its pool is too small for its longest request"
        for wave in self.rounds:
            lengths = [len(talk) for talk in wave.conversations]
            if wave.arrivals and lengths != [1] * len(wave.arrivals):
                yield "a round with arrivals must have one conversation of one turn for each"
            for talk in wave.conversations:
                for before, turn in zip((None, *talk), talk, strict=False):
                    if turn.follows and not (before and _is_answered(before)):
                        yield "a turn follows no answer"
                    if turn.dropped > (before.new_tokens if before and turn.follows else 0):
                        yield "a turn drops more tokens than the last answer had"
                    if turn.follows and turn.keep_cached is not None:
                        yield "a turn that follows another has its history evicted"
                    if turn.preempt_at >= turn.new_tokens:
                        yield "a request ends before its preemption"


def _is_answered(turn: Turn) -> bool:
    return not (turn.hangs_up or turn.aborted_in_load or turn.aborted_in_store)
