"""The gated delta product, against its recurrence. FlashInfer's kernels need a GPU."""

import importlib
import itertools

from tests.host.forking import on_host, use_torch_kernels

HEADS, STEPS, KEY, VALUE = 2, 3, 16, 8
STATE = (HEADS, VALUE, KEY)


def replaced(module, name):
    module = importlib.import_module(module)
    use_torch_kernels()
    return getattr(module, name)


def recurrence(state, q, k, v, decay, beta):
    """Yields each token's output and the state after it, in float64, as FlashInfer defines them."""
    import torch

    state = state.double()
    for query, keys, values, factor, rates in zip(q, k, v, decay, beta, strict=True):
        state = state * factor[:, None, None]
        for key, value, rate in zip(keys.double(), values, rates, strict=True):
            error = value - torch.einsum("hvk,hk->hv", state, key)
            state = state + torch.einsum("h,hv,hk->hvk", rate.double(), error, key)
        yield (torch.einsum("hvk,hk->hv", state, query.double()) / KEY**0.5).float(), state.float()


def draw(*tokens):
    """q, k, v, and the inputs of the decay and of beta."""
    import torch

    each, by_step = (*tokens, HEADS), (*tokens, STEPS, HEADS)
    shapes = ((*each, KEY), (*by_step, KEY), (*by_step, VALUE), each, by_step)
    return [torch.randn(shape) for shape in shapes]


@on_host
def test_prefill_and_decode_follow_the_recurrence():
    import torch
    from torch.nn.functional import normalize, softplus

    torch.manual_seed(0)
    scan = replaced("flashinfer.gdp_prefill", "chunk_gated_delta_product")
    bounds = [0, 1, 23, 93]
    q, k, v, a, b = draw(bounds[-1])
    inputs = (normalize(q, dim=-1), normalize(k, dim=-1), v, (a + 4).sigmoid(), b.sigmoid())
    q, k, v, decay, beta = inputs
    starts, out = torch.randn(3, *STATE), torch.empty(bounds[-1], HEADS, VALUE)
    _, ends = scan(
        *(q, k.flatten(0, 1), v.flatten(0, 1), decay, beta.flatten(0, 1), STEPS),
        initial_state=starts,
        output_final_state=True,
        cu_seqlens=torch.tensor(bounds),
        output=out,
    )
    for start, end, (first, stop) in zip(starts, ends, itertools.pairwise(bounds), strict=True):
        outputs, states = zip(*recurrence(start, *(x[first:stop] for x in inputs)), strict=True)
        torch.testing.assert_close((out[first:stop], end), (torch.stack(outputs), states[-1]))

    # The first row reads a block that it then writes, the second is padding, the third is short.
    decode = replaced("flashinfer.cake_gdp", "cake_gated_delta_product_mtp")
    reads, writes = [2, -1, 0], [[1, 2, 3], [7, 7, 7], [4, 5, -1]]
    q, k, v, a, b = draw(3, 3)
    pool, rates, bias = torch.randn(9, *STATE), torch.randn(HEADS) - 1, torch.randn(HEADS)
    decay = (-rates.exp() * softplus(a + bias)).exp()
    inputs = (normalize(q, dim=-1), normalize(k, dim=-1), v, decay, b.sigmoid())
    expected, expected_pool = torch.zeros(3, 3, HEADS, VALUE), pool.clone()
    for row in (0, 2):
        for token, found in enumerate(recurrence(pool[reads[row]], *(x[row] for x in inputs))):
            expected[row, token] = found[0]
            if writes[row][token] >= 0:
                expected_pool[writes[row][token]] = found[1]
    arguments = (q, k, v, pool, torch.tensor(reads), rates, a, bias, b)
    out, _ = decode(*arguments, ssm_state_indices=torch.tensor(writes))
    torch.testing.assert_close((out, pool), (expected, expected_pool))


@on_host
def test_clamped_experts_sum_this_ranks_routes():
    import torch

    torch.manual_seed(0)
    experts = replaced("vllm.models.nemotron_shortcut.nvidia.moe.kernels", "routed_experts")
    x, up, down = torch.randn(3, 8), torch.randn(2, 6, 8), torch.randn(2, 8, 6)
    ids, weights = torch.tensor([[2, 3], [0, 3], [-1, 1]]), torch.rand(3, 2)
    expected = torch.zeros(3, 8)
    for token, choice, own in ((0, 0, 0), (0, 1, 1), (1, 1, 1)):
        hidden = 2 * torch.tanh(up[own] @ x[token] / 2)
        expected[token] += weights[token, choice] * (down[own] @ hidden.relu() ** 2)
    torch.testing.assert_close(experts(x, up, down, ids, weights, 2, 2.0), expected)
