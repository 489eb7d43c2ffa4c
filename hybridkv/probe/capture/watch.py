"""The instruction that a request carries to the probe, in `vllm_xargs`.

It travels in the body, since a router replaces request ids. It is signed with the probe's token,
so that an ordinary client can neither fill the probe's memory nor change its own chunks.
"""

import hmac
import os
from typing import Any, Literal

import msgspec

from hybridkv.errors import UsageError
from hybridkv.probe.caches.calls import CacheOrders
from hybridkv.probe.settings import TOKEN_VARIABLE

WATCH_ARGUMENT = "hybridkv_watch"
MAX_WATCH_BYTES = 256 << 10

Stage = Literal["prefilled", "arrived", "resumed", "stepped", "finished"]
"""When state is captured:

    prefilled   after the step that ends the prompt
    arrived     when the connector reports the load done
    resumed     just before the first forward from `resume_at` on
    stepped     after the step that reaches `step_to`: what it wrote, and its output
    finished    after the last step, or that which reaches `step_to`: K/V from `answer_from` on,
                recurrent state and output. With drafts, only that step's first token counts
"""


class Arrival(msgspec.Struct, frozen=True, kw_only=True):
    """A request's place in a group that an engine lets in step by step, once all have come."""

    group: str
    size: int
    place: int
    step: int
    """The scheduler sees the request when it has planned so many steps for the group."""


class Watch(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    tag: str
    stages: tuple[Stage, ...]
    memory_budget: int
    """The most bytes that each rank may hold in captures, over all requests of this owner."""
    first_leg_stages: tuple[Stage, ...] | None = None
    """The stages that P captures instead of `stages`, if a router sends both engines one watch."""
    cuts: tuple[int, ...] = ()
    """Positions at which a prefill chunk must end."""
    resume_at: int = 0
    step_to: int = 0
    answer_from: int | None = None
    """The default is the prompt's last token."""
    history: bool = False
    """Whether to follow the state through every step, by fingerprints."""
    preempt_at: int = 0
    """Unless 0, the request is preempted once, when it has generated so many tokens."""
    arrival: Arrival | None = None
    cache: CacheOrders | None = None
    """This is set where the request goes to one engine alone, to try its caches."""
    owner: str = ""
    """Names the client. Each has its own budget, so a dead one's captures cost others nothing."""
    keep_seconds: float = 900
    """Captures are dropped this long after the request's last step, or the last call for them."""
    sampled: bool = False
    """The request is a user's. It is only read, and its values never leave the engine."""

    @property
    def poisons(self) -> bool:
        return (bool(self.stages) or self.history) and not self.sampled

    def sign(self, token: str) -> str:
        body = msgspec.json.encode(self)
        signed = f"{_signature(token, body)}.{body.decode()}"
        if len(signed) > MAX_WATCH_BYTES:
            raise UsageError(f"A watch may have {MAX_WATCH_BYTES:,} bytes, not {len(signed):,}.")
        return signed


def watch_of(sampling_params: Any) -> Watch | None:
    """The request's watch, if it has one that was signed with this engine's token."""
    arguments = getattr(sampling_params, "extra_args", None) or {}
    text = arguments.get(WATCH_ARGUMENT)
    if not isinstance(text, str) or len(text) > MAX_WATCH_BYTES:
        return None
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return None
    signature, _, body = text.encode(errors="replace").partition(b".")
    if not hmac.compare_digest(signature, _signature(token, body).encode()):
        return None
    try:
        watch = msgspec.json.decode(body, type=Watch)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    leg = arguments.get("kv_transfer_params")
    if watch.first_leg_stages is not None and isinstance(leg, dict) and leg.get("do_remote_decode"):
        return msgspec.structs.replace(watch, stages=watch.first_leg_stages)
    return watch


def _signature(token: str, body: bytes) -> str:
    return hmac.new(os.fsencode(token), body, "sha256").hexdigest()
