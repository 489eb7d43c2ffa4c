"""Seeded weights for any model of vLLM's, by the names and shapes of its parameters at TP 1.

Each branch adds about half as much to the residual stream as the embedding does. With the usual
small initialisation state would hardly reach the output, and with more, rounding would swamp it.
"""

import inspect
import re
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hybridkv.toys.tokenizer import UNPRINTABLE_IDS, VOCAB_SIZE
from hybridkv.twins.engine.loading import PARTS_SUFFIX
from hybridkv.twins.layers import layer_index

_BRANCH, _SHARPNESS, _LOGIT_SPREAD = 0.5, 1.4, 2.0
_OUTPUT = re.compile(r"(o_proj|out_proj|dense|down_proj|output_linear|wo|w2)[._]weight$")
_QUERY_OR_KEY = re.compile(r"\.(qkv?|q_b|k)_proj\.weight$")
_DRAFT_FINAL_NORM = re.compile(r"(^(model|mtp)|shared_head)\.norm\.weight$|final_layernorm")
# Experts differ this little, so that a choice between them that turns on rounding moves nothing.
_EXPERTS_DIFFER = 0.02


@dataclass(frozen=True)
class Ends:
    """What comes before and after the layers. A drafter has the same as its target."""

    embedding: Tensor
    head: Tensor
    final_norm: Tensor | None


def draw_weights(model: nn.Module, target: Ends | None = None) -> tuple[dict[str, Tensor], Ends]:
    """What no constructor has set must be NaN. `target` is given for a drafter."""
    parameters = {n: p for n, p in model.named_parameters() if not p.is_meta}
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in parameters}
    tables = [name for name in parameters if isinstance(owners[name], VocabParallelEmbedding)]
    ends = target or _ends(model, [parameters[name] for name in tables])
    hidden = ends.embedding.shape[1]
    norms = [n for n, p in parameters.items() if _is_norm(n, owners[n]) and p.shape == (hidden,)]
    if target:
        final_norms = [name for name in norms if _DRAFT_FINAL_NORM.search(name)]
    else:
        final_norms = [name for name in norms if layer_index(name) is None][-1:]

    weights = {}
    for name, parameter in parameters.items():
        shape = parameter.shape
        if not parameter.is_floating_point():
            weight = torch.zeros(shape)
        elif name in tables and shape == ends.embedding.shape:
            weight = ends.head if isinstance(owners[name], ParallelLMHead) else ends.embedding
        elif name in final_norms and ends.final_norm is not None:
            weight = ends.final_norm - 1 + _neutral(parameter)
        elif target and re.search(r"(fc|eh_proj)\.weight$", name) and shape == (hidden, 2 * hidden):
            # The drafter sees mostly the next token's embedding, so some drafts are right.
            weight = torch.eye(*shape) + _matrix(name, shape, 0.1)
        elif _is_norm(name, owners[name]):
            gain = _norm_gain(model, name)
            weight = _neutral(parameter) - 1 + gain * (1 + 0.1 * _noise(name, shape))
        else:
            weight = _weight(name, parameter)
        weights[name] = weight.to(parameter.dtype, copy=True).contiguous()
        if len(sizes := _fused_sizes(owners[name], parameter)) > 1:
            weights[name + PARTS_SUFFIX] = torch.tensor(sizes)
    return weights, ends


def _fused_sizes(owner: nn.Module, parameter: Tensor) -> list[int]:
    loader = getattr(parameter, "weight_loader", None)
    # Only its loader knows the parts of the conv of Kimi's delta attention.
    closure = inspect.getclosurevars(loader).nonlocals if inspect.isfunction(loader) else {}
    sizes = closure.get("sharded_dims") or getattr(owner, "output_sizes", ())
    return list(sizes) if (sum(sizes),) == parameter.shape[:1] else []


