"""Holds what a soak saw, as plain records. They go into the report's evidence as they are."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

import msgspec

Phase = Literal["calm", "cut", "kill"]
Outcome = Literal["right", "aborted", "error", "wrong", "hung", "broken"]
"""An `error` is a clean one: the engine said so, or the connection to a killed P was lost."""


class Incident(msgspec.Struct, kw_only=True):
    request: int
    kind: str
    outcome: Outcome
    message: str


class IdleSnapshot(msgspec.Struct, kw_only=True):
    """Describes one engine, once it had nothing left to do. The sums are over its processes."""

    start: int
    """This says which start of the engine this is, from 1."""
    blocks_held: int | None
    """This is None if the engine's metrics do not say."""
    memory: int
    threads: int
    descriptors: int


class FaultImpact(msgspec.Struct, kw_only=True):
    """Holds what a cut or a kill did."""

    held: int = 0
    """This counts the requests that P held state for, and D had yet to get, when the fault
    struck.
    """
    struck: int = 0
    """This counts the held requests that a cut made fail or wait, or that met a dead or a new P."""
    failed: int = 0
    """This counts the held requests that ended in a clean error."""
    refilled: int = 0
    """This counts the requests that P served meanwhile, which may take the promised blocks."""
    packets_dropped: int = 0
    recovery_seconds: float | None = None
    """This is the time from the heal, or from P's restart, until a transfer was seen to work."""
    gave_up: bool = False


class Round(msgspec.Struct, kw_only=True):
    phase: Phase
    seconds: float = 0.0
    kinds: dict[str, int] = {}
    outcomes: dict[Outcome, int] = {}
    incidents: list[Incident] = []
    """These are the first few of each outcome that is neither right nor aborted."""
    largest_error: float = 0.0
    """This is the largest error of a logprob among the right answers."""
    states_compared: int = 0
    bytes_compared: int = 0
    states_differing: int = 0
    first_difference: list[str] = []
    states_changed: int = 0
    """This counts the watched requests in which a step did not find the state as it was left."""
    first_change: list[str] = []
    other_weights: str = ""
    """This names the weights that differ between P and D, if any do."""
    states_due: int = 0
    """This counts the watched and answered requests of which D can have had nothing cached."""
    states_bypassed: int = 0
    """D computed this many of those itself.

    `states_missed` counts the others with no comparison.
    """
    states_missed: int = 0
    blind_spot: str = ""
    """This says why a comparison left out some of the state, if one did."""
    tokens_due: int = 0
    """This counts the tokens of answered prompts of which D can have had nothing cached."""
    streams_left: int = 0
    """This many streams hung up on D after their first token."""
    decode_answers: int = 0
    counters: dict[str, int] = {}
    """This says how far the engines' own counters rose, in a calm round."""
    link_bytes: int = 0
    peak_blocks: dict[str, int] = {}
    blow: FaultImpact | None = None
    rest: dict[str, IdleSnapshot] = {}

    @property
    def requests(self) -> int:
        return sum(self.outcomes.copy().values())

    def absorb(self, other: "Round") -> None:
        """Takes in the requests that were tallied apart."""
        self.kinds = dict(Counter(self.kinds) + Counter(other.kinds))
        self.outcomes = dict(Counter(self.outcomes) + Counter(other.outcomes))
        self.incidents += other.incidents
        self.largest_error = max(self.largest_error, other.largest_error)
        self.states_compared += other.states_compared
        self.bytes_compared += other.bytes_compared
        self.states_differing += other.states_differing
        self.blind_spot = self.blind_spot or other.blind_spot
        self.first_difference = self.first_difference or other.first_difference
        self.states_changed += other.states_changed
        self.first_change = self.first_change or other.first_change
        self.other_weights = self.other_weights or other.other_weights


class Calibration(msgspec.Struct, kw_only=True):
    """Says how well the references can tell a right answer from a wrong one."""

    noise: float
    """This is the largest difference of a logprob between P and D, each with no transfer."""
    tolerance: float
    controls: int
    """This counts the prompts with one token changed, whose answers ought to be judged wrong."""
    controls_caught: int


class Ending(msgspec.Struct, kw_only=True):
    """Says why a run stopped before its last round was over."""

    cause: Literal["died", "error", "interrupted", "enough"]
    message: str
    hint: str = ""


class SoakRecord(msgspec.Struct, kw_only=True):
    planned_requests: int
    witness: Calibration | None = None
    rounds: list[Round] = []
    ending: Ending | None = None


def outcomes_of(rounds: Iterable[Round]) -> Counter[Outcome]:
    return sum((Counter(each.outcomes) for each in rounds), Counter())


def round_name(number: int, record: Round) -> str:
    return f"round {number} ({record.phase})"
