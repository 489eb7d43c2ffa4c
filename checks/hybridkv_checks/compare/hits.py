"""Holds the hits that came to those that were due, in each tier. It needs no engine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hybridkv_checks.compare.cache_settings import LONG_PROMPT, CacheSettings
from hybridkv_checks.compare.due_hits import Served, due_from_offloader, due_from_prefix_cache
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.where import Where
from hybridkv_checks.wording import counted, listed

Tier = Literal["prefix cache", "offloader"]


@dataclass(frozen=True)
class Due:
    tier: Tier
    request: Served
    tokens: int
    """The request must begin at this token, or later."""

    @property
    def came(self) -> int:
        return self.request.local_hit if self.tier == "prefix cache" else self.request.began_at

    @property
    def is_missed(self) -> bool:
        return self.came < self.tokens


def has_room(requests: Sequence[Served], caches: CacheSettings, tier: Tier) -> bool:
    """Says whether the tier can hold all that one scenario's requests leave in it."""
    # A repeat of a prompt leaves only its answer's blocks, which the bound has room for.
    longest: dict[object, int] = {}
    for one in requests:
        key = one.namespace, tuple(one.prompt)
        longest[key] = max(longest.get(key, 0), len(one.prompt) + len(one.answer))
    blocks = sum(map(caches.most_blocks, longest.values()))
    if tier == "prefix cache":
        return blocks <= caches.rules.free_blocks
    return bool(caches.offloader and blocks * caches.block_bytes <= caches.offloader.capacity)


def due_hits(requests: Sequence[Served], caches: CacheSettings, *, floods: bool) -> Iterator[Due]:
    """Takes one scenario's requests. With `floods`, other requests have evicted their blocks."""
    has_local_room, offloader = has_room(requests, caches, "prefix cache"), caches.offloader
    for request in requests:
        is_kept = has_local_room and not request.was_evicted
        if is_kept and (tokens := due_from_prefix_cache(request, requests, caches)):
            yield Due("prefix cache", request, tokens)
    if offloader is None or not has_room(requests, caches, "offloader"):
        return
    dues = [
        Due("offloader", request, tokens)
        for request in requests
        if request.was_evicted
        and (tokens := due_from_offloader(request, requests, caches)) > request.local_hit
    ]
    if offloader.is_eager:
        yield from dues
    elif floods and (dues := [due for due in dues if due.tokens >= LONG_PROMPT]):
        # Its chunks and its timing are not known, so it has only to serve something.
        best = max(dues, key=lambda due: (due.request.admission.offloaded, due.tokens))
        yield Due("offloader", best.request, best.request.local_hit + 1)


