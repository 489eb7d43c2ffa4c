"""Faulty mechanisms in a worker."""

from typing import Any

import torch

from hybridkv.connector.layout.addresses import Extent
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.pull.loader import Load, Loader
from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import Mechanism, breaks, breaks_vllm, is_planted
from hybridkv.host.kernels.linear import pack_linear_layers

# These are the integers of each type's width, and the bit in them that is bfloat16's last.
_LAST_BIT = {
    torch.bfloat16: (torch.int16, 1),
    torch.float16: (torch.int16, 1 << 3),
    torch.float32: (torch.int32, 1 << 16),
}
_DRIFT_STRIDE = 3
_LOGIT_SCALE = 1.02

# By request, each place that its load wrote recurrent state to, and that state.
_delivered: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}
_loaded: dict[str, tuple[Memory, Extent]] = {}
_decoding: dict[str, tuple[Memory, Extent]] = {}
_has_drifted = False


def _forget_ended(by_request: dict[str, Any], step: Any) -> None:
    """Their blocks may belong to another request by now."""
    for request in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
        by_request.pop(request, None)


@breaks(Loader, "read", "state-delivered-twice")
def _keep_for_a_retry(read: Mechanism, loader: Loader, load: Load, *args: Any) -> None:
    read(loader, load, *args)
    memory = loader._memory
    places = [
        view[load.extent.state_block(layer.page)]
        for layer, views in zip(memory.map.layers, memory.views, strict=True)
        if memory.map.groups[layer.page.group].recurrent
        for view in views
    ]
    _delivered[load.order.request_id] = [(place, place.clone()) for place in places]


@breaks_vllm("GPUModelRunner.update_requests", "state-delivered-twice", "decode")
def _let_the_retry_land(update_requests: Mechanism, runner: Any, step: Any) -> None:
    update_requests(runner, step)
    _forget_ended(_delivered, step)
    for request in step.scheduled_cached_reqs.req_ids:
        writes = _delivered.pop(request, [])
        if not all(torch.equal(place, state) for place, state in writes):
            fired()
            for place, state in writes:
                place.copy_(state)


@breaks(Loader, "read", "neighbour-cleared")
def _note_the_load(read: Mechanism, loader: Loader, load: Load, *args: Any) -> None:
    read(loader, load, *args)
    _loaded[load.order.request_id] = loader._memory, load.extent


@breaks_vllm("GPUModelRunner.update_requests", "neighbour-cleared", "decode")
def _note_who_decodes(update_requests: Mechanism, runner: Any, step: Any) -> None:
    update_requests(runner, step)
    _forget_ended(_loaded, step)
    _forget_ended(_decoding, step)
    for request in _loaded.keys() & step.scheduled_cached_reqs.req_ids:
        _decoding[request] = _loaded.pop(request)


@breaks(Loader, "start", "neighbour-cleared")
def _clear_for_earlier_loads_too(start: Mechanism, *args: Any) -> None:
    start(*args)
    while _decoding:
        _, (memory, extent) = _decoding.popitem()
        if any(not group.recurrent and extent.end % group.block_size for group in extent.groups):
            fired()
            memory.zero_unwritten(extent)


@breaks_vllm("MambaHybridAttnMetadata.get_extra_attn_kwargs", "draftless-step", "decode")
def _forget_speculation(get_kwargs: Mechanism, metadata: Any, builder: Any, rows: int) -> Any:
    """The plain decode kernels know of one state alone, which has no draft in it."""
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

    given = get_kwargs(metadata, builder, rows)
    drafts = given.get("num_decode_draft_tokens_cpu")
    if not isinstance(builder, GDNAttentionMetadataBuilder) or drafts is None or drafts.max() > 0:
        return given
    if (given["num_accepted_tokens"].cpu()[drafts == 0] > 1).any():
        fired()
    return {}


@breaks_vllm("GPUModelRunner.update_requests", "preempted-state-wiped", "decode")
def _wipe_what_was_freed(update_requests: Mechanism, runner: Any, step: Any) -> None:
    update_requests(runner, step)
    size = runner.kv_cache_config.kv_cache_groups[0].block_size
    for request in step.scheduled_new_reqs:
        is_resumed = len(request.prefill_token_ids) > request.prompt_len
        if is_resumed and request.num_computed_tokens and runner.kv_block_zeroer is not None:
            fired()
            column = (request.num_computed_tokens - 1) // size
            runner.kv_block_zeroer.zero_block_ids([request.block_ids[0][column]])


@breaks_vllm("GPUModelRunner.get_model", "weights-drifted", always=True)
def _follow_the_switch(get_model: Mechanism, runner: Any) -> Any:
    """Whoever looks at the weights sees them as the next step will. A second flip undoes one."""
    global _has_drifted
    model = get_model(runner)
    if _has_drifted != is_planted("weights-drifted", "decode"):
        _has_drifted = not _has_drifted
        with torch.inference_mode():
            for name, weight in model.named_parameters():
                if ".layers." in name and weight.dim() == 2 and weight.dtype in _LAST_BIT:
                    integers, bit = _LAST_BIT[weight.dtype]
                    weight.data.view(integers)[:, ::_DRIFT_STRIDE] ^= bit
        if runner.device.type == "cpu":
            # The CPU platform multiplies with its own copies of large weights.
            pack_linear_layers(model)
    return model


@breaks_vllm("GPUModelRunner.update_requests", "weights-drifted", always=True)
def _step_with_those_weights(update_requests: Mechanism, runner: Any, step: Any) -> None:
    runner.get_model()
    if _has_drifted and step.num_scheduled_tokens:
        fired()
    update_requests(runner, step)


@breaks_vllm("GPUModelRunner.prepare_attn", "decode-position-off")
def _rotate_too_far(prepare_attn: Mechanism, runner: Any, batch: Any) -> Any:
    """Like a decode kernel, it cannot tell an answer's token from a lone token of a prompt.

    The slots have been computed by then, so every value still goes to its right place.
    """
    tables_and_slots = prepare_attn(runner, batch)
    if len(lone := batch.query_start_loc_np[: batch.num_reqs][batch.num_scheduled_tokens == 1]):
        fired()
        batch.positions[lone.tolist()] += 1
    return tables_and_slots


@breaks_vllm("GPUModelRunner.sample", "late-logits-scaled", "decode")
def _scale_late_logits(
    sample: Mechanism, runner: Any, hidden: torch.Tensor, batch: Any, *args: Any
) -> Any:
    """The likeliest token stays the same, so the text and all state are right."""
    scaled, starts = hidden.clone(), batch.query_start_loc_np
    for row in range(batch.num_reqs):
        if batch.num_computed_tokens_np[row] > batch.prefill_len_np[row]:
            fired()
            scaled[starts[row] : starts[row + 1]] *= _LOGIT_SCALE
    return sample(runner, scaled, batch, *args)
