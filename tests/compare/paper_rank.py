"""One request on a made-up rank, whose state is a function of its tokens and of nothing else."""

import zlib

import torch

from hybridkv.client.probe import Trace
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.capture.recorder import LifeRow, Recorder
from hybridkv.probe.capture.watch import Watch
from hybridkv.probe.history.fingerprinter import Position, StateUse
from hybridkv_checks.compare.history import Leg
from tests.client.stand_ins import facts
from tests.state.pools import Layout, Model, Rank

WATCH = Watch(tag="tag", stages=("finished",), history=True, memory_budget=1 << 30)
PLAIN = Layout()
_MOST_HEADS = 4


def _values(part, tokens, rows):
    """A head's values depend on its number in the whole model, and not on the rank."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr((part.name, tokens)).encode()))
    heads = torch.randn(_MOST_HEADS, rows, part.lanes, generator=generator)
    return heads[part.first_head : part.first_head + part.heads]


class PaperRank:
    def __init__(self, room=12, window=None, layout=PLAIN, rank=0, device="cpu", chunk=None):
        model = Model(tokens=room, window=chunk or window, is_chunked=bool(chunk))
        self.rank, self.device = Rank(model, layout, rank, model.truth(), device), device
        self.drafts, self.parts = layout.draft_taps, self.rank.parts
        attention, (state,) = self.rank.tables
        (scratch,) = set(range(1, len(attention) + 3)) - {*attention, state}
        self.tables = [torch.tensor(ids, device=device) for ids in (attention, [state, scratch])]
        self.recorder = Recorder(self.parts, rank, prefix_caching=False, draft_tokens=self.drafts)
        self.computed, self.accepted = 0, 1

    def begin(self, tokens, restored=(), *, new_tokens=1, watch=WATCH):
        """The request starts with the state of the `restored` tokens, whatever its own are."""
        self.tokens, self.computed, self.accepted = list(tokens), len(restored), 1
        self._write_attention(list(restored), 0)
        self._write_state(list(restored))
        self.recorder.follow("request", watch, len(tokens))
        self.recorder.begin_stint("request", "tag", list(tokens), new_tokens)
        return self

    def step(self, count=1, *, draft=None, accept=False, during=lambda: None, verifies=None):
        """With a `draft`, the step has one token more. It `verifies` unless the kernels err."""
        start, verifies = self.computed, bool(self.drafts) if verifies is None else verifies
        self.tokens += [7] * (start + count - len(self.tokens))
        seen = self.tokens[: start + count] + ([] if draft is None else [draft])
        use = StateUse(accepted=self._tensor(self.accepted) if verifies and count == 1 else None)
        at = Position(
            start=self._tensor(start),
            length=self._tensor(len(seen)),
            most_start=start,
            scheduled=len(seen) - start,
            tables=self.tables,
            state_uses={1: use},
        )
        row = LifeRow("request", at, 0, int(draft is not None), False)
        self.observe(self.recorder.life_before_forward, row)
        self._write_attention(seen, start)
        if use.accepted is None:
            self._write_state(seen)
        else:
            self._write_verified(seen, start)
        during()
        self.observe(self.recorder.life_after_forward, row)
        self.accepted, self.computed = (2, len(seen)) if accept else (1, start + count)
        self.tokens[: self.computed] = seen[: self.computed]
        ids = torch.tensor(seen, device=self.device)
        self.observe(self.recorder.life_after_step, row, self._tensor(self.computed), ids)
        return self

    def observe(self, hook, *args):
        hook(*args)

    def slot(self, name, token=0):
        """A view of one token's K or V, or of a whole recurrent part, by head."""
        paged = next(paged for paged in self.parts if paged.part.name == name)
        if paged.part.is_recurrent:
            return paged.pages[self.rank.tables[1][0], 0]
        size = paged.placement.block_size
        return paged.pages[self.rank.tables[0][token // size], 0, :, token % size]

    def _write_attention(self, tokens, start):
        for paged in self.parts[:2]:
            for token in range(start, len(tokens)):
                values = _values(paged.part, tokens[: token + 1], 1)[:, 0]
                self.slot(paged.part.name, token).copy_(values)

    def _write_state(self, tokens):
        for paged in self.parts[2:]:
            self.slot(paged.part.name).copy_(self._state(paged, tokens))

    def _write_verified(self, seen, start):
        self._write_state(seen[: start + 1])
        own, scratch = self.tables[1].tolist()
        for paged in self.parts[2:] if len(seen) > start + 1 else ():
            if paged.part.axis == "tap":
                paged.with_scratch[own, 0, :, 1:] = self._state(paged, seen)
            else:
                paged.pages[scratch, 0] = self._state(paged, seen)

    def _state(self, paged, tokens):
        rows = paged.pages.shape[3]
        if paged.part.axis != "tap":
            return _values(paged.part, tokens, rows).to(self.device)
        ends = range(len(tokens) - rows + 1, len(tokens) + 1)
        taps = [_values(paged.part, tokens[: max(end, 0)], 1) for end in ends]
        return torch.cat(taps, dim=1).to(self.device)

    def _tensor(self, number):
        return torch.tensor([number], device=self.device)


def leg(role, *ranks):
    infos = [
        RankInfo(
            engine=facts("kv_both"),
            arithmetic={},
            parts=[paged.part for paged in rank.parts],
            **{name: {} for name in ("kinds", "opaque", "unchecked")},
            **dict.fromkeys(("replica", "bytes_per_token", "recurrent_bytes"), 0),
        )
        for rank in ranks
    ]
    histories = [rank.recorder.by_tag["tag"].read_trace().history for rank in ranks]
    return Leg(role, role, infos, Trace(histories=histories))
