"""Mamba2: Nemotron-H, Granite 4, Falcon-H1 and plain Mamba2."""

from typing import Any

from hybridkv.connector.layout.addresses import Segment
from hybridkv.connector.layout.families import Family

MIXER = "MambaMixer2"


def describe(mixer: Any) -> Family:
    # The mixer's own n_groups counts each replica of a lone group. Its norm has the model's.
    groups = mixer.norm.n_groups
    segments = [
        Segment("conv.x", mixer.num_heads, mixer.head_dim),
        Segment("conv.B", groups, mixer.ssm_state_size),
        Segment("conv.C", groups, mixer.ssm_state_size),
    ]
    return Family(segments, taps=mixer.conv_kernel_size - 1, heads=mixer.num_heads)
