"""The id that a request came with, out of the one that vLLM gives it.

That is [CHOICE_][ENDPOINT-]ID[-PROMPT][-RANDOM], where only completions number their prompts.
"""

import re
from typing import NamedTuple

_ENDPOINT = re.compile(r"\A(cmpl|chatcmpl|generate-tokens)-")
_PARTS = re.compile(r"(?:(\d{1,9})_)?(.*?)(-[0-9a-f]{8})?", re.DOTALL)
_NUMBERED = re.compile(r"(cmpl-.*)-(\d{1,9})", re.DOTALL)


class Name(NamedTuple):
    # The id that all of a request's siblings share, with and without the endpoint's prefix.
    key: str
    bare: str
    choice: int | None
    prompt: int

    def answers_to(self, key: str) -> bool:
        """Matches only the whole id, since other requests may share a part of it."""
        return key in (self.key, self.bare)


def name_of(request_id: str) -> Name:
    parts = _PARTS.fullmatch(request_id)
    assert parts, "every text matches"
    choice, key, prompt = parts[1], parts[2], 0
    if numbered := _NUMBERED.fullmatch(key):
        key, prompt = numbered[1], int(numbered[2])
    return Name(key, _ENDPOINT.sub("", key), int(choice) if choice else None, prompt)
