"""One rank's cache as the connector touches it: views by address, zeroing, and staged copies."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from hybridkv.connector.layout.addresses import Extent, Ints, Layer, Part, RankMap
from hybridkv.connector.layout.plan import StagedRead
from hybridkv.streams import spare_stream


def word_type(part: Part) -> torch.dtype:
    """Cells are handled as integers. The type follows from the cell, so both engines agree."""
    return torch.int32 if part.cell % 4 == 0 else torch.int16 if part.cell % 2 == 0 else torch.int8


def _cells(
    raw: torch.Tensor, offset: int, part: Part, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """A view `[*shape, words of a cell]` of bytes. `offset` and `strides` are in bytes."""
    dtype = word_type(part)
    width = dtype.itemsize
    if any(step % width for step in (offset, *strides)):
        raise ValueError(f"{part.name} is not aligned to {width} bytes")
    words = raw[offset : offset + (len(raw) - offset) // width * width].view(dtype)
    return words.as_strided((*shape, part.cell // width), (*(s // width for s in strides), 1))


class Memory:
    """`segments` are the flat byte tensors into which the map's addresses point."""

    def __init__(self, rank_map: RankMap, segments: Sequence[torch.Tensor]) -> None:
        self.map = rank_map
        self.segments = segments
        self.device = segments[0].device
        self.on_host = self.device.type == "cpu"
        # views[layer][part] is [kernel block, position, unit, word].
        self.views = [
            [self._view(layer, part) for part in layer.page.parts] for layer in rank_map.layers
        ]
        self._stream = None if self.on_host else spare_stream(self.device)

    def _view(self, layer: Layer, part: Part) -> torch.Tensor:
        raw = next(s for s in self.segments if 0 <= layer.address - s.data_ptr() < len(s))
        return _cells(
            raw,
            layer.address - raw.data_ptr() + part.offset,
            part,
            (self.map.num_blocks * layer.page.kernel_blocks, part.positions, part.units),
            (layer.page.kernel_stride, part.position_stride, part.unit_stride),
        )

    def indices(self, *arrays: Ints) -> tuple[torch.Tensor, ...]:
        return tuple(torch.from_numpy(array).to(self.device) for array in arrays)

    def fence(self) -> "torch.cuda.Event | None":
        """Marks the work queued so far on this thread's stream. Host work is never queued."""
        if self.on_host:
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def wait(self, fence: "torch.cuda.Event | None") -> None:
        if not self.on_host:
            # A new thread is on GPU 0, where its first CUDA call would make a context.
            torch.cuda.set_device(self.device)
        if fence is not None:
            fence.synchronize()

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Runs a connector thread's work beside the model's, and waits for all of it on exit.

        Tensors made in inference mode, as the cache may be, can be written only in that mode.
        """
        if self.on_host:
            with torch.inference_mode():
                yield
            return
        torch.cuda.set_device(self.device)
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self.wait(self.fence())

    def zero_unwritten(self, extent: Extent) -> None:
        """Clear the rest of the attention blocks that a load fills in part.

        Old recurrent state there can read as NaN, which a kernel's mask does not remove. These
        bytes and the load's are disjoint, so the two need no order.
        """
        for index, layer in enumerate(self.map.layers):
            group = self.map.groups[layer.page.group]
            live = group.live_tokens(extent.held, extent.end)
            if group.recurrent or not live:
                continue
            ids = extent.table[layer.page.group]
            head, tail = live.start % group.block_size, live.stop % group.block_size
            # A prefix hit that ends within the first block keeps its tokens there.
            kept = max(extent.held - (live.start - head), 0)
            if kept < head:
                self._zero(index, int(ids[live.start // group.block_size]), kept, head)
            if tail:
                self._zero(index, int(ids[live.stop // group.block_size]), tail, group.block_size)

    def _zero(self, layer: int, block: int, start: int, stop: int) -> None:
        first = block * self.map.layers[layer].page.kernel_blocks
        for view in self.views[layer]:
            tokens = view.shape[1]
            (low, low_slot), (high, high_slot) = divmod(start, tokens), divmod(stop, tokens)
            if low == high:
                view[first + low, low_slot:high_slot].zero_()
                continue
            view[first + low, low_slot:].zero_()
            if high > low + 1:
                view[first + low + 1 : first + high].zero_()
            if high_slot:
                view[first + high, :high_slot].zero_()

    def unpack(self, staged_read: StagedRead, staged: torch.Tensor, extent: Extent) -> None:
        """Copy a staged read, which starts at `staged[0]`, to its place in the cache."""
        staging, share = staged_read.staging, staged_read.share
        page = self.map.layers[staged_read.layer].page
        cells = _cells(
            staged,
            0,
            share.target,
            (staged_read.size // staging.page_bytes, staging.positions, len(share.units)),
            (staging.page_bytes, staging.position_stride, staging.unit_stride),
        )
        first = share.units.start - share.target.first_unit
        view = self.views[staged_read.layer][share.part][:, :, first : first + len(share.units)]
        if self.map.groups[page.group].recurrent:
            view[extent.state_block(page)].copy_(cells[0])
            return
        positions = np.arange(staged_read.positions.start, staged_read.positions.stop)
        pages, slots = np.divmod(positions, staging.positions)
        sources = (pages - pages[0], slots)
        targets = extent.locate(page, share.target, positions)
        view[self.indices(*targets)] = cells[self.indices(*sources)]
