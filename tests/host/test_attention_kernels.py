"""Attention and the cache write, against vLLM's Triton kernels."""

from tests.host.forking import on_host

BLOCK, KV_HEADS, HEADS, SIZE = 16, 2, 4, 16


def empty_cache(dtype, heads_first):
    """K and V views of a pool of NaN, strided as the Triton backend passes them."""
    import torch

    shape = (KV_HEADS, BLOCK) if heads_first else (BLOCK, KV_HEADS)
    pool = torch.full((24, *shape, 2 * SIZE), torch.nan, dtype=dtype)
    return pool, *(pool.transpose(1, 2) if heads_first else pool).split(SIZE, -1)


def attend(q, k, v, table, queries, lengths, window, softcap=0, **options):
    import torch

    from tests.host.twins import ints, starts_of, vllm

    out = torch.zeros_like(q)
    vllm("v1.attention.ops.triton_unified_attention.unified_attention")(
        *(q, k, v, out, starts_of(*queries), max(queries), ints(*lengths), max(lengths)),
        softmax_scale=SIZE**-0.5,
        window_size=(window - 1, 0) if window else (-1, -1),
        block_table=table,
        softcap=softcap,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")) | {"causal": True} | options,
    )
    return out


@on_host
def test_cache_write():
    import torch

    from tests.host.twins import assert_twins, ints, vllm

    def case(dtype, heads_first):
        pool, k, v = empty_cache(dtype, heads_first)
        # Slices of one projection, with two more tokens than there are slots.
        key, value = torch.randn(8, 2, KV_HEADS, SIZE).to(dtype).unbind(1)
        slots = ints(47, 48, -1, 3, 383, -1, dtype=torch.int64)
        write = "v1.attention.ops.triton_reshape_and_cache_flash.triton_reshape_and_cache_flash"
        vllm(write)(key, value, k, v, slots, "auto", torch.ones(()), torch.ones(()))
        assert pool.isfinite().sum() == 4 * KV_HEADS * 2 * SIZE
        return {"pool": pool}

    assert_twins(case, ["pool"], dtype=[torch.float32, torch.bfloat16], heads_first=[False, True])


