"""What stands for an image, a clip or a sound in a prompt's identity."""

import hashlib
import re
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from hybridkv.connector.weights.checkpoint import bytes_of

# A renderer in another process may count, whatever this engine's config says.
_COUNTER = re.compile(r"renderer\d+-mm-\d+-")


def numbers_media(config: Any) -> bool:
    """With both of its caches off, vLLM counts media items in place of hashing them."""
    media = config.model_config.multimodal_config
    no_processor_cache = media is not None and media.mm_processor_cache_gb == 0
    return no_processor_cache and not config.cache_config.enable_prefix_caching


def content_of(item: Any, is_numbered: bool) -> str:
    """`is_numbered` is needed too, since vLLM hashes its counter with any processor options."""
    is_counter = _COUNTER.search(item.identifier)
    if (is_counter or is_numbered) and item.data and not item.is_metadata_only:
        hasher = hashlib.sha256(item.modality.encode())
        for key in sorted(item.data):
            for piece in _pieces([key, item.data[key].data]):
                hasher.update(piece)
        return hasher.hexdigest()
    # A counter with no data says nothing, so it must match nothing.
    return secrets.token_hex(16) if is_counter else item.identifier


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {tuple(value.shape)}".encode()
        yield bytes_of(value).data
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for inner in value:
            yield from _pieces(inner)
    else:
        yield ascii(value).encode()
