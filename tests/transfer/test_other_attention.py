"""Sinks, chunks, and K and V of two sizes, on real pairs and against `transformers`."""

import pytest

from hybridkv.faults import FaultSwitch
from hybridkv_checks import Workload, scan_tables, verify_cache, verify_transfer
from tests.host import shrunk
from tests.host.forking import opt_in
from tests.transfer.support import assert_clean, outcome, probed_pair

pytestmark = pytest.mark.slow

CHUNKED, FIRST_LAYER = "llama4_text", "model.layers.0.self_attn.attn"
EDGES = [shrunk.CHUNK + shift for shift in (0, 1, 2, shrunk.CHUNK + 40)]


def pair_of(model_type, folder, connector, *flags, **fields):
    model = str(shrunk.build(model_type, folder / "model"))
    return probed_pair(model, connector, vllm_args=(*shrunk.flags(model_type), *flags), **fields)


def assert_passes(report):
    assert outcome(report) == ("pass", []), "\n".join(f.text() for f in report.findings)


@pytest.mark.parametrize(
    ("model_type", "connector", "tps", "lengths"),
    [
        (CHUNKED, "bundled", (1, 1), EDGES),
        opt_in(CHUNKED, "bundled", (1, 2), ()),
        opt_in(CHUNKED, "bundled-push", (2, 1), EDGES),
        opt_in("gpt_oss", "bundled", (1, 2), EDGES),
        opt_in("mimo_v2_flash", "bundled", (2, 1), EDGES),
    ],
)
def test_it_moves_as_transformers_has_it_and_a_fault_is_caught(
    model_type, connector, tps, lengths, tmp_path
):
    from tests.transfer.witness import check_against_transformers

    switch = FaultSwitch(tmp_path / "fault")
    sizes = {"prefill_tp": tps[0], "decode_tp": tps[1]}
    # A chunk of one block would have no two blocks to mix up.
    blocks = ("--block-size", "16")
    with pair_of(model_type, tmp_path, connector, *blocks, wire=switch.wire, **sizes) as pair:
        assert_clean(verify_transfer(pair, Workload(lengths=lengths)))
        checked = check_against_transformers(pair, tmp_path)
        switch.plant("block-list-mispair" if connector == "bundled" else "push-before-final")
        broken = verify_transfer(pair, Workload(lengths=[190], seed=1))
    assert checked["decode"] == {(name, rank) for name in "kv" for rank in range(tps[1])}
    assert broken.verdict == "fail"
    assert (broken.findings[0].code, broken.findings[0].where["layer"]) == (
        "transfer-mismatch",
        FIRST_LAYER,
    )


@pytest.mark.matrix
@pytest.mark.parametrize("flags", [(), ("--disable-hybrid-kv-cache-manager",)])
def test_the_tables_of_chunks_are_scanned(flags, tmp_path):
    switch = FaultSwitch(tmp_path / "fault")
    with pair_of(CHUNKED, tmp_path, "bundled", *flags, wire=switch.wire) as pair:
        assert_passes(scan_tables(pair, requests=24, poison=True))
        switch.plant("rows-out-of-order")
        broken = scan_tables(pair, requests=24)
    assert broken.verdict == "fail" and broken.findings[0].where["layer"] == FIRST_LAYER


@pytest.mark.matrix
def test_chunks_are_hit_where_that_is_due(tmp_path):
    with pair_of(CHUNKED, tmp_path, "nixl", one_engine=True, offloader="offload") as engine:
        report = verify_cache(engine)
    assert_passes(report)
    assert all(tier["due"] > 10 for tier in report.evidence["hits"].values())
