"""Causal conv and the Mamba2 scan and step, against vLLM's Triton kernels."""

from types import SimpleNamespace

from tests.host.forking import on_host

OPS = "model_executor.layers.mamba.ops"
CHANNELS, WIDTH = 24, 4
HEADS, GROUPS, HEAD_SIZE, STATE = 4, 2, 8, 16


def paged(shape, dtype, live):
    """A pool of NaN with padded pages, and a view of it in which the `live` blocks are random."""
    import torch

    size = torch.Size(shape).numel()
    pool = torch.full((12, size + 8), torch.nan, dtype=dtype)
    pool[live, :size] = torch.randn(len(live), size).to(dtype)
    return pool, pool[:, :size].unflatten(1, shape)


def conv_parts(dtype, channels_first, taps, live):
    import torch

    pool, state = paged((CHANNELS, taps) if channels_first else (taps, CHANNELS), dtype, live)
    weight, bias = (torch.randn(CHANNELS, WIDTH) / 2).to(dtype), torch.randn(CHANNELS).to(dtype)
    return pool, state if channels_first else state.mT, weight, bias


def ssm_inputs(tokens, dtype):
    """x, dt, A, B, C, D and dt_bias."""
    import torch

    x, dt = torch.randn(tokens, HEADS, HEAD_SIZE), torch.randn(tokens, HEADS)
    B, C = torch.randn(2, tokens, GROUPS, STATE)
    D, bias = torch.randn(HEADS), torch.randn(HEADS) - 2
    x, dt, B, C, D, bias = (tensor.to(dtype) for tensor in (x, dt, B, C, D, bias))
    return x, dt, -torch.rand(HEADS), B, C, D, bias


@on_host
def test_conv_prefill():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype, channels_first, drafts):
        pool, state, weight, bias = conv_parts(dtype, channels_first, WIDTH - 1 + drafts, [2, 9])
        lengths = (1, 2, 11, 3, 4)
        x = torch.randn(sum(lengths), CHANNELS + 5).to(dtype)[:, :CHANNELS].T
        tiles, rows, offsets = vllm("v1.attention.backends.utils.compute_causal_conv1d_metadata")(
            starts_of(*lengths), device=x.device
        )
        out = vllm(f"{OPS}.causal_conv1d.causal_conv1d_fn")(
            *(x, weight, None if drafts else bias, state, starts_of(*lengths)),
            cache_indices=ints(2, 7, 9, 4, 0),
            has_initial_state=torch.tensor([True, False, True, False, True]),
            activation=None if drafts else "silu",
            metadata=SimpleNamespace(
                nums_dict=tiles, batch_ptr=rows, token_chunk_offset_ptr=offsets
            ),
        )
        # vLLM leaves the output of the null block's sequence uninitialised.
        out = out[:, : -lengths[-1]]
        assert out.isfinite().all()
        return {"out": out, "pool": pool}

    dtypes = [torch.float32, torch.bfloat16]
    assert_twins(case, ["pool"], dtype=dtypes, channels_first=[False, True], drafts=[0, 2])


@on_host
def test_conv_step():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype, channels_first, mode):
        taps = WIDTH - 1 + 2 * (mode == "drafts")
        pool, state, weight, bias = conv_parts(dtype, channels_first, taps, [2, 9, 4])
        shape = {"plain": (4, CHANNELS), "runs": (4, CHANNELS, 2), "drafts": (7, CHANNELS)}[mode]
        options = {}
        if mode == "drafts":
            options = {
                "num_accepted_tokens": ints(3, 1, 1, 2),
                "query_start_loc": starts_of(3, 1, 1, 2),
                "max_query_len": 3,
            }
        out = vllm(f"{OPS}.causal_conv1d.causal_conv1d_update")(
            *(torch.randn(shape).to(dtype), state, weight, bias, "silu"),
            conv_state_indices=ints([9, 1], [0, 1], [2, 1], [4, 1]),
            **options,
        )
        assert out.isfinite().all()
        return {"out": out, "pool": pool}

    dtypes, modes = [torch.float32, torch.bfloat16], ["plain", "runs", "drafts"]
    assert_twins(case, ["pool"], dtype=dtypes, channels_first=[False, True], mode=modes)


@on_host
def test_ssm_scan():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype, mode):
        x, dt, A, B, C, D, bias = ssm_inputs(24, dtype)
        pool, state = paged((HEADS, HEAD_SIZE, STATE), torch.float32, [])
        out = torch.zeros_like(x)
        options = {
            "fresh": {},
            "in place": {"final_states_out": state, "final_state_indices": ints(5, 2)},
            "every chunk": {"return_intermediate_states": True},
        }[mode]
        states = vllm(f"{OPS}.ssd_combined.mamba_chunk_scan_combined_varlen")(
            *(x, dt, A, B, C, 16, starts_of(23, 1), starts_of(7, 16, 1)),
            last_chunk_indices=ints(1, 2),
            seq_idx=ints(0, 0, 1),
            out=out,
            D=D,
            dt_bias=bias,
            initial_states=None if mode == "fresh" else torch.randn(2, HEADS, HEAD_SIZE, STATE),
            dt_softplus=True,
            dt_limit=(0.05, 0.4) if mode == "fresh" else (0.0, torch.inf),
            state_dtype=torch.float32,
            **options,
        )
        assert out.isfinite().all()
        return {"out": out, "states": pool if states is None else states}

    modes = ["fresh", "in place", "every chunk"]
    assert_twins(case, dtype=[torch.float32, torch.bfloat16], mode=modes)


