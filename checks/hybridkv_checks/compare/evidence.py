"""Holds what was seen of one request, as plain records."""

from typing import Literal

import msgspec

from hybridkv.state.diff import Diff
from hybridkv_checks.compare.differences import NullEntry


class Comparison(msgspec.Struct, kw_only=True):
    rule: Literal["exact", "tolerance"]
    diff: Diff
    too_noisy: list[str] = []
    """Healthy runs of these layers differ so much that no tolerance could tell right from wrong."""
    coarse: list[str] = []
    """These are layers that routing makes as noisy, and that stayed within the widest limit."""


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
    logprob_error: float | None = None
    same_token: bool | None = None
    prefill_padded: bool = False
    """This is true if vLLM may have padded P's only token with drafts, which stay in its state."""
    prefix: int = 0
    """This is equal for requests that can hit each other's cached state."""

    @property
    def moved(self) -> bool:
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
        if self.prefill_padded:
            return False  # A connector is right to hand over nothing.
        left = min(self.prefilled, self.prompt_tokens - 1) - (self.first_query or 0)
        return self.needed_state and (not self.moved or left >= 2 * self.largest_block)

    @property
    def hit_fell_back(self) -> bool:
        """A hit on attention alone left the connector nothing to load, and vLLM then dropped it."""
        return not self.moved and not self.needed_state and self.reported_hit > self.local_hit
