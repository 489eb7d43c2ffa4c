"""Real pairs with vLLM's own checksums on. Their kernel runs under Triton's interpreter."""

import json

import pytest

from hybridkv.compat.inspection import installed_source
from hybridkv.compat.pieces import Piece
from tests.connector.engines import prompt, running

_SWITCH = Piece("vllm.config.kv_transfer", "KVTransferConfig.enable_kv_checksum", None)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.matrix,
    pytest.mark.skipif(bool(installed_source().problem(_SWITCH)), reason="this vLLM has none"),
]
DRAFTS = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3}))
# The model, the connector's options, and those of the pair.
CASES = {
    "windows-pull": ("gemma3", {}, {"prefill_args": ("--block-size", "48")}),
    "windows-push": ("gemma3", {"transfer_mode": "push"}, {}),
    "recurrent-pull-no-digest": ("falcon-h1", {"digest": False}, {"decode_tp": 2}),
    "recurrent-push-no-digest": ("granite", {"digest": False, "transfer_mode": "push"}, {}),
    "drafts-pull": ("qwen3.5", {}, {"prefill_args": DRAFTS, "decode_args": DRAFTS}),
}


@pytest.fixture(scope="module", params=CASES)
def engines(request, tmp_path_factory):
    model, options, pair = CASES[request.param]
    config = {"enable_kv_checksum": True, "kv_connector_extra_config": options}
    with running(
        tmp_path_factory.mktemp("sums"),
        model=f"toy:{model}",
        vllm_args=("--kv-transfer-config", json.dumps(config)),
        **pair,
    ) as engines:
        engines.options = options
        yield engines


def test_healthy_loads_pass(engines):
    with engines.released():
        for length in (2, 17, 65, 79, 150):
            engines.assert_transfers(prompt(length))
        tokens = prompt(81)
        for more in (0, 9, 100):
            engines.assert_transfers(tokens + prompt(more))
    assert "KV checksum" not in engines.pair.logs["decode"].read_text()


def test_healthy_loads_pass_behind_the_router(engines):
    model = engines.pair.plan.served_model_name
    for tokens in (prompt(100), prompt(100)):
        with engines.counting("hybridkv_load_seconds_count", 1):
            response = engines.post(engines.pair.router_url, tokens, model=model)
        engines.assert_right(response, tokens)


def test_a_request_whose_ticket_is_spent_is_computed(engines):
    if "transfer_mode" in engines.options:
        pytest.skip("a push has no ticket")
    other = prompt(100)
    # D's prefix cache would hide a second load, so another prompt spends the ticket.
    params = engines.prefill(other)
    with engines.released():
        engines.decode(prompt(100), params).raise_for_status()
    with engines.failing("lease-spent"):
        engines.assert_right(engines.decode(other, params), other)


def test_a_damaged_load_fails_with_its_cause(engines):
    has_digest, tokens = engines.options.get("digest", True), prompt(150)
    for tag in ("flip-kv", "late-flip") if has_digest else ("flip-kv", "flip-ssm"):
        cause = "digest" if has_digest and tag == "flip-kv" else "checksum"
        with engines.released(), engines.failing(cause):
            assert engines.decode(tokens, engines.prefill(tokens), tag).status_code == 500
        assert f"({cause}: " in engines.refusals()[-1]
    assert "KV checksum mismatch" in engines.pair.logs["decode"].read_text()


def test_sums_that_a_router_drops_fail_a_pulled_load_and_are_not_needed_by_a_pushed_one(engines):
    tokens = prompt(150)
    params = engines.prefill(tokens)
    del params["kv_checksums"]
    if "transfer_mode" in engines.options:
        engines.assert_right(engines.decode(tokens, params), tokens)
        return
    with engines.released(), engines.failing("checksum"):
        assert engines.decode(tokens, params).status_code == 500
    tokens = prompt(150)
    params = engines.prefill(tokens) | {"remote_sum_sizes": []}
    with engines.released(), engines.failing("incompatible"):
        assert engines.decode(tokens, params).status_code == 500
