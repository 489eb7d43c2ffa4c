"""A request must not start from what its block of recurrent state last held."""

import pytest

from hybridkv_checks import Workload, scan_tables, verify_transfer
from tests.host import recurrent_models
from tests.transfer.support import outcome, probed_pair

BUG = "linear-attention-stale-start"


@pytest.mark.slow
def test_vllms_bug_shows_in_a_pool_that_was_never_used_and_spoils_no_reference(tmp_path):
    model = recurrent_models.build("bailing-linear", tmp_path)
    # The rounding of bfloat16 must not hide it.
    flags = (*recurrent_models.FLAGS, "--dtype", "bfloat16")
    with probed_pair(str(model), "bundled", vllm_args=flags) as pair:
        struck = verify_transfer(pair, Workload(lengths=[1], requests=4))
        allowed = verify_transfer(pair, Workload(lengths=[1, 2, 3, 40], allow=[BUG]))
        scan = scan_tables(pair, requests=16, poison=True)
    assert outcome(struck) == ("fail", ["continuation-mismatch"])
    assert [bool(row["finding"]) for row in struck.evidence["by_request"]] == [True] * 4
    assert outcome(allowed) == ("pass", ["known-bug-allowed"])
    assert outcome(scan) == ("fail", ["output-not-finite"])
    assert [report.findings[0].where["known_bugs"] for report in (struck, scan)] == [[BUG]] * 2
