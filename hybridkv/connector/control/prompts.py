"""What the connector reads from vLLM's `Request`, and the one change that it makes to it."""

from typing import TYPE_CHECKING

import torch

from hybridkv.connector.control.media import content_of
from hybridkv.connector.control.ticket import identity

if TYPE_CHECKING:
    from vllm.v1.request import Request


def asks_for(request: "Request", flag: str) -> bool:
    return bool(request.kv_transfer_params and request.kv_transfer_params.get(flag))


def identity_of(request: "Request", *, numbers_media: bool = False) -> str:
    """The hash of all that the state depends on, but for the weights. Call before `cut_prompt`."""
    lora, embeddings = request.lora_request, request.prompt_embeds
    return identity(
        # Unlike the prompt's ids, this has zeros wherever an embedding stands for a token.
        request._all_token_ids,
        salt=request.cache_salt or None,
        lora=lora.lora_name if lora else None,
        media=[
            (content_of(item, numbers_media), item.mm_position.offset, item.mm_position.length)
            for item in request.mm_features
        ],
        embeddings=b""
        if embeddings is None
        else embeddings.cpu().contiguous().view(torch.uint8).numpy().data,
    )


def outside_media(request: "Request", length: int) -> int:
    """Moves a cut that lies inside an image back to its start, so that D computes that image.

    M-RoPE's positions crash the engine on a part of an image, and some models attend across one.
    """
    for item in request.mm_features:
        if item.mm_position.offset < length < item.mm_position.offset + item.mm_position.length:
            return int(item.mm_position.offset)
    return length


def sample_the_next_token(request: "Request", length: int, vocab_size: int) -> None:
    """Have P sample the prompt's own token after `length`. Call before `cut_prompt`.

    A drafter's K/V at one position is computed from the next token, and at P's last position from
    the sampled one. Any other would leave a wrong slot in D's draft cache, and its prefix cache.
    """
    params, token = request.sampling_params, request._all_token_ids[length]
    # Each of these can ban the token, and then none would be left.
    must_not_stop = params.min_tokens and token in params.all_stop_token_ids
    may_ban = request.use_structured_output or params.bad_words or must_not_stop
    if not may_ban and request.prompt_embeds is None and token < vocab_size:
        params.allowed_token_ids = [token]


def ignore_position_delta(request: "Request") -> None:
    """Drops `mrope_position_delta`, by which vLLM would shift D's M-RoPE positions unchecked.

    The parameter serves a D that is not given P's media, and `check_identity` refuses such a
    request.
    """
    request.kv_transfer_params.pop("mrope_position_delta", None)


def cut_prompt(request: "Request", length: int, hash_block_size: int, lookahead: int) -> None:
    """Have P stop after `length` tokens. vLLM has no call for this."""
    for tokens in (request.prompt_token_ids, request.prompt_is_token_ids, request._all_token_ids):
        if tokens is not None:
            del tokens[length:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:length]
    request.mm_features = [item for item in request.mm_features if item.mm_position.offset < length]
    request.num_prompt_tokens = length
    # A second step would fold the sampled token into the recurrent state.
    request.max_tokens = 1
    request.truncate_block_hashes(hash_block_size, lookahead)
