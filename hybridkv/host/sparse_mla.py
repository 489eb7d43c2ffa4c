"""The host's backend for sparse MLA. vLLM has none in Triton alone, so this stands in for CUDA's.

Its pages are those of FlashInfer's and FlashMLA's sparse backends, and its metadata is vLLM's own.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows

from hybridkv.host.kernels.latent import CACHE_TYPES, attend_chosen_latents


class HostSparseBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(CACHE_TYPES)

    @staticmethod
    def get_name() -> str:
        return "HOST_MLA_SPARSE"

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @staticmethod
    def get_impl_cls() -> type:
        return _Attention

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(64)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class _Builder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The indexer takes its decode rows from the front of the batch, and asks for no order.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)


class _Attention(SparseMLACommonImpl):
    # A GPU prefills a prompt that is shorter than the top-k densely, which gives the same result.
    supports_dense_mha_prefill = False

    def __init__(self, *, sinks: Tensor | None = None, **layer: Any) -> None:
        if layer["kv_cache_dtype"] not in CACHE_TYPES or layer["sliding_window"]:
            kind = "windowed" if layer["sliding_window"] else layer["kv_cache_dtype"]
            raise ValueError(f"The host platform has no kernels for {kind} sparse MLA.")
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self._sinks = sinks

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        out = attend_chosen_latents(
            q.float() * self.scale,
            cache,
            metadata.block_table[metadata.req_id_per_token[: len(q)]],
            self.topk_indices_buffer[: len(q)],
            layer._k_scale,
            self._sinks,
        )
        return out[..., : self.kv_lora_rank].to(q.dtype), None
