import pytest

from hybridkv_checks.tables.workload import Planner
from tests.tables.engine_model import hybrid, table


def planned(window, context=8192, roles=("decode",)):
    tables = [table(0, "full"), table(1, "window" if window else "full", window=window)]
    layout = hybrid(tables=tables, max_model_len=context)
    return Planner(dict.fromkeys(roles, layout), vocab_size=500, seed=0), layout


@pytest.mark.parametrize("window", [64, 4096])
def test_the_opening_crosses_the_window_while_decoding(window):
    planner, layout = planned(window)
    cutoff = layout.tables[1].cutoff
    asks = [
        ask for conversation in planner.opening() for ask in conversation.asks if not ask.hang_up
    ]
    assert any(cutoff(len(a.tokens)) < cutoff(len(a.tokens) + a.new_tokens - 2) for a in asks)


@pytest.mark.parametrize("window", [0, 64, 4096])
def test_the_squeeze_fits_the_pool_and_then_outgrows_it(window):
    planner, layout = planned(window)
    pool = planner.pool_blocks(layout)
    asks = [conversation.asks[0] for conversation in planner.squeeze(16, pool, token_budget=128)]
    prompts = sum(2 * -(-len(ask.tokens) // 16) for ask in asks)
    grown = sum(2 * ((len(ask.tokens) + ask.new_tokens) // 16) for ask in asks)
    assert prompts <= pool < grown


def test_a_pair_always_gets_a_request_through_the_connector():
    planner, _ = planned(0, roles=("prefill", "decode"))
    asks = [
        ask
        for conversation in planner.opening()
        if conversation.route == "both"
        for ask in conversation.asks
    ]
    assert {ask.abort_load for ask in asks} == {False, True}


@pytest.mark.parametrize("context", [16, 17, 40, 100, 1024])
@pytest.mark.parametrize("window", [0, 8, 64])
def test_every_request_fits_the_context(window, context):
    planner, layout = planned(window, context, ("prefill", "decode"))
    conversations = [planner.short("decode"), *planner.opening(), *planner.crowd(200)]
    conversations += [*planner.neighbours(), *planner.squeeze(16, planner.pool_blocks(layout), 128)]
    for conversation in conversations:
        said = 0
        for ask in conversation.asks:
            said = said * ask.follows + len(ask.tokens) + ask.new_tokens
            assert len(ask.tokens) > 1 and ask.new_tokens > 0 and said <= context