@on_host
def test_ssm_step():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(dtype, mode):
        x, dt, A, B, C, D, bias = ssm_inputs(6 if mode == "drafts" else 3, dtype)
        pool, state = paged((HEADS, HEAD_SIZE, STATE), dtype, [3, 7])
        out = torch.zeros_like(x)
        options = {
            "plain": {"state_batch_indices": ints(7, 0, 3)},
            "moving": {
                "state_batch_indices": ints(7, 0, 3),
                "dst_state_batch_indices": ints(1, 2, 4),
            },
            "drafts": {
                "state_batch_indices": ints([1, 2, 7], [0, 0, 0], [5, 6, 9], [3, 0, 8]),
                "num_accepted_tokens": ints(3, 1, 1, 1),
                "cu_seqlens": starts_of(2, 1, 0, 3),
            },
        }[mode]
        dt, D, bias = (
            values[..., None].expand(*values.shape, HEAD_SIZE) for values in (dt, D, bias)
        )
        A = A[:, None, None].expand(-1, HEAD_SIZE, STATE)
        vllm(f"{OPS}.mamba_ssm.selective_state_update")(
            state, x, dt, A, B, C, D, bias, dt_softplus=True, out=out, **options
        )
        assert out.isfinite().all()
        return {"out": out, "pool": pool}

    assert_twins(case, dtype=[torch.float32, torch.bfloat16], mode=["plain", "moving", "drafts"])


@on_host
def test_checkpoints():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(channels_first, recurrent):
        conv_pool, conv, _, _ = conv_parts(torch.float32, channels_first, WIDTH - 1, [])
        ssm_pool, ssm = paged((HEADS, HEAD_SIZE, STATE), torch.float32, [])
        module = vllm("model_executor.layers.mamba.checkpoint")
        module.MambaPrefillCheckpointExporter().export(
            module.MambaPrefillCheckpointMetadata(ints(4, 0, 5, 3, 2), ints(6, 2, 0, 9, 1)),
            raw_qkv=torch.randn(30, CHANNELS + 3)[:, :CHANNELS],
            conv_state=conv,
            cu_seqlens=starts_of(6, 6, 6, 6, 6),
            recurrent_checkpoint=torch.randn(8, HEADS, HEAD_SIZE, STATE) if recurrent else None,
            recurrent_state=ssm,
            recurrent_rows=ints(0, 2, 3, 5, 7) if recurrent == "mapped" else None,
            token_indices=torch.randperm(30) if recurrent == "in order" else None,
        )
        assert conv[[6, 9]].isfinite().all()
        return {"conv": conv_pool, "ssm": ssm_pool}

    kinds = [None, "mapped", "in order"]
    assert_twins(case, ["conv", "ssm"], channels_first=[False, True], recurrent=kinds)


@on_host
def test_state_moves_between_columns():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    slots, columns, block_size, taps = 8, 6, 4, WIDTH - 1 + 2

    def describe(pool, tables, channels_first, other_taps):
        """One conv and one SSM state, of two groups, as vLLM's copy kernels take them."""
        item, conv = pool.element_size(), CHANNELS * taps
        return (
            ints(*(table.data_ptr() for table in tables), dtype=torch.int64),
            columns,
            ints(pool[0].data_ptr(), pool[1].data_ptr(), dtype=torch.int64),
            ints(*[pool.stride(1) * item] * 2, dtype=torch.int64),
            ints(item, item),
            ints(1 if channels_first else CHANNELS, conv - 8, dtype=torch.int64),
            ints(taps, other_taps),
            ints(1, 0),
            ints(CHANNELS if channels_first else 0, 0),
            ints(taps * item if channels_first else 0, 0, dtype=torch.int64),
        )

    def case(dtype, channels_first, repeat):
        module = vllm("v1.worker.mamba_utils")
        # With -1 taps, the second state is one that is indexed by position.
        is_positional = repeat == 2 and hasattr(module, "get_positional_copy_spec")
        pool = torch.randn(2, slots * columns, CHANNELS * taps + 8).to(dtype)
        tables = [torch.randperm(slots * columns).view(slots, columns).int() for _ in range(2)]
        states = describe(pool, tables, channels_first, -1 if is_positional else 0)
        mapping, rows = torch.randperm(slots).int(), slots
        mapping[2] = -1
        computed = torch.randint(0, 10, (slots,)).int()
        column, accepted = (computed - 1) // block_size, torch.randint(1, 4, (slots,)).int()
        source, drafts = torch.zeros(2, slots).int()
        options = {"COPY_BLOCK_SIZE": 128, "CONV_STATE_DIM_FIRST": channels_first}
        results = {"untouched": pool.clone()}

        module.preprocess_mamba_align_fused_kernel[(1,)](
            *(mapping, column, computed, starts_of(*[3] * rows), accepted, source, drafts, rows),
            BLOCK_SIZE=16,
            MAMBA_BLOCK_SIZE=block_size,
        )
        module.precopy_mamba_align_fused_kernel[rows, 2, 1](
            column, source, drafts, *states, mapping, rows, **options
        )
        results |= {"before": pool.clone(), "accepted before": accepted.clone()}
        accepted = torch.randint(1, 4, (slots,)).int()
        module.postprocess_mamba_fused_kernel[rows, 2, 1](
            *(accepted.clone(), column, None, computed + accepted, None, *states),
            *(accepted, mapping, rows, block_size),
            HAS_IDX_MAPPING=True,
            PRECOMPUTED_NEW_COMPUTED=True,
            **options,
        )
        columns_chosen = torch.stack([column, source, drafts])
        return results | {"after": pool, "accepted": accepted, "columns": columns_chosen}

    dtypes = [torch.float32, torch.bfloat16]
    axes = {"dtype": dtypes, "channels_first": [False, True], "repeat": range(3)}
    results = assert_twins(case, ["before", "after"], **axes)
    assert any(not torch.equal(result["untouched"], result["before"]) for result in results)
    assert any(not torch.equal(result["before"], result["after"]) for result in results)
