"""The features of vLLM's contract that an engine stands on."""

import os
from collections.abc import Iterator

from hybridkv.compat.contract import features_of_fault
from hybridkv.connector_table import CONNECTORS, kind_of, members
from hybridkv.faults.settings import PLANT_VARIABLE
from hybridkv.launch.planning.engine import EnginePlan
from hybridkv.launch.planning.models import Model
from hybridkv.probe.settings import PORT_VARIABLE
from hybridkv.transfer_config import KV_TRANSFER_FLAG


def features_of(engine: EnginePlan, model: Model, *, on_host: bool, probe: bool) -> Iterator[str]:
    env = {**os.environ, **engine.env}
    kinds = [kind_of(member) for member in members(engine.flags.json_object(KV_TRANSFER_FLAG))]
    if on_host:
        yield "host"
        if model.text_config(engine.flags).get("kv_lora_rank"):
            yield "host-mla"
        if model.text_config(engine.flags).get("index_topk"):
            yield "host-sparse-mla"
        if CONNECTORS["offload"] in kinds:
            yield "host-offloading"
        if CONNECTORS["simple-offload"] in kinds:
            yield "host-simple-offloading"
    if any(kind.module == CONNECTORS["bundled"].module for kind in kinds):
        yield "connector"
    if probe:
        yield "probe"
        if len(kinds) > 1:
            yield "probe-members"
        if env.get(PORT_VARIABLE):
            yield "probe-port"
    if fault := env.get(PLANT_VARIABLE):
        yield from features_of_fault(fault)
