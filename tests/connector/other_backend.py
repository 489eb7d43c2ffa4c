"""The connector on an attention backend and a recurrent family that it has never heard of."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from hybridkv.connector import HybridKVConnector
from hybridkv.connector.layout import recurrent

__all__ = ["HybridKVConnector"]
TritonAttentionBackend.get_name = staticmethod(lambda: "CUSTOM")
recurrent._split = lambda *_: None
