"""Builds requests that force reuse, preemption, window crossings, partial hits and aborts."""

import random
from dataclasses import dataclass
from typing import Literal

from hybridkv.errors import UsageError
from hybridkv.probe.tables.records import TILE_KEYS, Layout, Table
from hybridkv_checks.scenario.records import random_tokens

Destination = Literal["prefill", "decode", "both"]

_ROLES: tuple[Destination, ...] = ("prefill", "decode")
# A running state, the one it was copied from, a checkpoint and a cached one.
_STATE_BLOCKS = 4
_LONGEST_REQUESTS_IN_POOL = 2.5
_SHORTEST_CONTEXT = 16
_MOST_NEW_TOKENS = 24


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    new_tokens: int
    hang_up: bool = False
    """The client leaves once the answer has begun."""
    compare: bool = False
    """If it hits the prefix cache, its state is compared with a fresh run's."""
    follows: bool = False
    """Its tokens come after the last request's prompt and answer."""
    abort_load: bool = False
    """It is aborted on decode while its state is on the way."""


@dataclass(frozen=True)
class Conversation:
    """Describes requests that follow one another, and may hit each other's cache."""

    route: Destination
    asks: list[Request]
    same_rank: bool = False
    """All such conversations go to one data-parallel rank. Others take turns."""


