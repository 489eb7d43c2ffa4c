"""The id that a request came with, out of the one that vLLM gives it.

That is [CHOICE_]KEY[-RANDOM]. The endpoints that pass `kv_transfer_params` on have these keys:

    cmpl-ID-PROMPT        /v1/completions
    chatcmpl-ID           /v1/chat/completions, /v1/messages and /cohere/v2/chat
    chatcmpl-ID_PROMPT    /v1/chat/completions/batch
    generate-tokens-ID    /inference/v1/generate
    ID_TURN               /v1/responses

ID is the header X-Request-Id, which /v1/responses alone ignores. Any ID may itself end in _NUMBER.
"""

import re
from dataclasses import dataclass

_ENDPOINT = re.compile(r"\A(cmpl|chatcmpl|generate-tokens)-")
_PARTS = re.compile(r"(?:(\d{1,9})_)?((.*?)(?:-[0-9a-f]{8})?)", re.DOTALL)
_LISTED = re.compile(r"(cmpl-.*)-(\d{1,9})", re.DOTALL)
_NUMBERED = re.compile(r"(?!generate-tokens-)(.*)_(\d{1,9})", re.DOTALL)
_FROM_VLLM_ROUTER = re.compile(r"chatcmpl-___prefill_addr_.*_[0-9a-f]{32}")


@dataclass(frozen=True)
class Name:
    # The id that all of a request's siblings share, with the endpoint's prefix.
    key: str
    # The key less any _NUMBER at its end, and that number.
    stem: str
    number: int | None
    # vLLM's id for the prompt, which is random and is shared by its `n` choices.
    parent: str
    choice: int | None
    # The place in a completion's list of prompts.
    prompt: int

    def answers_to(self, key: str) -> bool:
        """Matches only the whole id, since other requests may share a part of it."""
        return _spells(key, self.key) or _spells(key, self.stem)

    def prompt_under(self, key: str) -> int:
        """The prompt's place in the request `key`. Only the key tells a batch from a chat."""
        return (self.number or 0) if self._is_chat and _spells(key, self.stem) else self.prompt

    @property
    def is_response(self) -> bool:
        return self.number is not None and not self._is_chat

    @property
    def is_batch(self) -> bool:
        """True only where it is certain: the ids that vllm-router makes never end in a number."""
        return self.number is not None and bool(_FROM_VLLM_ROUTER.fullmatch(self.stem))

    @property
    def _is_chat(self) -> bool:
        return self.key.startswith("chatcmpl-")


def name_of(request_id: str) -> Name:
    parts = _PARTS.fullmatch(request_id)
    assert parts, "every text matches"
    choice, parent, key = int(parts[1]) if parts[1] else None, parts[2], parts[3]
    if listed := _LISTED.fullmatch(key):
        return Name(listed[1], listed[1], None, parent, choice, int(listed[2]))
    if numbered := _NUMBERED.fullmatch(key):
        return Name(key, numbered[1], int(numbered[2]), parent, choice, 0)
    return Name(key, key, None, parent, choice, 0)


def _spells(given: str, key: str) -> bool:
    return given in (key, _ENDPOINT.sub("", key))
