"""Holds what a soak saw, as plain records. They go into the report's evidence as they are."""

from collections import Counter
from collections.abc import Iterable
from itertools import dropwhile
from typing import Literal

import msgspec

Phase = Literal["calm", "cut", "kill", "update-decode", "mixed", "update-prefill", "updated"]
"""In a `mixed` round only D has the new weights. `updated` repeats the prompts that it cached."""
Outcome = Literal["right", "aborted", "error", "wrong", "hung", "broken"]
"""An `error` is a clean one: the engine said so, or the connection to a killed one was lost."""

_MOST_DETAILS = 8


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
    errors_while_up: int = 0
    """This counts the clean errors that came while no engine was being restarted."""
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
        self.errors_while_up += other.errors_while_up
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


class Update(msgspec.Struct, kw_only=True):
    """Says whether a rolling update could have shown wrong state."""

    references: int = 0
    references_changed: int = 0
    """D answers so many of the prompts otherwise with its new weights, beyond the tolerance."""
    tokens_hit: int = 0
    """After the update, D found so many tokens in its cache that it had stored during it."""


Numbered = list[tuple[int, Round]]


class SoakRecord(msgspec.Struct, kw_only=True):
    planned_requests: int
    witness: Calibration | None = None
    rounds: list[Round] = []
    ending: Ending | None = None
    update: Update | None = None
    update_left_out: str = ""
    """This says why the run has no rolling update."""

    def numbered(self, *phases: Phase) -> Numbered:
        """Returns the rounds of these phases, each with its number in the run."""
        return [(n, each) for n, each in enumerate(self.rounds, 1) if each.phase in phases]

    def since_update(self) -> Numbered:
        """Returns the rounds of the update, and those after it."""
        return list(dropwhile(lambda it: it[1].phase != "update-decode", enumerate(self.rounds, 1)))


def outcomes_of(rounds: Iterable[Round]) -> Counter[Outcome]:
    return sum((Counter(each.outcomes) for each in rounds), Counter())


def round_name(number: int, record: Round) -> str:
    return f"round {number} ({record.phase})"


def incidents_in(rounds: Numbered, outcome: Outcome) -> list[str]:
    """Returns each round's count, then the first few requests."""
    counts, examples = [], []
    for number, each in rounds:
        if each.outcomes.get(outcome):
            counts.append(f"{each.outcomes[outcome]:,} in {round_name(number, each)}")
            examples += [
                f"Request {it.request} ({it.kind}), round {number}: {it.message}"
                for it in each.incidents
                if it.outcome == outcome
            ]
    return [f"{'; '.join(counts)}.", *examples[:_MOST_DETAILS]]