class Planner:
    def __init__(self, layouts: dict[str, Layout], vocab_size: int, seed: int) -> None:
        self.roles = [role for role in _ROLES if role in layouts]
        self._rng, self._vocab_size = random.Random(seed), vocab_size
        context = min(layout.max_model_len for layout in layouts.values())
        if context < _SHORTEST_CONTEXT:
            raise UsageError(f"A scan needs a context of {_SHORTEST_CONTEXT} tokens or more.")
        tables = [table for layout in layouts.values() for table in layout.tables]
        self._scratch = layouts["decode"].draft_tokens
        self._decode_groups = {table.group: table for table in layouts["decode"].tables}.values()
        # Without prefix caching, a state's "block" is the whole context.
        self._block = max((t.block_size for t in tables if t.block_size < context), default=16)
        self._windows = sorted({t.window for t in tables if 0 < t.window < context})
        window = max(self._windows, default=0)
        self.longest = min(max(4 * self._block, window + self._block + 3 * TILE_KEYS // 2), context)

    def fewest_blocks(self, layout: Layout) -> int:
        """Returns what the longest request may hold."""

        def blocks(table: Table) -> int:
            if table.kind == "state":
                return (_STATE_BLOCKS if layout.prefix_caching else 1) + layout.draft_tokens
            # A step's drafts, and those that the draft model goes on to write.
            return -(-(self.longest + 2 * layout.draft_tokens) // table.block_size)

        return sum({table.group: blocks(table) for table in layout.tables}.values())

    def pool_blocks(self, layout: Layout) -> int:
        return int(_LONGEST_REQUESTS_IN_POOL * self.fewest_blocks(layout))

    def short(self, route: Destination) -> Conversation:
        """It leaves a block id in the first column of the tables' first row."""
        return Conversation(route, [Request(self._tokens(5), 2)])

    def opening(self) -> list[Conversation]:
        """These must run one at a time, so that no other request can evict or hold up theirs."""
        conversations = []
        for role in self.roles:
            conversations += [
                self._conversation(role, 2 * self._block + self._block // 3, compare=True)
            ]
            conversations += [self._leaver(role), self._second_turn(role)]
            # Each decodes until the first block has fallen below the window.
            conversations += [
                Conversation(role, [self._ask(w + self._block - 4, 8)]) for w in self._windows
            ]
        if len(self.roles) > 1:
            # With a window, the last token's starts one token before a block's end.
            for window in self._windows or [0]:
                conversations += [Conversation("both", [self._ask(window - 1 + self._block, 2)])]
            conversations += [self._leaver("both", abort_load=True)]
        return conversations

    def crowd(self, requests: int) -> list[Conversation]:
        conversations: list[Conversation] = []
        while requests > 0:
            route, kind = self._route(), self._rng.random()
            if kind < 0.2:
                length = self._rng.randint(self._block + 1, max(self.longest // 2, self._block + 1))
                conversation = self._conversation(route, length, compare=route != "both")
            elif kind < 0.35:
                conversation = self._leaver(route, abort_load=route == "both" and kind < 0.28)
            else:
                conversation = Conversation(route, [self._grower()])
            conversations.append(Conversation(route, conversation.asks[:requests]))
            requests -= len(conversation.asks)
        return conversations

    def neighbours(self) -> list[Conversation]:
        """These are few enough that the pool keeps what they cache, while they share steps and
        chunks.
        """
        lengths = (self._block + self._rng.randint(1, self._block) for _ in range(3))
        return [self._conversation("decode", length, compare=True) for length in lengths]

    def squeeze(self, requests: int, pool_blocks: int, token_budget: int) -> list[Conversation]:
        """Returns requests to decode that fit its pool as they come, and not once they have
        grown.
        """
        edge = self._block
        while edge < self.longest and requests * self._held(edge + self._block) <= pool_blocks:
            edge += self._block
        growth = min(self._block, 2 * _MOST_NEW_TOKENS) + _MOST_NEW_TOKENS
        length = edge - min(growth, edge) // 2
        # The first must still be running when the last has been prefilled.
        new_tokens = growth + requests * length // token_budget
        asks = [self._ask(length, new_tokens) for _ in range(requests)]
        return [Conversation("decode", [ask], same_rank=True) for ask in asks]

    def _held(self, tokens: int) -> int:
        """Returns the fewest blocks that a request of this length holds while it decodes."""
        return sum(
            1 + self._scratch
            if table.kind == "state"
            else -(-tokens // table.block_size) - table.cutoff(tokens)
            for table in self._decode_groups
        )

    def _route(self) -> Destination:
        routes: list[Destination] = ["both", "both", "both", "decode", "decode", "prefill"]
        return self._rng.choice(routes) if len(self.roles) > 1 else self.roles[0]

    def _conversation(self, route: Destination, length: int, *, compare: bool) -> Conversation:
        """Returns a prompt, one that extends it, and one that parts from it."""
        rng = self._rng
        first = self._tokens(min(length, self.longest * 3 // 4))
        extended = first + self._tokens(rng.randint(1, self.longest // 8))
        parted = first[: rng.randint(len(first) // 2, len(first))] + self._tokens(2)
        asks = [
            Request(first, 1),
            Request(extended, 2, compare=compare),
            Request(parted, 2, compare=compare),
        ]
        return Conversation(route, asks)

    def _second_turn(self, route: Destination) -> Conversation:
        """Returns an answer that crosses a block's end, and a prompt that can hit what it left
        there.
        """
        first = self._ask(min(self._block, self.longest // 3) - 4, min(12, self.longest // 4))
        return Conversation(route, [first, Request(self._tokens(2), 2, compare=True, follows=True)])

    def _leaver(self, route: Destination, *, abort_load: bool = False) -> Conversation:
        tokens = self._tokens(self._rng.randint(2, self.longest // 2))
        if abort_load:
            return Conversation(route, [Request(tokens, 1, abort_load=True)])
        return Conversation(route, [Request(tokens, self.longest - len(tokens), hang_up=True)])

    def _grower(self) -> Request:
        """Most of these requests end just short of a block, so that decoding needs another."""
        rng = self._rng
        new_tokens = rng.randint(2, _MOST_NEW_TOKENS)
        length = rng.randint(2, self.longest)
        if rng.random() < 0.7:
            length = -(-length // self._block) * self._block - rng.randrange(new_tokens)
        return self._ask(length, new_tokens)

    def _ask(self, length: int, new_tokens: int) -> Request:
        new_tokens = min(new_tokens, self.longest // 2)
        return Request(self._tokens(max(min(length, self.longest - new_tokens), 2)), new_tokens)

    def _tokens(self, length: int) -> list[int]:
        return random_tokens(self._rng, length, self._vocab_size)
