"""The runner's small kernels, against their Triton originals."""

from tests.host.forking import on_host

GPU = "v1.worker.gpu"
SLOTS = 8


@on_host
def test_a_step_from_inputs_to_sampled_tokens():
    import torch

    from tests.host.twins import assert_twins, if_taken, ints, starts_of, vllm

    def noise(*shape, dtype=torch.int32):
        return torch.randint(1, 50, shape, dtype=dtype)

    def case(new_tokens, extras):
        batch = vllm(f"{GPU}.input_batch")
        # A decode, a decode with drafts, a first chunk, a last chunk, and a prompt's last token
        # followed by drafts.
        slots, starts = ints(5, 0, 7, 2, 3), starts_of(1, 3, 6, 4, 3)
        logits = starts_of(1, 3, 1, 1, 3) if new_tokens else starts_of(1, 2, 0, 0, 2)
        computed, prompt_lengths = noise(SLOTS), noise(SLOTS)
        computed[slots], prompt_lengths[slots] = ints(9, 12, 0, 6, 4), ints(9, 5, 7, 10, 5)
        state = {
            "computed": computed,
            "inputs": noise(20),
            "lookahead": noise(2, SLOTS),
            "tokens": noise(SLOTS, 64),
            "positions": noise(20, dtype=torch.int64),
            "lengths": noise(SLOTS),
            "last": noise(SLOTS, 1, dtype=torch.int64),
            "drafts": noise(SLOTS, 2, dtype=torch.int64),
            "counts": noise(SLOTS, 50),
            "totals": noise(SLOTS),
            "accepted": noise(SLOTS),
        }
        inputs, tokens, lengths = state["inputs"], state["tokens"], state["lengths"]
        batch.prepare_prefill_inputs(
            inputs, state["lookahead"], slots, starts, tokens, prompt_lengths, computed
        )
        batch.prepare_pos_seq_lens(slots, starts, computed, state["positions"], lengths)
        state["logit tokens"] = batch.combine_sampled_and_draft_tokens(
            *(inputs, slots, state["last"], starts, lengths, prompt_lengths, state["drafts"]),
            *(logits, int(logits[-1]), new_tokens),
        )
        sampled, rejected = batch.get_num_sampled_and_rejected(
            *(ints(1, 2, 1, 1, 3), lengths, logits, slots, prompt_lengths),
            **if_taken(f"{GPU}.input_batch.get_num_sampled_and_rejected", single_token=not extras),
        )
        slots[0] = 5 if extras else -1
        batch.post_update(
            *(slots, computed, state["last"], state["counts"] if extras else None),
            *(noise(5, 3, dtype=torch.int64), sampled, rejected, starts if extras else None),
            *(tokens, state["totals"]),
            *((noise(5, 2, dtype=torch.int64), state["drafts"]) if extras else ()),
        )
        scatter = vllm(f"{GPU}.model_states.mamba_hybrid._scatter_num_accepted_kernel")
        scatter[(5,)](slots, sampled, state["accepted"])
        return state | {"sampled": sampled, "rejected": rejected}

    assert_twins(case, new_tokens=[1, 0], extras=[True, False])


@on_host
def test_staged_writes():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case(dtype):
        buffers, cpu = vllm(f"{GPU}.buffer_utils"), torch.device("cpu")
        tensors = [buffers.StagedWriteTensor((4, width), dtype, cpu) for width in (1500, 7)]
        flat = buffers.StagedWriteTensor(4, dtype, cpu)
        flat.stage_write_elem(2, 9)
        flat.apply_write()
        tensors[0].stage_write(3, 5, range(1200))
        tensors[0].stage_write(1, 0, [4, 5])
        tensors[0].apply_write()
        if dtype == torch.int32:
            tensors[1].stage_write(2, 4, [1, 2, 3])
            tensors[0].stage_write(1, 1, [8, 9])
            addresses = ints(*(tensor.gpu.data_ptr() for tensor in tensors), dtype=torch.uint64)
            strides = ints(1500, 7, dtype=torch.int64)
            buffers.FusedStagedWriter(cpu, 8).apply(tensors, addresses, strides)
        assert flat.gpu.tolist() == [0, 0, 9, 0]
        return {"wide": tensors[0].gpu, "narrow": tensors[1].gpu}

    assert_twins(case, ["wide", "narrow"], dtype=[torch.int32, torch.int64, torch.float32])


@on_host
def test_block_tables_and_slot_mappings():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def addresses(tables):
        return ints(*(table.data_ptr() for table in tables), dtype=torch.uint64)

    def case(window):
        module = vllm(f"{GPU}.block_table")
        widths, block_sizes = ints(9, 4, 2, dtype=torch.int64), ints(4, 16, 64)
        lasting, gathered = (
            [torch.randint(1, 99, (SLOTS, width)).int() for width in widths] for _ in range(2)
        )
        lengths = torch.stack([torch.randint(1, width + 1, (SLOTS,)) for width in widths]).int()
        computed = ints(3, 0, 0, 0, 0, 13, 14, 0)
        module._gather_block_tables_kernel[3, 5](
            *(ints(6, 0, 5), addresses(lasting), addresses(gathered), widths, lengths, SLOTS, 3),
            *(computed, ints(6, 0, 0), block_sizes),
            MASK_SLIDING_WINDOW=window,
            BLOCK_SIZE=16,
        )
        mappings = torch.randint(99, (3, 32))
        positions = torch.cat([torch.arange(14, 33), torch.arange(2), torch.arange(3, 5)])
        module._compute_slot_mappings_kernel[3, 4](
            *(32, ints(6, -1, 0), starts_of(19, 2, 2), positions, addresses(lasting), widths),
            *(block_sizes, torch.tensor([True, True, False]), None, mappings, 32, 0),
            CP_SIZE=1,
            CP_INTERLEAVE=1,
            PAD_ID=-1,
            TRITON_BLOCK_SIZE=16,
        )
        return {"tables": torch.cat(gathered, 1), "mappings": mappings}

    assert_twins(case, window=[False, True])


@on_host
def test_zeroing():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case():
        pool = torch.randint(1, 99, (2, 6, 40)).int()
        columns = [[layer.data_ptr() for layer in pool], [40, 40], [40, 24], [4, 1]]
        tensors = [ints(*column, dtype=torch.int64) for column in columns]
        vllm("v1.worker.utils._zero_kv_blocks_kernel")[2, 2, 3](*tensors, BLOCK_SIZE=16)
        assert (pool == 0).sum() == 2 * (40 + 24)
        return {"pool": pool}

    assert_twins(case)
