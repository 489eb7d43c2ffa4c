import re
from pathlib import Path

import pytest

from hybridkv.client.metrics import Metrics
from hybridkv_checks import load_report, write_report
from hybridkv_checks.soak.judge import judge_soak
from hybridkv_checks.soak.records import (
    Calibration,
    Ending,
    FaultImpact,
    IdleSnapshot,
    Incident,
    Round,
    SoakRecord,
    Update,
)

MIB = 1 << 20


def calm(prefill_start, decode_start=1):
    def rest(start):
        return IdleSnapshot(
            start=start, blocks_held=0, memory=900 * MIB, threads=70, descriptors=160
        )

    counters = {"tokens_hit": 640, "tokens_loaded": 5000, "preemptions": 3, "finished": 180}
    return Round(
        phase="calm",
        outcomes={"right": 180, "aborted": 20},
        states_compared=10,
        states_due=8,
        bytes_compared=MIB,
        tokens_due=4000,
        streams_left=12,
        decode_answers=180,
        counters={f"{r}_{k}": n for r in ("prefill", "decode") for k, n in counters.items()},
        link_bytes=10 * MIB,
        peak_blocks={"prefill": 50, "decode": 39},
        rest={"prefill": rest(prefill_start), "decode": rest(decode_start)},
    )


def fault(phase):
    blow = FaultImpact(
        held=4, struck=4, refilled=8, packets_dropped=20 * (phase == "cut"), recovery_seconds=1.0
    )
    return Round(phase=phase, outcomes={"right": 50, "error": 30}, blow=blow)


def update():
    """These are the rounds 5 to 9, counted from 0."""
    return [
        Round(phase="update-decode", outcomes={"right": 30, "error": 30}),
        Round(phase="mixed", outcomes={"right": 90, "aborted": 10}, tokens_due=2000),
        Round(phase="update-prefill", outcomes={"right": 12, "error": 2}),
        Round(phase="updated", outcomes={"right": 6}, blow=FaultImpact(recovery_seconds=0.2)),
        calm(3, 2),
    ]


def healthy():
    return SoakRecord(
        planned_requests=600,
        witness=Calibration(noise=4e-6, tolerance=2e-4, controls=44, controls_caught=44),
        rounds=[calm(1), fault("cut"), calm(1), fault("kill"), calm(2), *update()],
        update=Update(references=44, references_changed=44, tokens_hit=256),
    )


def changed(path, value):
    """A path is such as "rounds.0.rest.decode.threads". "calm" stands for each calm round."""
    record = healthy()
    *parents, last = path.split(".")
    nodes = [record]
    for name in parents:
        if name == "calm":
            nodes = [each for each in record.rounds if each.phase == "calm"]
        elif name.isdecimal():
            nodes = [node[int(name)] for node in nodes]
        else:
            nodes = [
                node[name] if isinstance(node, dict) else getattr(node, name) for node in nodes
            ]
    for node in nodes:
        node.update({last: value}) if isinstance(node, dict) else setattr(node, last, value)
    return record


