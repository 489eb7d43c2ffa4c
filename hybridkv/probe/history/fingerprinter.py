"""Takes fingerprints of a request's state during a step. Needs torch, and never vLLM.

Nothing here waits for the device. With drafts under async scheduling the host knows a request's
position only as an upper bound, so positions stay tensors until the step has ended.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hybridkv.probe.history.log import Bundle
from hybridkv.state.fingerprint import fingerprints, keys
from hybridkv.state.paged import PagedPart
from hybridkv.state.values import POISON_BYTE

RECHECKED_TOKENS = 512
"""A step rereads at most so many of the earlier tokens, so that the work stays linear."""
# The products of so many tokens take 16 MiB for 8 heads of 128.
_TOKENS_AT_ONCE = 2048


class StateUse(NamedTuple):
    """How the kernels of one cache group take a request's recurrent state in one step."""

    accepted: Tensor | None = None
    """Set if they verify drafts: how many tokens they take the last step to have accepted."""
    checkpoint: tuple[Tensor, Tensor] | None = None
    """If they save a state inside a chunk: after how many of its tokens, and into which block."""


@dataclass(frozen=True, kw_only=True)
class Position:
    """Where a request stands in a step. Each tensor holds one value."""

    start: Tensor
    length: Tensor
    """The tokens that the kernels see, drafts included."""
    most_start: int
    scheduled: int
    tables: Sequence[Tensor]
    state_uses: Mapping[int, StateUse] = field(default_factory=dict)


class DeviceRead(NamedTuple):
    bundle: int
    tokens: Tensor
    values: Tensor