def _ends(model: nn.Module, tables: list[nn.Parameter]) -> Ends:
    embedding, hidden = tables[0], tables[0].shape[1]
    # Some models scale what they look up.
    embedding.data.fill_(1)
    scale = float(model.embed_input_ids(torch.tensor([VOCAB_SIZE - 1])).abs().max())  # type: ignore[operator]
    rows = _noise("embedding", embedding.shape) / scale
    heads = [module for module in model.modules() if isinstance(module, ParallelLMHead)]
    if any(head.weight is not embedding for head in heads):
        head = _matrix("head", embedding.shape, _LOGIT_SPREAD)
        # Special tokens score 0, so that greedy text is readable and never stops early.
        head[list(UNPRINTABLE_IDS)] = 0
        return Ends(rows, head, None)
    # The embedding is also the head. Random signs keep a token from predicting itself.
    rows[list(UNPRINTABLE_IDS)] *= 0.1
    signs = _noise("final norm", (hidden,)).sign()
    signs -= signs.mean()
    return Ends(rows, rows, signs * _LOGIT_SPREAD * scale / hidden**0.5)


def _weight(name: str, parameter: Tensor) -> Tensor:
    shape, last = parameter.shape, name.rpartition(".")[2]
    # With steps of about 0.1 and rates from 0.02 to 1, heads remember 10 to 500 tokens.
    if last in ("A", "A_log"):
        return torch.linspace(-4, 0, parameter.numel()).view(shape)
    if last == "dt_bias":
        return 0.2 * _noise(name, shape) - 2.5
    if last == "temp":
        # This scales normalised keys, and at 0 attention would be even.
        return torch.full(shape, _SHARPNESS**2)
    if re.search(r"conv\w*\.bias$", name):
        # SiLU has a positive mean, which the slow heads would add up into a constant.
        return 0.1 * _noise(name, shape) - 0.5
    if re.search("correction_bias|expert_bias|balancing_bias", last):
        return torch.zeros(shape)
    gain = _BRANCH if _OUTPUT.search(name) else _SHARPNESS if _QUERY_OR_KEY.search(name) else 1.0
    if re.match("w(13|2)_", last):
        common = _noise(name, shape[1:]) + _EXPERTS_DIFFER * _noise(f"{name}/each", shape)
        return common * (0.1 if "bias" in last else gain / shape[-1] ** 0.5)
    if parameter.ndim > 1:
        return _matrix(name, shape, gain)
    unset = 1.0 if re.search("scal|^D$", last) else 0.0
    return parameter.data.float().nan_to_num(unset) + 0.1 * _noise(name, shape)


def _is_norm(name: str, owner: nn.Module) -> bool:
    return name.endswith("weight") and "norm" in type(owner).__name__.lower()


def _neutral(norm: Tensor) -> Tensor:
    """Returns the weight at which a norm scales by 1. That is 0 where the norm adds 1 to it."""
    return torch.where(norm.data == 0, 0.0, 1.0)


def _norm_gain(model: nn.Module, name: str) -> float:
    path, _, norm = name.rpartition(".")[0].rpartition(".")
    parent = model.get_submodule(path)
    if norm.startswith("post_") and hasattr(parent, "post_feedforward_layernorm"):
        # This norm ends a branch, and so sets its strength.
        return _BRANCH / 2 if "feedforward" in norm else _BRANCH
    attention = getattr(parent, "attn", None)
    if re.match("q(uery)?_(layer)?norm", norm) and hasattr(attention, "impl"):
        # Scores spread by about 2, however the model scales them, so values do not average away.
        return float(_SHARPNESS**2 / (attention.impl.scale * attention.head_size**0.5))  # type: ignore[union-attr]
    return 1.0


def _matrix(seed: str, shape: tuple[int, ...], gain: float) -> Tensor:
    return _noise(seed, shape) * float(gain / max(shape[-1], 1) ** 0.5)


def _noise(seed: str, shape: tuple[int, ...]) -> Tensor:
    # RandomState's stream is frozen across numpy versions, so two hosts build the same twin.
    random = np.random.RandomState(zlib.crc32(seed.encode()))
    return torch.from_numpy(random.standard_normal(tuple(shape)).astype(np.float32))
