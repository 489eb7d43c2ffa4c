import pytest

from hybridkv_checks.scenario.records import Edges, longest_of
from hybridkv_checks.tables.workload import Planner
from tests.tables.engine_model import hybrid, table

PAIR = ("prefill", "decode")


def planned(window, context=8192, roles=("decode",)):
    tables = [table(0, "full"), table(1, "window" if window else "full", window=window)]
    layout = hybrid(tables=tables, max_model_len=context)
    sizes = {"block_sizes": frozenset({16}), "windows": frozenset()}
    edges = Edges(**sizes, chunk=128, max_model_len=context, vocab_size=500)
    return Planner(dict.fromkeys(roles, layout), edges, seed=0), layout


@pytest.mark.parametrize("window", [64, 4096])
def test_the_opening_crosses_the_window_while_decoding(window):
    planner, layout = planned(window)
    cutoff = layout.tables[1].cutoff
    asks = [ask for ask in planner.opening().requests if not ask.hangs_up]
    assert any(cutoff(len(a.prompt)) < cutoff(len(a.prompt) + a.new_tokens - 2) for a in asks)


@pytest.mark.parametrize("window", [0, 64, 4096])
def test_the_squeeze_fits_the_pool_and_then_outgrows_it(window):
    planner, layout = planned(window)
    pool = planner.pool_blocks(layout)
    asks = planner.squeeze(pool, token_budget=128).requests
    prompts = sum(2 * -(-len(ask.prompt) // 16) for ask in asks)
    grown = sum(2 * ((len(ask.prompt) + ask.new_tokens) // 16) for ask in asks)
    assert prompts <= pool < grown


def test_a_pair_always_gets_a_request_through_the_connector():
    planner, _ = planned(0, roles=PAIR)
    asks = [ask for ask in planner.opening().requests if ask.legs == "both"]
    assert {ask.aborted_in_load for ask in asks} == {False, True}


def test_a_prompt_of_one_token_always_joins_a_batch_that_decodes():
    joiners = planned(0)[0].joiners()
    assert joiners.leaders and joiners.in_flight >= len(joiners.conversations)
    assert 1 in [len(ask.prompt) for ask in joiners.requests[joiners.leaders :]]


@pytest.mark.parametrize("context", [16, 17, 40, 100, 1024])
@pytest.mark.parametrize("window", [0, 8, 64])
def test_every_request_fits_the_context(window, context):
    planner, layout = planned(window, context, PAIR)
    rounds = [planner.short(), planner.opening(), planner.crowd(200), planner.neighbours()]
    rounds += [planner.joiners(), planner.squeeze(planner.pool_blocks(layout), 128)]
    assert len(rounds[2].requests) == 200
    for conversation in (one for round_ in rounds for one in round_.conversations):
        assert all(len(ask.prompt) > 0 and ask.new_tokens > 0 for ask in conversation)
        assert max(longest_of(conversation)) <= context
