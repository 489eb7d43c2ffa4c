"""Holds what was seen of one request, as plain records."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from hybridkv.state.address import Part, Span
from hybridkv.state.diff import Diff
from hybridkv_checks.compare.differences import NullEntry
from hybridkv_checks.report.evidence import Status

Source = Literal["load", "hit", "offloader", "resumption"]
"""A request begins from a transfer, from one of two caches, or again after its preemption."""
ALONE = "alone"
"""This is the role of an engine that serves a request with no peer."""


class Origin(NamedTuple):
    """Says how wrong state came to be restored."""

    cause: Literal["stored-wrongly", "loaded-wrongly", "other-tokens"]
    evidence: str


class Comparison(msgspec.Struct, kw_only=True):
    rule: Literal["exact", "tolerance"]
    diff: Diff
    too_noisy: list[str] = []
    """Healthy runs of these layers differ so much that no tolerance could tell right from wrong."""
    coarse: list[str] = []
    """These are layers that routing makes as noisy, and that stayed within the widest limit."""


class WrongHeads(NamedTuple):
    part: Part
    heads: list[int]
    tokens: Span


class Breach(msgspec.Struct, kw_only=True):
    """Describes the first step of a stint at which `restored` or `kept` did not hold."""

    role: str
    step: int
    position: int
    """The step began at this token."""
    places: list[WrongHeads]
    source: Source | None = None
    """This is set for `restored`."""
    origin: Origin | None = None
    right_at: int | None = None
    """For `kept`, this is the last step that found the state right, or that wrote it."""
    absorbed: int | None = None
    """Recurrent state had absorbed so many tokens, where that is not `position`."""


class RuleCheck(msgspec.Struct, kw_only=True):
    """Holds the outcome of `restored` or `kept`, with P's breaches before D's."""

    bytes_compared: int = 0
    breaches: list[Breach] = []
    blind: list[str] = []


class OutputCheck(msgspec.Struct, kw_only=True):
    """It is not checked where it is beyond the limit, and noise could yet explain that."""

    status: Status
    tokens: int
    limit: float
    first_wrong: int | None = None
    """This is the place in the answer of the first token whose logprobs are beyond the limit."""
    step: int | None = None
    """This is D's step that generated that token, if the probe saw it."""


class RequestEvidence(msgspec.Struct, kw_only=True):
    number: int
    label: str
    prompt_tokens: int
    prefilled: int
    """This says how many tokens P computed."""
    largest_block: int = 16
    replicas: tuple[int, int] | None = None
    """These are the replicas of P and of D that served it, under data parallelism."""
    first_query: int | None = None
    """This says where D's first step began, if it ran one."""
    local_hit: int = 0
    """This says how many tokens D took from its own prefix cache."""
    offloaded: int = 0
    """Of those, so many came from its offloader."""
    alone_on: str = ""
    """This names the engine, if only one saw the request."""
    reported_hit: int = 0
    """This says how many the connector was told that D had."""
    load_failure: str | None = None
    refusal_cause: str | None = None
    """This is the connector's own name for the failure, where it gives one."""
    null_entries: list[NullEntry] = []
    arrival: Comparison | None = None
    """This is the transfer comparison, made at the moment when the connector reported the load
    done.
    """
    disagreement: dict[str, float] = {}
    """This says, by layer, how far P and D lie apart with no transfer, if it is more than
    rounding.
    """
    holds_final_state: bool | None = None
    """This is true if D has P's final recurrent state. It is known only if D resumed elsewhere."""
    transfer: Comparison | None = None
    recompute: Comparison | None = None
    continuation: Comparison | None = None
    restored: RuleCheck | None = None
    kept: RuleCheck | None = None
    computed: Comparison | None = None
    """This compares the state that the request ended with."""
    outputs: OutputCheck | None = None
    not_due: list[str] = []
    """These comparisons have nothing to judge in this request."""
    counted: Status | None = None
    """With no probe, this is what D's own counts say of whether state moved."""
    other_weights: list[str] = []
    """These parameters differ between P and D."""
    paths: list[str] = []
    edited_history: bool = False
    """The prompt holds an earlier turn's answer, but not as it was generated."""
    decode_padded: bool = False
    """This is true if D's first step was one token at position 0, padded with drafts."""
    short_start: bool = False
    """This is true if an engine began it with a step that computed only its first token."""
    logprob_error: float | None = None
    same_token: bool | None = None
    prefill_padded: bool = False
    """This is true if vLLM may have padded P's only token with drafts, which stay in its state."""
    hit_on_prefill: int = 0
    """This says how many tokens P began with."""
    prefix: int = 0
    """This is equal for requests that can hit each other's cached state."""
    tokens: Sequence[int] = ()
    """These are D's, prompt and answer, if the probe has told them."""

    @property
    def moved(self) -> bool:
        if self.counted:
            return self.counted == "pass"
        return self.first_query is not None and self.first_query > self.local_hit

    @property
    def needed_state(self) -> bool:
        """Says whether P had anything that D lacked. D always computes the last token itself."""
        return min(self.prefilled, self.prompt_tokens - 1) > max(self.local_hit, self.reported_hit)

    @property
    def bypassed(self) -> bool:
        """Says whether D computed what it could have loaded, or more than the end of it.

        A connector may move whole blocks only, and vLLM drops one more for a draft model.
        """
        if self.counted:
            return self.counted == "fail"
        if self.prefill_padded:
            return False  # A connector is right to hand over nothing.
        left = min(self.prefilled, self.prompt_tokens - 1) - (self.first_query or 0)
        return self.needed_state and (not self.moved or left >= 2 * self.largest_block)

    @property
    def hit_fell_back(self) -> bool:
        """A hit on attention alone left the connector nothing to load, and vLLM then dropped it."""
        return not self.moved and not self.needed_state and self.reported_hit > self.local_hit
