import random

import pytest

from hybridkv.errors import UsageError
from hybridkv_checks import Workload
from hybridkv_checks.scenario.workload import Edges, edge_cases


def cases(**changes):
    sizes = {"block_sizes": frozenset({16, 48}), "windows": frozenset({64}), "chunk": 128}
    edges = Edges(**{**sizes, "max_model_len": 1024, "vocab_size": 300, **changes})
    return edge_cases(edges, random.Random(0))


def test_default_prompts_sit_on_every_edge_of_both_engines():
    found, too_long = cases()
    lengths = {len(case.tokens) for case in found}
    assert {1, 2, 15, 16, 17, 47, 48, 49, 63, 64, 65, 79, 80, 81, 111, 112, 113} <= lengths
    assert max(lengths) > 2 * 128
    assert too_long == []


def test_default_prompts_repeat_and_extend():
    by_label = {case.label: case.tokens for case in cases()[0]}
    first = by_label["a prompt to repeat"]
    assert by_label["a repeated prompt"] == first
    assert by_label["an extended prompt"][: len(first)] == first != by_label["an extended prompt"]


def test_edges_past_the_context_are_named():
    found, too_long = cases(max_model_len=200)
    assert too_long == ["several prefill chunks"]
    assert max(len(case.tokens) for case in found) < 200


@pytest.mark.parametrize(
    "fields", [{"lengths": [4, 0]}, {"concurrency": 0}, {"requests": 0}, {"duration": 0}]
)
def test_a_workload_that_sends_nothing_is_refused(fields):
    with pytest.raises(UsageError, match=f"--{next(iter(fields))}"):
        Workload(**fields)
