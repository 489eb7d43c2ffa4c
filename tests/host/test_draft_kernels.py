"""Drafting and the verification of drafts, against vLLM's Triton kernels."""

from types import SimpleNamespace

from tests.host.forking import on_host, use_torch_kernels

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


@on_host
def test_the_inputs_of_masked_drafts():
    import torch

    from tests.host.twins import assert_twins, ints, starts_of, vllm

    def case(anchored):
        def filled(length, dtype=torch.int64):
            return torch.full((length,), 77, dtype=dtype)

        small = {"input_ids": 24, "query_start_loc": 5, "seq_lens": 4}
        buffers = {name: filled(length, torch.int32) for name, length in small.items()}
        buffers |= {"positions": filled(24), "is_padding": torch.rand(24) < 0.5}
        lengths = {"slots": 24, "context": 24, "context slots": 24, "at": 8, "pos": 8, "of": 8}
        outputs = {name: filled(length) for name, length in lengths.items()}
        outputs |= {"temperature": torch.zeros(4), "seeds": filled(4)}
        # A chunk that begins in the null block, rejected drafts, and the end of the context.
        batch = SimpleNamespace(
            num_reqs=3,
            num_scheduled_tokens=ints(5, 3, 1).numpy(),
            positions=torch.tensor([2, 3, 4, 5, 6, 6, 7, 8, 10]),
            query_start_loc=starts_of(5, 3, 1),
            idx_mapping=ints(2, 0, 3),
        )
        vllm(f"{GPU}.spec_decode.dflash.speculator.prepare_dflash_inputs")(
            *(SimpleNamespace(**buffers), *outputs.values(), batch, ints(0, 2, 1), ints(0, 1, 0)),
            *(torch.arange(40, 44), ints(50, 51, 52, 53), torch.rand(4), torch.arange(4)),
            *(ints([0, 4, 9], [1, 2, 3], [7, 6, 5]), 4, 6, 0, 1, 1, 99, 3 - anchored, 2, 4, 24, 12),
            anchored,
        )
        return buffers | outputs

    assert_twins(case, anchored=[False, True])


@on_host
def test_the_norm_and_rotation_of_a_drafters_context():
    import torch
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    from tests.host.twins import vllm

    use_torch_kernels()
    keys, weights = torch.randn(2, 5, 3, 8), torch.randn(2, 8)
    vllm("_custom_ops.rms_norm")(normed := torch.empty_like(keys), keys, weights, 1e-6)
    for ours, layer, weight in zip(normed, keys, weights, strict=True):
        torch.testing.assert_close(ours, torch.rms_norm(layer, [8], weight, 1e-6))
    positions, angles, flat = torch.tensor([4, 0, 2, 2, 1]), torch.randn(5, 4), keys[0].flatten(1)
    for is_neox in (True, False):
        expected, _ = RotaryEmbedding.forward_static(positions, flat, None, 8, 4, angles, is_neox)
        vllm("_custom_ops.rotary_embedding")(
            positions, ours := flat.clone(), None, 8, angles, is_neox
        )
        torch.testing.assert_close(ours, expected)
