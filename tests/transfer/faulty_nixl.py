"""NixlConnector with one mechanism broken at a time. A file names which, so a test can switch."""

import os
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlConnector


def planted(name):
    return Path(os.environ["FAULT_FILE"]).read_text() == name


class FaultyNixl(NixlConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.layers = vllm_config.compilation_config.static_forward_context
        self.groups = kv_cache_config.kv_cache_groups
        self.destination = self.arrived = self.old_bytes = None
        if scheduler := self.connector_scheduler:
            backoff = scheduler._prefill_backoff
            scheduler._prefill_backoff = lambda: 0 if planted("no-backoff") else backoff()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if planted("ignore-ticket"):
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def last_ssm_state(self, tables=None):
        """The last Mamba layer's state in the loaded block, or in every block."""
        name = [name for name, layer in self.layers.items() if hasattr(layer, "conv1d")][-1]
        group = next(i for i, group in enumerate(self.groups) if name in group.layer_names)
        states = self.layers[name].kv_cache[1]
        return states if tables is None else states[tables[group][-1]]

    def start_load_kv(self, forward_context, **kwargs):
        for request in self._connector_metadata.reqs_to_recv.values():
            if request.local_block_ids:
                self.destination = self.last_ssm_state(request.local_block_ids)
                self.old_bytes = self.destination.clone()
        super().start_load_kv(forward_context, **kwargs)

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        if results.finished_recving and self.destination is not None:
            self.arrived, self.destination = self.destination, None
            if planted("flip-bit"):
                self.arrived.view(torch.int32)[1, 2, 3] ^= 1
            if planted("report-early"):
                self.late_bytes = self.arrived.clone()
            if planted("drop-write") or planted("report-early"):
                self.arrived.copy_(self.old_bytes)
            if planted("fail-load"):
                results.failed_recving |= results.finished_recving
        return results

    def bind_connector_metadata(self, metadata):
        super().bind_connector_metadata(metadata)
        if self.arrived is not None and planted("late-zeroing"):
            self.arrived.zero_()
        if self.arrived is not None and planted("report-early"):
            self.arrived.copy_(self.late_bytes)

    def wait_for_save(self):
        super().wait_for_save()
        if self._connector_metadata.reqs_in_batch and planted("bad-source"):
            self.last_ssm_state().mul_(1.001)

    def wait_for_layer_load(self, layer_name):
        """Called inside the first forward, which is after the probe has seen the right state."""
        if self.arrived is not None and planted("write-during-step"):
            self.arrived.mul_(1.001)
        self.arrived = None
