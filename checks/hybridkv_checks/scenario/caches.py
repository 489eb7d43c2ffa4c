"""The scenarios that try one engine's prefix cache and its offloader."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hybridkv_checks.compare.cache_settings import LONG_PROMPT, CacheSettings
from hybridkv_checks.scenario.default import LONG_ANSWER, SHORT_ANSWER, TAIL, Writer, again
from hybridkv_checks.scenario.records import Conversation, Edges, Request, Round

_IN_FLIGHT = 4
_CROWD = 4


@dataclass(frozen=True)
class CacheScenario:
    """Its rounds follow one another with no reference run between, which would disturb a cache."""

    rounds: Sequence[Round]
    pool_blocks: int | None = None
    """If set, the pool is to have so few blocks that requests evict each other's."""
    needs_a_load: bool = False
    """Any offloader that works must serve something in it, whatever its chunks."""
    is_cut_short: bool = False
    """The context is too short for one of its rounds."""


class CacheWriter(Writer):
    def __init__(self, edges: Edges, rng: random.Random, caches: CacheSettings) -> None:
        super().__init__(edges, rng)
        self._caches = caches
        # With prefix caching off, a recurrent state's block is the whole context.
        self._chunk = caches.chunk if caches.rules.block < edges.max_model_len else self._block

    def write(self, name: str) -> CacheScenario:
        """The scenario has no round if the engine lacks what it is about."""
        scenario = SCENARIOS[name](self)
        rounds = [
            replace(one, conversations=list(filter(self._fits, one.conversations)))
            for one in scenario.rounds
        ]
        whole = [one for one in rounds if one.conversations]
        return replace(scenario, rounds=whole, is_cut_short=len(whole) < len(rounds))

    def block_edges(self) -> CacheScenario:
        ends = {2 * size: f"a block of {size}" for size in sorted(self._edges.block_sizes)}
        rules, smallest = self._caches.rules, min(self._edges.block_sizes)
        for window in self._edges.windows:
            ends.setdefault(-(-window // smallest) * smallest + smallest, f"a window of {window}")
        if rules.match_unit < self._block:
            ends[self._block + rules.match_unit] = f"a match unit of {rules.match_unit}"
        if rules.retention_interval:
            ends[rules.retention_interval] = "a retention interval"
        conversations = []
        for end, name in ends.items():
            for shift, side in ((-1, "before"), (0, "at"), (1, "after")):
                prompt = self._draw(end + shift + rules.lookahead)
                conversations.append(
                    [
                        Request(f"a prompt that ends {side} {name}", prompt),
                        Request(f"a repeat that ends {side} {name}", prompt),
                        Request(f"a hit that ends {side} {name}", prompt + self._draw(TAIL)),
                    ]
                )
        return CacheScenario([Round(conversations, _IN_FLIGHT)])

    def whole_blocks(self) -> CacheScenario:
        """Recurrent state after the last block has absorbed the token that a repeat recomputes."""
        stem = self._draw(3 * self._chunk)
        first = [Request("a prompt of whole blocks", stem[: n * self._chunk]) for n in (1, 3)]
        longer = [self._to_store(stem[: len(one.prompt)]) for one in first]
        repeats = [replace(one, label="whole blocks, again") for one in first]
        rounds = [Round([[*pair] for pair in zip(first, longer, repeats, strict=True)])]
        return CacheScenario([*rounds, *self._returns(first)])

    def generated_answer(self) -> CacheScenario:
        return CacheScenario([Round(self.turns(), _IN_FLIGHT)])

    def branches(self) -> CacheScenario:
        stem = self._draw(2 * self._block + self._block // 2)
        a, b, c = (stem + self._draw(self._block + TAIL) for _ in range(3))
        labelled = {"A": a, "B, a branch of A": b, "C, a third branch": c, "A again, after B": a}
        return CacheScenario(
            [
                Round(
                    [self.shared_prefixes(), [Request(*one) for one in labelled.items()]],
                    _IN_FLIGHT,
                )
            ]
        )

    def twins(self) -> CacheScenario:
        stem = self._draw(3 * self._block)
        twins = [[Request("one of three that fill a prefix at once", stem + self._draw(TAIL))]]
        twins += [twins[0], [replace(twins[0][0], prompt=stem + self._draw(TAIL))]]
        later = Request("a hit on what they filled", stem + self._draw(2 * TAIL))
        return CacheScenario([Round(twins, len(twins)), Round([[later]])])

    def busy_batch(self) -> CacheScenario:
        stored = [self._to_store(self._draw(n * self._chunk)) for n in (1, 2)]
        joiners = [[replace(one, label="a hit that joins a busy batch")] for one in stored]
        if self._caches.offloader:
            stored.append(self._to_store(self._draw(2 * self._chunk)))
            load = replace(self._returning(stored[-1]), label="a load that joins a busy batch")
            joiners.append([load, load])
        leaders = self.leaders()
        busy = Round([*leaders, *joiners], len(leaders) + 2, len(leaders))
        return CacheScenario([Round([stored]), busy])

    def salts(self) -> CacheScenario:
        one = self._to_store(self._draw(2 * self._chunk))
        other = replace(one, label="the same prompt under another salt", salt="other")
        return CacheScenario([Round([[one, other, again(one), again(other)]])])

    def adapters(self) -> CacheScenario:
        plain = self._to_store(self._draw(2 * self._chunk))
        adapted = [
            replace(plain, label="the same prompt under an adapter", adapter=name)
            for name in self._edges.adapters
        ]
        requests = [plain, *adapted, *map(again, [plain, *adapted])]
        return CacheScenario([Round([requests])] if adapted else [])

    def images(self) -> CacheScenario:
        if not (placed := [*self.placed_images(), *self.unclosed_images()]):
            return CacheScenario([])
        repeated: list[Conversation] = [[one, again(one)] for one in placed]
        shared = self.shared_images()
        rounds = [Round([*repeated, *shared], _IN_FLIGHT), Round(self.preempted_image())]
        return CacheScenario([*rounds, *self._returns(shared[-1][:2])])

    def offloaded(self) -> CacheScenario:
        if not self._caches.offloader:
            return CacheScenario([])
        chunk = self._chunk
        short, long = self._to_store(self._draw(chunk)), self._to_store(self._draw(self._long))
        uneven = Request("a prompt that ends inside a block", self._draw(2 * chunk + chunk // 2))
        grown = self._to_store([*short.prompt, *self._draw(3 * chunk - len(short.prompt))])
        stored = [short, long, uneven, grown]
        partly = replace(grown, label="a hit that a load continues", keep_cached=chunk)
        at_once = replace(self._returning(long), label="one of two that load a prefix at once")
        returns = self._returns([long, uneven, grown])
        rounds = [Round([stored]), *returns, Round([[self._returning(short), partly]])]
        rounds.append(Round([[at_once], [at_once]], 2))
        return CacheScenario(rounds, needs_a_load=True)

    def eviction(self) -> CacheScenario:
        """Half a flood leaves some groups' blocks and takes others', and a whole one takes all."""
        stored = [self._to_store(self._draw(n)) for n in (self._long, self._chunk)]
        pool = self._small_pool
        has_attention = "full-attention" in self._caches.kinds
        length = len(stored[0 if has_attention else 1].prompt)
        count = -(-pool // max(self._caches.fewest_cached_blocks(length), 1))

        def flood(requests: int) -> Round:
            fillers = [[Request("fills the pool", self._draw(length), 1)] for _ in range(requests)]
            return Round(fillers)

        back = [replace(one, label="a prompt that returns after its eviction") for one in stored]
        rounds = [Round([stored]), flood(count), Round([back]), flood(count // 2), Round([back])]
        return CacheScenario(rounds, pool, needs_a_load=True)

    def crowd(self) -> CacheScenario:
        """Answers outgrow the pool, so vLLM itself preempts and reuses blocks as they are stored.

        Each answer needs a new block at another step, when a later prompt has just been computed.
        """
        stem, block = self._draw(self._chunk), self._block
        prompts = [stem + self._draw(max(block - 1 - place, 2)) for place in range(_CROWD)]
        first = [Request("one of a crowd", prompt, 2 * SHORT_ANSWER) for prompt in prompts]
        late = [self._to_store(self._draw(2 * self._chunk)) for _ in range(_CROWD)]
        late = [replace(one, label="a prompt that meets a crowd") for one in late]
        both = [[one] for pair in zip(first, late, strict=True) for one in pair]
        repeats = [[again(one)] for (one,) in both]
        pool = 2 * self._caches.most_blocks(len(late[0].prompt) + 2 * SHORT_ANSWER)
        return CacheScenario([Round(both, len(both)), Round(repeats, _IN_FLIGHT)], pool)

    def preemption(self) -> CacheScenario:
        conversations = [self.preempted()]
        if self._caches.offloader:
            request = replace(
                self._to_store(self._draw(2 * self._chunk)),
                label="a preempted request that has to load",
                new_tokens=2 * SHORT_ANSWER,
                preempt_at=SHORT_ANSWER,
                keep_cached=0,
            )
            # The step that ends this prompt also fills its first block.
            prompt = self._to_store(self._draw(self._chunk)).prompt
            at_once = replace(request, prompt=prompt, preempt_at=1)
            conversations += [[request], [replace(at_once, label="preempted in its store")]]
        return CacheScenario([Round(conversations)])

    def aborts(self) -> CacheScenario:
        left = Request("an aborted request", self._draw(self._block + TAIL), LONG_ANSWER)
        after = "the same prompt, after its abort"
        rounds = [Round([[replace(left, hangs_up=True), Request(after, left.prompt)]])]
        if self._caches.offloader:
            stored, loaded = (self._to_store(self._draw(2 * self._chunk)) for _ in range(2))
            in_store = replace(stored, label="aborted in its store", new_tokens=LONG_ANSWER)
            in_load = replace(self._returning(loaded), label="aborted in its load")
            aborted = [
                replace(in_store, aborted_in_store=True),
                replace(in_load, aborted_in_load=True),
            ]
            later = [replace(one, label=after) for one in (stored, loaded)]
            rounds += [Round([[loaded, *aborted]]), *self._returns(later)]
        return CacheScenario(rounds)

    @property
    def _long(self) -> int:
        wanted = max(-(-LONG_PROMPT // self._chunk), 3)
        fitting = (self._edges.max_model_len - SHORT_ANSWER) // self._chunk
        return max(min(wanted, fitting), 1) * self._chunk

    @property
    def _small_pool(self) -> int:
        return self._caches.most_blocks(self._long + SHORT_ANSWER) * 5 // 4

    def _to_store(self, blocks: list[int]) -> Request:
        """Returns the shortest request that leaves a checkpoint at the end of these blocks."""
        return Request("a prompt to cache", blocks + self._draw(1 + self._caches.rules.lookahead))

    def _returning(self, request: Request) -> Request:
        return replace(request, keep_cached=0)

    def _returns(self, stored: Sequence[Request]) -> list[Round]:
        """Each loads twice, since that tells a wrong store from a wrong load."""
        if not self._caches.offloader:
            return []
        pause = Request("gives the stores time to end", self._draw(TAIL), SHORT_ANSWER)
        back = [replace(self._returning(one), label=f"{one.label}, offloaded") for one in stored]
        return [Round([[pause, *back, *back]])]


SCENARIOS: dict[str, Callable[[CacheWriter], CacheScenario]] = {
    "block-edges": CacheWriter.block_edges,
    "whole-blocks": CacheWriter.whole_blocks,
    "generated-answer": CacheWriter.generated_answer,
    "branches": CacheWriter.branches,
    "twins": CacheWriter.twins,
    "busy-batch": CacheWriter.busy_batch,
    "salts": CacheWriter.salts,
    "adapters": CacheWriter.adapters,
    "images": CacheWriter.images,
    "offloaded": CacheWriter.offloaded,
    "preemption": CacheWriter.preemption,
    "aborts": CacheWriter.aborts,
    "eviction": CacheWriter.eviction,
    "crowd": CacheWriter.crowd,
}
WITH_HITS = (
    "block-edges",
    "whole-blocks",
    "branches",
    "twins",
    "busy-batch",
    "salts",
    "adapters",
    "images",
)
"""Any prefix cache that works must serve something in each of these."""
OF_OFFLOADERS = ("whole-blocks", "offloaded", "preemption", "aborts", "eviction")
"""A check of a pair sends these to each engine that has an offloader."""
