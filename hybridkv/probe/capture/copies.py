"""Copies of state on their way to the host. Needs torch, and never vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property

import torch

from hybridkv.state.address import Part, Shard, Span, overlap
from hybridkv.state.snapshot import LocalSnapshot
from hybridkv.streams import spare_stream

_poison_stream = cache(spare_stream)


class PendingCapture:
    """Copies that are queued on the model's stream. Only reading `snapshot` waits for them.

    Waiting inside a step would order the connector's writes with the model's, and so hide the
    races that the capture is there to find.
    """

    def __init__(self, tokens: int | torch.Tensor) -> None:
        """Where only the device knows `tokens`, K/V is cut to what is live once that is known."""
        self._tokens = tokens if isinstance(tokens, int) else tokens.to("cpu", non_blocking=True)
        self.nbytes = 0
        self._pieces: list[tuple[Part, Span, torch.Tensor | None, torch.Tensor]] = []
        self._copied: torch.cuda.Event | None = None

    def add(
        self, part: Part, span: Span, values: torch.Tensor, blocks: torch.Tensor | None
    ) -> None:
        """Takes over `values` and `blocks`, which nothing may write to afterwards."""
        # From a GPU, a non-blocking copy lands in pinned memory; on the host it is no copy at all.
        host_blocks = None if blocks is None else blocks.to("cpu", non_blocking=True)
        self._pieces.append((part, span, host_blocks, values.to("cpu", non_blocking=True)))
        self.nbytes += host_bytes(values.nbytes, values.device)
        if values.is_cuda:
            self._copied = torch.cuda.current_stream(values.device).record_event()

    @property
    def tokens(self) -> int:
        return self._tokens if isinstance(self._tokens, int) else self.snapshot.tokens

    @cached_property
    def snapshot(self) -> LocalSnapshot:
        if self._copied is not None:
            self._copied.synchronize()
        tokens, shards, tensors = int(self._tokens), [], []
        for part, (start, stop), blocks, values in self._pieces:
            entries = () if blocks is None else tuple(blocks.tolist())
            if part.placement and not part.is_recurrent and not isinstance(self._tokens, int):
                live = overlap((start, stop), (part.first_live_token(tokens - 1), tokens))
                size = part.placement.block_size
                entries = entries[
                    live[0] // size - start // size : -(-live[1] // size) - start // size
                ]
                values, (start, stop) = values[:, live[0] - start : live[1] - start], live
            shards.append(Shard(part=part, start=start, stop=stop, blocks=entries))
            tensors.append(values)
        return LocalSnapshot(tokens, shards, tensors.__getitem__)


def host_bytes(nbytes: int, device: torch.device) -> int:
    """What a copy takes on the host. torch rounds pinned memory up to a power of two."""
    return 1 << (nbytes - 1).bit_length() if device.type == "cuda" else nbytes


def to_device(blocks: list[int], device: torch.device) -> torch.Tensor:
    """Copies through pinned memory, since a copy from pageable memory waits for the stream."""
    table = torch.tensor(blocks, dtype=torch.int32)
    return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table


@contextmanager
def beside_the_model(device: torch.device) -> Iterator[None]:
    """Work that is complete on exit, yet has not waited for the steps that are still queued."""
    if device.type != "cuda":
        yield
        return
    stream = _poison_stream(device)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
