"""A script is a scenario that can be stored: its prompts are seeds and lengths, and no tokens."""

import random
from collections.abc import Iterator
from typing import Annotated

import msgspec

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
    """Its fields mean what they do in `Round`."""

    conversations: Annotated[tuple[Talk, ...], _FEW]
    in_flight: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    leaders: Annotated[int, msgspec.Meta(ge=0, le=63)] = 0


class Script(Record, frozen=True, kw_only=True):
    rounds: Annotated[tuple[Wave, ...], _FEW]
    has_small_pool: bool = False

    @property
    def turns(self) -> list[Turn]:
        return [turn for wave in self.rounds for talk in wave.conversations for turn in talk]

    @property
    def tokens(self) -> int:
        return sum(turn.length + turn.new_tokens for turn in self.turns)

    @property
    def needs_one_engine(self) -> bool:
        return self.has_small_pool or any(turn.needs_one_engine for turn in self.turns)

    def to_rounds(self, vocab_size: int) -> list[Round]:
        return [
            Round(
                [
                    [
                        turn.request(f"round {r}, conversation {c}, turn {t}", vocab_size)
                        for t, turn in enumerate(talk, 1)
                    ]
                    for c, talk in enumerate(wave.conversations, 1)
                ],
                wave.in_flight,
                wave.leaders,
            )
            for r, wave in enumerate(self.rounds, 1)
        ]

    def longest(self) -> int:
        """Returns the most tokens that a request comes to, with its history and its answer."""
        talks = (talk for round_ in self.to_rounds(1) for talk in round_.conversations)
        return max(max(longest_of(talk)) for talk in talks)

    def flaws(self) -> Iterator[str]:
        """Names what no runner could send as it is written."""
        for wave in self.rounds:
            if wave.leaders >= wave.in_flight:
                yield "a round has as many leaders as requests in flight"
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
