"""In a worker: follows every way in which vLLM puts weights into a model."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests

from hybridkv.connector.control.executor import logger
from hybridkv.connector.weights.adapters import Adapter, digest_files, stamp_of
from hybridkv.connector.weights.checkpoint import Checkpoint, Tensors
from hybridkv.connector.weights.labels import REPORT_METHOD, UNKNOWN, RankWeights, digest_of

# These hand the model whole tensors, and write to it in no other way.
_WHOLE_FORMATS = frozenset(
    {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache"}
    | {"runai_streamer"}
)
_WHOLE_BACKENDS = frozenset({"nccl", "ipc", "inproc"})
# The handshake compares the type that the engine computes in.
_IDLE_KEYS = frozenset({"transformers_version", "name_or_path", "dtype", "torch_dtype"})

_watchers: list["WeightWatcher"] = []


class _Model:
    """The weights of the target or of the drafter."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.digest = UNKNOWN
        # What has been written since `digest` was taken. None if nothing has.
        self.written: Checkpoint | None = Checkpoint()
        # The tensors that a checkpoint must have to replace all weights. None if none was seen.
        self._names: frozenset[str] | None = None
        self._is_new = True
        if load := getattr(module, "load_weights", None):
            module.load_weights = functools.wraps(load)(functools.partial(self._load, load))  # type: ignore[assignment]

    def _load(self, load: Callable[..., Any], weights: Tensors, *args: Any, **kwargs: Any) -> Any:
        written = self.written or self.begin(is_complete=True)
        if not written.is_complete:
            return load(weights, *args, **kwargs)
        is_unused = getattr(self._module, "is_unused_checkpoint_weight", None)
        tensors = written.digesting(weights, is_unused)
        try:
            return load(tensors, *args, **kwargs)
        except BaseException:
            written.is_complete = False
            raise
        finally:
            tensors.close()

    def begin(self, *, is_complete: bool) -> Checkpoint:
        """Earlier writes can be forgotten: this replaces them all, or the parameters are read."""
        self.digest, self.written = UNKNOWN, Checkpoint(is_complete=is_complete)
        return self.written

    def settle(self, digest_parameters: Callable[[torch.nn.Module], str]) -> None:
        if (written := self.written) is None:
            return
        names = frozenset(written.tensors)
        replaces_all = self._is_new or (self._names is not None and names >= self._names)
        if written.is_complete and names and replaces_all:
            self.digest, self._names = written.digest(), names
        else:
            self.digest = digest_parameters(self._module)
        self.written, self._is_new = None, False


