"""The page of a recurrent layer: split as the layer declares, or by its family, or else opaque."""

from math import prod
from typing import Any

from vllm.model_executor.layers.mamba.mamba_utils import (
    get_conv_state_layout,
    is_conv_state_dim_first,
)
from vllm.v1.kv_cache_interface import MambaSpec

from hybridkv.compat.differences import state_offsets
from hybridkv.connector.layout.addresses import Part, conv_parts, dtype_name, shard, ssm_part
from hybridkv.connector.layout.declared import declared_parts
from hybridkv.connector.layout.families import Family, family_of


def opaque_terms(mixer: Any, spec: MambaSpec, tp: int) -> str | None:
    """What a peer must match for the state to move unsplit. None if it can be split."""
    if _split(mixer, spec, 0, tp):
        return None
    shapes = " and ".join("x".join(map(str, shape)) for shape in spec.shapes)
    ranks = "any TP" if spec.tp_replicated else f"TP {tp}"
    return f"{shapes} at {ranks} with {get_conv_state_layout()} conv"


def parts(mixer: Any, spec: MambaSpec, rank: int, tp: int) -> tuple[Part, ...]:
    return _split(mixer, spec, rank, tp) or _opaque(spec, rank, tp)


def _places(spec: MambaSpec) -> list[tuple[int, int]]:
    """Each state tensor's offset in the page, and its bytes."""
    tensors = zip(state_offsets(spec), spec.shapes, spec.dtypes, strict=True)
    return [(offset, prod(shape) * dtype.itemsize) for offset, shape, dtype in tensors]


def _split(mixer: Any, spec: MambaSpec, rank: int, tp: int) -> tuple[Part, ...] | None:
    family = None if spec.tp_replicated else family_of(mixer)
    grains = {segment.name: segment.width for segment in family.segments} if family else {}
    return declared_parts(mixer, spec, rank, tp, grains) or _by_family(family, spec, rank, tp)


def _by_family(
    family: Family | None, spec: MambaSpec, rank: int, tp: int
) -> tuple[Part, ...] | None:
    """None unless the family accounts for every tensor and channel that vLLM planned."""
    if family is None or len(spec.shapes) != 1 + bool(family.heads) or len(spec.shapes[0]) != 2:
        return None
    channel_major = is_conv_state_dim_first()
    channels, stored_taps = spec.shapes[0] if channel_major else reversed(spec.shapes[0])
    conv = conv_parts(
        family.segments,
        rank=rank,
        tp=tp,
        dtype=dtype_name(spec.dtypes[0]),
        itemsize=spec.dtypes[0].itemsize,
        taps=family.taps,
        stored_taps=stored_taps,
        channel_major=channel_major,
    )
    if sum(part.units for part in conv) != channels or stored_taps < family.taps:
        return None
    if not family.heads:
        return tuple(conv)
    heads = len(shard(family.heads, rank, tp))
    if spec.shapes[1][0] != heads:
        return None
    offset, size = _places(spec)[1]
    ssm = ssm_part(
        rank=rank,
        tp=tp,
        dtype=dtype_name(spec.dtypes[1]),
        total_heads=family.heads,
        cell=size // heads,
        offset=offset,
    )
    return (*conv, ssm)


def _opaque(spec: MambaSpec, rank: int, tp: int) -> tuple[Part, ...]:
    """Each tensor is one cell, and a rank is one unit."""
    return tuple(
        ssm_part(
            name=f"opaque.{index}",
            rank=rank,
            tp=tp,
            dtype=dtype_name(spec.dtypes[index]),
            total_heads=1 if spec.tp_replicated else tp,
            cell=size,
            offset=offset,
        )
        for index, (offset, size) in enumerate(_places(spec))
        if size
    )
