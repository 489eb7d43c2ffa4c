"""Builds requests that force reuse, preemption, window crossings, partial hits and aborts."""

import random

from hybridkv.errors import UsageError
from hybridkv.probe.tables.records import TILE_KEYS, Layout, Table
from hybridkv_checks.scenario.records import (
    Conversation,
    Edges,
    Legs,
    Request,
    Round,
    random_tokens,
)

IN_FLIGHT = 16
_ROLES: tuple[Legs, ...] = ("prefill", "decode")
# A running state, the one it was copied from, a checkpoint and a cached one.
_STATE_BLOCKS = 4
_LONGEST_REQUESTS_IN_POOL = 2.5
_SHORTEST_CONTEXT = 16
_MOST_NEW_TOKENS = 24


class Planner:
    """A conversation of several requests on one engine is one that can hit its own cache."""

    def __init__(self, layouts: dict[str, Layout], edges: Edges, seed: int) -> None:
        self.roles = [role for role in _ROLES if role in layouts]
        self._rng, self._vocab_size = random.Random(seed), edges.vocab_size
        if (context := edges.max_model_len) < _SHORTEST_CONTEXT:
            raise UsageError(f"A scan needs a context of {_SHORTEST_CONTEXT} tokens or more.")
        tables = [table for layout in layouts.values() for table in layout.tables]
        self._scratch = layouts["decode"].draft_tokens
        self._decode_groups = {table.group: table for table in layouts["decode"].tables}.values()
        self._block = max(edges.block_sizes)
        # Only a window whose table frees blocks is worth the longer requests.
        self._windows = sorted({n for t in tables for n in (t.window, t.chunk) if 0 < n < context})
        self._chunks = sorted({t.chunk for t in tables if 0 < t.chunk < context})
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

    def short(self) -> Round:
        """It leaves a block id in the first column of the tables' first row."""
        return Round([[Request("short", self._tokens(5), 2, role)] for role in self.roles])

    def opening(self) -> Round:
        """These run one at a time, so that no other request can evict or hold up theirs."""
        conversations: list[Conversation] = []
        for role in self.roles:
            conversations += [self._conversation(role, 2 * self._block + self._block // 3)]
            conversations += [self._leaver(role), self._second_turn(role)]
            # Each decodes until the first block has fallen below the window.
            conversations += [[self._ask(role, w + self._block - 4, 8)] for w in self._windows]
            conversations += [[self._ask(role, chunk - 4, 8)] for chunk in self._chunks]
        if len(self.roles) > 1:
            # The last token is its chunk's last, so P may already have let that chunk go.
            conversations += [[self._ask("both", chunk, 2)] for chunk in self._chunks]
            # With a window, the last token's starts one token before a block's end.
            for window in self._windows or [0]:
                conversations += [[self._ask("both", window - 1 + self._block, 2)]]
            conversations += [self._aborted_load()]
        return Round(conversations)

    def crowd(self, requests: int) -> Round:
        conversations: list[Conversation] = []
        left = requests
        while left > 0:
            legs, kind = self._legs(), self._rng.random()
            if kind < 0.2:
                length = self._rng.randint(self._block + 1, max(self.longest // 2, self._block + 1))
                conversations.append(self._conversation(legs, length))
            elif kind < 0.28 and legs == "both":
                conversations.append(self._aborted_load())
            elif kind < 0.35:
                conversations.append(self._leaver(legs))
            else:
                conversations.append([self._grower(legs)])
            left -= len(conversations[-1])
        return Round(conversations, IN_FLIGHT).first(requests)

    def neighbours(self) -> Round:
        """They are so few that the pool keeps what they cache, and they share steps and chunks."""
        lengths = (self._block + self._rng.randint(1, self._block) for _ in range(3))
        return Round([self._conversation("decode", length) for length in lengths], IN_FLIGHT)

    def joiners(self) -> Round:
        """The shortest prompts join a batch that decodes, where vLLM pads them with drafts."""
        leader = self._ask("decode", 5, 3 * _MOST_NEW_TOKENS)
        joining = [[self._ask("decode", length, 4)] for length in (1, 2)]
        if len(self.roles) > 1:
            joining += [[self._ask("both", length, 4)] for length in (1, 2)]
        return Round([[leader], *joining], IN_FLIGHT, leaders=1)

    def squeeze(self, pool_blocks: int, token_budget: int) -> Round:
        """These fit decode's pool as they come, and not once they have grown."""
        edge = self._block
        while edge < self.longest and IN_FLIGHT * self._held(edge + self._block) <= pool_blocks:
            edge += self._block
        growth = min(self._block, 2 * _MOST_NEW_TOKENS) + _MOST_NEW_TOKENS
        length = edge - min(growth, edge) // 2
        # The first must still be running when the last has been prefilled.
        new_tokens = growth + IN_FLIGHT * length // token_budget
        return Round(
            [[self._ask("decode", length, new_tokens)] for _ in range(IN_FLIGHT)], IN_FLIGHT
        )

    def _held(self, tokens: int) -> int:
        """Returns the fewest blocks that a request of this length holds while it decodes."""
        return sum(
            1 + self._scratch
            if table.kind == "state"
            else -(-tokens // table.block_size) - table.cutoff(tokens)
            for table in self._decode_groups
        )

    def _legs(self) -> Legs:
        choices: list[Legs] = ["both", "both", "both", "decode", "decode", "prefill"]
        return self._rng.choice(choices) if len(self.roles) > 1 else self.roles[0]

    def _conversation(self, legs: Legs, length: int) -> Conversation:
        rng = self._rng
        first = self._tokens(min(length, self.longest * 3 // 4))
        extended = first + self._tokens(rng.randint(1, self.longest // 8))
        parted = first[: rng.randint(len(first) // 2, len(first))] + self._tokens(2)
        return [
            Request("a prompt to share", first, 1, legs),
            Request("an extended prompt", extended, 2, legs),
            Request("a prompt that parts from an earlier one", parted, 2, legs),
        ]

    def _second_turn(self, legs: Legs) -> Conversation:
        """The first answer crosses a block's end, so the second turn can hit what it left there."""
        length = min(self._block, self.longest // 3) - 4
        first = self._ask(legs, length, min(12, self.longest // 4))
        return [first, Request("a second turn", self._tokens(2), 2, legs, follows=True)]

    def _leaver(self, legs: Legs) -> Conversation:
        tokens = self._tokens(self._rng.randint(1, self.longest // 2))
        new_tokens = self.longest - len(tokens)
        return [Request("an aborted request", tokens, new_tokens, legs, hangs_up=True)]

    def _aborted_load(self) -> Conversation:
        # D loads nothing for a prompt of one token, so there would be no load to abort.
        tokens = self._tokens(self._rng.randint(2, self.longest // 2))
        return [Request("an aborted load", tokens, 1, aborted_in_load=True)]

    def _grower(self, legs: Legs) -> Request:
        """Most of these requests end just short of a block, so that decoding needs another."""
        rng = self._rng
        new_tokens = rng.randint(2, _MOST_NEW_TOKENS)
        length = rng.randint(1, self.longest)
        if rng.random() < 0.7:
            length = -(-length // self._block) * self._block - rng.randrange(new_tokens)
        return self._ask(legs, length, new_tokens)

    def _ask(self, legs: Legs, length: int, new_tokens: int) -> Request:
        new_tokens = min(new_tokens, self.longest // 2)
        tokens = self._tokens(max(min(length, self.longest - new_tokens), 1))
        return Request("random tokens", tokens, new_tokens, legs)

    def _tokens(self, length: int) -> list[int]:
        return random_tokens(self._rng, length, self._vocab_size)
