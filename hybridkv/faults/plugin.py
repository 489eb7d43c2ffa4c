"""Puts the faulty mechanisms into an engine. Without `HYBRIDKV_PLANT` it does nothing."""

import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from hybridkv.compat.contract import FEATURES
from hybridkv.compat.inspection import MissingInternals, as_loaded
from hybridkv.compat.pieces import Piece, pieces_of, problems_of
from hybridkv.errors import EngineError
from hybridkv.faults.settings import PLANT_VARIABLE, ROLE_VARIABLE, SWITCH_PREFIX

PLUGIN_NAME = "hybridkv_faults"
_AREAS = ("transfer", "lifetime", "caches", "tables")

Role = Literal["prefill", "decode"]
Mechanism = Callable[..., Any]

_role: Role = "decode"
_config: Any = None


def register() -> None:
    """vLLM's entry point. Mechanisms wait until the classes that they replace can be imported."""
    if not os.environ.get(PLANT_VARIABLE):
        return
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_scheduler, init_device = Scheduler.__init__, WorkerWrapperBase.init_device

    def start_scheduler(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        _install("scheduler", vllm_config)
        init_scheduler(self, vllm_config, *args, **kwargs)

    def start_worker(self: Any, *args: Any, **kwargs: Any) -> None:
        _install("worker", self.vllm_config)
        init_device(self, *args, **kwargs)

    Scheduler.__init__ = start_scheduler
    WorkerWrapperBase.init_device = start_worker


def switch_words() -> list[str]:
    """The planted fault, if any, and after it any options."""
    value = os.environ.get(PLANT_VARIABLE, "")
    if value.startswith(SWITCH_PREFIX):
        value = Path(value.removeprefix(SWITCH_PREFIX)).read_text()
    return value.split()


def is_planted(fault: str, role: Role | None = None) -> bool:
    """Whether `fault` is planted, in an engine of `role`. One with no connector is decode."""
    return role in (None, _role) and switch_words()[:1] == [fault]


def is_draft_layer(name: str) -> bool:
    """Call only in a worker whose model has been loaded."""
    return bool(_config.compilation_config.static_forward_context[name].is_draft_layer)


def has_recurrent_state() -> bool:
    return bool(_config.model_config.is_hybrid or _config.model_config.is_attention_free)


def breaks(
    owner: Any, name: str, fault: str, role: Role | None = None
) -> Callable[[Mechanism], Mechanism]:
    """While `fault` is planted, calls of `owner.name` go to `mechanism(original, *args)`.

    Patching the class keeps a mechanism beneath the probe's hooks, which wrap instances. Each
    fault calls `firings.fired` where it changes something, or no run with it can pass.
    """

    def install(mechanism: Mechanism) -> Mechanism:
        _replace(owner, name, mechanism, lambda: is_planted(fault, role), fault)
        return mechanism

    return install


def breaks_vllm(
    method: str, fault: str, role: Role | None = None, *, always: bool = False
) -> Callable[[Mechanism], Mechanism]:
    """As `breaks`, for the "Class.method" that the contract lists for `fault`.

    A class's name alone stands for its one method there, whatever this release calls it. With
    `always`, the mechanism also runs while the fault is not planted, in order to undo its damage.
    """

    def install(mechanism: Mechanism) -> Mechanism:
        try:
            owner, name = _listed(method, fault).resolve()
        except MissingInternals as error:
            _give_up(fault, error.message)
        else:
            _replace(owner, name, mechanism, lambda: always or is_planted(fault, role), fault)
        return mechanism

    return install


def unplantable_path(switch: Path) -> Path:
    """Where engines list the faults that their vLLM has no place for, each with the reason."""
    return switch.with_name(f"{switch.name}.unplantable")


def _listed(method: str, fault: str) -> Piece:
    (need,) = (
        need
        for need in FEATURES[fault].needs
        if any(method in (piece.name, piece.name.partition(".")[0]) for piece in pieces_of(need))
    )
    if found := problems_of(need, _after_importing):
        raise MissingInternals(fault, found)
    return next(piece for piece in pieces_of(need) if not _after_importing(piece))


def _after_importing(piece: Piece) -> str | None:
    try:
        importlib.import_module(piece.module)
    except ImportError:
        return piece.absence
    return as_loaded(piece)


def _give_up(fault: str, reason: str) -> None:
    """Reports an unplantable fault, so that the engine never passes for one that has it."""
    value = os.environ.get(PLANT_VARIABLE, "")
    if value.startswith(SWITCH_PREFIX):
        with unplantable_path(Path(value.removeprefix(SWITCH_PREFIX))).open("a") as reasons:
            print(fault, reason, file=reasons)
    elif is_planted(fault):
        raise EngineError(reason)


def _replace(
    owner: Any, name: str, mechanism: Mechanism, is_due: Callable[[], bool], fault: str
) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if not is_due():
            return original(*args, **kwargs)
        try:
            return mechanism(original, *args, **kwargs)
        except (AttributeError, ImportError, TypeError) as error:
            # The mechanism does not fit what it breaks. Raised in one of the connector's threads,
            # that would leave a request waiting for ever. A dead engine is noticed at once.
            misfit = RuntimeError(f"The planted fault {fault} does not fit {name}: {error}")
            lines = traceback.format_exception(misfit.with_traceback(error.__traceback__))
            print("".join(lines), file=sys.stderr, flush=True)
            os._exit(1)

    setattr(owner, name, choose)


def _install(process: str, vllm_config: Any) -> None:
    global _role, _config
    _config = vllm_config
    transfer = vllm_config.kv_transfer_config
    is_prefill = transfer and transfer.kv_role == "kv_producer"
    _role = "prefill" if is_prefill or os.environ.get(ROLE_VARIABLE) == "prefill" else "decode"
    for area in _AREAS:
        importlib.import_module(f"hybridkv.faults.{area}.{process}")
