"""A workload says which prompts to send, how many at once, and for how long."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.launch import PairPlan
from hybridkv_checks.scenario.prompts import Prompt

# The probe's captures may take this many bytes in each engine.
DEFAULT_MEMORY_BUDGET = 4 << 30
# Toys and most real vocabularies keep special tokens at one end or the other.
_SPECIAL_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Workload:
    """With neither `lengths` nor `prompts`, the prompts sit on the edges of the pair's layout.

    The prompts are sent once, unless `requests`, `duration` (seconds) or `until_fail` asks for
    more. The run then ends at whichever of those comes first.
    """

    lengths: Sequence[int] = ()
    prompts: Sequence[Prompt] = ()
    concurrency: int = 1
    requests: int | None = None
    duration: float | None = None
    until_fail: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        counts = [("concurrency", self.concurrency), ("requests", self.requests)]
        for name, count in [*counts, *(("lengths", length) for length in self.lengths)]:
            if count is not None and count < 1:
                raise UsageError(f"--{name} must be 1 or more, not {count}.")
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise UsageError(f"--duration must be more than 0 seconds, not {self.duration:g}.")

    @property
    def repeats(self) -> bool:
        return self.until_fail or self.requests is not None or self.duration is not None

    def check_against(self, plan: PairPlan) -> None:
        """Refuses what is known not to fit, before any engine starts."""
        for length in self.lengths:
            check_length("--lengths", length, plan.max_model_len)
        limit, tokenizer = plan.max_model_len, cache(lambda: _local_tokenizer(plan))
        for prompt in self.prompts:
            if tokens := prompt.token_ids:
                check_tokens(prompt.label, tokens, limit, plan.vocab_size)
            elif limit is not None:
                least = _least_tokens(_plain_text(prompt), limit, tokenizer)
                check_length(prompt.label, least, limit, at_least=True)


@dataclass(frozen=True, kw_only=True)
class Edges:
    """A pair's behaviour changes at these sizes."""

    block_sizes: frozenset[int]
    windows: frozenset[int]
    chunk: int
    max_model_len: int
    vocab_size: int
    draft_counts: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Case:
    label: str
    tokens: list[int]


def check_length(label: str, length: int, limit: int | None, *, at_least: bool = False) -> None:
    if limit is not None and length >= limit:
        count = f"at least {length:,}" if at_least else f"{length:,}"
        raise UsageError(
            f"{label}: a prompt of {count} tokens does not fit "
            f"the context of {limit:,}, which must also hold one new token.",
            "Shorten it, or raise the context with `-- --max-model-len N`.",
        )


def check_tokens(label: str, tokens: list[int], limit: int | None, vocab_size: int | None) -> None:
    if not tokens:
        raise UsageError(f"{label}: the prompt has no tokens.")
    check_length(label, len(tokens), limit)
    if vocab_size is not None and max(tokens) >= vocab_size:
        raise UsageError(
            f"{label}: token id {max(tokens)} is outside the vocabulary of {vocab_size:,}."
        )


def random_tokens(rng: random.Random, length: int, vocab_size: int) -> list[int]:
    margin = int(vocab_size * _SPECIAL_SHARE)
    return rng.choices(range(margin, vocab_size - margin), k=length)


def edge_cases(edges: Edges, rng: random.Random) -> tuple[list[Case], list[str]]:
    """Returns the default prompts, and the labels of those that the context is too short for."""
    labels = {1: "one token", 2: "two tokens"}

    def around(length: int, name: str) -> None:
        for shift, side in ((-1, "one below"), (0, "exactly"), (1, "one above")):
            labels.setdefault(length + shift, f"{side} {name}")

    for size in sorted(edges.block_sizes):
        around(size, f"a block of {size}")
    for drafts in sorted(edges.draft_counts):
        # A prefill of this length has the shape of a step that verifies drafts.
        around(drafts + 1, f"a draft count of {drafts} plus one")
    for window in sorted(edges.windows):
        around(window, f"a window of {window}")
        for size in sorted(edges.block_sizes):
            around(window + size, f"a window of {window} plus a block of {size}")
    block = max(edges.block_sizes)
    labels.setdefault(2 * edges.chunk + block // 2 + 1, "several prefill chunks")

    def draw(length: int) -> list[int]:
        return random_tokens(rng, length, edges.vocab_size)

    cases = [Case(label, draw(length)) for length, label in sorted(labels.items()) if length]
    # One token past a block's end, a repeat can be a full hit; its extension is a partial one.
    first = draw(2 * block + 1)
    extended = first + draw(block + block // 2)
    cases += [Case("a prompt to repeat", first), Case("a repeated prompt", first)]
    cases += [Case("an extended prompt", extended), Case("an extended prompt, again", extended)]
    fitting = [case for case in cases if len(case.tokens) < edges.max_model_len]
    return fitting, [case.label for case in cases if len(case.tokens) >= edges.max_model_len]


def _least_tokens(text: str, limit: int, tokenizer: Callable[[], Any]) -> int:
    """Returns a lower bound on the text's tokens, which is 0 unless it may reach `limit`."""
    # A token holds a byte or more, and a tokenizer may put a space before the text.
    if len(text.encode(errors="replace")) + 1 >= limit and (loaded := tokenizer()) is not None:
        with suppress(Exception):
            return len(loaded.encode(text, add_special_tokens=False))
    return 0


def _local_tokenizer(plan: PairPlan) -> Any:
    """Loads the model's tokenizer.json. Returns None where that is not at hand, or not used."""
    if any("--tokenizer" in command.argv for command in plan.commands):
        return None
    from tokenizers import Tokenizer

    if plan.config.model.startswith("toy:"):
        from hybridkv.toys import get_toy

        get_toy(plan.config.model.removeprefix("toy:")).build()
    # The library raises plain Exception. Whatever it is, the engine's own count comes later.
    with suppress(Exception):
        folder = Path(plan.model_path)
        tokenizer = (
            Tokenizer.from_file(str(folder / "tokenizer.json"))
            if folder.is_dir()
            else Tokenizer.from_pretrained(plan.model_path)
        )
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    return None


def _plain_text(prompt: Prompt) -> str:
    if isinstance(prompt.content, str):
        return prompt.content
    # A chat template may drop earlier turns' text, but it keeps the last turn's.
    last = prompt.content[-1]
    content = last.get("content") if isinstance(last, dict) else None
    return content.strip() if isinstance(content, str) else ""
