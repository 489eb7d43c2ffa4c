"""Holds what a sweep's report says of each row, under `evidence.rows`. Scores are shares of 1."""

from typing import Literal

import msgspec

from hybridkv_checks.report.records import Status

Interval = tuple[float, float]
Confirmation = Literal["confirmed", "unconfirmed", "fail"]
Ending = Literal["finished", "stopped", "skipped", "error", "unfinished"]
"""`stopped` is a row that its first fault ended, and `unfinished` one that time ran out on."""


class TransferResult(msgspec.Struct, kw_only=True):
    status: Status
    requests: int
    eligible: int
    moved: int
    errors: int


class StateResult(msgspec.Struct, kw_only=True):
    status: Status
    requests: int
    bytes_compared: int


class ScenarioResult(msgspec.Struct, kw_only=True):
    """Counts what the default scenario did, before the row's questions."""

    requests: int
    requests_moved: int
    answer_tokens: int
    bytes_compared: int
    paths: dict[str, int]
    """This counts the requests that took each path that the pair has."""
    transport: str = "unknown"


class Scores(msgspec.Struct, kw_only=True):
    baseline: float
    pair: float


class Flip(msgspec.Struct, kw_only=True):
    """Holds a question that one arm got right and the other wrong. `question` counts from 0."""

    question: int
    lost: bool
    text: str
    target: str
    baseline: str
    pair: str


class Accuracy(msgspec.Struct, kw_only=True):
    status: Confirmation
    questions: int
    """This counts the questions that both arms answered."""
    baseline: float
    baseline_interval: Interval
    pair: float
    pair_interval: Interval
    difference: float
    """This is the pair's score less the baseline's."""
    difference_interval: Interval
    margin: float
    lost: int
    gained: int
    p_value: float
    p_adjusted: float
    smallest_visible_drop: float | None
    """This is None if the pair could have lost every answer without a significant drop."""
    expected: float | None
    band: float
    by_filter: dict[str, Scores]
    same_text: float
    """This share of the answers is equal to the letter. It decides nothing."""
    flips: list[Flip]


class Drafts(msgspec.Struct, kw_only=True):
    """Holds the share of draft tokens that the model accepted."""

    status: Confirmation
    questions: int
    baseline: float
    pair: float
    difference_interval: Interval


class RowResult(msgspec.Struct, kw_only=True):
    name: str
    model: str
    stands_in_for: str | None
    prefill_tp: int
    decode_tp: int
    connector: str
    prefill_flags: list[str]
    decode_flags: list[str]
    verdict: Literal["pass", "fail", "inconclusive", "skipped"]
    ending: Ending
    reason: str
    """This says why the row did not finish."""
    questions: int
    """The row was to answer this many questions."""
    answered: int
    resumed: int = 0
    """This says how many of those answers an earlier run left in the folder."""
    baseline_cached: int
    """This says how many of the baseline's answers came from the cache."""
    seconds: float
    fault_firings: int | None = None
    """This is None if the row had no fault planted."""
    allowed: list[str] = []
    """These known bugs of vLLM are warnings in this row."""
    scenario: ScenarioResult | None = None
    transfer: TransferResult | None = None
    state: StateResult | None = None
    accuracy: Accuracy | None = None
    drafts: Drafts | None = None
