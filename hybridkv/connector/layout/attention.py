"""The page of an attention layer: K and V by head, MLA's latent, an index, or else opaque."""

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheTensor,
    MLAAttentionSpec,
    compute_layout_strides,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from hybridkv.connector.failures import Unsupported
from hybridkv.connector.layout.addresses import Page, Part, attention_part, dtype_name, shard

# These backends keep all of a token's bytes in its cell. Others give their cache the same shape and
# then pack a block in their own way, which neither the strides nor the digest would reveal.
_PLAIN_BACKENDS = (
    *("FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"),
    *("FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"),
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
)
# These do so too, unless the cache's type has a format of its own, as fp8_ds_mla has.
_SPARSE_BACKENDS = (
    *("FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4", "FLASHMLA_SPARSE", "HOST_MLA_SPARSE"),
    *("FLASHINFER_MLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90"),
    *("MINIMAX_M3_SPARSE", "MINIMAX_M3_SPARSE_INDEXER"),
)
_INDEX_KEY_BYTES, _INDEX_SCALE_BYTES = 128, 4
_PLAIN_QUANTIZATIONS = ("NONE", "FP8_PER_TENSOR", "FP8_PER_TOKEN_HEAD", "INT8_PER_TOKEN_HEAD")


class AttentionLayer:
    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, name: str, spec: AttentionSpec
    ) -> None:
        self._config, self._cache, self._name, self._spec = config, cache, name, spec
        self._module = config.compilation_config.static_forward_context[name]
        self._backend = self._module.get_attn_backend().get_name()
        self._layout = KVCacheLayout[cache.kv_cache_layout]
        self._tp = config.parallel_config.tensor_parallel_size
        if config.model_config.hf_text_config.model_type == "zaya":
            # Every rank has all of its heads, as at TP 1, though the spec does not say so.
            self._tp = 1
        self._shards = min(self._tp, spec.max_tp_shards or self._tp)
        self._is_index = (
            self._backend == "DEEPSEEK_V32_INDEXER"
            and spec.state_content_size_bytes == _INDEX_KEY_BYTES + _INDEX_SCALE_BYTES
        )
        is_sparse = self._backend in _SPARSE_BACKENDS and spec.state_content_bytes is None
        self.opaque = (
            not (self._backend in _PLAIN_BACKENDS or is_sparse or self._is_index)
            # ROCm shuffles the pages of sparse attention in tiles, under the same backends' names.
            or ((is_sparse or self._is_index) and current_platform.is_rocm())
            or spec.kv_quant_mode.name not in _PLAIN_QUANTIZATIONS
            or spec.num_head_slots is not None
        )

    def opaque_terms(self) -> str | None:
        """What a peer must match for whole blocks to move. None if they can be split."""
        if not self.opaque:
            return None
        ranks = "any TP" if self._spec.max_tp_shards == 1 else f"TP {self._tp}"
        order = "head-major" if self._layout.layer_view_order[1] == 1 else "token-major"
        return f"{self._spec.block_size}-token {order} blocks of {self._backend} at {ranks}"

    def scales(self, rank: int) -> dict[str, str]:
        """A per-tensor fp8 cache keeps its scales with the weights, so they do not move."""
        if self._spec.kv_quant_mode.name != "FP8_PER_TENSOR":
            return {}
        heads, facts = shard(self._total_heads(), rank % self._tp, self._tp), {}
        for side in "kv":
            scale = getattr(self._module, f"_{side}_scale", None)
            # Other kinds of layer may have no scales. Were these renamed, any peer would match.
            if scale is None and type(self._module).__name__ in ("Attention", "MLAAttention"):
                raise Unsupported(f"an fp8 cache whose scales it cannot find ({self._name})")
            if scale is not None and scale.numel() in (1, len(heads)):
                values = scale.flatten().expand(len(heads)).tolist()
                for head, value in zip(heads, values, strict=True):
                    facts[f"{self._name} {side.upper()} scale of head {head}"] = f"{value:.9g}"
        return facts

    def page(self, group: int, placement: KVCacheTensor, tensor: torch.Tensor, rank: int) -> Page:
        spec = self._spec
        kernel_blocks = tensor.shape[0] // self._cache.num_blocks
        tokens = spec.block_size // kernel_blocks
        _, _, head_stride, token_stride, _ = compute_layout_strides(
            spec,
            self._cache.num_blocks,
            len(placement.layers),
            self._layout,
            tokens,
            (placement.layer_stride, placement.block_stride // kernel_blocks, None, None, None),
        )
        for axis, size, stride in ((1, spec.num_heads, head_stride), (2, tokens, token_stride)):
            actual = tensor.stride(axis) * tensor.element_size()
            if tensor.shape[axis] != size or (size > 1 and actual != stride):
                raise Unsupported(
                    f"an attention layout that KVCacheConfig does not give ({self._name})"
                )
        if self.opaque:
            part = self._opaque_part(tokens, rank)
        else:
            total = self._total_heads()
            part = attention_part(
                name=self._name_of_a_cell(),
                dtype=self._dtype(),
                total_heads=total,
                heads=shard(total, rank % self._tp, self._tp),
                tokens=tokens,
                cell=spec.state_content_size_bytes,
                head_stride=head_stride,
                token_stride=token_stride,
            )
        parts = _index_parts(part) if self._is_index and not self.opaque else (part,)
        return Page(group, placement.block_stride, parts, kernel_blocks)

    def _name_of_a_cell(self) -> str:
        if self._backend.endswith("_INDEXER"):
            return "index"
        return "latent" if isinstance(self._spec, MLAAttentionSpec) else "kv"

    def _opaque_part(self, tokens: int, rank: int) -> Part:
        """A block is cut into as many equal cells as it has tokens, and all of them move."""
        if not self._layout.is_block_compact:
            raise Unsupported(
                f"{self._backend} caches in the {self._layout.name} layout ({self._name})"
            )
        cell = self._spec.num_heads * self._spec.state_content_size_bytes
        return attention_part(
            name="opaque",
            dtype=f"{self._dtype()} in kernel blocks of {tokens}",
            total_heads=self._shards,
            heads=shard(self._shards, rank % self._tp, self._tp),
            tokens=tokens,
            cell=cell,
            head_stride=cell,
            token_stride=cell,
        )

    def _dtype(self) -> str:
        spec = self._spec
        if not spec.kv_quant_mode:
            return dtype_name(spec.dtype)
        # Quantized caches are all bytes. Inline scales are placed as each backend likes.
        name = getattr(self._module, "kv_cache_dtype", spec.kv_quant_mode.name)
        if spec.state_content_bytes is not None:
            return f"{name} as {self._backend} stores it"
        return "fp8_e4m3" if name == "fp8" else name

    def _total_heads(self) -> int:
        """The KV heads over all ranks. With one on each rank, only the model's config can tell."""
        if self._backend == "MINIMAX_M3_SPARSE_INDEXER":
            # Every rank has the same key, though the spec does not say so.
            return 1
        total = self._spec.num_kv_heads * self._shards
        if self._spec.num_kv_heads > 1 or total == 1:
            return total
        model = self._config.model_config
        if self._module.is_draft_layer:
            return min(
                total, self._config.speculative_config.draft_model_config.get_total_num_kv_heads()
            )
        # MiMo's windowed layers have more heads than its others, which vLLM's summary leaves out.
        windowed_heads = getattr(model.hf_text_config, "swa_num_key_value_heads", None)
        if windowed_heads and getattr(self._module, "sliding_window", None):
            return min(total, windowed_heads)
        arch = model.model_arch_config
        if arch.per_layer_overrides:
            arch = arch[extract_layer_index(self._name)]
        return min(total, arch.total_num_kv_heads)


def _index_parts(cells: Part) -> tuple[Part, Part]:
    """An indexer's kernel block has the shape of `cells`, yet its scales follow all its keys."""

    def plane(name: str, dtype: str, cell: int, offset: int) -> Part:
        sizes = {"cell": cell, "unit_stride": cell, "position_stride": cell}
        return msgspec.structs.replace(cells, name=name, dtype=dtype, offset=offset, **sizes)

    # The same four bytes mean another scale on Blackwell, so its peers must be Blackwell too.
    scale = "four exponents" if current_platform.is_device_capability_family(100) else "float32"
    return (
        plane("index", "fp8_e4m3", _INDEX_KEY_BYTES, 0),
        plane("index.scale", scale, _INDEX_SCALE_BYTES, cells.positions * _INDEX_KEY_BYTES),
    )
