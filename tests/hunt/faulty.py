"""The bundled connector, with a fault that no table knows. A file says which."""

import os
import time

from hybridkv.connector.connector import HybridKVConnector
from hybridkv.connector.control.prompts import asks_for
from hybridkv.host.limits import CANNOT_RUN
from tests.transfer.faulty_nixl import planted


class Faulty(HybridKVConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        if planted("refusal"):
            raise ValueError("These settings will not do.")
        if planted("start"):
            raise KeyError("layers")
        super().__init__(vllm_config, role, kv_cache_config)

    def on_new_request(self, request):
        is_struck = request.num_prompt_tokens > 70 and asks_for(request, "do_remote_prefill")
        if is_struck and planted("crash"):
            os._exit(1)
        if is_struck and planted("kernel"):
            raise NotImplementedError(f"{CANNOT_RUN} this kernel.")
        if is_struck and planted("hang"):
            time.sleep(600)
        super().on_new_request(request)
