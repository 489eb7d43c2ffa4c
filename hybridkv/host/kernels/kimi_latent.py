"""The C++ kernels of Kimi's own MLA layer, which join two halves of a vector as they cache one."""

import torch
from torch import Tensor

from hybridkv.host.kernels.memory import slots_of
from hybridkv.host.kernels.registry import replaces

_MODULE = "vllm.models.kimi_k3.nvidia.ops.fused_mla_key_concat_kv_cache"


@replaces(f"{_MODULE}.fused_mla_kv_concat", always=True)
def join_keys(k_nope: Tensor, k_pe: Tensor) -> Tensor:
    """All heads share `k_pe`."""
    shared = k_pe.flatten(1)[:, None].expand(-1, k_nope.shape[1], -1)
    return torch.cat([k_nope, shared], dim=2)


# Without a rotation, which only a drafter asks for, the query is left as it is.
@replaces(f"{_MODULE}.fused_mla_key_concat_kv_cache_insert", ignoring="q", always=True)
def cache_and_join_keys(
    k_nope: Tensor, k_pe: Tensor, kv_c_normed: Tensor, kv_cache: Tensor, slot_mapping: Tensor
) -> Tensor:
    _cache(kv_c_normed, k_pe, kv_cache, slot_mapping)
    return join_keys(k_nope, k_pe)


@replaces(f"{_MODULE}.fused_mla_decode_q_concat_kv_cache_insert", always=True)
def cache_and_join_queries(
    ql_nope: Tensor,
    q_pe: Tensor,
    kv_c_normed: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
) -> Tensor:
    _cache(kv_c_normed, k_pe, kv_cache, slot_mapping)
    return torch.cat([ql_nope, q_pe], dim=2)


def _cache(latents: Tensor, k_pe: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    tokens, where = slots_of(slot_mapping, cache.shape[1])
    cache[where] = torch.cat([latents, k_pe.flatten(1)], dim=1)[tokens].to(cache.dtype)
