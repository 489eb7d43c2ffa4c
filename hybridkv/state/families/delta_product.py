"""Gated DeltaProduct: a token takes several delta steps, each with a value and a key of its own.

Conv holds each step's v, then each step's k, then q. A rank has the same heads of every step.
"""

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart

NAME = "Gated DeltaProduct"
LAYER_CLASS = "NemotronShortcutGDPMixer"


def split(layer: Layer) -> list[PagedPart]:
    conv, ssm = layer.states("conv", "ssm")
    net, tp = layer.module, layer.site.tp
    # This mixer counts only its own rank's heads.
    keys, values = (net.num_groups * tp, net.key_head_dim), (net.num_heads * tp, net.head_dim)
    steps = range(net.num_householder)
    segments = {f"conv.v{step}": values for step in steps}
    segments |= {f"conv.k{step}": keys for step in steps} | {"conv.q": keys}
    return [
        *layer.conv_parts(conv, net.conv_kernel_size, segments),
        layer.matrix_part("ssm", ssm, net.num_heads * tp),
    ]
