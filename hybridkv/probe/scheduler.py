"""The probe's part in the scheduler. It leaves requests that are not watched as they were."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from hybridkv.compat.differences import chunk_limiter
from hybridkv.probe.members import loads_from_a_cache
from hybridkv.probe.messages import Load
from hybridkv.probe.port import serve_own_port
from hybridkv.probe.samples.core import serve_sample_calls
from hybridkv.probe.samples.sampler import Sampler
from hybridkv.probe.tables.core import serve_table_calls
from hybridkv.probe.watch import Watch, watch_of

_CHUNK_LIMITER = chunk_limiter(Scheduler)


class ProbeScheduler(Scheduler):
    """Tells workers where a load will land, and cuts chunks where a watch asks for it.

    A worker first hears of a request at its first step, which is too late to poison the
    destination or to see the state arrive.
    """

    hybridkv_sampler: Sampler | None = None

    def __new__(cls, vllm_config: Any, **_: Any) -> "ProbeScheduler":
        # Naming a scheduler class takes away vLLM's own choice between the two.
        is_async = vllm_config.scheduler_config.async_scheduling
        return object.__new__(_AsyncProbeScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        serve_table_calls()
        serve_sample_calls()
        serve_own_port(self.parallel_config.data_parallel_index)
        self._promised: list[tuple[Any, Watch, int]] = []
        if self.connector is None:
            return
        update_state_after_alloc = self.connector.update_state_after_alloc
        get_num_new_matched_tokens = self.connector.get_num_new_matched_tokens

        def note_load(request: Any, blocks: Any, num_external_tokens: int) -> Any:
            if num_external_tokens and loads_from_a_cache(self.connector, request.request_id):
                # As good as a prefix hit, and no proof of a transfer.
                request.hybridkv_hit += num_external_tokens
            elif num_external_tokens and (watch := self._watch_of(request)):
                self._promised.append((request, watch, num_external_tokens))
            return update_state_after_alloc(request, blocks, num_external_tokens)

        def note_hit(request: Any, num_computed_tokens: int) -> Any:
            request.hybridkv_hit = num_computed_tokens
            return get_num_new_matched_tokens(request, num_computed_tokens)

        self.connector.update_state_after_alloc = note_load
        self.connector.get_num_new_matched_tokens = note_hit

    def add_request(self, request: Any) -> None:
        if sampler := self.hybridkv_sampler:
            if sampler.lapsed:
                self.hybridkv_sampler = None
            else:
                sampler.consider(request)
        super().add_request(request)

    def _connector_finished(self, request: Any) -> Any:
        holds_blocks, reply = super()._connector_finished(request)
        if self.hybridkv_sampler:
            self.hybridkv_sampler.finished(request, reply)
        return holds_blocks, reply

    def _update_from_kv_xfer_finished(self, kv_connector_output: Any) -> None:
        super()._update_from_kv_xfer_finished(kv_connector_output)
        if self.hybridkv_sampler:
            self.hybridkv_sampler.loads_ended(kv_connector_output.finished_recving or ())

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)
        if output.scheduled_new_reqs:
            output.hybridkv_hits = {
                new.req_id: getattr(self.requests[new.req_id], "hybridkv_hit", 0)
                for new in output.scheduled_new_reqs
            }
            if self.hybridkv_sampler:
                output.hybridkv_samples = self.hybridkv_sampler.scheduled(output.hybridkv_hits)
        if self._promised:
            output.hybridkv_loads = [
                (request.request_id, watch, self._describe_load(request, external, output))
                for request, watch, external in self._promised
                if not request.is_finished()
            ]
            self._promised = []
            for request_id, _, load in output.hybridkv_loads:
                if self.hybridkv_sampler and load.is_async:
                    self.hybridkv_sampler.load_began(request_id)
        return output

    def _watch_of(self, request: Any) -> Watch | None:
        sampler = self.hybridkv_sampler
        sampled = sampler.watch_for(request.request_id) if sampler else None
        return sampled or watch_of(request.sampling_params)

    def _describe_load(self, request: Any, external: int, output: Any) -> Load:
        groups = self.kv_cache_manager.get_blocks(request.request_id).blocks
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

    def _limit_chunk(self, request: Any, num_computed_tokens: int, num_new_tokens: int) -> int:
        """vLLM's last word on a chunk's length, for running and for waiting requests alike."""
        length = getattr(super(), _CHUNK_LIMITER)(request, num_computed_tokens, num_new_tokens)
        # A cut comes last: vLLM would shrink a chunk that ends near the prompt's end to nothing.
        is_prefill = length > 1 and num_computed_tokens < request.num_prompt_tokens - 1
        if is_prefill and (watch := watch_of(request.sampling_params)):
            ahead = [cut - num_computed_tokens for cut in watch.cuts if cut > num_computed_tokens]
            length = min([length, *ahead])
        return int(length)


setattr(ProbeScheduler, _CHUNK_LIMITER, ProbeScheduler._limit_chunk)


class _AsyncProbeScheduler(ProbeScheduler, AsyncScheduler):
    pass
