"""Reads the reply to a completion, whole or streamed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Token(NamedTuple):
    chosen: int
    logprobs: dict[int, float]
    """These are the logprobs of the likeliest few tokens, and of the chosen one."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    answer: list[Token]
    """It is empty unless logprobs were asked for."""
    prompt_logprobs: list[Mapping[str, Any] | None]
    kv_transfer_params: dict[str, Any] | None
    cached_tokens: int | None
    """The prompt tokens that the engine did not compute, if it was started to report them."""
    reply: Mapping[str, Any] = field(default_factory=dict)
    """This is the whole reply as it came, or the last event of a stream."""

    @classmethod
    def of(cls, events: Sequence[Mapping[str, Any]]) -> "Completion":
        """A reply that was not streamed is one event."""
        choices = [event["choices"][0] for event in events if event["choices"]]
        ids = [token for choice in choices for token in choice.get("token_ids") or ()]
        tops = [top for choice in choices for top in _top_logprobs(choice.get("logprobs") or {})]
        # Where the prompt's logprobs were asked for, vllm-router puts P's before D's.
        tops = tops[max(len(tops) - len(ids), 0) :]
        return cls(
            token_ids=ids,
            answer=[
                Token(chosen, {_token_id(name): _number(value) for name, value in top.items()})
                for chosen, top in zip(ids, tops, strict=False)
            ],
            prompt_logprobs=choices[0].get("prompt_logprobs")
            or events[0].get("prompt_logprobs")
            or [],
            kv_transfer_params=events[-1].get("kv_transfer_params"),
            cached_tokens=cached_tokens(events[-1]),
            reply=events[-1],
        )

    def predicted(self, prompt: Sequence[int], start: int) -> list[Token]:
        """What the engine made of each token of `prompt` from `start` on, and then its answer."""
        known = [
            Token(token, {int(name): _number(entry["logprob"]) for name, entry in top.items()})
            for token, top in zip(prompt[start:], self.prompt_logprobs[start:], strict=False)
            if top
        ]
        return known + self.answer


def cached_tokens(reply: Mapping[str, Any]) -> int | None:
    details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
    return details.get("cached_tokens")


def _top_logprobs(logprobs: Mapping[str, Any]) -> list[Mapping[str, float | None]]:
    """A chat, and a request with images, list their logprobs in another form than a completion."""
    of_a_chat = [
        {
            entry["token"] if "token" in entry else str(entry["token_id"]): entry["logprob"]
            for entry in (token, *token["top_logprobs"])
        }
        for token in logprobs.get("content") or ()
    ]
    return [*of_a_chat, *logprobs.get("top_logprobs", ())]


def _token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def _number(value: float | None) -> float:
    """A stream writes NaN as null."""
    return math.nan if value is None else float(value)
