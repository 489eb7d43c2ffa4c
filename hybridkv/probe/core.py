"""Answers every call to the probe in the engine core, which alone sees scheduler and workers."""

import functools
from typing import Any

import msgspec

from hybridkv.probe.caches.calls import PrepareCaches
from hybridkv.probe.caches.core import CacheSession
from hybridkv.probe.guard import guard
from hybridkv.probe.protocol import (
    CACHES_ROUTE,
    CORE_METHOD,
    ROUTE,
    TABLES_ROUTE,
    answered,
    refuse_unless_supported,
    refused,
)
from hybridkv.probe.samples import core as samples
from hybridkv.probe.tables.calls import TableCall
from hybridkv.probe.tables.core import Session


def serve_calls() -> None:
    """The API server can call any method of the engine core, but none of its scheduler."""
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, CORE_METHOD, serve)


def serve(core: Any, route: str, call: str) -> list[bytes]:
    """Returns packed replies: one from each rank for `ROUTE`, and otherwise the core's own."""
    if route == TABLES_ROUTE:
        # A scan is answered even while the probe is off, so that it can give its pool back.
        return [answered(lambda: _session(core).answer(msgspec.json.decode(call, type=TableCall)))]
    if route == CACHES_ROUTE:
        return [answered(functools.partial(_prepare_caches, core, call))]
    if route != ROUTE:
        return [answered(functools.partial(_sample, core, call))]
    try:
        guard.refuse_if_off()
        return list(core.collective_rpc("hybridkv_probe", args=(call,)))
    except Exception as error:
        return [refused(error)]


def _session(core: Any) -> Session:
    if not hasattr(core, "_hybridkv_session"):
        refuse_unless_supported("scan-tables")
        core._hybridkv_session = Session(core)
    session: Session = core._hybridkv_session
    return session


def _prepare_caches(core: Any, call: str) -> object:
    if not hasattr(core, "_hybridkv_caches"):
        refuse_unless_supported("verify-cache")
        core._hybridkv_caches = CacheSession(core)
    return core._hybridkv_caches.answer(msgspec.json.decode(call, type=PrepareCaches))


def _sample(core: Any, call: str) -> object:
    if not hasattr(core, "_hybridkv_samples"):
        refuse_unless_supported("watch")
        core._hybridkv_samples = True
        guard.run("its start of sampling", lambda: samples.install_hooks(core.scheduler))
    if guard.problem:
        core.scheduler.hybridkv_sampler = None
        guard.refuse_if_off()
    return samples.answer(core, call)
