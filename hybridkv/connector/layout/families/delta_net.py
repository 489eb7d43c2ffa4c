"""Gated DeltaNet: Qwen3-Next, Qwen3.5 and OLMo Hybrid."""

from typing import Any

from hybridkv.connector.layout.addresses import Segment
from hybridkv.connector.layout.families import Family

MIXER = "QwenGatedDeltaNetAttention"


def describe(mixer: Any) -> Family:
    segments = [
        Segment("conv.q", mixer.num_k_heads, mixer.head_k_dim),
        Segment("conv.k", mixer.num_k_heads, mixer.head_k_dim),
        Segment("conv.v", mixer.num_v_heads, mixer.head_v_dim),
    ]
    return Family(segments, taps=mixer.conv_kernel_size - 1, heads=mixer.num_v_heads)
