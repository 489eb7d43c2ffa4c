"""A scan names vLLM's known bugs, and `allow` excuses only the steps that meet their condition."""

import pytest

from hybridkv_checks import scan_trace
from hybridkv_checks.tables.trace import TraceWriter
from tests.layout.support import NIXL, made_up_plan
from tests.tables.engine_model import STATE, Edit, PaperEngine, hybrid, table

PADDED, EDGE = "padded-one-token-prompt", "nixl-window-edge"


def errors(report):
    found = [f for f in report.findings if f.severity == "error" or f.code == "known-bug-allowed"]
    return [(finding.code, finding.where.get("known_bugs")) for finding in found]


def with_placeholders_in_state(prompts, allowed=(), has_plan=True):
    """Two placeholders follow each prompt into its state."""
    engine = PaperEngine(hybrid(draft_tokens=2))
    engine.plan, engine.allowed = made_up_plan(draft_tokens=2) if has_plan else None, list(allowed)
    for length in prompts:
        engine.admit(name := f"r{length}")
        _, forward = engine.step(**{name: length + 2})
        forward.kept = [length]
        engine.requests[name].computed = length
        assert engine.step(**{name: 1})[1].tables[STATE].state
        engine.release(name)
    return engine


def test_a_padded_prompt_of_one_token_fails_under_the_bugs_name():
    report = with_placeholders_in_state([1]).report()
    assert errors(report) == [("drafts-in-state", [PADDED])]
    assert PADDED in report.summary and f"--allow {PADDED}" in report.findings[0].hint


def test_a_trace_with_no_plan_names_no_bug():
    report = with_placeholders_in_state([1], has_plan=False).report()
    assert errors(report) == [("drafts-in-state", None)]


def test_an_allowed_bug_is_a_warning_in_a_saved_trace_too(tmp_path):
    *events, end = (engine := with_placeholders_in_state([1], [PADDED])).trace()
    report = engine.report()
    assert errors(report) == [("known-bug-allowed", [PADDED])]
    assert report.environment["allowed"] == [PADDED]
    assert "fail" not in [check.status for check in report.checks]
    writer = TraceWriter(tmp_path / "trace")
    for event in events:
        writer.add(event)
    writer.close(end)
    assert scan_trace(tmp_path / "trace") == report


def test_the_same_fault_in_a_longer_prompt_still_fails():
    report = with_placeholders_in_state([1, 5], [PADDED]).report()
    assert errors(report) == [("drafts-in-state", None), ("known-bug-allowed", [PADDED])]


@pytest.mark.parametrize(
    ("is_loaded", "start", "expected"),
    [
        (True, 78, ("known-bug-allowed", [EDGE])),
        (True, 70, ("live-entry-null", None)),
        (False, 78, ("live-entry-null", None)),
    ],
    ids=["a load at the edge", "a load elsewhere", "no load"],
)
def test_a_null_entry_is_nixls_only_after_a_load_at_the_windows_edge(is_loaded, start, expected):
    engine = PaperEngine(hybrid(tables=[table(0, "window", window=64)]))
    engine.plan = made_up_plan(connector=NIXL, family=None, window=64, block=16)
    engine.allowed = [EDGE]
    engine.admit("earlier")
    engine.step(earlier=64)
    engine.admit("r", like="earlier", tokens=64)
    engine.requests["r"].computed = start
    schedule, forward = engine.step(r=1)
    schedule.admitted = [("r", 0, start) if is_loaded else ("r", start, 0)]
    read = forward.tables[0].edits
    read.append((0, Edit(read[0][1].length, [0], [0])))
    assert errors(engine.report()) == [expected]