class Fingerprinter:
    def __init__(self, parts: Sequence[PagedPart], *, prefix_caching: bool, drafts: int) -> None:
        self._prefix_caching, self._drafts = prefix_caching, drafts
        self.slack = 2 * (drafts + 1) if drafts else 0
        """The host's upper bound lies at most so far beyond a request's position."""
        alike: dict[object, list[int]] = defaultdict(list)
        for index, paged in enumerate(parts):
            part, place = paged.part, paged.placement
            # Nobody knows which bytes of an opaque block belong to which token.
            if part.is_recurrent or not part.packing:
                reach = part.window, part.is_chunked, part.lookahead
                alike[place.group, place.kernel_block_size, reach] += [index]
                keys(part.lanes * _rows_per_head(paged), paged.pages.device)
        self._paged = [[parts[index] for index in indices] for indices in alike.values()]
        self.bundles = [
            Bundle(
                indices,
                [paged.part for paged in members],
                sum(paged.nbytes((0, _rows_per_head(paged))) for paged in members),
            )
            for indices, members in zip(alike.values(), self._paged, strict=True)
        ]

    def entering_states(self, at: Position) -> list[DeviceRead]:
        """Reads recurrent state from where this step's kernels will. Call before the forward."""
        reads = []
        for bundle, members in self._recurrent():
            accepted = self._use(members[0], at).accepted
            drafts = torch.zeros_like(at.start) if accepted is None else accepted - 1
            values = self._states(members, at, drafts)
            reads.append(DeviceRead(bundle, at.start - 1, values))
        return reads

    def left_states(self, at: Position) -> list[DeviceRead]:
        """Reads the state after each token that may be the last one accepted.

        Call before sampling, after which vLLM moves states about.
        """
        reads = []
        for bundle, members in self._recurrent():
            use = self._use(members[0], at)
            if use.checkpoint:
                offset, block = use.checkpoint
                saved = [paged.read_states(block, block) for paged in members]
                # An offset of 0 stands for no checkpoint, and its token lies before the step.
                reads.append(DeviceRead(bundle, at.start + offset - 1, _joined(saved)))
            count = 1 if use.accepted is None else self._drafts + 1
            drafts = torch.arange(count, device=at.start.device)
            tokens = at.length - 1 if use.accepted is None else at.start + drafts
            values = self._states(members, at, drafts)
            reads.append(DeviceRead(bundle, tokens, values))
        return reads

    def own_block(self, paged: PagedPart, at: Position) -> Tensor:
        """The block of the state with no draft in it."""
        return at.tables[paged.placement.group][self._column(paged, at)]

    def _states(self, members: Sequence[PagedPart], at: Position, drafts: Tensor) -> Tensor:
        """Returns a row for the state with each of so many `drafts` in it."""
        table, column = at.tables[members[0].placement.group], self._column(members[0], at)
        block, scratch = table[column], table[(column + drafts).clamp(max=len(table) - 1)]
        return _joined([paged.read_states(block, scratch, drafts) for paged in members])

    def _column(self, paged: PagedPart, at: Position) -> Tensor:
        """vLLM moves the state to the column of the step's last token before the forward."""
        if self._prefix_caching:
            return (at.length - 1) // paged.placement.block_size
        return torch.zeros_like(at.length)

    def attention(
        self, at: Position, step: int, *, whole: bool, of_drafter: bool
    ) -> tuple[list[DeviceRead], list[DeviceRead]]:
        """Returns earlier tokens' K/V, and this step's. Call after the layers have run.

        A request can hit blocks that its neighbour fills in the same forward pass, so even the
        earlier tokens cannot be read sooner. Unless `whole`, they are read in turns.
        """
        held, written = [], []
        for bundle, members in enumerate(self._paged):
            part = members[0].part
            if part.is_recurrent or bool(part.lookahead) != of_drafter:
                continue
            first = part.first_live_token(max(at.most_start - self.slack, 0))
            spans = [(first, at.most_start)]
            if not whole and (turns := -(-(at.most_start - first) // RECHECKED_TOKENS)) > 1:
                turn = first + step % turns * RECHECKED_TOKENS
                spans = [(turn, min(turn + RECHECKED_TOKENS, at.most_start))]
                if part.window:
                    # These tokens are about to leave the window, so their turn would never come.
                    stays = part.first_live_token(at.most_start + at.scheduled)
                    spans.append((first, min(stays, at.most_start)))
            earlier = [torch.arange(*span, device=at.start.device) for span in spans]
            own = torch.arange(-part.lookahead, self.most_tokens(at), device=at.start.device)
            tokens = torch.cat([*earlier, at.start + own])
            values = self._tokens(members, at.tables[members[0].placement.group], tokens)
            held.append(DeviceRead(bundle, tokens[: -len(own)], values[: -len(own)]))
            written.append(DeviceRead(bundle, tokens[-len(own) :], values[-len(own) :]))
        return held, written

    def most_tokens(self, at: Position) -> int:
        """Adaptive verification deals drafts out on the device, so the host's count may be low."""
        return max(at.scheduled, self._drafts + 1)

    def _tokens(self, members: Sequence[PagedPart], table: Tensor, tokens: Tensor) -> Tensor:
        size = members[0].placement.block_size
        pieces = []
        for piece in tokens.clamp(0, len(table) * size - 1).split(_TOKENS_AT_ONCE):
            slots = members[0].slots(table, piece)
            pieces.append(_joined([paged.read_slots(slots) for paged in members]))
        return torch.cat(pieces)

    def _recurrent(self) -> list[tuple[int, list[PagedPart]]]:
        return [(bundle, m) for bundle, m in enumerate(self._paged) if m[0].part.is_recurrent]

    def _use(self, paged: PagedPart, at: Position) -> StateUse:
        return at.state_uses.get(paged.placement.group, StateUse())


def poison_fingerprint(paged: PagedPart) -> int:
    """Returns the fingerprint of a head that a load has left as the probe poisoned it."""
    size = paged.part.lanes * _rows_per_head(paged) * paged.pages.element_size()
    head = torch.full((1, 1, size), POISON_BYTE, dtype=torch.uint8)
    return int(fingerprints(head.view(paged.pages.dtype)))


def _rows_per_head(paged: PagedPart) -> int:
    return paged.pages.shape[3] if paged.part.is_recurrent else 1


def _joined(values: Sequence[Tensor]) -> Tensor:
    return torch.cat([fingerprints(part) for part in values], dim=1)