FAILURES = [
    ("ending", Ending(cause="died", message="D exited."), "run", "engine-died"),
    ("rounds.1.outcomes.wrong", 1, "answers", "wrong-answer"),
    ("rounds.3.states_differing", 1, "state", "transfer-mismatch"),
    ("rounds.1.states_changed", 1, "state", "state-changed"),
    ("rounds.0.other_weights", "P and D have different weights.", "state", "engines-disagree"),
    ("rounds.2.states_bypassed", 1, "state", "transfer-bypassed"),
    ("rounds.3.outcomes.hung", 1, "errors", "request-hung"),
    ("rounds.1.outcomes.broken", 1, "errors", "unclean-error"),
    ("rounds.1.blow.gave_up", True, "recovery", "no-recovery"),
    ("rounds.2.rest.prefill.blocks_held", 1, "blocks", "blocks-lost"),
    ("rounds.4.rest.decode.blocks_held", -1, "blocks", "blocks-lost"),
    # A later restart of P must not excuse what its first life grew by.
    ("rounds.2.rest.prefill.memory", 930 * MIB, "memory", "resource-grows"),
    ("rounds.4.rest.decode.threads", 75, "threads", "resource-grows"),
    ("rounds.4.rest.decode.descriptors", 167, "file descriptors", "resource-grows"),
    ("rounds.5.outcomes.wrong", 1, "answers", "wrong-answer"),
    ("rounds.6.outcomes.wrong", 1, "update", "wrong-during-update"),
    ("rounds.7.outcomes.wrong", 1, "update", "wrong-during-update"),
    ("rounds.8.outcomes.wrong", 1, "update", "wrong-after-update"),
    ("rounds.9.outcomes.wrong", 1, "answers", "wrong-answer"),
    *((f"rounds.{n}.errors_while_up", 1, "update", "refused-in-update") for n in range(5, 10)),
    ("rounds.6.outcomes.hung", 1, "errors", "request-hung"),
    ("rounds.8.blow.gave_up", True, "recovery", "no-recovery"),
    ("rounds.9.states_bypassed", 1, "state", "transfer-bypassed"),
    ("rounds.9.rest.decode.blocks_held", 1, "blocks", "blocks-lost"),
]
GAPS = [
    ("planned_requests", 801, "run", "soak-ended-early"),
    ("ending", Ending(cause="enough", message="Errors."), "run", "soak-ended-early"),
    ("ending", Ending(cause="interrupted", message="Ctrl-C."), "run", "interrupted"),
    ("ending", Ending(cause="error", message="No probe."), "run", "engine-error"),
    ("witness.controls_caught", 30, "answers", "witness-too-weak"),
    ("rounds.1.outcomes.error", 5000, "answers", "too-few-answers"),
    ("rounds.4.states_compared", 0, "state", "nothing-compared"),
    ("rounds.4.states_missed", 2, "state", "state-not-checked"),
    ("rounds.1.blind_spot", "A layer is hidden.", "state", "state-not-checked"),
    ("rounds.4.outcomes.error", 3, "errors", "unprovoked-errors"),
    ("rounds.3.blow.recovery_seconds", None, "recovery", "event-missing"),
    ("calm.peak_blocks.decode", 0, "blocks", "holdings-not-checked"),
    ("rounds.0.rest.decode.blocks_held", None, "blocks", "holdings-not-checked"),
    ("calm.rest.decode.descriptors", 0, "file descriptors", "holdings-not-checked"),
    ("rounds.4.counters.decode_tokens_loaded", 100, "transfers", "event-missing"),
    ("rounds.0.link_bytes", 0, "transfers", "event-missing"),
    ("calm.counters.decode_tokens_hit", 0, "prefix hits", "event-missing"),
    ("calm.counters.prefill_tokens_hit", 0, "prefix hits", "event-missing"),
    ("calm.counters.decode_preemptions", 0, "preemptions", "event-missing"),
    ("calm.counters.decode_finished", 191, "aborts", "event-missing"),
    ("calm.counters.decode_finished", 0, "aborts", "event-missing"),
    ("rounds.1.blow.refilled", 0, "cuts", "event-missing"),
    ("rounds.3.blow.held", 0, "kills", "event-missing"),
    ("calm.streams_left", 0, "aborts", "event-missing"),
    ("rounds.1.blow.struck", 0, "cuts", "event-missing"),
    ("rounds.1.blow.packets_dropped", 0, "cuts", "event-missing"),
    ("rounds.3.blow.struck", 0, "kills", "event-missing"),
    ("rounds.6.tokens_due", 0, "update", "event-missing"),
    ("update.references_changed", 30, "update", "event-missing"),
    ("update.references", 0, "update", "event-missing"),
    ("update.tokens_hit", 0, "update", "event-missing"),
    ("rounds.8.blow.recovery_seconds", None, "recovery", "event-missing"),
    ("rounds.9.counters.decode_tokens_loaded", 0, "transfers", "event-missing"),
    ("rounds.9.states_compared", 0, "state", "nothing-compared"),
]


