"""The state at a block boundary inside a prefill, which vLLM keeps for prefix caching."""

from torch import Tensor

from hybridkv.host.kernels.registry import replaces


@replaces(
    "vllm.model_executor.layers.mamba.checkpoint.store_cache_checkpoints_kernel",
    ignoring="""x_stride_0 x_stride_1 state_stride_0 state_stride_1 state_stride_2 WIDTH
        checkpoint_stride_0 recurrent_state_stride_0 checkpoint_offset_stride RECURRENT_ROW_SIZE
        BLOCK_SIZE""",
)
def store_checkpoints(
    x_ptr: Tensor,
    conv_state_ptr: Tensor,
    recurrent_checkpoint_ptr: Tensor,
    recurrent_state_ptr: Tensor,
    query_start_loc_ptr: Tensor,
    checkpoint_offsets_ptr: Tensor,
    checkpoint_state_indices_ptr: Tensor,
    recurrent_rows_ptr: Tensor,
    token_indices_ptr: Tensor,
    STATE_LEN: int,
    NULL_STATE_IDX: int,
    HAS_RECURRENT: bool,
    HAS_RECURRENT_ROWS: bool,
    has_token_map: bool,
) -> None:
    wanted = zip(
        checkpoint_state_indices_ptr.tolist(), checkpoint_offsets_ptr.tolist(), strict=False
    )
    for sequence, (block, offset) in enumerate(wanted):
        if block == NULL_STATE_IDX or offset <= 0:
            continue
        if offset >= STATE_LEN:
            end = int(query_start_loc_ptr[sequence]) + offset
            span = slice(end - STATE_LEN, end)
            inputs = x_ptr[token_indices_ptr[span]] if has_token_map else x_ptr[span]
            conv_state_ptr[block, :, :STATE_LEN] = inputs.T
        if HAS_RECURRENT:
            row = int(recurrent_rows_ptr[sequence]) if HAS_RECURRENT_ROWS else sequence
            state = recurrent_state_ptr[block]
            state.copy_(recurrent_checkpoint_ptr[row].view_as(state))
