import operator
import random

import pytest

from hybridkv.errors import UsageError
from hybridkv_checks import Workload
from hybridkv_checks.scenario.default import default_scenario
from hybridkv_checks.scenario.records import Edges, longest_of
from hybridkv_checks.verify.driver import limited


def scenario(**changes):
    sizes = {"block_sizes": frozenset({16, 48}), "windows": frozenset({64}), "chunk": 128}
    edges = Edges(**{**sizes, "max_model_len": 2048, "vocab_size": 300, **changes})
    return default_scenario(edges, random.Random(0))


def test_default_prompts_sit_on_every_edge_of_both_engines():
    lengths = {len(request.prompt) for request in scenario().singles}
    assert {1, 2, 15, 16, 17, 47, 48, 49, 63, 64, 65, 79, 80, 81, 111, 112, 113} <= lengths
    assert max(lengths) > 33 * 48
    assert scenario().too_long == []


def test_default_prompts_repeat_and_extend():
    by_label = {request.label: request.prompt for request in scenario().singles}
    first = by_label["a prompt to repeat"]
    assert by_label["a repeated prompt"] == first
    assert by_label["an extended prompt"][: len(first)] == first != by_label["an extended prompt"]


@pytest.mark.parametrize("block", [16, 1088])
def test_shared_prefixes_and_answers_follow_the_real_blocks_and_windows(block):
    sizes = {"block_sizes": frozenset({block}), "windows": frozenset({4096})}
    rounds = scenario(**sizes, max_model_len=1 << 17).rounds
    stem, *branches = (request.prompt for request in rounds[0].conversations[0][:4])
    shared = [list(map(operator.eq, stem, branch)).index(False) for branch in branches]
    assert sorted(shared) == [2 * block - 1, 2 * block, 2 * block + 1]
    answers = [
        range(len(request.prompt), len(request.prompt) + request.new_tokens - 1)
        for one in rounds
        for request in one.requests
    ]
    for edge in (block, 4096, 4096 + block):
        assert any(edge - 1 in answer and edge in answer for answer in answers)


def test_what_is_past_the_context_is_named_and_the_rest_fits():
    short = scenario(max_model_len=140)
    assert {"several prefill chunks", "a second turn with its history kept"} < {*short.too_long}
    assert max(len(request.prompt) for request in short.singles) < 140
    assert max(max(longest_of(c)) for one in short.rounds for c in one.conversations) <= 140


@pytest.mark.parametrize("requests", [1, 7, 13, 1000])
def test_a_number_of_requests_ends_a_scenario_anywhere(requests):
    rounds = scenario().rounds
    everything = [request for one in rounds for request in one.requests]
    assert [r for one in limited(rounds, requests) for r in one.requests] == everything[:requests]


@pytest.mark.parametrize(
    "fields", [{"lengths": [4, 0]}, {"concurrency": 0}, {"requests": 0}, {"duration": 0}]
)
def test_a_workload_that_sends_nothing_is_refused(fields):
    with pytest.raises(UsageError, match=f"--{next(iter(fields))}"):
        Workload(**fields)
