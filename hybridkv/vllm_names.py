"""Internals that vLLM names differently from one release to the next. It imports no vLLM."""

from typing import Any

# The scheduler's last word on a chunk's length, in 0.35 and in 0.36.
CHUNK_LIMITERS = ("_reserve_prefill_lookahead", "_clip_prefill_chunk_end")


def spelling(owner: object, names: tuple[str, ...]) -> str:
    """The name that `owner` has, or else the first, so that its absence is reported as usual."""
    return next((name for name in names if hasattr(owner, name)), names[0])


def state_alignment(spec: Any) -> int:
    """The bytes to which each state tensor is aligned in a `MambaSpec`'s page."""
    return int(getattr(spec, spelling(spec, ("state_alignment", "component_alignment"))))
