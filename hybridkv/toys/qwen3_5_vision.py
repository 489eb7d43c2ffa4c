"""Qwen3.5 with its vision tower. An image's embeddings are as large as a token's."""

import json
from dataclasses import replace
from typing import Any

from hybridkv.toys import qwen3_5, tokenizer
from hybridkv.toys import recipe as parts
from hybridkv.toys.recipe import HIDDEN, Weight, Weights, linear

_WIDTH, _HEADS, _PATCH, _FRAMES, _MERGE, _POSITIONS = 64, 2, 16, 2, 2, 16
_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_MARK_IDS = tuple(range(tokenizer.VOCAB_SIZE, tokenizer.VOCAB_SIZE + len(_MARKS)))
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    # These count pixels, so that an image has 4 to 256 tokens.
    "size": {"shortest_edge": 64 * 64, "longest_edge": 512 * 512},
    "patch_size": _PATCH,
    "temporal_patch_size": _FRAMES,
    "merge_size": _MERGE,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def recipe() -> parts.Recipe:
    text, vocabulary = qwen3_5.recipe(), _MARK_IDS[-1] + 1
    config: dict[str, Any] = text.config | dict(zip(_MARKS, _MARK_IDS, strict=True))
    config["text_config"] |= {"vocab_size": vocabulary}
    config["vision_config"] |= {
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_heads": _HEADS,
        "patch_size": _PATCH,
        "temporal_patch_size": _FRAMES,
        "spatial_merge_size": _MERGE,
        "num_position_embeddings": _POSITIONS,
    }
    weights = text.weights | parts.under("model.visual", _tower())
    for name, silent in (("model.language_model.embed_tokens", ()), ("lm_head", _MARK_IDS)):
        weight = weights[f"{name}.weight"]
        weights[f"{name}.weight"] = replace(
            weight, shape=(vocabulary, HIDDEN), zero_rows=(*weight.zero_rows, *silent)
        )
    files = tokenizer.tokenizer_files(tuple(_MARKS.values()), _CHAT_TEMPLATE) | {
        "preprocessor_config.json": json.dumps(
            _PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessor"}, indent=2
        ),
        "video_preprocessor_config.json": json.dumps(
            _PROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"}, indent=2
        ),
    }
    serve_args = (*parts.COMMON_SERVE_ARGS, "--limit-mm-per-prompt", '{"video": 0}')
    return replace(text, config=config, weights=weights, serve_args=serve_args, files=files)


def _tower() -> Weights:
    merged, pixels = _WIDTH * _MERGE**2, (3, _FRAMES, _PATCH, _PATCH)
    matrices = {
        "patch_embed.proj": Weight((_WIDTH, *pixels), (3 * _FRAMES * _PATCH**2) ** -0.5),
        "blocks.0.norm1": parts.norm(_WIDTH),
        "blocks.0.attn.qkv": linear(3 * _WIDTH, _WIDTH),
        "blocks.0.attn.proj": linear(_WIDTH, _WIDTH, 0.5),
        "blocks.0.norm2": parts.norm(_WIDTH),
        "blocks.0.mlp.linear_fc1": linear(_WIDTH, _WIDTH),
        "blocks.0.mlp.linear_fc2": linear(_WIDTH, _WIDTH, 0.5),
        "merger.norm": parts.norm(_WIDTH),
        "merger.linear_fc1": linear(merged, merged),
        "merger.linear_fc2": linear(HIDDEN, merged, 1.5),
    }
    return {
        "pos_embed.weight": Weight((_POSITIONS, _WIDTH), 0.1),
        **{f"{name}.weight": weight for name, weight in matrices.items()},
        **{f"{name}.bias": Weight(weight.shape[:1], 0.02) for name, weight in matrices.items()},
    }
