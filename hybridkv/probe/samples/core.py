"""Answers the sampler's calls in the engine core."""

from typing import Any

import msgspec

from hybridkv.probe.guard import Refusal, guard
from hybridkv.probe.protocol import unpack
from hybridkv.probe.samples.calls import SAMPLES_METHOD, Poll, RankUpdate, SampleCall, SampleUpdate
from hybridkv.probe.samples.sampler import Sampler


def install_hooks(scheduler: Any) -> None:
    """The hooks are installed only once a client samples, so other engines run without them."""

    def consider(request: Any, *_: Any, **__: Any) -> None:
        if sampler := scheduler.hybridkv_sampler:
            if sampler.lapsed:
                scheduler.hybridkv_sampler = None
            else:
                sampler.consider(request)

    def note_end(result: tuple[bool, Any], request: Any, *_: Any, **__: Any) -> None:
        if sampler := scheduler.hybridkv_sampler:
            _holds_blocks, reply = result
            sampler.finished(request, reply)

    def note_loads(_result: None, kv_connector_output: Any, *_: Any, **__: Any) -> None:
        if sampler := scheduler.hybridkv_sampler:
            sampler.loads_ended(kv_connector_output.finished_recving or ())

    guard.wrap(scheduler, "add_request", before=consider)
    guard.wrap(scheduler, "_connector_finished", after=note_end)
    guard.wrap(scheduler, "_update_from_kv_xfer_finished", after=note_loads)


def answer(core: Any, text: str) -> SampleUpdate | None:
    call = msgspec.json.decode(text, type=SampleCall)
    scheduler = core.scheduler
    sampler: Sampler | None = scheduler.hybridkv_sampler
    is_callers = sampler is not None and sampler.order.key == call.key
    if not isinstance(call, Poll):
        if is_callers:
            scheduler.hybridkv_sampler = None
        core._hybridkv_stopped = call.key
        _ask_workers(core, call, [])
        return None
    # After Ctrl-C, a poll that was on its way may arrive last.
    if call.key == getattr(core, "_hybridkv_stopped", None):
        raise Refusal("this sampling has been stopped")
    if sampler is None or not is_callers:
        if sampler is not None and not sampler.lapsed:
            raise Refusal(
                "another client is sampling this engine. If that one has died, its sampling "
                f"ends within {sampler.order.lease_seconds:g} s"
            )
        sampler = Sampler(call)
    news = sampler.renew(call, core.vllm_config.parallel_config.data_parallel_index)
    news.tp = core.vllm_config.parallel_config.tensor_parallel_size
    call.jobs = [job for job in call.jobs if job.replica == news.replica]
    # Workers take calls in order, so they answer after every step that has been planned.
    ready = [sample.id for sample in news.samples if sample.stand == "ready"]
    news.ranks = _ask_workers(core, call, [*ready, *news.ended])
    # A long answer may outlast the watch or its budget, and what was found must not go with it.
    sampler.report_early(sample for rank in news.ranks for sample in rank.changed)
    # Sampling starts only now that the workers are known to have their hooks.
    scheduler.hybridkv_sampler = sampler
    return news


def _ask_workers(core: Any, call: SampleCall, ready: list[str]) -> list[RankUpdate]:
    answers = core.collective_rpc(SAMPLES_METHOD, args=(msgspec.json.encode(call), ready))
    return [unpack(answer, RankUpdate) for answer in answers]
