"""Drafting and the verification of drafts, against vLLM's Triton kernels."""

from types import SimpleNamespace

from tests.host.forking import on_host

GPU = "v1.worker.gpu"
SAMPLE = f"{GPU}.spec_decode.rejection_sampler_utils.rejection_sample"
DRAFTER = f"{GPU}.spec_decode.target_dependent_ar.speculator"


@on_host
def test_a_seed_accepts_the_same_drafts():
    import torch

    from tests.host.twins import assert_twins, if_taken, ints, starts_of, vllm

    def case(trial):
        slots, counts = ints(2, 0, 3, 1, 4), (4, 4, 1, 3, 4)
        starts, rows = starts_of(*counts), sum(counts)
        row_slots, places = vllm(f"{GPU}.input_batch.expand_idx_mapping")(slots, rows, starts, 4)
        logits = 3 * torch.randn(rows, 40)
        tokens = torch.where(torch.rand(rows) < 0.8, logits.argmax(-1).roll(1), 7).int()
        sampler = vllm(f"{GPU}.spec_decode.rejection_sampler")
        drafts, positions = sampler.gather_draft_sampled(
            tokens,
            torch.arange(rows) + 9,
            torch.arange(rows),
            row_slots,
            places,
            ints(*[1] * 4, 99),
        )
        sampled, kept = vllm(SAMPLE)(
            *(logits, None, drafts, starts, positions, slots, row_slots, places),
            *(torch.tensor([1.0, 1, 0, 1, 1]), torch.randint(-(2**62), 2**62, (5,)), 3),
            **if_taken(SAMPLE, draft_temperature=torch.full((5,), 0.3)),
        )
        flat = torch.zeros(rows, dtype=torch.int64)
        sampler._flatten_sampled_kernel[(5,)](flat, sampled, sampled.stride(0), kept, starts)
        return {"slots": row_slots, "places": places, "drafts": drafts, "kept": kept, "flat": flat}

    results = assert_twins(case, trial=range(8))
    assert {int(count) for result in results for count in result["kept"]} == {1, 2, 3, 4}


@on_host
def test_the_drafters_inputs():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(limit):
        def noise(*shape):
            return torch.randint(1, 30, shape, dtype=torch.int32)

        drafter, step, last = vllm(DRAFTER), torch.tensor(5), noise(5).long()
        buffers = SimpleNamespace(
            input_ids=noise(12),
            positions=noise(12).long(),
            query_start_loc=noise(6),
            seq_lens=noise(5),
        )
        batch = SimpleNamespace(
            num_reqs=3,
            input_ids=noise(12),
            positions=noise(12).long(),
            idx_mapping=ints(4, 0, 2),
            query_start_loc=starts_of(3, 3, 4),
            seq_lens=ints(20, 9, 4),
        )
        results, rejected, keys = {}, ints(2, 0, 0), noise(5).long()

        def record(stage):
            tensors = vars(buffers) | {"last": last, "keys": keys, "step": step}
            results.update({f"{stage} {name}": value.clone() for name, value in tensors.items()})

        drafter.prepare_prefill_inputs(
            last, step, buffers, batch, ints(1, 3, 0), rejected, noise(5, 1), noise(1, 5), 5
        )
        record("first")
        drafts, hidden = noise(5, 3).long(), torch.zeros(5, 8)
        drafter._prepare_decode_inputs_kernel[(4,)](
            *(drafts[:3, 0], drafts.stride(0), batch.seq_lens, rejected, buffers.input_ids),
            *(buffers.positions, keys, buffers.query_start_loc, buffers.seq_lens, limit, 5),
            BLOCK_SIZE=16,
            ADVANCE_DRAFT_POSITIONS=True,
        )
        record("second")
        for index in (1, 2):
            drafter.update_draft_inputs(
                *(noise(3).long(), step.fill_(index), torch.randn(3, 8), drafts, hidden),
                *(buffers, keys, 3, torch.tensor(limit), 3),
            )
            record(index)

        positions = noise(3, 12).long()
        vllm(f"{GPU}.mm.rope._prepare_rope_positions_kernel")[(3,)](
            *(positions, 12, noise(15, 32), 96, 32, noise(5), batch.idx_mapping),
            *(batch.query_start_loc, ints(1, 0, 31, 0, 1), batch.positions),
            BLOCK_SIZE=16,
            NUM_DIMS=3,
        )
        return results | {"drafts": drafts, "hidden": hidden, "rope": positions}

    assert_twins(case, limit=[12, 100])
