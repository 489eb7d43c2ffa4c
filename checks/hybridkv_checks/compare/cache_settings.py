"""Reads from an engine's settings what its prefix cache and its offloader have promised."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hybridkv.connector_table import CONNECTORS, OFFLOAD_SIZE, connector_name, extra_of, kind_of
from hybridkv.probe.cache_plan.records import CachePlan, Kind
from hybridkv.probe.caches.calls import CacheRules

# LMCache and its like store chunks of 256 tokens, and a long prompt has two.
LONG_PROMPT = 512
# A request holds its running state, the one before it, and a checkpoint.
_STATE_BLOCKS = 3


class CacheGroup(NamedTuple):
    kind: Kind
    block_size: int
    first_layer: str = ""
    scratch_blocks: int = 0
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Offloader:
    name: str
    chunk_blocks: int = 1
    """It stores and serves so many blocks as one."""
    is_eager: bool = False
    """It is known to store a prompt as that is computed. Any other may wait for an eviction."""
    capacity: float = math.inf
    """This is in bytes, over all ranks."""
    switched_off_by: str = ""
    """Under this setting it does not serve a prompt that returns."""
    starts_inside_chunks: bool = True
    """It adds to a hit of the prefix cache that ends inside a chunk of chunked attention."""

    @classmethod
    def of(cls, config: Mapping[str, Any], block: int, plan: CachePlan) -> "Offloader":
        """`config` is the offloader's own part of --kv-transfer-config."""
        name, kind, extra = connector_name(config), kind_of(config), extra_of(config)
        capacity = float(extra.get(OFFLOAD_SIZE) or math.inf)
        if kind == CONNECTORS["simple-offload"]:
            per_rank = float(extra.get(f"{OFFLOAD_SIZE}_per_rank") or 0)
            capacity = per_rank * plan.tp * plan.pp or capacity
            if blocks := extra.get("num_cpu_blocks"):
                capacity = blocks * plan.block_bytes * plan.tp
            off = "" if plan.prefix_caching else "--no-enable-prefix-caching"
            is_eager = not extra.get("lazy_offload")
            return cls(
                name=name,
                is_eager=is_eager,
                capacity=capacity,
                switched_off_by=off,
                starts_inside_chunks=False,
            )
        if kind != CONNECTORS["offload"]:
            return cls(name=name, capacity=capacity)
        is_off = {
            "access_mode": str(extra.get("access_mode")).lower().endswith("only"),
            "store_trigger": extra.get("store_trigger", "on_compute") != "on_compute",
            "store_threshold": int(extra.get("store_threshold") or 0) > 1,
        }
        chunk_blocks = int(extra.get("blocks_per_chunk") or 0)
        return cls(
            name=name,
            chunk_blocks=chunk_blocks or int(extra.get("block_size") or 0) // block or 1,
            is_eager=True,
            capacity=capacity,
            switched_off_by=next((f"{key}={extra[key]}" for key in is_off if is_off[key]), ""),
        )


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    rules: CacheRules
    groups: Sequence[CacheGroup]
    prefix_caching: bool
    offloader: Offloader | None = None
    block_bytes: int = 0
    """One block takes so much, over all ranks."""

    @classmethod
    def of(
        cls, rules: CacheRules, plan: CachePlan, offloader: Mapping[str, Any] | None
    ) -> "CacheSettings":
        return cls(
            rules=rules,
            groups=[
                CacheGroup(
                    group.kind,
                    group.block_size,
                    group.layers[0],
                    group.scratch_blocks,
                    group.window,
                )
                for group in plan.groups
            ],
            prefix_caching=plan.prefix_caching,
            offloader=Offloader.of(offloader, rules.block, plan) if offloader else None,
            block_bytes=plan.block_bytes * plan.tp,
        )

    @property
    def kinds(self) -> set[Kind]:
        return {group.kind for group in self.groups}

    @property
    def chunk(self) -> int:
        """Every tier can serve a hit that ends at a multiple of so many tokens."""
        return self.rules.block * (self.offloader.chunk_blocks if self.offloader else 1)

    def most_blocks(self, tokens: int) -> int:
        """Returns an upper bound on the blocks that a request holds, or leaves in a cache."""
        is_dense = self.rules.retention_interval is None
        total = 0
        for group in self.groups:
            by_token = (tokens + self.rules.lookahead) // group.block_size + 1
            if group.kind != "recurrent":
                total += by_token
            else:
                total += _STATE_BLOCKS + group.scratch_blocks + (by_token if is_dense else 0)
        return total

    def fewest_cached_blocks(self, tokens: int) -> int:
        """Returns a lower bound on the blocks that a prompt of several leaves in the cache."""
        return sum(
            tokens // group.block_size - 1 if group.kind == "full-attention" else 1
            for group in self.groups
        )
