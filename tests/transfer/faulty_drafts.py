"""NixlConnector beside a drafter, with one thing changed at a time."""

import dataclasses

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlConnector
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from tests.transfer.faulty_nixl import planted

_prepare_attn = MambaHybridModelState.prepare_attn


def _placeholders_as_prefill(self, input_batch, *args, **kwargs):
    if planted("placeholders-in-state"):
        input_batch = dataclasses.replace(input_batch, prefill_runs_as_decode_np=None)
    return _prepare_attn(self, input_batch, *args, **kwargs)


MambaHybridModelState.prepare_attn = _placeholders_as_prefill


class FaultyDrafts(NixlConnector):
    """Its faults need a prompt of one block at most."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.layers = vllm_config.compilation_config.static_forward_context
        self.groups = kv_cache_config.kv_cache_groups
        self.tables = None

    def start_load_kv(self, forward_context, **kwargs):
        for request in self._connector_metadata.reqs_to_recv.values():
            self.tables = request.local_block_ids or self.tables
        super().start_load_kv(forward_context, **kwargs)

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        if results.finished_recving and self.tables:
            for group, table in zip(self.groups, self.tables, strict=True):
                for name in group.layer_names:
                    self.damage(name, self.layers[name].kv_cache, table[0])
        return results

    def damage(self, name, cache, block):
        if isinstance(cache, tuple):
            conv = cache[0][block]
            if planted("scratch-taps"):
                conv[:, 3:] = 7
            if planted("conv-k"):
                keys = self.layers[name].key_dim // self.layers[name].tp_size
                conv[keys : 2 * keys] = conv[:keys]
        elif name.startswith("mtp.") and planted("draft-last-slot"):
            cache[block, :, 38] = 0