class HitLedger:
    """Adds up one engine's hits."""

    def __init__(self, caches: CacheSettings, engine: str = "") -> None:
        """Findings name the `engine`, if there is one to tell from others."""
        self._caches, self._engine = caches, engine
        self._counts: dict[Tier, Counter[str]] = {"prefix cache": Counter(), "offloader": Counter()}
        self._first_misses: dict[Tier, Due] = {}
        self._labels: dict[Tier, dict[str, None]] = {"prefix cache": {}, "offloader": {}}

    @property
    def failed(self) -> bool:
        return bool(self._first_misses)

    def add(self, requests: Sequence[Served], dues: Sequence[Due]) -> None:
        for request in requests:
            self._counts["prefix cache"]["tokens_served"] += request.local_hit
            self._counts["offloader"]["tokens_served"] += request.admission.offloaded
        for due in dues:
            self._counts[due.tier].update(due=1, missed=int(due.is_missed))
            if due.is_missed:
                self._first_misses.setdefault(due.tier, due)
                self._labels[due.tier][due.request.label] = None

    def check(self, tiers: Sequence[Tier]) -> CheckBuilder:
        """A tier among `tiers` that was never due to serve anything withholds the pass."""
        name = f"hits on {self._engine}" if self._engine else "hits"
        check = CheckBuilder(name, "; ".join(map(self._summary, tiers)) or "none was due")
        check.status = "pass" if tiers else "not-applicable"
        check.evidence["hits"] = {
            f"{self._engine} {tier}".strip(): {
                key: self._counts[tier][key] for key in ("due", "missed", "tokens_served")
            }
            for tier in tiers
        }
        for tier, due in self._first_misses.items():
            self._add_miss(check, tier, due)
        for tier in tiers:
            if setting := self._switched_off_by(tier):
                message = f"{setting} switches the {tier} off, so there is nothing to prove."
                check.add("caching-off", message, where={"flag": setting})
            elif not self._counts[tier]["due"] and (reason := self._why_nothing_was_due(tier)):
                check.add("hits-not-checked", f"The {tier}'s hits were not checked: {reason}.")
        return check

    def _why_nothing_was_due(self, tier: Tier) -> str:
        """Returns "" where no setting tells what is due, and the tier has served something."""
        caches, has_served = self._caches, self._counts[tier]["tokens_served"]
        if other := next((group for group in caches.groups if group.kind == "other"), None):
            return "" if has_served else f"none came, and {other.first_layer} has unknown rules"
        if tier == "offloader" and caches.offloader and not caches.offloader.is_eager:
            return "" if has_served else "none came, but it may store only at an eviction"
        return "it or the context is too small for any to be due"

    def _switched_off_by(self, tier: Tier) -> str:
        if tier == "prefix cache":
            return "" if self._caches.prefix_caching else "--no-enable-prefix-caching"
        return self._caches.offloader.switched_off_by if self._caches.offloader else ""

    def _summary(self, tier: Tier) -> str:
        counts = self._counts[tier]
        return f"{tier}: {counts['due'] - counts['missed']:,} of {counts['due']:,} due hits came"

    def _add_miss(self, check: CheckBuilder, tier: Tier, due: Due) -> None:
        counts, request = self._counts[tier], due.request
        held = request.admission.in_prefix_cache
        if tier == "offloader":
            held = request.admission.in_offloader
        lacking = [group for group, ends in enumerate(held or ()) if due.tokens not in ends]
        title = f"The {tier} of {self._engine}" if self._engine else f"The {tier}"
        code: Code = "hit-missed"
        message = f"{title} missed {counts['missed']:,} of {counted(counts['due'], 'due hit')}."
        if not counts["tokens_served"] and tier == "offloader" and not lacking:
            code = "stored-never-served"
            what = "stored state and never served it" if held else "never served anything"
            message = f"{title} {what}, though {counted(counts['due'], 'prompt')} returned."
        elif not counts["tokens_served"]:
            code = "never-hits"
            message = f"{title} never hits, though {counted(counts['due'], 'request')} should."
        where: Where = {"request": request.number, "prompt_tokens": len(request.prompt)}
        where |= {"tier": tier, "count": counts["missed"]}
        if lacking:
            where |= {"group": lacking[0], "layer": self._caches.groups[lacking[0]].first_layer}
        details = [
            f"Request {request.number} ({request.label}) had {len(request.prompt):,} tokens. It "
            f"was due to begin at token {due.tokens:,}, and began at {due.came:,}, in two tries.",
            self._blame(lacking, due) if held else "What it had stored cannot be seen.",
            f"These missed: {listed(self._labels[tier])}.",
            f"The settings are {self._settings(tier)}.",
        ]
        check.add(code, message, where=where, details=details)

    def _blame(self, lacking: list[int], due: Due) -> str:
        if not lacking:
            return f"Every cache group's block was in the {due.tier}, so the lookup is to blame."
        groups = self._caches.groups
        names = (f"{n} ({groups[n].kind}, from {groups[n].first_layer})" for n in lacking)
        return f"The {due.tier} had no block that ends there for cache group {listed(names, 3)}."

    def _settings(self, tier: Tier) -> str:
        rules, offloader = self._caches.rules, self._caches.offloader
        settings = [
            f"block_size {rules.block}",
            f"prefix_match_unit {rules.match_unit}",
            f"prefix_cache_retention_interval {rules.retention_interval}",
        ]
        if rules.lookahead:
            settings.append(f"a drafter that looks {counted(rules.lookahead, 'token')} ahead")
        if offloader and tier == "offloader":
            settings.append(f"the connector {offloader.name}")
        return listed(settings, len(settings))
