"""A workload says which prompts to send, how many at once, and for how long."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.errors import UsageError
from hybridkv.launch import PairPlan
from hybridkv_checks.scenario.caches import SCENARIOS
from hybridkv_checks.scenario.prompts import Prompt
from hybridkv_checks.scenario.records import Round
from hybridkv_checks.wording import listed

# The probe's captures may take this many bytes in each engine.
DEFAULT_MEMORY_BUDGET = 4 << 30


@dataclass(frozen=True, kw_only=True)
class Workload:
    """With neither `lengths` nor `prompts`, it is the default scenario.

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
    allow: Sequence[str] = ()
    """These known bugs of vLLM are warnings, on the requests that meet their condition."""
    scenarios: Sequence[str] = ()
    """`verify_cache` sends only these of its scenarios."""
    rounds: Sequence[Round] = ()
    """These go in place of any other scenario, under one salt, to engines that carry the probe."""
    pool_requests: float = 0
    """Unless 0, an engine alone has blocks for only so many of the longest request of `rounds`."""

    def __post_init__(self) -> None:
        check_allowed(self.allow)
        if unknown := [name for name in self.scenarios if name not in SCENARIOS]:
            hint = f"There are {listed(SCENARIOS, len(SCENARIOS))}."
            raise UsageError(f"There is no scenario {unknown[0]!r}.", hint)
        counts = [("concurrency", self.concurrency), ("requests", self.requests)]
        for name, count in [*counts, *(("lengths", length) for length in self.lengths)]:
            if count is not None and count < 1:
                raise UsageError(f"--{name} must be 1 or more, not {count}.")
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise UsageError(f"--duration must be more than 0 seconds, not {self.duration:g}.")

    @property
    def is_default(self) -> bool:
        return not (self.lengths or self.prompts or self.rounds)

    @property
    def ends_within_a_round(self) -> bool:
        """Whether the rest of a round goes unjudged once one of its requests has failed."""
        return self.until_fail and bool(self.rounds)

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


def check_allowed(names: Sequence[str], option: str = "--allow") -> None:
    allowable = [bug.name for bug in KNOWN_BUGS.values() if bug.effect == "wrong-state"]
    for name in names:
        if name not in allowable:
            raise UsageError(
                f"{option} {name} is no known bug that delivers wrong state.",
                f"Those are {listed(allowable, len(allowable))}.",
            )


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
