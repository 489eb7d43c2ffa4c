"""A scenario is data: rounds of conversations, each of requests that follow one another."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from hybridkv.client.engine import Prompt
from hybridkv.client.images import Image, ImageForm
from hybridkv.probe.capture.watch import Arrival

# Toys and most real vocabularies keep special tokens at one end or the other.
_SPECIAL_SHARE = 0.05

Legs = Literal["both", "prefill", "decode"]
"""A request goes to P and then to D, or to one of them alone."""


@dataclass(frozen=True)
class Request:
    label: str
    prompt: Prompt
    new_tokens: int = 4
    """Even a short answer makes one request end while another one's state arrives."""
    legs: Legs = "both"
    follows: bool = False
    """Its prompt comes after the last request's prompt and answer, as in a second turn."""
    dropped: int = 0
    """If it follows, the client has cut so many tokens from the start of that answer."""
    hangs_up: bool = False
    """The client leaves once the answer has begun."""
    preempt_at: int = 0
    """Unless 0, the probe has D preempt it when it has generated so many tokens."""
    arrival: Arrival | None = None
    """If set, the probe keeps it from each engine's scheduler until that step."""
    first_step: bool = False
    """Whether the state at D's first step is always held to runs with the same chunks too."""
    aborted_in_load: bool = False
    """The probe aborts it while its state arrives. A table scan knows it by a mark in its id."""
    aborted_in_store: bool = False
    """The probe aborts it in the step that ends its prompt, when an offloader begins to store."""
    keep_cached: int | None = None
    """If set, the probe evicts its blocks beyond so many tokens from the prefix cache."""
    salt: str = ""
    """This is added to the round's salt."""
    adapter: str = ""
    images: tuple[Image, ...] = ()
    """The prompt has their tokens. A request with any neither follows, is followed nor hangs up."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """These fields override the runner's own, in the leg that answers."""

    @property
    def length(self) -> int:
        return len(self.prompt)

    @property
    def ends_in_image(self) -> bool:
        return any(image.content.stop == self.length for image in self.images)

    @property
    def is_aborted(self) -> bool:
        return self.hangs_up or self.aborted_in_load or self.aborted_in_store

    @property
    def namespace(self) -> str:
        """Within a round, only requests that agree in this may share state."""
        return f"{self.salt}/{self.adapter}"


Conversation = Sequence[Request]


@dataclass(frozen=True)
class Round:
    """Nothing is in flight between two rounds, so that is when references run."""

    conversations: Sequence[Conversation]
    in_flight: int = 1
    leaders: int = 0
    """The other conversations wait until each of the first so many is being answered."""
    salt: str = ""
    """Requests can hit each other's cached state only if their rounds have the same."""

    @property
    def requests(self) -> list[Request]:
        return [request for conversation in self.conversations for request in conversation]

    def first(self, requests: int) -> "Round":
        """Returns the round with no more than so many requests."""
        kept = []
        for conversation in self.conversations:
            if requests > 0:
                kept.append(conversation[:requests])
            requests -= len(conversation)
        return replace(self, conversations=kept)


@dataclass(frozen=True, kw_only=True)
class Edges:
    """A pair's behaviour changes at these sizes, and with these inputs."""

    block_sizes: frozenset[int]
    windows: frozenset[int]
    chunk: int
    max_model_len: int
    vocab_size: int
    draft_counts: frozenset[int] = frozenset()
    adapters: tuple[str, ...] = ()
    images: tuple[ImageForm, ...] = ()
    """These are the forms of image that the engines take, the shortest first."""
    unclosed_image: ImageForm | None = None
    """With this form, a prompt's last token can be the image's own."""
    most_images: int = 0


class SizedRequest(Protocol):
    @property
    def length(self) -> int: ...
    @property
    def new_tokens(self) -> int: ...
    @property
    def follows(self) -> bool: ...
    @property
    def dropped(self) -> int: ...


def longest_of(conversation: Sequence[SizedRequest]) -> list[int]:
    """Returns the most tokens that each request can come to, with its answer."""
    lengths: list[int] = []
    for request in conversation:
        earlier = lengths[-1] - request.dropped if request.follows else 0
        lengths.append(earlier + request.length + request.new_tokens)
    return lengths


def random_tokens(rng: random.Random, length: int, vocab_size: int) -> list[int]:
    margin = int(vocab_size * _SPECIAL_SHARE)
    return rng.choices(range(margin, vocab_size - margin), k=length)
