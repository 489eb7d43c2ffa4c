"""Sums each parameter's bits, so that other weights show without any tolerance."""

import torch

from hybridkv.probe.capture.messages import WeightSum
from hybridkv.state.values import as_bits

# Summing widens the values, so a large parameter goes in pieces of 64 MiB once widened.
_VALUES_AT_ONCE = 1 << 23
_PLAIN_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def weight_sums(model: torch.nn.Module) -> dict[str, WeightSum]:
    """Leaves out quantized parameters, which are packed for a kernel and a device."""
    sums = {}
    for name, parameter in model.named_parameters():
        has_values = parameter.dim() and parameter.numel() and not parameter.is_meta
        if has_values and parameter.dtype in _PLAIN_TYPES:
            pieces = as_bits(parameter.detach()).reshape(-1).split(_VALUES_AT_ONCE)
            total = torch.stack([piece.sum(dtype=torch.int64) for piece in pieces]).sum()
            is_vector = parameter.dim() == 1
            sums[name] = WeightSum(str(parameter.dtype), parameter.numel(), int(total), is_vector)
    return sums
