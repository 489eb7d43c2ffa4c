"""Stands for your connector. This one loads only hits that are worth a copy."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import (
    SimpleCPUOffloadConnector,
)

FEWEST_TOKENS = 32


class MyOffloader(SimpleCPUOffloadConnector):
    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        if request.num_tokens - num_computed_tokens < FEWEST_TOKENS:
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)
