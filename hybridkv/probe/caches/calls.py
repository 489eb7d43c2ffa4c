"""What the probe is asked about an engine's caches. Each data-parallel rank answers."""

from typing import Annotated, Literal

import msgspec


class PrepareCaches(msgspec.Struct, tag=True):
    """Answered with `CacheRules`. The first call also installs the hooks."""

    pool_blocks: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """So many free blocks stay in play, and the prefix cache is emptied. None gives all back."""


class CacheRules(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that decide what a request can hit."""

    block: int
    """Every cache group has a block that ends at each multiple of so many tokens."""
    match_unit: int
    """A hit ends at a multiple of so many tokens."""
    lookahead: int
    """With a drafter, a block's key also covers so many tokens after it."""
    retention_interval: int | None
    free_blocks: int


class CacheOrders(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This part of a watch says what is to befall the request."""

    keep: int | None = None
    """Before each lookup, its own blocks beyond so many tokens leave the prefix cache."""
    abort: Literal["load", "store"] | None = None
    """It is aborted in the step that begins its load, or in that which ends its prompt."""
    lists_blocks: bool = False
    """Whether its admission says which of its blocks each cache held."""


Holdings = list[list[int]]
"""By cache group, the token at which each block ends that a cache holds of a prompt."""


class Admission(msgspec.Struct, kw_only=True):
    """Says where the state came from that a request started or resumed with."""

    offloaded: int = 0
    """So many tokens, after those of the prefix cache, came from an offloader."""
    in_prefix_cache: Holdings | None = None
    in_offloader: Holdings | None = None
