"""Each comparison fails when its mechanism is broken in a real pair, and only then."""

import pytest

from hybridkv_checks import Workload, diff_captures, verify_transfer
from tests.transfer.support import assert_clean, outcome, probed_pair

pytestmark = pytest.mark.slow

LAST_MAMBA_LAYER = "model.layers.3.mixer"


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    switch = tmp_path_factory.mktemp("fault") / "name"
    switch.write_text("")
    env = {"FAULT_FILE": str(switch)}
    connector = "tests.transfer.faulty_nixl:FaultyNixl"
    with probed_pair(connector=connector, prefill_env=env, decode_env=env) as pair:

        def run(fault, save_to=None, budget=1 << 30, **workload):
            switch.write_text(fault)
            return verify_transfer(
                pair,
                Workload(**{"lengths": [40, 50]} | workload),
                save_to=save_to,
                memory_budget=budget,
            )

        yield run


def test_with_no_fault_it_passes(run_with):
    assert_clean(run_with(""))


def test_one_flipped_bit_is_located(run_with, tmp_path):
    report = run_with("flip-bit", save_to=tmp_path)
    assert outcome(report) == ("fail", ["transfer-mismatch"])
    where = report.findings[0].where
    assert (where["layer"], where["part"], where["rank"]) == (LAST_MAMBA_LAYER, "ssm", 0)
    assert (where["heads"], where["rows"], where["lanes"]) == ([1, 2], [2, 3], [3, 4])
    assert (where["values"], where["pattern"]) == (1, "bit-flip")
    assert report.evidence["comparisons"]["transfer"]["differing_bytes"] == 2

    saved = diff_captures(
        tmp_path / "0001-prefill.safetensors", tmp_path / "0001-decode.safetensors"
    )
    assert outcome(saved) == ("fail", ["state-differs"])
    assert saved.findings[0].where["actual"] == where["actual"]


@pytest.mark.parametrize(
    ("fault", "code", "pattern"),
    [
        ("drop-write", "transfer-mismatch", "unwritten"),
        ("report-early", "reported-before-arrival", "unwritten"),
        ("late-zeroing", "overwritten-after-arrival", "zeros"),
        ("bad-source", "recompute-mismatch", None),
        ("write-during-step", "continuation-mismatch", None),
    ],
)
def test_damage_is_named_by_where_it_happened(run_with, fault, code, pattern):
    report = run_with(fault)
    assert outcome(report) == ("fail", [code])
    where = report.findings[0].where
    assert (where["layer"], where["part"]) == (LAST_MAMBA_LAYER, "ssm")
    assert (where["pattern"], where["rule"]) == (pattern, "exact")


@pytest.mark.parametrize("fault", ["flip-bit", "drop-write"])
def test_fingerprints_alone_find_the_same_head(run_with, fault):
    report = run_with(fault, budget=500_000, lengths=[200])
    assert outcome(report) == ("fail", ["restored-mismatch"])
    where = report.findings[0].where
    assert (where["layer"], where["part"], where["step"]) == (LAST_MAMBA_LAYER, "ssm", 1)
    assert where["heads"] == ([1, 2] if fault == "flip-bit" else [0, 8])


def test_a_token_folded_in_twice_exceeds_the_tolerance(run_with):
    report = run_with("no-backoff")
    assert outcome(report) == ("fail", ["state-step-count"])
    assert "token 39 from a recurrent state that had absorbed 40" in report.summary
    counts = report.evidence["comparisons"]
    assert counts["transfer"]["pass"] == 2
    assert counts["continuation"]["fail"] == counts["continuation"]["tolerance"] == 2


def test_until_fail_stops_at_the_first_failure(run_with):
    assert run_with("flip-bit", until_fail=True).evidence["requests"] == 1


def test_a_connector_whose_loads_fail_has_refused(run_with):
    report = run_with("fail-load")
    assert outcome(report) == ("inconclusive", ["connector-refused"])


def test_a_run_in_which_nothing_moved_does_not_pass(run_with):
    assert outcome(run_with("", lengths=[1])) == ("inconclusive", ["nothing-compared"])
    assert outcome(run_with("ignore-ticket")) == ("fail", ["transfer-bypassed"])
