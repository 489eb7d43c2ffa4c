"""Proof of transfer with no probe: what D says of where its prompt tokens came from."""

import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.client.metrics import PROMPT_TOKENS, Metrics
from hybridkv.errors import EngineError
from hybridkv_checks.report.records import Finding, Status, warning

# vLLM's label for each field of `Sources`.
_SOURCES = ("local_compute", "external_kv_transfer", "local_cache_hit")
_DEFAULT_BLOCK = 16
_LAG_SECONDS = 3.0
_POLL_SECONDS = 0.05

UNDECIDED_HINT = (
    "D's counters are missing, or other traffic moved them too. Start D with "
    "--enable-prompt-tokens-details and leave --router out, or wait for a quiet time."
)


class Sources(NamedTuple):
    computed: int = 0
    loaded: int = 0
    cached: int = 0


def judge_sources(sources: Sources, lengths: Sequence[int], block_size: int) -> Status:
    """Whether prompts that no cache held all moved. Other traffic can only add to `sources`.

    A connector may leave D what lies beyond a block or two. One that did not move costs more than
    that, and some connectors' requests count no computed token at all, so none is allowed for.
    """
    needed = [length - 1 for length in lengths if length > 1]
    if not needed:
        return "not-applicable"
    if sources.loaded < sum(max(tokens - 2 * block_size + 1, 1) for tokens in needed):
        return "fail"
    return "pass" if sources.computed <= min(2 * block_size, *needed) else "not-checked"


def judge_reply(cached_tokens: int, length: int, block_size: int) -> Status:
    """Judges one prompt by a reply that counts its own cached tokens."""
    return judge_sources(Sources(length - cached_tokens, cached_tokens), [length], block_size)


def for_counting(
    ticket: dict[str, Any] | None, prefill: EngineClient, length: int
) -> dict[str, Any] | None:
    """P's ticket without P's count of cached tokens, which D would report in place of its own."""
    if ticket is None and length > 2 and not prefill.endpoint.transfer:
        raise EngineError(
            f"The {prefill.endpoint.title} returned no kv_transfer_params.",
            "Either it has no connector, or it runs Mooncake: then give --connector mooncake.",
        )
    return ticket and {k: v for k, v in ticket.items() if k != "remote_prefill_cached_tokens"}


def probe_absent(engines: str, *, accepted: bool) -> Finding:
    hint = "`hybridkv serve --probe --dry-run` prints what to add to each engine."
    if not accepted:
        hint += " --http-only accepts a verdict without it."
    finding = warning(
        "probe-absent",
        f"No state was compared, since the probe is not used on {engines}. HTTP shows that state "
        "moved and whether outputs change, and misses damage that spares them.",
        hint,
    )
    finding.gap = not accepted
    return finding


class Counters:
    """Adds up the counters of some decode engines.

    A router may have used yet another. Only counts that are wholly ours then decide anything.
    """

    def __init__(self, engines: Sequence[EngineClient], behind_router: bool = False) -> None:
        self._engines, self._behind_router = engines, behind_router
        self.block_sizes: set[int] = set()
        self.read()
        self.block_sizes = self.block_sizes or {_DEFAULT_BLOCK}

    def read(self) -> Sources | None:
        """Returns None if an engine does not publish them."""
        totals = Sources()
        for engine in self._engines:
            if (counts := self._read_one(engine)) is None:
                return None
            totals = Sources(*map(operator.add, totals, counts))
        return totals

    def judge_since(self, before: Sources | None, lengths: Sequence[int]) -> Status:
        """Call once prompts of these `lengths` have been answered."""
        deadline = time.monotonic() + _LAG_SECONDS
        while before is not None and (now := self.read()) is not None:
            change = Sources(*(new - old for new, old in zip(now, before, strict=True)))
            if self._behind_router and sum(change) > sum(lengths):
                break
            # A reply can come a moment before its tokens are counted.
            if min(change) >= 0 and sum(change) >= sum(lengths):
                return judge_sources(change, lengths, max(self.block_sizes))
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return "not-checked" if max(lengths) > 1 else "not-applicable"

    def _read_one(self, engine: EngineClient) -> Sources | None:
        try:
            metrics = Metrics.of(engine)
        except (RequestFailed, ValueError):
            return None
        self.block_sizes.update(metrics.cache_setting("block_size"))
        if not metrics.values(PROMPT_TOKENS):
            return None
        return Sources(*(int(sum(metrics.values(PROMPT_TOKENS, source=s))) for s in _SOURCES))
