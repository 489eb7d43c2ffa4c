"""Tensors as bytes. Comparing bits keeps NaN equal to itself and 0.0 apart from -0.0."""

import numpy as np
import torch

POISON_BYTE = 0x3D
"""Repeated, it is a small finite number in every float type, so it spreads no NaN."""
START_POISON_BYTE = 0x42
"""Repeated, it is 48.5 in bfloat16 and 3.1 in float16. A state that a kernel wrongly starts from
is only added to, so a small one would be lost in the rounding of 16 bits.
"""

RAW = "uint8"
"""The type of bytes that are no numbers, and so are either equal or not."""

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", RAW)
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# A value is NaN or infinite if all of these bits are set. They are also its smallest such pattern.
NOT_FINITE_BITS = {
    torch.float32: 0x7F80_0000,
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float8_e5m2: 0x7C,
    torch.float8_e4m3fn: 0x7F,
}


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"its values are {name}")
    return name


def rounding_step(dtype: str) -> float:
    """The widest gap between neighbouring values, as a share of the largest one in use."""
    kind = DTYPES[dtype]
    return torch.finfo(kind).eps if kind.is_floating_point else 1 / torch.iinfo(kind).max


def as_bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(_BITS[values.element_size()])


def as_bytes(values: torch.Tensor) -> memoryview:
    """The values of a host tensor in row-major order, without a copy where it is contiguous."""
    return as_bits(values).contiguous().numpy().data.cast("B")


def from_bytes(data: bytes, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=DTYPES[dtype]).reshape(shape)


def all_finite(bits: np.ndarray, dtype: str) -> bool:
    """The largest bits as signed are the top positive value's; as unsigned, the top negative's."""
    if DTYPES[dtype] not in NOT_FINITE_BITS or not bits.size:
        return True
    edge, sign = NOT_FINITE_BITS[DTYPES[dtype]], 1 << 8 * bits.itemsize - 1
    return int(bits.max()) < edge and int(bits.view(f"u{bits.itemsize}").max()) < sign + edge
