"""The user's prompts become tokens as they are sent."""

from itertools import islice
from types import SimpleNamespace

import pytest

from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch import PairConfig, plan_pair
from hybridkv_checks import Prompt, Workload
from hybridkv_checks.scenario.records import Edges
from hybridkv_checks.verify.driver import Route, RunSettings, TokenizedPrompts
from hybridkv_checks.verify.routed import RoutedDriver

CONTEXT = 10


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr("hybridkv_checks.verify.driver._TOKENS_AHEAD", 4)
    asked = []
    return SimpleNamespace(
        asked=asked, tokenize=lambda text: asked.append(text) or [*map(ord, text)]
    )


def tokenized(engine, *texts):
    prompts = [Prompt(f"line {number}", text) for number, text in enumerate(texts, 1)]
    return TokenizedPrompts(prompts, engine, CONTEXT, None)


def test_only_the_first_prompts_are_tokenized_ahead_and_every_lap_has_all(engine):
    cases = tokenized(engine, "aa", "bb", "cc", "dd")
    assert engine.asked == ["aa", "bb"]
    for _ in range(2):
        assert [bytes(case.prompt) for case in cases] == [b"aa", b"bb", b"cc", b"dd"]
    assert engine.asked == ["aa", "bb", "cc", "dd", "cc", "dd"]


def test_an_early_bad_prompt_is_refused_before_any_request(engine):
    with pytest.raises(UsageError, match="line 2: a prompt of 10 tokens"):
        tokenized(engine, "aa", "b" * CONTEXT)


def test_a_late_bad_prompt_is_no_usage_error_since_that_would_discard_the_findings(engine):
    cases = tokenized(engine, "aaaa", "bb", "c" * CONTEXT)
    with pytest.raises(HybridKVError, match="line 3: a prompt of 10 tokens") as error:
        list(cases)
    assert not isinstance(error.value, UsageError)


@pytest.mark.parametrize(("lengths", "drawn"), [((), []), ((3,), ["random tokens"])])
def test_each_lap_has_the_users_prompts_and_none_of_the_default_ones(engine, lengths, drawn):
    prompts = [Prompt(text, text) for text in ("aa", "bb", "cc")]
    settings = RunSettings(Workload(lengths=lengths, prompts=prompts, requests=9), None, 1, print)
    driver = RoutedDriver(settings, None, [Route("p", "d", via_router=True)])
    sizes = {"block_sizes": frozenset({2}), "windows": frozenset(), "chunk": 4}
    edges = Edges(**sizes, max_model_len=CONTEXT, vocab_size=300)
    two_laps = [*drawn, "aa", "bb", "cc"] * 2
    given = TokenizedPrompts(prompts, engine, CONTEXT, None)
    audit = SimpleNamespace(edges=edges, budget_share=lambda _: 0)
    for rounds in (driver.workload_rounds(edges, given), driver._rounds(audit)):
        labels = (request.label for one in rounds for request in one.requests)
        assert list(islice(labels, len(two_laps))) == two_laps


@pytest.mark.parametrize("content", ["a b " * 40, [{"role": "user", "content": "a b " * 40}]])
def test_the_last_of_many_prompts_is_refused_before_a_launch(content):
    plan = plan_pair(PairConfig(device="cpu", vllm_args=["--max-model-len", "32"]))
    prompts = [Prompt("short", "a b")] * 5000
    Workload(prompts=prompts).check_against(plan)
    with pytest.raises(UsageError, match="last: a prompt of at least"):
        Workload(prompts=[*prompts, Prompt("last", content)]).check_against(plan)


def test_a_repeated_prompt_fills_every_place_in_flight():
    settings = RunSettings(Workload(lengths=[3], requests=40, concurrency=8), None, 1, print)
    driver = RoutedDriver(settings, None, [])
    sizes = {"block_sizes": frozenset({2}), "windows": frozenset(), "chunk": 4}
    rounds = driver.workload_rounds(Edges(**sizes, max_model_len=CONTEXT, vocab_size=300), ())
    assert [(len(one.conversations), one.in_flight) for one in rounds] == [(32, 8), (8, 8)]
