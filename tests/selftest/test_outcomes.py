"""The self-test can fail too."""

import json

import pytest

from hybridkv.errors import UsageError
from hybridkv.faults import FAULTS, FaultSwitch, planting
from hybridkv.faults.plugin import breaks
from hybridkv.faults.settings import PLANT_VARIABLE
from hybridkv.launch import PairConfig
from hybridkv_checks import Finding
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.selftest.outcomes import Outcomes
from hybridkv_cli.main import main

FAULT = FAULTS["tp-reshard"]


def report(*codes, cause=None, gap=None, pattern=FAULT.pattern, step=None):
    where = {"pattern": pattern, "step": step} | ({"cause": cause} if cause else {})
    findings = [Finding(code=c, severity="error", message=c, where=where) for c in codes]
    if gap:
        findings.append(Finding(code=gap, severity="warning", message=gap, where=where, gap=True))
    builder = ReportBuilder(findings, evidence={"requests": 5})
    return builder.conclude("verify-transfer", {}, passed="Fine.")


CAUGHT, REFUSED = report("transfer-mismatch"), report(gap="connector-refused", cause="digest")


@pytest.mark.parametrize(
    ("planted", "guarded", "healthy", "expected"),
    [
        (CAUGHT, REFUSED, report(), ("pass", [])),
        (report(), REFUSED, report(), ("fail", ["fault-missed"])),
        (
            report("transfer-mismatch", pattern="zeros"),
            REFUSED,
            report(),
            ("fail", ["fault-missed"]),
        ),
        (report("load-failed"), REFUSED, report(), ("fail", ["fault-missed"])),
        (report(gap="engine-error"), REFUSED, report(), ("fail", ["fault-missed"])),
        (CAUGHT, report(), report(), ("fail", ["refusal-missed"])),
        (CAUGHT, report("load-failed", cause="timeout"), report(), ("fail", ["refusal-missed"])),
        (
            CAUGHT,
            report("transfer-mismatch", cause="digest"),
            report(),
            ("fail", ["refusal-missed"]),
        ),
        (CAUGHT, REFUSED, CAUGHT, ("fail", ["false-alarm"])),
        (CAUGHT, REFUSED, report(gap="nothing-compared"), ("inconclusive", ["engine-error"])),
    ],
)
def test_only_the_faults_own_code_and_a_clean_control_pass(planted, guarded, healthy, expected):
    outcomes = Outcomes()
    outcomes.add_healthy("a pair", healthy)
    outcomes.add_planted(FAULT, planted, firings=1, output_changed=False, guarded=guarded)
    result = outcomes.report({}, [FAULT.name])
    assert (result.verdict, [finding.code for finding in result.findings]) == expected


@pytest.mark.parametrize(("step", "verdict"), [(2, "pass"), (3, "fail"), (None, "fail")])
def test_a_fault_with_a_step_must_be_found_at_it(step, verdict):
    outcomes, fault = Outcomes(), FAULTS["state-delivered-twice"]
    found = report(fault.code, pattern=None, step=step)
    outcomes.add_planted(fault, found, firings=3, output_changed=True, guarded=None)
    result = outcomes.report({}, [fault.name])
    assert result.verdict == verdict
    assert ("(step 2); fired 3 times" in result.checks[0].summary) == (verdict == "pass")


@pytest.mark.parametrize("planted", [report(), CAUGHT])
def test_a_fault_that_never_fired_is_neither_missed_nor_caught(planted):
    outcomes = Outcomes()
    outcomes.add_planted(FAULT, planted, firings=0, output_changed=False, guarded=report())
    result = outcomes.report({}, [FAULT.name])
    assert [finding.code for finding in result.findings] == ["fault-never-fired"]
    assert (result.verdict, result.checks[0].status) == ("inconclusive", "not-checked")
    assert result.evidence["faults_caught"] == 0


def test_the_report_says_which_bugs_were_allowed_and_how_often_each_struck():
    edge, padded = "nixl-window-edge", "padded-one-token-prompt"

    def run(command, allowed, where, **evidence):
        struck = Finding.of("known-bug-allowed", "It struck.", where={"known_bugs": [edge]} | where)
        builder = ReportBuilder([struck], evidence={"requests": 3, **evidence})
        return builder.conclude(command, {"allowed": allowed}, passed="Fine.")

    rows = [{"prompt_tokens": 79, "finding": code} for code in ("live-entry-null", None)]
    outcomes = Outcomes()
    outcomes.add_healthy("a", run("verify-transfer", [edge], {"lengths": [79]}, by_request=rows))
    outcomes.add_healthy("a", run("scan-tables", [edge, padded], {"sightings": 4}))
    result = outcomes.report({}, [])
    assert (result.verdict, result.environment["allowed"]) == ("pass", [edge, padded])
    assert result.evidence["allowed_bugs"] == {edge: 5, padded: 0}
    assert f"{edge} struck 5 times; {padded} struck 0 times" in result.summary


def test_a_fault_that_was_never_planted_withholds_the_pass():
    result = Outcomes().report({}, [FAULT.name])
    assert (result.verdict, result.findings[0].code) == ("inconclusive", "fault-not-tried")


def test_every_fault_has_exactly_one_trial():
    from hybridkv_checks.selftest.run import FAULT_SETUPS

    assert sorted(
        case.fault for fault_setup in FAULT_SETUPS for case in fault_setup.cases
    ) == sorted(FAULTS)


def test_the_list_names_every_class_of_fault(capsys):
    assert main(["selftest", "--list", "--json"]) == 0
    names = {fault["name"] for fault in json.loads(capsys.readouterr().out)["faults"]}
    classes = """
        stale-window kernel-block-size resume-column reused-block-race state-step-count
        block-list-mispair state-wrong-position leftover-nan tp-reshard block-leak block-size-units
        failed-load-mishandled lease-expired-early stale-table-row region-alias transfer-bypassed
        layout-mismatch stale-peer success-wrong-bytes state-delivered-twice late-block-lost
        weights-drifted wrong-end-after-hit draftless-step hit-of-other-tokens neighbour-cleared
        preempted-state-wiped decode-position-off late-logits-scaled
    """
    assert set(classes.split()) <= names


def test_a_mechanism_runs_only_while_its_fault_is_planted(tmp_path, monkeypatch):
    class Engine:
        def step(self):
            return 1

    breaks(Engine, "step", "tp-reshard")(lambda step, engine: -step(engine))
    switch = FaultSwitch(tmp_path / "switch")
    monkeypatch.setenv(PLANT_VARIABLE, switch.wire(PairConfig()).decode_env[PLANT_VARIABLE])
    results = []
    for fault in (None, "tp-reshard", "region-alias", None):
        switch.plant(fault)
        results.append(Engine().step())
    assert results == [1, -1, 1, 1]


@pytest.mark.parametrize(
    ("config", "fault", "words"),
    [
        (PairConfig(), "tp-reshards", "Did you mean tp-reshard?"),
        (PairConfig(connector="nixl"), "tp-reshard", "only with --connector bundled"),
        (PairConfig(decode_env={"VLLM_PLUGINS": "other"}), "tp-reshard", "VLLM_PLUGINS must name"),
    ],
)
def test_a_fault_that_could_not_take_effect_is_refused(config, fault, words):
    with pytest.raises(UsageError, match=words):
        planting(config, fault)
