"""Recurrent state whose layer tells vLLM how it is sharded, as most do from 0.36 on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hybridkv.connector.layout.addresses import Part, dtype_name

# These get the names that a family gives them, so that P and D may run different releases.
_NAMES = {"temporal": "ssm", "conv.conv": "conv"}


class _Component(NamedTuple):
    name: str
    dtype: torch.dtype
    is_conv: bool
    # How many different shards it has at this TP. Neighbouring ranks hold copies of one.
    shards: int
    most_shards: int | None


def declared_parts(
    mixer: Any, spec: Any, rank: int, tp: int, grains: Mapping[str, int]
) -> tuple[Part, ...] | None:
    """None unless the layer declares every tensor. `grains` has those that are known, by part."""
    states = dict(getattr(spec, "component_specs", ()))
    if len(states) != len(spec.dtypes):
        return None
    components = [
        component
        for (name, state), dtype in zip(states.items(), spec.dtypes, strict=True)
        for component in _components(name, state, dtype, 1 if spec.tp_replicated else tp)
    ]
    page = torch.empty((1, 1, 1, spec.state_content_size_bytes), dtype=torch.uint8, device="meta")
    views = list(spec.slice_for_tp_transfer(page).values())
    if len(views) != len(components):
        return None
    totals = [view.shape[1] * it.shards for view, it in zip(views, components, strict=True)]
    heads = math.gcd(*(n for n, it in zip(totals, components, strict=True) if not it.is_conv))
    parts = []
    for component, view, total in zip(components, views, totals, strict=True):
        _, units, positions, cell = view.shape
        name, grain = _NAMES.get(component.name, component.name), 1
        if component.is_conv:
            # vLLM counts channels, not heads. No TP splits a set, as every TP divides the heads.
            grain = grains.get(name) or total // math.gcd(total, component.most_shards or heads)
            positions -= _draft_taps(mixer)
        if tp % component.shards or units % grain or positions < 1 or view.stride(3) != 1:
            return None
        parts.append(
            Part(
                name=name,
                dtype=dtype_name(component.dtype),
                total_units=total,
                first_unit=rank * component.shards // tp * units,
                units=units,
                grain=grain,
                positions=positions,
                cell=cell,
                offset=view.storage_offset(),
                unit_stride=view.stride(1),
                position_stride=view.stride(2),
            )
        )
    return tuple(parts)


def _components(
    name: str, spec: Any, dtype: torch.dtype, tp: int, is_conv: bool = False
) -> Iterator[_Component]:
    """In the order of vLLM's views."""
    if not hasattr(spec, "components"):
        most = spec.max_tp_shards
        yield _Component(name, dtype, is_conv, min(tp, most or tp), most)
        return
    for inner, part in spec.components.items():
        yield from _components(f"{name}.{inner}", part, dtype, tp, hasattr(spec, "state_len"))


def _draft_taps(mixer: Any) -> int:
    """The spec does not say which taps are scratch. Where the layer does not either, all move."""
    return int(getattr(mixer, "num_spec", getattr(mixer, "num_speculative_tokens", 0)))
