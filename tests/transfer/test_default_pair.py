"""The default toy at equal TP: the workload's options, and the probe's own guards."""

import os
import signal

import httpx
import pytest

from hybridkv.client.engine import EngineClient
from hybridkv.errors import UsageError
from hybridkv.probe.protocol import MAX_CALL_BYTES, ROUTE, TOKEN_HEADER
from hybridkv.state import open_capture
from hybridkv.state.diff import Differ, Scope
from hybridkv_checks import Prompt, Workload, diff_captures, verify_transfer
from tests.transfer.support import assert_clean, outcome, probed_pair

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair():
    with probed_pair(vllm_args=("--api-key", "a-test-key")) as pair:
        yield pair


def test_every_edge_passes_byte_for_byte(pair, tmp_path):
    report = verify_transfer(pair, save_to=tmp_path)
    assert_clean(report)
    rows = {row["label"]: row for row in report.evidence["by_request"]}
    # A reference is cut where P's hit ended. These two hit in the middle of the chunk that computed
    # the cached state, and attention rounds differently over another number of keys.
    repeated, again = rows["a repeated prompt"], rows["an extended prompt, again"]
    exact = [row["rules"] for row in rows.values() if row not in (repeated, again)]
    assert {rules[name] for rules in exact for name in rules.keys() - {"computed"}} == {"exact"}
    assert [path for path, count in report.evidence["paths"].items() if not count] == []
    assert again["rules"]["transfer"] == "exact"
    assert all(layer["limit"] < 5e-5 for layer in report.evidence["tolerance"].values())
    # Against the fresh run that had the original's chunks, what they hit is exact too.
    for hit in (repeated, again):
        fresh, resumed = (
            open_capture(tmp_path / f"{number:04}-{name}.safetensors").snapshot
            for number, name in ((hit["request"] - 1, "recomputed"), (hit["request"], "decode"))
        )
        cached = Scope(tokens=(0, hit["local_hit"]), recurrent=hit is repeated)
        diff = Differ(fresh, resumed, cached).diff()
        assert diff.bytes_compared
        assert diff.differences == diff.uncovered == []
    assert rows["a repeated prompt"]["moved"] == rows["one token"]["moved"] == "not-applicable"
    assert 0 < rows["an extended prompt"]["local_hit"] < rows["an extended prompt"]["first_query"]
    assert report.environment["decode"]["async_scheduling"]
    assert report.environment["decode"]["prefix_caching"]
    # A sandbox that forbids reading another process's memory leaves only TCP.
    assert report.environment["transport"] in ("cma/memory", "tcp/lo")

    def saved(a, b):
        return diff_captures(tmp_path / f"{a}.safetensors", tmp_path / f"{b}.safetensors")

    assert saved("0004-prefill", "0004-decode").verdict == "pass"
    assert "not of the same prompt" in saved("0003-prefill", "0004-decode").findings[0].hint


def test_snapshots_agree_with_transformers(pair, tmp_path):
    from tests.transfer.witness import check_against_transformers

    parts = {(name, 0) for name in ("k", "v", "conv.x", "conv.B", "conv.C", "ssm")}
    assert check_against_transformers(pair, tmp_path) == {"prefill": parts, "decode": parts}


def test_it_passes_under_load(pair):
    report = verify_transfer(
        pair, Workload(lengths=[2, 63, 64, 65, 289], concurrency=8, requests=45)
    )
    assert_clean(report)
    assert report.evidence["requests"] == 45


def test_a_hit_on_attention_alone_is_recomputed_and_said_so(pair):
    tokens = list(range(30, 230))
    prompts = [Prompt("long", tokens), Prompt("its start", tokens[:129])]
    report = verify_transfer(pair, Workload(prompts=prompts))
    assert outcome(report) == ("pass", ["partial-hit-recomputed"])
    assert [row["first_query"] for row in report.evidence["by_request"]] == [199, 0]


def test_a_duration_goes_round_the_prompts_and_moves_state_each_time(pair):
    report = verify_transfer(pair, Workload(prompts=[Prompt("ids", [30] * 65)], duration=2))
    assert_clean(report)
    assert report.evidence["requests_moved"] == report.evidence["requests"]


def test_text_and_chat_are_encoded_by_the_engine(pair):
    text = "A secret of the user's."
    prompts = [Prompt("text", text), Prompt("chat", [{"role": "user", "content": text}])]
    report = verify_transfer(pair, Workload(prompts=prompts))
    assert_clean(report)
    plain, chat = (row["prompt_tokens"] for row in report.evidence["by_request"])
    assert 1 < plain < chat
    assert "secret" not in report.to_json()
    with pytest.raises(UsageError, match=r"long: a prompt of .* does not fit"):
        verify_transfer(pair, Workload(prompts=[Prompt("long", "zq 7 " * 400)]))


def test_the_memory_budget_holds_and_captures_are_released(pair):
    by_fingerprints = verify_transfer(pair, Workload(lengths=[200]), memory_budget=500_000)
    statuses = {check.name: check.status for check in by_fingerprints.checks}
    assert outcome(by_fingerprints) == ("pass", [])
    assert (statuses["transfer"], statuses["recompute"]) == ("pass", "not-applicable")
    tight = verify_transfer(pair, Workload(lengths=[200]), memory_budget=10_000)
    assert outcome(tight) == ("inconclusive", ["engine-error"])
    assert "memory budget" in tight.summary
    # Together these captures are several times the budget.
    budget = 12 * by_fingerprints.evidence["comparisons"]["restored"]["bytes_compared"]
    assert_clean(verify_transfer(pair, Workload(lengths=[200], requests=8), memory_budget=budget))


@pytest.mark.parametrize(
    ("token", "body", "status"),
    [
        (None, b'{"type": "Describe"}', 403),
        ("wrong", b'{"type": "Describe"}', 403),
        ("right", b'{"type": "Describe"}', 200),
        ("right", b'{"type": "Shutdown"}', 400),
        ("right", b" " * (MAX_CALL_BYTES + 1), 413),
    ],
    ids=["no token", "wrong token", "right", "unknown call", "too large"],
)
def test_the_route_needs_the_token_and_a_known_call(pair, token, body, status):
    headers = {TOKEN_HEADER: pair.probe_token if token == "right" else token} if token else {}
    response = httpx.post(pair.decode_url + ROUTE, content=body, headers=headers, trust_env=False)
    assert response.status_code == status


def test_a_watch_signed_with_another_token_is_ignored(pair):
    from hybridkv.client.probe import ProbeClient
    from hybridkv.probe.capture.watch import WATCH_ARGUMENT, Watch

    probe = ProbeClient(EngineClient(pair, "prefill"), pair.probe_token)
    for tag, token in (("forged", "guess"), ("signed", pair.probe_token)):
        watch = Watch(tag=tag, stages=("prefilled",), memory_budget=1 << 20, cuts=(3,))
        probe.engine.complete([30] * 9, vllm_xargs={WATCH_ARGUMENT: watch.sign(token)})
    assert probe.trace("forged").steps == []
    assert [step.stop for step in probe.trace("signed").steps] == [3, 9]


def test_an_engine_that_dies_is_named_and_what_was_found_is_kept(pair):
    """Last in the module, since it ends the pair."""

    def kill_decode(message):
        if message.startswith("request 3:"):
            os.kill(pair.pids["decode"], signal.SIGKILL)

    report = verify_transfer(pair, progress=kill_decode)
    assert outcome(report) == ("inconclusive", ["engine-error"])
    assert "decode engine" in report.summary
    assert report.evidence["requests"] == 3
