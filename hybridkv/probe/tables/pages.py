"""Looks for NaN in pages, and fills blocks. Needs torch, and never vLLM."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from hybridkv.probe.tables.records import NotFinite
from hybridkv.state.values import NOT_FINITE_BITS

NAN_BYTE = 0xFF
"""A run of this byte is NaN in every float type that a cache can have."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_UNSIGNED = {1: (np.uint8, 1 << 7), 2: (np.uint16, 1 << 15), 4: (np.uint32, 1 << 31)}
_NO_MARKS = np.zeros((1, 0), bool)


def to_host(values: Any) -> np.ndarray:
    """A host copy, valid once the stream has caught up. For host memory it is a view."""
    if isinstance(values, np.ndarray):
        return values
    array: np.ndarray = (values.to("cpu", non_blocking=True) if values.is_cuda else values).numpy()
    return array


class Pages:
    """The K and V of some layers, each given as (kernel block, head, token, lane).

    On the host they are read through numpy, whose calls cost a fraction of torch's.
    """

    def __init__(
        self, caches: Sequence[torch.Tensor], split: int, *more: Sequence[torch.Tensor]
    ) -> None:
        """Where a page has values of several types, each of `more` has a further view by layer."""
        self._layers = len(caches)
        self._on_host = not caches[0].is_cuda
        self._stacks: list[tuple[Any, int]] = []
        for stack in (stack for views in (caches, *more) for stack in _stacked(views)):
            bits = stack.view(_INTEGERS[stack.element_size()]).unflatten(1, (-1, split))
            mask = NOT_FINITE_BITS[stack.dtype]
            self._stacks.append((bits.numpy() if self._on_host else bits, mask))

    def marks(self, block: Any) -> np.ndarray:
        """By layer and slot, whether any value is not finite. Valid once the stream catches up.

        `block` is an id, or a tensor that holds one, which spares a wait for the device.
        """
        pages = [(stack[:, block], mask) for stack, mask in self._stacks]
        if self._on_host and all(_is_finite(page, mask) for page, mask in pages):
            return _NO_MARKS
        marks = [((page & mask) == mask).any((-3, -1)) for page, mask in pages]
        by_view = torch.cat([torch.as_tensor(layers) for layers in marks])
        return to_host(by_view.unflatten(0, (-1, self._layers)).any(0))


def first_mark(marks: np.ndarray, start: int = 0, stop: int | None = None) -> NotFinite | None:
    """The first non-finite slot in `[start, stop)` of a page."""
    if marks is _NO_MARKS:
        return None
    chosen = marks.reshape(len(marks), -1)[:, start:stop]
    if not np.count_nonzero(chosen):
        return None
    layer, slot = np.argwhere(chosen)[0].tolist()
    return NotFinite(layer, start + slot)


def _is_finite(bits: np.ndarray, mask: int) -> bool:
    """Needs no temporary: read as integers, NaN and infinity are the largest of their sign."""
    unsigned, sign = _UNSIGNED[bits.itemsize]
    largest = int(bits.view(unsigned).max())
    return largest < mask or (sign <= largest < sign + mask and int(bits.max()) < mask)


def _stacked(caches: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One view over all layers where they are evenly spaced, so that one call reads them all."""
    first = caches[0]
    step = caches[1].storage_offset() - first.storage_offset() if len(caches) > 1 else 0
    is_even = step >= 0 and all(
        cache.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and cache.storage_offset() == first.storage_offset() + index * step
        and (cache.shape, cache.stride(), cache.dtype) == (first.shape, first.stride(), first.dtype)
        for index, cache in enumerate(caches)
    )
    if not is_even:
        return [cache[None] for cache in caches]
    return [first.as_strided((len(caches), *first.shape), (step, *first.stride()))]


class Blocks:
    """Every byte that any layer keeps under a block id."""

    def __init__(self, caches: Iterable[torch.Tensor], num_blocks: int) -> None:
        views = (cache.view(torch.uint8).unflatten(0, (num_blocks, -1)) for cache in caches)
        self._views = list({(v.data_ptr(), v.shape, v.stride()): v for v in views}.values())

    def fill(self, blocks: list[int], byte: int) -> None:
        if not blocks or not self._views:
            return
        device = self._views[0].device
        if device.type != "cuda":
            for view in self._views:
                view.numpy()[blocks] = byte
            return
        ids = torch.tensor(blocks, device=device)
        for view in self._views:
            view.index_fill_(0, ids, byte)
        # A connector's writes are not ordered with this stream, and must come after the fill.
        torch.cuda.current_stream(device).synchronize()
