"""The probe's hooks on the scheduler. They leave requests that are not watched as they were."""

from typing import Any

from hybridkv.compat.differences import chunk_limiter
from hybridkv.probe.caches.calls import Admission
from hybridkv.probe.capture import arrivals
from hybridkv.probe.capture.members import transferred_tokens
from hybridkv.probe.capture.messages import Load
from hybridkv.probe.capture.watch import Watch, watch_of
from hybridkv.probe.guard import guard


def install(scheduler: Any) -> None:
    scheduler.hybridkv_sampler = None
    arrivals.install(scheduler)
    loads = _Loads(scheduler)
    guard.wrap(scheduler, "schedule", after=loads.announce)
    guard.wrap(scheduler, chunk_limiter(scheduler), after=_cut_chunk)
    guard.wrap(scheduler.kv_cache_manager, "allocate_slots", skip_if=loads.is_due_for_preemption)
    if (connector := scheduler.connector) is not None:
        guard.wrap(connector, "get_num_new_matched_tokens", before=_note_hit)
        guard.wrap(connector, "update_state_after_alloc", before=loads.note)


class _Loads:
    """Tells workers where a load will land.

    A worker first hears of a request at its first step, which is too late to poison the
    destination or to see the state arrive.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._promised: list[tuple[Any, Watch, int]] = []

    def note(self, request: Any, blocks: Any, num_external_tokens: int, *_: Any, **__: Any) -> None:
        if not num_external_tokens:
            return
        connector, watch = self._scheduler.connector, self._watch_of(request)
        moved = transferred_tokens(connector, request.request_id, num_external_tokens)
        # Where a load brings the whole prompt, its last token is computed all the same.
        useful = request.num_tokens - 1 - getattr(request, "hybridkv_hit", 0)
        if watch and watch.cache:
            # No P has seen this request, so the whole load is an offloader's.
            moved = num_external_tokens
            admission_of(request).offloaded = min(moved, useful)
        elif moved < num_external_tokens:
            # What a cache serves is as good as a prefix hit, and no proof of a transfer.
            admission_of(request).offloaded = min(num_external_tokens - moved, useful)
            request.hybridkv_hit += num_external_tokens - moved
        if moved and watch:
            self._promised.append((request, watch, moved))

    def announce(self, output: Any, *_: Any, **__: Any) -> None:
        requests, sampler = self._scheduler.requests, self._scheduler.hybridkv_sampler
        if output.scheduled_new_reqs:
            output.hybridkv_hits = {
                new.req_id: getattr(requests[new.req_id], "hybridkv_hit", 0)
                for new in output.scheduled_new_reqs
            }
            output.hybridkv_admissions = {}
            for new in output.scheduled_new_reqs:
                if watch := watch_of(new.sampling_params):
                    request = requests[new.req_id]
                    request.hybridkv_preempt_at = watch.preempt_at
                    output.hybridkv_admissions[new.req_id] = admission_of(request)
                    del request.hybridkv_admission
            if sampler:
                output.hybridkv_samples = sampler.scheduled(output.hybridkv_hits)
        if self._promised:
            output.hybridkv_loads = [
                (request.request_id, watch, self._describe(request, external, output))
                for request, watch, external in self._promised
                if not request.is_finished()
            ]
            self._promised = []
            for request_id, _watch, load in output.hybridkv_loads:
                if sampler and load.is_async:
                    sampler.load_began(request_id)

    def is_due_for_preemption(self, request: Any, *_: Any, **__: Any) -> bool:
        """Refused its slots, vLLM preempts the newest running request, which must be this one."""
        if not (due := getattr(request, "hybridkv_preempt_at", 0)) or request.num_preemptions:
            return False
        scheduler = self._scheduler
        is_victim = scheduler.policy.name == "FCFS" and scheduler.running[-1:] == [request]
        return is_victim and request.num_output_tokens + request.num_output_placeholders >= due

    def _watch_of(self, request: Any) -> Watch | None:
        sampler = self._scheduler.hybridkv_sampler
        sampled = sampler.watch_for(request.request_id) if sampler else None
        return sampled or watch_of(request.sampling_params)

    def _describe(self, request: Any, external: int, output: Any) -> Load:
        from vllm.v1.request import RequestStatus

        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        stop = request.num_computed_tokens - output.num_scheduled_tokens.get(request.request_id, 0)
        return Load(
            local_hit=stop - external,
            stop=stop,
            is_async=request.status == RequestStatus.WAITING_FOR_REMOTE_KVS,
            prompt_tokens=request.num_tokens,
            blocks=[[block.block_id for block in group] for group in groups],
            shared_blocks=[
                block.block_id for group in groups for block in group if block.block_hash
            ],
        )


def admission_of(request: Any) -> Admission:
    """Returns the record that goes to the workers when the request next starts or resumes."""
    if not hasattr(request, "hybridkv_admission"):
        request.hybridkv_admission = Admission()
    admission: Admission = request.hybridkv_admission
    return admission


def _note_hit(request: Any, num_computed_tokens: int, *_: Any, **__: Any) -> None:
    request.hybridkv_hit = num_computed_tokens


def _cut_chunk(
    length: int, request: Any, num_computed_tokens: int, *_: Any, **__: Any
) -> int | None:
    """Ends a chunk at the watch's next cut, after vLLM's own limits, which could shrink it to 0."""
    is_prefill = length > 1 and num_computed_tokens < request.num_prompt_tokens - 1
    if is_prefill and (watch := watch_of(request.sampling_params)):
        ahead = [cut - num_computed_tokens for cut in watch.cuts if cut > num_computed_tokens]
        return int(min([length, *ahead]))
    return None
