"""Sparse attention in bfloat16 at unequal TP: its cache, and the index that chooses from it."""

import pytest

from hybridkv.state import open_capture
from hybridkv.toys.recipe import COMMON_SERVE_ARGS
from hybridkv_checks import Prompt, Workload, verify_transfer
from tests.host import sparse
from tests.transfer.support import outcome, probed_pair

pytestmark = pytest.mark.slow

FLAGS = (*COMMON_SERVE_ARGS, "--dtype", "bfloat16")
PARTS = {"deepseek_v32": "index index.scale latent rope", "minimax_m3": "index k v"}
# Rounding sends some tokens to other experts, and has some attend to other tokens.
COARSE = "tolerance-at-ceiling"


@pytest.fixture(
    scope="module", params=["deepseek_v32", pytest.param("minimax_m3", marks=pytest.mark.matrix)]
)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def models(kind, tmp_path_factory):
    """The folders that vLLM and `transformers` load."""
    folder = tmp_path_factory.mktemp("model")
    if kind == "minimax_m3":
        return sparse.build_block_sparse(folder)
    return sparse.build(kind, folder), folder


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    (path := tmp_path_factory.mktemp("fault") / "name").write_text("")
    return path


@pytest.fixture(scope="module")
def launched(models, switch):
    env = {"FAULT_FILE": str(switch)}
    fields = {"prefill_env": env, "decode_env": env, "vllm_args": FLAGS, "decode_tp": 2}
    with probed_pair(str(models[0]), "tests.transfer.faulty_index:FaultyIndex", **fields) as pair:
        yield pair


@pytest.fixture
def pair(launched, switch):
    switch.write_text("")
    return launched


def codes(report):
    verdict, found = outcome(report)
    return verdict, [code for code in found if code != COARSE]


def test_it_passes_and_is_read_as_transformers_has_it(pair, kind, models, tmp_path):
    from tests.transfer.witness import TOKENS, Reference

    report = verify_transfer(pair, Workload(prompts=[Prompt("witness", TOKENS)]), save_to=tmp_path)
    assert codes(report) == ("pass", []), [f.text() for f in report.findings]
    assert report.evidence["differing_bytes"] == 0

    snapshot = open_capture(tmp_path / "0001-decode.safetensors").snapshot
    reference = Reference(models[1], snapshot.tokens)
    sparse.round_the_index(reference.model)
    layers = reference.run().past_key_values.layers
    values = snapshot.values(range(len(snapshot.shards)))
    held = {shard.part: value.float() for shard, value in zip(snapshot.shards, values, strict=True)}
    assert {(part.name, part.rank) for part in held} == {
        (n, r) for n in PARTS[kind].split() for r in (0, 1)
    }
    scales = {(p.layer, p.rank): value for p, value in held.items() if p.name == "index.scale"}
    for part, actual in held.items():
        depth = int(part.layer.split(".")[2])
        if part.name == "index" and not scales:
            expected = layers[depth].idx_keys[0]
        elif part.name == "index":
            expected, actual = layers[depth].indexer_keys, actual * scales[part.layer, part.rank]
        elif part.name != "index.scale":
            expected = reference.attention(layers[depth], part)[part.head_range]
        else:
            continue
        by_token = (actual - expected).abs().amax(2) / expected.abs().max()
        # Nothing is chosen before the first layer. Unrelated values lie 0.5 or more apart.
        assert (by_token.median() if depth else by_token.max()) < 0.1, part


@pytest.mark.parametrize(
    ("fault", "code", "place"),
    [
        (
            "scales-left-behind",
            "transfer-mismatch",
            {"part": "index.scale", "pattern": "unwritten"},
        ),
        ("old-key-changed", "state-changed", {"part": "index"}),
    ],
)
def test_a_fault_in_the_index_is_located(pair, kind, switch, fault, code, place):
    if place["part"] not in PARTS[kind].split():
        pytest.skip("this index has no scales")
    switch.write_text(fault)
    report = verify_transfer(pair, Workload(lengths=[150]))
    assert (report.verdict, report.findings[0].code) == ("fail", code)
    assert {key: report.findings[0].where[key] for key in place} == place
