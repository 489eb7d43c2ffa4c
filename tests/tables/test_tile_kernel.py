import pytest

from tests.host.forking import on_host

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("window", [64, 0])
@on_host
def test_the_tile_model_is_exact_until_a_page_outside_the_window_holds_nan(window):
    import torch

    from hybridkv.host.kernels.attention import paged_attention
    from hybridkv.host.kernels.tiles import tiled_attention

    torch.manual_seed(0)
    k, v = torch.randn(2, 40, 16, 2, 8)
    q, table = torch.randn(6, 4, 8), torch.arange(1, 33, dtype=torch.int32).view(2, 16)

    sinks = torch.randn(4) + 3 if window else None

    def run(kernel):
        out = torch.empty_like(q)
        rows, lengths = torch.tensor([0, 5, 6]), torch.tensor([230, 21])
        causal = [True] if kernel is paged_attention else []
        kernel(q, k, v, out, rows, lengths, 0.3, *causal, (window - 1, 0), table, 0.0, sinks)
        return out

    exact = run(paged_attention)
    torch.testing.assert_close(run(tiled_attention), exact)
    if window:
        # The window starts at token 162, so its tile starts at 128, in column 8.
        v[table[0, 7]] = torch.nan
        torch.testing.assert_close(run(tiled_attention), exact)
        v[table[0, 8]] = torch.nan
        assert run(tiled_attention).isnan().flatten(1).all(1).tolist() == [True] * 5 + [False]
    v[table[1, 1], 5:] = torch.nan
    assert run(tiled_attention)[5].isnan().all()
    torch.testing.assert_close(run(paged_attention), exact)
