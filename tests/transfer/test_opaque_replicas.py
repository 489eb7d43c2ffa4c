"""State that no family describes, with two data-parallel replicas of D."""

import pytest

from hybridkv_checks import Workload, verify_transfer
from tests.transfer.support import outcome, probed_pair

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    (switch := tmp_path_factory.mktemp("fault") / "name").write_text("")
    env = {"FAULT_FILE": str(switch)}
    flags = ("--data-parallel-size", "2", "--api-server-count", "1")
    connector = "tests.transfer.no_families:NoFamilies"
    with probed_pair(connector=connector, prefill_env=env, decode_env=env, decode_args=flags) as p:

        def run(fault, *lengths):
            switch.write_text(fault)
            return verify_transfer(p, Workload(lengths=lengths))

        yield run


def test_opaque_state_is_compared_on_every_replica_and_said_so(run_with):
    report = run_with("", 40, 1, 150)
    assert outcome(report) == ("pass", ["state-opaque"])
    assert set(report.evidence["layers"].values()) == {"opaque"}
    assert [row["replicas"] for row in report.evidence["by_request"]] == [[0, 0], [0, 0], [0, 1]]


def test_a_flipped_bit_in_opaque_state_fails_and_names_the_replica(run_with):
    report = run_with("flip-bit", 40, 70)
    assert (report.verdict, report.findings[0].code) == ("fail", "transfer-mismatch")
    where = report.findings[0].where
    assert (where["part"], where["pattern"], where["decode_replica"]) == ("state1", "bit-flip", 0)
    assert [row["transfer"] for row in report.evidence["by_request"]] == ["fail"] * 2


@pytest.mark.parametrize(
    ("lengths", "gap"), [([70], "replica-not-tried"), ([20, 20], "state-not-checked")]
)
def test_an_untried_replica_or_no_whole_block_withholds_the_pass(run_with, lengths, gap):
    assert outcome(run_with("", *lengths)) == ("inconclusive", [gap, "state-opaque"])
