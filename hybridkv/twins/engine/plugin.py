"""Every vLLM process runs this, so what loads a twin is imported only once there is one."""

import functools
from pathlib import Path
from typing import Any

from vllm.transformers_utils.config import _CONFIG_FORMAT_TO_CONFIG_PARSER
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hybridkv.twins import PLAIN_CONFIG_FORMAT, RECORD_FILE


@functools.cache
def register() -> None:
    # `register_config_parser` would log a line in every engine.
    _CONFIG_FORMAT_TO_CONFIG_PARSER[PLAIN_CONFIG_FORMAT] = _plain_config_parser
    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def patch_and_init(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if is_twin(wrapper.vllm_config.model_config):
            from hybridkv.twins.engine.loading import load_by_parameter

            load_by_parameter()
        return init_device(wrapper, *args, **kwargs)

    WorkerWrapperBase.init_device = patch_and_init


def is_twin(model_config: Any) -> bool:
    return model_config is not None and Path(model_config.model, RECORD_FILE).is_file()


def _plain_config_parser() -> Any:
    from hybridkv.twins.engine.loading import PlainConfigParser

    return PlainConfigParser()
