"""Lets any vLLM engine load a twin. It changes nothing for another model.

A checkpoint's names differ from model to model, and only the model's own code knows them. So a
twin's weights go by the names of vLLM's parameters, whole, and each rank takes its share.
"""

import functools
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PreTrainedConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from hybridkv.twins.engine.plugin import is_twin

DRAFT_PREFIX = "hybridkv_draft."
PARTS_SUFFIX = ".hybridkv_parts"
"""After a fused matrix's name, this names the count of rows in each of its parts."""


class PlainConfig(PreTrainedConfig):
    """Holds a config.json's fields, for a model whose own class of config is remote code."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": self.model_type}


class PlainConfigParser(ConfigParserBase):
    def parse(self, model: str | Path, *_: Any, **__: Any) -> tuple[dict[str, Any], Any]:
        fields, _unused = PreTrainedConfig.get_config_dict(model)
        return fields, _plain(fields)


def _plain(fields: dict[str, Any]) -> PlainConfig:
    nested = {k: _plain(v) for k, v in fields.items() if isinstance(v, dict) and "model_type" in v}
    if (tower := fields.get("vision_config") or {}).get("model_type") == "pixtral":
        # Nemotron 4 insists on this class, even where it builds no tower.
        nested["vision_config"] = CONFIG_MAPPING["pixtral"].from_dict(tower)
    return PlainConfig(**fields | nested)


@functools.cache
def load_by_parameter() -> None:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    create = BaseModelLoader.create_model

    def create_model(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = create(loader, vllm_config, model_config, prefix)
        if is_twin(model_config):
            speculation = vllm_config.speculative_config
            is_draft = speculation and model_config is speculation.draft_model_config
            model.load_weights = functools.partial(_load, model, DRAFT_PREFIX if is_draft else "")
        return model

    BaseModelLoader.create_model = create_model


def _load(model: nn.Module, prefix: str, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
    """vLLM refuses to start if a parameter is missing from what this returns."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = set()
    tensors = dict(weights)
    for stored, whole in tensors.items():
        name = stored.removeprefix(prefix)
        if stored.startswith(prefix) and name in parameters:
            owner = model.get_submodule(name.rpartition(".")[0])
            sizes = tensors.get(stored + PARTS_SUFFIX, torch.empty(0)).tolist()
            with torch.no_grad():
                _load_share(name, owner, parameters[name], whole, sizes)
            loaded.add(id(parameters[name]))
    return {name for name, parameter in parameters.items() if id(parameter) in loaded}


def _load_share(name: str, owner: Any, parameter: Any, whole: Tensor, sizes: list[int]) -> None:
    loader = getattr(parameter, "weight_loader", None)
    if hasattr(owner, "w13_weight") and name.rpartition(".")[2].startswith(("w13_", "w2_")):
        _load_experts(name, owner, parameter, whole)
    elif loader and sizes and "loaded_shard_id" in inspect.signature(loader).parameters:
        # Ranks may divide one part of a fused matrix and copy another.
        names = getattr(owner, "shard_ids", ())
        for index, weight in enumerate(whole.split(sizes)):
            loader(parameter, weight, names[index] if names else index)
    elif loader:
        loader(parameter, whole)
    else:
        # The model's own `load_weights` would have cut this by head, as it does attention sinks.
        for axis, size in enumerate(parameter.shape):
            if size != whole.shape[axis]:
                whole = whole.narrow(axis, get_tensor_model_parallel_rank() * size, size)
        parameter.copy_(whole)


def _load_experts(name: str, experts: Any, parameter: Any, whole: Tensor) -> None:
    for index, expert in enumerate(whole):
        if ".w2_" in name:
            shards = {"w2": expert}
        elif not experts.activation.is_gated:
            shards = {"w1": expert}
        else:
            if experts.activation.value == "swigluoai":
                # Gates and values alternate, so each rank must end up with one run of rows.
                halves = expert.unflatten(0, (experts.moe_config.tp_size, 2, -1))
                expert = halves.transpose(0, 1).flatten(0, 2)
            shards = dict(zip(("w1", "w3"), expert.chunk(2), strict=True))
        for shard, weight in shards.items():
            parameter.weight_loader(parameter, weight, name, shard, index)