def test_a_healthy_soak_passes_every_check_and_each_can_be_lost(tmp_path):
    report = judge_soak(healthy(), {})
    assert (report.verdict, report.findings) == ("pass", [])
    assert {check.status for check in report.checks} == {"pass"}
    assert {check.name for check in report.checks} == {case[2] for case in FAILURES + GAPS}
    write_report(report, tmp_path)
    assert load_report(tmp_path / "report.json").evidence["requests"] == 1140


@pytest.mark.parametrize(("path", "value", "check", "code"), FAILURES + GAPS)
def test_one_flaw_costs_the_pass(path, value, check, code):
    report = judge_soak(changed(path, value), {})
    fails = (path, value, check, code) in FAILURES
    assert report.verdict == ("fail" if fails else "inconclusive")
    assert [f.code for f in report.findings if f.code != "growth-after-fault"] == [code]
    lost = {each.name: each.status for each in report.checks if each.status != "pass"}
    assert lost == {check: "fail" if fails else "not-checked"}


def test_a_run_with_no_update_passes_only_if_it_says_why():
    record = changed("update", None)
    del record.rounds[5:]
    assert judge_soak(record, {}).verdict == "inconclusive"
    record.update_left_out = "It was switched off."
    report = judge_soak(record, {})
    assert report.verdict == "pass"
    assert report.summary.endswith("The rolling update was left out. It was switched off.")
    assert [finding.code for finding in report.findings] == ["update-left-out"]
    lost = {each.name: each.status for each in report.checks if each.status != "pass"}
    assert lost == {"update": "not-applicable"}


def test_one_descriptor_that_a_fault_left_behind_is_shown():
    report = judge_soak(changed("rounds.4.rest.decode.descriptors", 161), {})
    assert report.verdict == "pass"
    assert [finding.message for finding in report.findings] == [
        "D kept more file descriptors after a fault: 1 more since round 4."
    ]
    assert judge_soak(changed("rounds.2.rest.decode.descriptors", 161), {}).findings == []


def test_a_rare_clean_error_is_shown_and_passes():
    record = changed("rounds.2.outcomes.error", 1)
    record.rounds[2].incidents = [Incident(request=7, kind="fresh", outcome="error", message="No.")]
    report = judge_soak(record, {})
    assert report.verdict == "pass"
    assert report.findings[0].details == ["1 in round 3 (calm).", "Request 7 (fresh), round 3: No."]


@pytest.mark.parametrize("ending", [None, Ending(cause="error", message="P did not start.")])
def test_an_empty_run_passes_no_check(ending):
    report = judge_soak(SoakRecord(planned_requests=600, ending=ending), {})
    assert report.verdict == "inconclusive"
    assert {check.status for check in report.checks} == {"not-checked"}


@pytest.mark.parametrize(
    ("shares", "held"), [([0.0], 0), ([1 / 39], 1), ([1 / 39, 2 / 39], 3), ([1 / 39, -1 / 39], -1)]
)
def test_blocks_are_counted_from_the_gauge(shares, held):
    lines = [f'vllm:cache_config_info{{num_gpu_blocks="{40 * len(shares)}"}} 1.0']
    lines += [f'vllm:kv_cache_usage_perc{{engine="{n}"}} {s}' for n, s in enumerate(shares)]
    assert Metrics("\n".join(lines)).blocks_held == held
    assert Metrics(lines[0]).blocks_held is None


def test_the_manual_has_every_code_that_these_tests_provoke():
    root = Path(__file__).parents[2]
    sources = "".join(s.read_text() for s in (root / "checks/hybridkv_checks/soak").glob("*.py"))
    codes = set(re.findall(r'\b(?:check|note)\.add\(\s*"([a-z-]+)"', sources))
    assert codes == {case[3] for case in FAILURES + GAPS} | {
        "growth-after-fault",
        "update-left-out",
    }
    manual = (root / "docs/findings.md").read_text()
    assert {code for code in codes if f"`{code}`" not in manual} == set()
