"""What one rank saw of a request's state, from its first step to its last.

A bundle is some parts of one cache group that are read together. A row has a fingerprint for each
head of a bundle's parts, in order, and belongs to one token: it is that token's K/V, or the
recurrent state that has absorbed that token and all before it.
"""

import msgspec
import numpy as np

from hybridkv.probe.caches.calls import Admission
from hybridkv.state.address import Span


class Rows(msgspec.Struct, frozen=True):
    """The rows of one bundle for consecutive tokens."""

    bundle: int
    start: int
    stop: int
    row_bytes: int
    """One row stands for so many bytes of state."""
    data: bytes

    def values(self) -> np.ndarray:
        return np.frombuffer(self.data, "<i8").reshape(self.stop - self.start, -1)


class Forward(msgspec.Struct, frozen=True):
    """One step of the request. It computed the tokens `[start, stop)`, and dropped the rest."""

    start: int
    stop: int
    scheduled: int
    drafts: int
    """How many of the scheduled tokens were drafts, or placeholders for them."""
    beside_decoding: bool
    """Another request in the batch was past its prompt."""


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """State of one part that a step did not find as the request had left it."""

    part: int
    """An index into the rank's parts."""
    heads: list[int]
    tokens: Span
    step: int
    right_at: int
    """The last step that found it right, or else the one that wrote it."""
    absorbed: int | None = None
    """How many tokens recurrent state had absorbed, if the step began at another."""


class Stint(msgspec.Struct, kw_only=True):
    """The steps from a request's start, or from its resumption, to its end or preemption."""

    tokens: list[int]
    first_step: int
    """A request's steps on one engine count from 1, over all of its stints."""
    admission: Admission = msgspec.field(default_factory=Admission)
    steps: list[Forward] = []
    restored: list[Rows] = []
    """The live state that the first step began from."""
    written: list[Rows] = []
    changes: list[Change] = []
    """All that had changed at the first step which found anything changed."""
    bytes_rechecked: int = 0


class History(msgspec.Struct, kw_only=True):
    """That of a user's request has neither tokens nor rows."""

    bundles: list[list[int]]
    stints: list[Stint]
