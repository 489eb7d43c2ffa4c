"""In the scheduler: labels each request, and keeps the state of earlier weights from later ones."""

import functools
import hashlib
import secrets
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from hybridkv.connector.control.executor import logger
from hybridkv.connector.weights.labels import REPORT_METHOD, UNKNOWN, RankWeights, joined, label

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

_labellers: "weakref.WeakSet[Labeller]" = weakref.WeakSet()


class Labeller:
    def __init__(self, manager: "KVCacheManager") -> None:
        self.manager = manager
        self._ranks: dict[int, RankWeights] = {}
        self._model = UNKNOWN, UNKNOWN
        # A call to the workers has failed, perhaps halfway through an update.
        self.is_in_doubt = False
        # An offloader beside this connector may still hold the state of earlier weights.
        self.has_stale_offloads = False
        # A request stays for as long as vLLM keeps it, since freeing it can still cache its blocks.
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        self._mixed: weakref.WeakSet[Request] = weakref.WeakSet()

    def add(self, request: "Request") -> None:
        self._requests.add(request)

    def label_of(self, request: "Request") -> str:
        if self.is_in_doubt or request in self._mixed:
            return UNKNOWN
        if (lora := request.lora_request) is None:
            return label(*self._model)
        adapters = [rank.adapters.get(lora.lora_int_id) for rank in self._ranks.values()]
        # Only the first rank's files are sure to be on the scheduler's machine.
        if not (adapters and adapters[0] and adapters[0].current_digest()):
            return UNKNOWN
        return label(*self._model, joined([it.digest if it else UNKNOWN for it in adapters]))

    def learn(self, reports: Iterable[RankWeights]) -> None:
        changed = False
        for report in sorted(reports, key=lambda it: it.rank):
            before = self._ranks.get(report.rank)
            if before is None or before.serial <= report.serial:
                self._ranks[report.rank] = report
                self.is_in_doubt = False
                changed |= before is not None and _outdates(report, before)
        ranks = self._ranks.values()
        self._model = joined([it.weights for it in ranks]), joined([it.config for it in ranks])
        if changed:
            self._forget_state()

    def _forget_state(self) -> None:
        """vLLM leaves this to the user. A hit on old state would pass for the new weights'."""
        logger.info("HybridKVConnector empties the prefix cache, as weights or an adapter changed")
        pool = self.manager.block_pool
        pool.evict_blocks(set(range(len(pool.blocks))))
        for request in list(self._requests):
            if request.num_computed_tokens:
                self._mixed.add(request)
            # A request that waits may name an adapter's old path, and so have its old hashes.
            if request.num_computed_tokens or request.lora_request:
                _hide_from_prefix_cache(request)
        self.has_stale_offloads = True


def _outdates(report: RankWeights, before: RankWeights) -> bool:
    """Whether state computed under `before` may be wrong now."""
    if report.serial == before.serial:
        return False
    # vLLM caches an adapter's state under its name and path, and runs it by its number.
    earlier: dict[object, str] = {it.cache_key: it.digest for it in before.adapters.values()}
    earlier |= {number: it.digest for number, it in before.adapters.items()}
    return report.weights != before.weights or any(
        earlier.get(key, it.digest) != it.digest
        for number, it in report.adapters.items()
        if before.adapters.get(number) != it
        for key in (number, it.cache_key)
    )


def _hide_from_prefix_cache(request: "Request") -> None:
    """The blocks that the request goes on to cache get hashes that no other request has."""
    salt = secrets.token_hex(16)
    request.block_hashes[:] = [
        hashlib.shake_128(salt.encode() + it).digest(len(it)) for it in request.block_hashes
    ]
    # Each later hash depends on the one before, and the first on the salt.
    if not request.block_hashes:
        request.cache_salt = salt


def follow_calls(labeller: Labeller) -> None:
    """An update is a call to the workers between two steps, of which vLLM tells no connector."""
    _labellers.add(labeller)
    _wrap_engine_core()


@functools.cache
def _wrap_engine_core() -> None:
    from vllm.v1.engine.core import EngineCore

    for name in ("collective_rpc", "add_lora"):
        setattr(EngineCore, name, asking_afterwards(getattr(EngineCore, name), _labellers))


def asking_afterwards(
    call: Callable[..., Any], labellers: Iterable[Labeller]
) -> Callable[..., Any]:
    @functools.wraps(call)
    def wrapper(core: Any, *args: Any, **kwargs: Any) -> Any:
        # An engine that is still starting has no scheduler.
        manager = getattr(getattr(core, "scheduler", None), "kv_cache_manager", None)
        ours = [it for it in labellers if it.manager is manager]
        for labeller in ours:
            labeller.is_in_doubt = True
        result = call(core, *args, **kwargs)
        for labeller in ours:
            labeller.learn(core.model_executor.collective_rpc(REPORT_METHOD))
            if labeller.has_stale_offloads:
                labeller.has_stale_offloads = False
                if not core.scheduler.reset_connector_cache():
                    logger.warning("An offloader keeps the state of earlier weights: restart it")
        return result

    return wrapper
