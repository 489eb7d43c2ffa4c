"""What the probe did not see withholds the pass."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hybridkv.client.completion import Completion, Token
from hybridkv.probe.capture.messages import Step
from hybridkv_checks.compare.history import judge_kept
from hybridkv_checks.compare.logprobs import LogprobNoise
from hybridkv_checks.compare.tolerance import Tolerance
from hybridkv_checks.scenario.engines import Ending
from hybridkv_checks.scenario.records import Request
from hybridkv_checks.scenario.runner import Sent
from hybridkv_checks.verify.answers import AnswerExaminer
from tests.compare.paper_rank import PaperRank, leg
from tests.compare.test_history import PROMPT
from tests.report.samples import request, transfer

WITHHELD = ("inconclusive", ["state-not-checked"])


def outcome(evidence):
    report = transfer(request(), evidence)
    return report.verdict, [finding.code for finding in report.findings]


def three_steps():
    return leg("decode", PaperRank().begin(PROMPT, new_tokens=3).step(6).step().step())


def test_a_leg_that_ran_and_has_no_history_is_not_taken_as_kept():
    decode = three_steps()
    lost = replace(decode, trace=replace(decode.trace, histories=[], steps=[Step(0, 6, 6)]))
    assert outcome(request(kept=judge_kept([lost]))) == WITHHELD


@pytest.mark.parametrize(("computed", "expected"), [(8, ("pass", [])), (9, WITHHELD)])
def test_a_history_must_reach_the_end_of_the_answer(computed, expected):
    assert outcome(request(kept=judge_kept([three_steps()], ends_at=computed))) == expected


def test_a_final_state_that_was_not_captured_is_not_taken_as_computed():
    token, decode = Token(7, {7: -1.0}), three_steps()
    engines = SimpleNamespace(
        edges=SimpleNamespace(max_model_len=100),
        holding=nullcontext,
        finish=lambda *_: Ending([token], None),
    )
    sent = Sent(Request("test", PROMPT), PROMPT, "tag", None, Completion([7], [token], [], None, 0))
    evidence = request(computed=None, not_due=["computed"])
    AnswerExaminer(engines, Tolerance(), LogprobNoise()).examine(evidence, sent, (decode, decode))
    assert outcome(evidence) == WITHHELD
