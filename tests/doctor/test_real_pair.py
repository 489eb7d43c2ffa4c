import pytest

from hybridkv_checks import run_doctor
from tests.doctor.stand_ins import outcome
from tests.transfer.support import probed_pair

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


@pytest.mark.parametrize("connector", ["bundled", "nixl"])
def test_a_real_pair_passes_and_fails_when_swapped(connector):
    with probed_pair(connector=connector, router=True) as pair:
        urls = (pair.prefill_url, pair.decode_url)
        given = {"router": pair.router_url, "probe_token": pair.probe_token, "only": ["engines"]}
        report, swapped = run_doctor(*urls, **given), run_doctor(*reversed(urls), **given)
    statuses = [check.status for check in report.checks]
    assert statuses == ["pass"] * 5, [finding.text() for finding in report.findings]
    assert outcome(swapped) == ("fail", "roles: role-mismatch", "roles: role-mismatch")
