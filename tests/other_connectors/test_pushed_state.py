"""The probe's verdicts when P writes to a D of two ranks."""

from pathlib import Path

import pytest

from hybridkv_checks import Workload, verify_transfer
from tests.transfer.support import assert_clean, outcome, probed_pair

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    mishaps = tmp_path_factory.mktemp("pushed") / "mishaps"
    mishaps.touch()
    env = {"HYBRIDKV_TEST_MISHAPS": mishaps, "PYTHONPATH": Path(__file__).parents[2]}
    connector = "tests.other_connectors.hindered:NixlPushConnector"
    with probed_pair(connector=connector, decode_tp=2, prefill_env=env, decode_env=env) as pair:

        def run(*switched_on):
            mishaps.write_text(" ".join(switched_on))
            # The first request's legs go in turn, and the second's at once.
            return verify_transfer(pair, Workload(lengths=[40, 70]))

        # Also makes the handshakes, after which P writes as soon as it is asked.
        assert_clean(run())
        yield run


def test_a_rank_that_poisons_late_raises_no_alarm(verify):
    assert_clean(verify("slow-rank"))


def test_that_is_owed_to_the_ranks_waiting_for_each_other(verify):
    report = verify("slow-rank", "no-barrier")
    assert outcome(report) == ("fail", ["transfer-mismatch"])
    assert {entry["rank"] for entry in report.findings[0].where["affected"]} == {1}


def test_a_write_that_was_only_announced_does_not_pass(verify):
    report = verify("lost-write")
    assert outcome(report) == ("fail", ["transfer-mismatch"])
    assert report.findings[0].where["pattern"] == "unwritten"
