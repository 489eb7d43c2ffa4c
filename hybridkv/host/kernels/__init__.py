"""Torch versions of the Triton kernels that vLLM launches in an ordinary step."""

# Importing a module registers its replacements.
from hybridkv.host.kernels import (  # noqa: F401
    attention,
    batch,
    beam,
    block_sparse,
    checkpoints,
    clamped_experts,
    compressed_conv,
    conv,
    delta_net,
    delta_product,
    drafting,
    experts,
    indexer,
    kimi_delta,
    kimi_latent,
    latent,
    linear_attention,
    mamba_pages,
    quantized,
    rejection,
    residuals,
    routing,
    sampling,
    ssm,
    state_rows,
    tables,
    tiles,
    vision,
)
from hybridkv.host.kernels.registry import install

__all__ = ["install", "tiles"]
