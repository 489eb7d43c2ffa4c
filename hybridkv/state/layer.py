"""One layer's cache tensors on one rank, and the cuts from which a family builds its parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hybridkv.state.paged import LayerSite, PagedPart
from hybridkv.state.values import DTYPES

_QUANTIZED = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int8_per_token_head": torch.int8,
}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Each cut raises `ValueError` unless it accounts for the whole of its tensor."""

    site: LayerSite
    module: Any
    tensors: tuple[torch.Tensor, ...]
    """Recurrent states, each by block; or one (kernel block, head, token, content)."""
    kv_heads: int = 1
    """The layer's KV heads over all ranks."""
    taps_last: bool = False

    def states(self, *names: str) -> tuple[torch.Tensor, ...]:
        if len(self.tensors) != len(names):
            raise ValueError(f"it keeps {len(self.tensors)} tensors, not {' and '.join(names)}")
        return self.tensors

    def value_dtype(self) -> torch.dtype:
        """What attention's cache holds. vLLM's own view of an fp8 cache is plain bytes."""
        setting, stored = self.module.kv_cache_dtype, self.tensors[0].dtype
        if stored.itemsize == 1 and setting not in _QUANTIZED:
            raise ValueError(f"{setting} packs its values")
        return _QUANTIZED.get(setting, stored)

    def conv_parts(
        self, conv: torch.Tensor, kernel_size: int, segments: Mapping[str, tuple[int, int]]
    ) -> list[PagedPart]:
        """`segments` gives each run of channels its heads over all ranks, and lanes per head."""
        if self.taps_last:
            conv = conv.transpose(1, 2)
        widths = [self.site.own_heads(heads) * lanes for heads, lanes in segments.values()]
        if sum(widths) != conv.shape[2]:
            raise ValueError(f"its conv has {conv.shape[2]} channels here, not {sum(widths)}")
        return [
            self.site.part(
                name,
                "tap",
                channels.unflatten(2, (-1, lanes)).transpose(1, 2).unsqueeze(1),
                page_start=self.tensors[0],
                total_heads=heads,
                # Further taps are scratch for draft tokens.
                live_taps=kernel_size - 1,
            )
            for (name, (heads, lanes)), channels in zip(
                segments.items(), conv.split(widths, dim=2), strict=True
            )
        ]

    def matrix_part(self, name: str, state: torch.Tensor, heads: int) -> PagedPart:
        """`state` is (block, head, row, lane)."""
        return self.site.part(
            name, "row", state.unsqueeze(1), page_start=self.tensors[0], total_heads=heads
        )

    def token_parts(
        self,
        fields: Mapping[str, tuple[int, torch.dtype]],
        heads: int,
        scales: Mapping[str, torch.Tensor],
    ) -> list[PagedPart]:
        """`fields` gives the lanes and type of what a head keeps for a token, in order."""
        cells = self._pages().view(torch.uint8)
        widths = [lanes * dtype.itemsize for lanes, dtype in fields.values()]
        if sum(widths) != cells.shape[4]:
            raise ValueError(f"a token takes {cells.shape[4]} bytes of a head, not {sum(widths)}")
        return [
            self.site.part(
                name,
                "token",
                field.view(dtype),
                page_start=cells,
                total_heads=heads,
                scales=_by_head(scales.get(name), cells.shape[2]),
            )
            for (name, (_, dtype)), field in zip(
                fields.items(), cells.split(widths, dim=4), strict=True
            )
            if field.shape[4]
        ]

    def opaque_states(self) -> list[PagedPart]:
        """Each recurrent tensor whole. A rank's share counts as one head."""
        return [
            self.site.part(
                f"state{index}",
                "row",
                _known(state).view(len(state), 1, 1, state.shape[1], -1),
                page_start=self.tensors[0],
                total_heads=self.site.tp,
                packing=f"TP {self.site.tp}, shape {list(state.shape[1:])}",
            )
            for index, state in enumerate(self.tensors)
        ]

    def opaque_blocks(self, packer: str) -> list[PagedPart]:
        """Attention's pages as bytes. `packer` names whatever decides their order."""
        cells, site = self._pages().view(torch.uint8), self.site
        packing = f"TP {site.tp}, {packer}, blocks of {site.block_size} in {cells.shape[1]}"
        heads = cells.shape[2] * site.tp
        return [
            site.part("bytes", "token", cells, page_start=cells, total_heads=heads, packing=packing)
        ]

    def _pages(self) -> torch.Tensor:
        (cache,) = self.tensors
        return cache.unflatten(0, (-1, self.site.block_size // cache.shape[2]))


def _by_head(scale: torch.Tensor | None, heads: int) -> tuple[float, ...]:
    return () if scale is None else tuple(scale.flatten().expand(heads).tolist())


def _known(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype in DTYPES.values() else values.view(torch.uint8)