@on_host
def test_attention_reads_only_what_is_in_sight():
    import torch

    from hybridkv.host.kernels import attention
    from tests.host.twins import assert_twins

    attention._QUERIES_PER_TILE = 8
    queries, lengths = (1, 1, 19, 0, 5), (1, 49, 19, 0, 64)

    def case(dtype, variant):
        window, softcap, heads_first, has_sinks = variant
        _, k, v = empty_cache(dtype, heads_first)
        table = (torch.randperm(23)[:20] + 1).view(5, 4).int()
        for row, (count, length) in enumerate(zip(queries, lengths, strict=True)):
            first = max(length - count - window + 1, 0) if window else 0
            table[row, : first // BLOCK] = 0
            for token in range(first, length):
                where = table[row, token // BLOCK], token % BLOCK
                k[where], v[where] = torch.randn(2, KV_HEADS, SIZE).to(dtype)
        q = torch.randn(sum(queries), HEADS, SIZE).to(dtype)
        sinks = torch.randn(HEADS) + 1 if has_sinks else None
        out = attend(q, k, v, table, queries, lengths, window, softcap, sinks=sinks)
        assert out.isfinite().all()
        return {"out": out}

    variants = [(0, 0, False, False), (17, 0, True, True), (12, 1.5, False, False)]
    assert_twins(case, dtype=[torch.float32, torch.bfloat16], variant=variants)


@on_host
def test_queries_that_see_each_other():
    import torch

    from tests.host.twins import assert_twins, ints

    def case(window):
        pool, k, v = empty_cache(torch.float32, False)
        pool.normal_()
        q, table = torch.randn(9, HEADS, SIZE), ints([3, 1], [2, 5])
        return {"out": attend(q, k, v, table, (4, 5), (18, 5), window, causal=False)}

    # Under a window narrower than the queries, vLLM's kernel drops values that it has weighed.
    assert_twins(case, window=[0, 6])


@on_host
def test_keys_and_values_of_two_sizes():
    import torch

    from hybridkv.host.kernels import attention
    from tests.host.twins import assert_twins, ints, starts_of, vllm

    attention.FEWEST_MULTIPLICATIONS = 0

    def case(window):
        pool, one = torch.full((4, BLOCK, KV_HEADS, 48 + SIZE), torch.nan), torch.ones(())
        key, value = torch.randn(21, KV_HEADS, 48), torch.randn(21, KV_HEADS, SIZE)
        write = "triton_reshape_and_cache_flash.triton_reshape_and_cache_flash_diffkv"
        vllm(f"v1.attention.ops.{write}")(key, value, pool, torch.arange(32, 53), "auto", one, one)
        q, out = torch.randn(3, HEADS, 48), torch.zeros(3, HEADS, SIZE)
        vllm("v1.attention.ops.triton_unified_attention_diffkv.unified_attention_diffkv")(
            *(q, *pool.split([48, SIZE], -1), out, starts_of(3), ints(21), 0.2, True),
            *((window - 1, 0), ints(2, 3)[None], 0, 3),
            sinks=torch.randn(HEADS) + 1,
        )
        return {"pool": pool, "out": out}

    assert_twins(case, ["pool"], window=[0, 9])


@on_host
def test_attention_reads_the_null_block_if_the_table_names_it():
    import torch

    from tests.host.twins import assert_twins, ints

    def case():
        pool, k, v = empty_cache(torch.float32, heads_first=False)
        pool.normal_()
        q, table = torch.randn(1, HEADS, SIZE), ints(0, 5)[None]
        out = attend(q, k, v, table, [1], [32], window=17)
        pool[0, -1] = torch.nan
        return {"out": out, "poisoned": attend(q, k, v, table, [1], [32], window=17)}

    (result,) = assert_twins(case)
    assert result["poisoned"].isnan().all()


@on_host
def test_nan_does_not_reach_queries_whose_window_has_passed_it():
    import torch

    from tests.host.twins import assert_twins, ints

    def case():
        pool, k, v = empty_cache(torch.float32, heads_first=False)
        pool.normal_()
        pool[1, 7] = torch.nan
        # Token 7 is in sight of the queries at 8 to 15, which are one tile of vLLM's kernel.
        q = torch.randn(20, HEADS, SIZE)
        return {"out": attend(q, k, v, ints(1, 2)[None], [20], [28], window=9)}

    (result,) = assert_twins(case)
    assert result["out"][:8].isnan().all() and result["out"][8:].isfinite().all()


@on_host
def test_an_option_that_torch_does_not_cover_goes_to_vllms_kernel():
    import torch

    from hybridkv.host import kernels
    from tests.host.twins import ints

    pool, k, v = empty_cache(torch.float32, heads_first=False)
    pool.normal_()
    arguments = (torch.randn(3, HEADS, SIZE), k, v, ints(1)[None], [3], [9], 0)
    expected = attend(*arguments, alibi_slopes=torch.ones(HEADS))
    kernels.install()

    assert torch.equal(attend(*arguments, alibi_slopes=torch.ones(HEADS)), expected)
    assert not torch.allclose(attend(*arguments), expected, atol=1e-3)


@on_host
def test_a_batch_that_shares_prefixes():
    import torch

    from hybridkv.host.kernels import attention, linear
    from tests.host.twins import assert_twins

    attention._BATCH_WIDTH = attention.FEWEST_MULTIPLICATIONS = linear.FEWEST_MULTIPLICATIONS = 0
    queries, lengths = (1, 1, 7, 1, 1, 1, 1, 0), (33, 49, 40, 48, 35, 1, 20, 0)

    def case(dtype, variant):
        heads_first, poisoned = variant
        _, k, v = empty_cache(dtype, heads_first)
        table = torch.zeros(8, 4, dtype=torch.int32)
        table[:5, :2], table[:5, 2] = torch.tensor([9, 4]), torch.arange(10, 15)
        table[1, 3], table[5, 0], table[6, :2] = 23, 2, torch.tensor([5, 4])
        for row, length in enumerate(lengths):
            for token in range(length):
                where = table[row, token // BLOCK], token % BLOCK
                k[where], v[where] = torch.randn(2, KV_HEADS, SIZE).to(dtype)
        if poisoned:
            k[9, 3, 0] = v[23, 0, 1] = torch.nan
        q = torch.randn(sum(queries), HEADS, SIZE).to(dtype)
        out = attend(q, k, v, table, queries, lengths, window=0)
        assert out.isnan().any() == poisoned
        return {"out": out}

    variants = [(True, False), (False, True)]
    assert_twins(case, dtype=[torch.float32, torch.bfloat16], variant=variants)
