"""A watch's report, beside an earlier one and as a bug report."""

from hybridkv_checks import judge_against
from hybridkv_checks.report.writers.share import share
from tests.live.test_watching import VALUE, sending


def test_a_known_fault_may_not_take_a_larger_share_of_the_traffic(world, p, d):
    def watch(healthy, struck):
        def flip():
            d.flip(*VALUE)

        prompts = range(healthy, healthy + struck)
        return world.watch(sending(p, d, range(healthy)), flip, sending(p, d, prompts), flip)

    rare, common = watch(9, 1), watch(1, 9)
    assert [judge_against(now, rare).verdict for now in (rare, common)] == ["pass", "fail"]
    assert "route: prefill to decode" in share(rare)
    assert "--concurrency 8 --until-fail --requests 30" in share(rare)
