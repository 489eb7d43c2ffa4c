"""What the audit finds in a watched request, and how a round tallies it."""

import math
import threading
from dataclasses import replace
from types import SimpleNamespace

import httpx
import msgspec
import pytest

from hybridkv.client.completion import Token
from hybridkv.client.probe import Trace
from hybridkv.probe.guard import SWITCHED_OFF, Refusal
from hybridkv.probe.protocol import ProbeOff, read_answers, refused
from hybridkv.state.diff import Differ
from hybridkv_checks.compare import audit
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.delivery import compare_transfer
from hybridkv_checks.compare.evidence import Breach, RequestEvidence, RuleCheck, WrongHeads
from hybridkv_checks.compare.judge import first_fault
from hybridkv_checks.scenario.engines import Run
from hybridkv_checks.soak.endings import Reply
from hybridkv_checks.soak.records import Calibration, Round
from hybridkv_checks.soak.references import References
from hybridkv_checks.soak.states import StateSampler
from hybridkv_checks.soak.traffic import RoundTraffic
from hybridkv_checks.soak.workload import SoakPrompt, SoakRequest
from tests.soak.test_answers import engine_that, error, reply
from tests.state.pools import damaged, healthy

CASE = SoakPrompt([7, 8], 1)
REQUEST = SoakRequest(1, "fresh", CASE, "salt", False, 0.1)


def traffic_of(record):
    witness = Calibration(noise=0, tolerance=1e-4, controls=1, controls_caught=1)
    references = References({CASE: [Token(1, {1: -1.0})]}, witness)
    return RoundTraffic(None, references, None, record, threading.Lock(), 1)


def tallied(prefilled, resumed, **fields):
    sizes = {"prompt_tokens": resumed.tokens + 1, "prefilled": prefilled.tokens}
    fields = {"first_query": resumed.tokens} | fields
    evidence = RequestEvidence(number=1, label="fresh", **sizes, **fields)
    if evidence.moved:
        compare_transfer(evidence, prefilled, Run("decode", Trace(snapshots={"resumed": resumed})))
    seen = audit.Seen(("prefill", "decode"), evidence, Coverage.of([]), False)
    outcome = audit._outcome(seen, first_fault(evidence), None, ())
    record = Round(phase="calm")
    traffic_of(record)._tally_state(REQUEST, Reply("answered"), outcome)
    return record


def test_equal_state_is_compared_whole():
    record = tallied(healthy(), healthy())
    assert (record.first_difference, record.blind_spot, record.states_missed) == ([], "", 0)
    assert record.bytes_compared == Differ(healthy(), healthy()).diff().bytes_compared > 0


def test_one_changed_head_is_damage():
    record = tallied(healthy(), damaged(lambda truth: truth["ssm"][2].add_(0.5)))
    assert record.states_differing == 1
    assert record.first_difference[0].startswith("D's state differs from P's in ssm")


def test_nan_on_both_sides_is_damage():
    both = damaged(lambda truth: truth["ssm"][2].fill_(math.nan))
    assert "NaN" in tallied(both, both).first_difference[0]


def test_recurrent_state_of_another_token_is_not_passed_over():
    prefilled = replace(healthy(), tokens=healthy().tokens + 1)
    assert "had absorbed 10 tokens" in tallied(prefilled, healthy()).first_difference[0]
    other = damaged(lambda truth: truth["ssm"][2].add_(0.5))
    assert "another recurrent state" in tallied(prefilled, other).blind_spot


def test_a_change_at_a_later_step_other_weights_and_a_bypass_are_each_tallied():
    place = WrongHeads(healthy().shards[0].part, [0], (0, 1))
    kept = RuleCheck(breaches=[Breach(role="decode", step=2, position=10, places=[place])])
    record = tallied(healthy(), healthy(), kept=kept)
    assert (record.states_changed, record.states_differing) == (1, 0)
    assert record.first_change[0].startswith("D's step 2")
    assert "o_proj" in tallied(healthy(), healthy(), other_weights=["o_proj"]).other_weights
    assert tallied(healthy(), healthy(), first_query=0).states_bypassed == 1
    failed = tallied(healthy(), healthy(), first_query=0, load_failure="It failed.")
    assert (failed.states_bypassed, failed.states_missed, failed.states_differing) == (0, 1, 0)


def states_that_refuse(reason):
    def refuse(*_):
        read_answers(msgspec.msgpack.encode([refused(Refusal(reason))]), None, "decode")

    states = StateSampler.__new__(StateSampler)
    states.audit = SimpleNamespace(judge=refuse)
    return states


def test_a_lost_capture_is_a_missed_sample_and_a_probe_that_is_off_ends_the_run():
    lost = states_that_refuse("it holds no arrived state").judge(None, 1, "fresh")
    assert lost == audit.AuditOutcome()
    with pytest.raises(ProbeOff):
        states_that_refuse(f"{SWITCHED_OFF} after an error").judge(None, 1, "fresh")


def answers(_):
    return httpx.Response(200, text=reply([1]))


def refuses(_):
    return httpx.Response(500, text=error("No."))


def is_gone(_):
    raise httpx.ConnectError("refused")


def is_silent(_):
    raise httpx.ReadTimeout("silent")


@pytest.mark.parametrize(
    ("prefill", "decode", "killed", "outcome"),
    [
        (answers, answers, None, "right"),
        (answers, refuses, None, "error"),
        (answers, refuses, "prefill", "error"),
        (is_gone, answers, "prefill", "error"),
        (is_gone, answers, None, "broken"),
        (is_gone, answers, "decode", "broken"),
        (answers, is_gone, "prefill", "broken"),
        (answers, is_gone, "decode", "error"),
        (is_silent, answers, "prefill", "hung"),
        (answers, is_silent, None, "hung"),
    ],
)
def test_only_the_loss_of_a_killed_engine_is_a_clean_error(prefill, decode, killed, outcome):
    traffic = traffic_of(record := Round(phase="kill"))
    traffic.down = killed
    engines = engine_that(prefill, "prefill"), engine_that(decode)
    assert traffic._serve(REQUEST, *engines, None) == outcome
    assert record.errors_while_up == (outcome == "error" and not killed)
