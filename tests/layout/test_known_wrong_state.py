"""`layout` passes no set-up that hybridkv knows to give wrong state, however it is spelled."""

from types import SimpleNamespace

import pytest

from hybridkv.probe.cache_plan import reader
from hybridkv.probe.cache_plan.records import ConnectorInfo
from hybridkv.transfer_config import named_connector
from hybridkv_checks import judge_against
from hybridkv_checks.layout.run import layout_report
from tests.layout.support import BUNDLED, NIXL, codes, made_up_plan, report_of

WINDOWS = {"family": None, "window": 64, "block": 16}


class Transfer(SimpleNamespace):
    kv_connector_module_path = None
    kv_connector_extra_config = {}  # noqa: RUF012


def verdict_of(**transfer):
    connector = reader._connector(SimpleNamespace(kv_transfer_config=Transfer(**transfer)), None)
    return report_of(made_up_plan(connector=connector, **WINDOWS)).verdict


@pytest.mark.parametrize(("module", "verdict"), [("vllm.distributed", "fail"), ("mine", "pass")])
def test_vllms_own_class_has_its_bugs_under_its_modules_name(module, verdict):
    assert verdict_of(kv_connector="MooncakeConnector", kv_connector_module_path=module) == verdict


@pytest.mark.parametrize(("order", "verdict"), [(1, "pass"), (-1, "fail")])
def test_an_offloader_ahead_of_the_bundled_connector_fails(order, verdict, monkeypatch):
    info = ConnectorInfo(name="bundled", options=dict(BUNDLED.options))
    monkeypatch.setattr(reader, "_bundled", lambda *_: info)
    members = [named_connector("bundled"), {"kv_connector": "OffloadingConnector"}]
    extra = {"connectors": members[::order]}
    assert verdict_of(kv_connector="MultiConnector", kv_connector_extra_config=extra) == verdict


@pytest.mark.parametrize(("lengths", "verdict"), [([], "pass"), ([1, 64], "fail")])
def test_the_bug_with_one_token_prompts_is_named(lengths, verdict):
    report = report_of(made_up_plan(draft_tokens=2), lengths=lengths)
    assert (report.verdict, codes(report)) == (verdict, ["one-token-prompt-unsafe"])


def test_one_known_bug_excuses_no_other():
    def pair(drafts, groups):
        both = {"connector": NIXL, "groups": groups}
        return report_of(made_up_plan(**both), made_up_plan(tp=2, draft_tokens=drafts, **both))

    earlier = pair(drafts=1, groups=4)
    assert judge_against(earlier, earlier).verdict == "pass"
    assert judge_against(pair(drafts=1, groups=1), earlier).verdict == "fail"


@pytest.mark.parametrize(
    ("allowed", "verdict"),
    [(["nixl-copied-groups"], "fail"), (["nixl-copied-groups", "nixl-draft-taps-shifted"], "pass")],
)
def test_a_pair_passes_only_if_each_of_its_bugs_is_allowed(allowed, verdict):
    both = {"connector": NIXL, "groups": 1}
    plans = {"prefill": made_up_plan(**both), "decode": made_up_plan(tp=2, draft_tokens=1, **both)}
    report = layout_report(plans, [], {}, [], allowed)
    warned = [f.where["known_bugs"][0] for f in report.findings if f.code == "known-bug-allowed"]
    assert (report.verdict, warned, report.environment["allowed"]) == (verdict, allowed, allowed)
    assert report.evidence["transfer"]["outcome"] == "unsafe"
    assert verdict == "fail" or "(allowed)" in report.summary


def test_the_bug_with_one_token_prompts_can_be_allowed():
    plans = {"engine": made_up_plan(draft_tokens=2)}
    report = layout_report(plans, [1], {}, [], ["padded-one-token-prompt"])
    assert (report.verdict, codes(report)) == ("pass", ["known-bug-allowed"])
