"""Proves that a twin's output depends on each kind of its state, by erasing that in an engine."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.llm_engine import LLMEngine

from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.cache_plan.weightless import parse_flags
from hybridkv.toys.tokenizer import UNPRINTABLE_IDS, VOCAB_SIZE
from hybridkv.twins.layers import kind_of_state
from hybridkv.twins.records import CannotTwin, Scale

# This is more than one rounding of a logit in bfloat16 can explain.
_LEAST_EFFECT = 0.1
_SHORT_PROMPT = 3
_FLAGS = ("--no-enable-prefix-caching", "--no-async-scheduling", "--max-logprobs", str(VOCAB_SIZE))

# A layer's name, and the index of one of its tensors.
_Place = tuple[str, int]


def effects_of_state(
    folder: Path, flags: Sequence[str], plan: CachePlan, scale: Scale
) -> dict[str, float]:
    """Returns the largest change of a logprob for each kind. Raises if one is too small."""
    arguments = parse_flags(str(folder), (*flags, *_FLAGS))
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    printable = sorted(set(range(VOCAB_SIZE)) - set(UNPRINTABLE_IDS))
    # The prompt passes the window, and ends in the middle of a chunk.
    length = 5 * max(scale.window or 0, min(2 * scale.block, 128), 64) // 2 + 3
    length = min(length, engine.model_config.max_model_len - 3)
    long = random.Random(0).choices(printable, k=length)
    kinds, effects = _kinds(engine, plan), dict[str, float]()
    # State that reaches only the newest token's K/V is drowned by a long prompt.
    for prompt in (long, long[:_SHORT_PROMPT]):
        if not (weak := [kind for kind in kinds if effects.get(kind, 0) < _LEAST_EFFECT]):
            break
        healthy = _healthy_logprobs(engine, prompt)
        for kind in weak:
            change = _second_logprobs(engine, prompt, kinds[kind]) - healthy
            effects[kind] = float(change.nan_to_num(_LEAST_EFFECT).abs().max())
    for kind, effect in effects.items():
        if effect < _LEAST_EFFECT:
            raise CannotTwin(
                f"erasing its {kind} state moves the logprobs by only {effect:.2g}, so a pass "
                "would mean nothing."
            )
    return effects


def _healthy_logprobs(engine: Any, prompt: list[int]) -> torch.Tensor:
    healthy = _second_logprobs(engine, prompt, [])
    if not healthy.isfinite().all():
        raise CannotTwin("with seeded weights its logprobs are not finite.")
    if not torch.equal(healthy, _second_logprobs(engine, prompt, [])):
        raise CannotTwin("it answers one prompt in two ways, with no transfer and no cache.")
    return healthy


def _kinds(engine: Any, plan: CachePlan) -> dict[str, list[_Place]]:
    kinds: dict[str, list[_Place]] = {}
    for group, page in plan.pages:
        for name in page.layers:
            count = len(_tensors(engine, name))
            parts = list(dict.fromkeys(part.name.partition(".")[0] for part in page.parts))
            for index in range(count):
                part = parts[index] if len(parts) == count else f"tensor {index}"
                # An indexer's cache has the family of the layer that it serves.
                owner = " indexer" if "index" in name else ""
                kind = kind_of_state(group, page) + owner + (f" {part}" if count > 1 else "")
                kinds.setdefault(kind, []).append((name, index))
    return kinds


def _tensors(engine: Any, name: str) -> Sequence[torch.Tensor]:
    cache = engine.vllm_config.compilation_config.static_forward_context[name].kv_cache
    return [cache] if isinstance(cache, torch.Tensor) else cache


def _second_logprobs(engine: Any, prompt: list[int], erased: Sequence[_Place]) -> torch.Tensor:
    """Erases between the prompt's last step and the answer's first."""
    sampling = SamplingParams(temperature=0, max_tokens=2, logprobs=VOCAB_SIZE, ignore_eos=True)
    engine.add_request("proof", {"prompt_token_ids": prompt}, sampling)
    while not engine.step():
        pass
    scheduler = engine.engine_core.engine_core.scheduler
    (request,) = scheduler.running
    cache = scheduler.kv_cache_config
    tables = scheduler.kv_cache_manager.get_block_ids(request.request_id)
    for group, table in zip(cache.kv_cache_groups, tables, strict=True):
        # Groups lie on the same bytes, so only the blocks of a layer's own group are its state.
        blocks = [block for block in table if block]
        for name, index in erased:
            if name in group.layer_names:
                pages = _tensors(engine, name)[index].unflatten(0, (cache.num_blocks, -1))
                for block in blocks:
                    pages[block].zero_()
    while not (outputs := engine.step()):
        pass
    second = outputs[0].outputs[0].logprobs[1]
    return torch.tensor([second[token].logprob for token in range(VOCAB_SIZE)])