class WeightWatcher:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._config = digest_of(_settings_in(worker.vllm_config.model_config.hf_config.to_dict()))
        self._models: dict[torch.nn.Module, _Model] = {}
        self._adapters: dict[int, Adapter] = {}
        self._last = self._told = RankWeights(worker.rank, 0, UNKNOWN, self._config)

    # Loading.

    def watch_load(self) -> None:
        load, create = self._worker.load_model, BaseModelLoader.create_model

        def create_model(loader: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
            module = create(loader, *args, **kwargs)
            model = self._models[module] = _Model(module)
            model.begin(is_complete=self._loads_whole(loader.load_config))
            return module

        def load_model(**kwargs: Any) -> None:
            BaseModelLoader.create_model = create_model
            try:
                load(**kwargs)
            finally:
                BaseModelLoader.create_model = create
            self.watch_updates()

        self._worker.load_model = load_model

    def _loads_whole(self, load_config: Any) -> bool:
        parallel = self._worker.vllm_config.parallel_config
        skips_experts = parallel.enable_expert_parallel and parallel.enable_ep_weight_filter
        return load_config.load_format in _WHOLE_FORMATS and not skips_experts

    # Updates.

    def watch_updates(self) -> None:
        """Call once the model is loaded."""
        worker = self._worker
        for module in (worker.get_model(), worker.get_draft_model()):
            if module is not None and module not in self._models:
                self._models[module] = _Model(module)
        calls: dict[str, Callable[..., Any]] = {
            "reload_weights": self._reloading,
            "reset_weights": self._resetting,
            "start_weight_update": functools.partial(self._starting, worker.get_model),
            "start_draft_weight_update": functools.partial(self._starting, worker.get_draft_model),
            "finish_weight_update": self._finishing,
        }
        for name, around in calls.items():
            setattr(worker, name, _wrapped(getattr(worker, name), around))
        if manager := getattr(worker.model_runner, "lora_manager", None):
            manager._load_adapter = _wrapped(manager._load_adapter, self._loading_adapter)
        setattr(worker, REPORT_METHOD, self.report)

    @contextmanager
    def _reloading(
        self,
        weights_iterator: Tensors | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> Iterator[None]:
        model = self._models[self._worker.get_model()]
        load_config = self._worker.vllm_config.load_config
        is_whole = weights_iterator is not None or self._loads_whole(load_config)
        written = model.begin(is_complete=is_checkpoint_format and is_whole)
        try:
            yield
        except BaseException:
            written.is_complete = False
            raise
        self.settle()

    @contextmanager
    def _resetting(self) -> Iterator[None]:
        self._models[self._worker.get_model()].begin(is_complete=True)
        yield

    @contextmanager
    def _starting(self, module: Callable[[], torch.nn.Module]) -> Iterator[None]:
        transfer = self._worker.vllm_config.weight_transfer_config
        if transfer and (model := self._models.get(module())):
            # Tensors that a plan writes directly are missing from the checkpoint, which shows.
            model.begin(is_complete=transfer.backend in _WHOLE_BACKENDS)
        yield

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        yield
        self.settle()

    @contextmanager
    def _loading_adapter(self, lora_request: LoRARequest) -> Iterator[None]:
        # A subclass brings its own tensors, and its path means nothing.
        from_files = type(lora_request) is LoRARequest
        folder = get_adapter_absolute_path(lora_request.lora_path) if from_files else ""
        stamp = stamp_of(folder) if from_files else {}
        yield
        key = lora_request.lora_name, lora_request.lora_path
        adapter = Adapter(key, folder, stamp, digest_files(folder, stamp))
        if self._adapters.get(lora_request.lora_int_id) != adapter:
            self._adapters = self._adapters | {lora_request.lora_int_id: adapter}

    # Reporting.

    def name(self, weights_id: str) -> None:
        """Takes the user's word for the weights that are loaded now."""
        for model in self._models.values():
            model.settle(lambda _: UNKNOWN)
            model.digest = digest_of(weights_id)

    def settle(self) -> None:
        """Identifies what has been written, unless vLLM is in the middle of an update."""
        unsettled = [model for model in self._in_use() if model.written]
        if unsettled and not self._worker.has_incomplete_weight_update():
            for model in unsettled:
                model.settle(self._digest_parameters)

    def _digest_parameters(self, module: torch.nn.Module) -> str:
        config = self._worker.vllm_config
        if config.model_config.is_moe and config.parallel_config.data_parallel_size > 1:
            logger.warning(
                "HybridKVConnector saw no whole checkpoint, and other engines hold some of the "
                "experts. No state will move. For weights loaded at start, set weights_id."
            )
            return UNKNOWN
        logger.warning(
            "HybridKVConnector saw no whole checkpoint, so it digests the loaded parameters. "
            "State moves only to or from an engine that got equal weights this way, at equal TP."
        )
        try:
            digests = compute_tensor_digests(module).items()
        except RuntimeError:
            logger.exception("HybridKVConnector cannot read the parameters. No state will move.")
            return UNKNOWN
        # Enabling LoRA renames the parameters.
        named = {name.replace(".base_layer.", "."): digest for name, digest in digests}
        return digest_of([self._worker.rank, named])

    def _in_use(self) -> list[_Model]:
        """A drafter counts only if it has a cache, whose state moves too."""
        worker = self._worker
        drafter = worker.get_draft_model() if self._has_draft_cache else None
        return [self._models[it] for it in (worker.get_model(), drafter) if it is not None]

    @functools.cached_property
    def _has_draft_cache(self) -> bool:
        layers = self._worker.vllm_config.compilation_config.static_forward_context.values()
        return any(getattr(layer, "is_draft_layer", False) for layer in layers)

    def report(self) -> RankWeights:
        digests = [model.digest for model in self._in_use()]
        weights = " ".join(digests) if all(digests) else UNKNOWN
        last = self._last
        if last.weights != weights or last.adapters is not self._adapters:
            self._last = replace(
                last, serial=last.serial + 1, weights=weights, adapters=self._adapters
            )
        return self._last

    def news(self, *, is_asked: bool) -> list[RankWeights]:
        """Call at each step, which can load an adapter or follow a write that had no clear end."""
        self.settle()
        told, self._told = self._told, self.report()
        return [self._told] if is_asked or self._told is not told else []


def _wrapped(function: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs):
            return function(*args, **kwargs)

    return wrapper


def _settings_in(value: Any) -> Any:
    """A model's config, less what says where it was read from and who wrote it."""
    if isinstance(value, Mapping):
        return {
            str(key): _settings_in(item)
            for key, item in value.items()
            if not str(key).startswith("_") and key not in _IDLE_KEYS
        }
    if isinstance(value, list | tuple):
        return [_settings_in(item) for item in value]
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def watch(worker: Any) -> WeightWatcher:
    _watchers[:] = [WeightWatcher(worker)]
    return _watchers[0]


def current_watcher() -> WeightWatcher | None:
    return _watchers[0] if _watchers else None


def first_report(weights_id: str | None) -> RankWeights:
    (watcher,) = _watchers
    if weights_id:
        watcher.name(weights_id)
    watcher.settle()
    return watcher.report()


def watch_late() -> None:
    """Without the plugin the load has passed unseen. vLLM's next call gives the worker."""
    from vllm.v1.worker.gpu_worker import Worker

    logger.warning(
        "HybridKVConnector did not see the weights load, as vLLM's plugin hybridkv_weights has "
        "not run. Add it to VLLM_PLUGINS if that is set, or else install hybridkv again."
    )
    shake_hands = Worker.get_kv_connector_handshake_metadata

    def watch_first(worker: Any) -> Any:
        if current_watcher() is None:
            watch(worker).watch_updates()
        return shake_hands(worker)

    Worker.get_kv_connector_handshake_metadata = watch_first
