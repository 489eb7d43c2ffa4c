"""Holds each sampled leg to the rule `kept`, from its first step to its last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybridkv.client.probe import merged_trace
from hybridkv.probe.capture.messages import RankInfo
from hybridkv.probe.samples.calls import Role, SampleUpdate
from hybridkv_checks.compare.evidence import RequestEvidence, RuleCheck
from hybridkv_checks.compare.history import Leg, judge_kept
from hybridkv_checks.compare.judge import first_fault
from hybridkv_checks.live.judge import STILL_ANSWERING, SampleOutcome


@dataclass(frozen=True)
class Life:
    """Says how one leg has kept its state."""

    prompt_tokens: int = 0
    kept: RuleCheck | None = None
    gap: str | None = None
    """Unless the leg was followed to its last step, this key of `SKIPS` says why."""

    @property
    def is_broken(self) -> bool:
        return bool(self.kept and self.kept.breaches)


LOST = Life(gap="lost")


def life_of(sample: str, news: SampleUpdate, role: Role, ranks: Sequence[RankInfo]) -> Life:
    if not all(sample in rank.traces for rank in news.ranks):
        return LOST
    trace = merged_trace(news.replica, [rank.traces[sample] for rank in news.ranks])
    if trace.over_budget:
        return Life(gap="over-budget")
    if not trace.histories:
        return LOST
    kept = judge_kept([Leg(role, role, ranks, trace)])
    return Life(trace.prompt_tokens, kept, None if news.ended[sample] else STILL_ANSWERING)


def with_lives(outcome: SampleOutcome, lives: Sequence[Life]) -> SampleOutcome:
    """A change fails any request, and a pass needs each leg followed to its end."""
    if checks := [life.kept for life in lives if life.kept]:
        length = max(life.prompt_tokens for life in lives)
        outcome.evidence = outcome.evidence or evidence_of_length(length)
        outcome.evidence.kept = RuleCheck(
            bytes_compared=sum(check.bytes_compared for check in checks),
            breaches=[breach for check in checks for breach in check.breaches],
        )
        if outcome.evidence.kept.breaches:
            return replace(outcome, status="fail", reason="", fault=first_fault(outcome.evidence))
    gap = next((life.gap for life in lives if life.gap), None)
    if gap and outcome.status == "pass":
        return replace(outcome, status="skipped", reason=gap)
    return outcome


def evidence_of_length(prompt_tokens: int) -> RequestEvidence:
    """Returns the evidence of a request of whose transfer nothing is known."""
    return RequestEvidence(number=0, label="", prompt_tokens=prompt_tokens, prefilled=0)
