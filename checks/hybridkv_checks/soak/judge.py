"""From a soak's record to its report. Pure."""

from typing import Any

import msgspec

from hybridkv_checks.report.records import Report, conclude
from hybridkv_checks.soak import events, holdings
from hybridkv_checks.soak.records import Outcome, Round, SoakRecord
from hybridkv_checks.soak.report_builder import ReportBuilder, outcomes_of, place
from hybridkv_checks.wording import counted

_CONTROLS_CAUGHT = 0.9
_CALM_ERRORS = 0.01
_SAMPLES_MISSED = 0.05
_MOST_DETAILS = 8


def judge_soak(record: SoakRecord, environment: dict[str, Any]) -> Report:
    builder = ReportBuilder()
    _judge_death(record, builder)
    _judge_answers(record, builder)
    _judge_states(record, builder)
    _judge_errors(record, builder)
    events.judge_recovery(record, builder)
    holdings.judge_blocks(record, builder)
    holdings.judge_resources(record, builder)
    events.judge_events(record, builder)
    outcomes = outcomes_of(record.rounds)
    evidence = {
        "requests": outcomes.total(),
        "bytes_compared": sum(each.bytes_compared for each in record.rounds),
        "outcomes": dict(outcomes),
        "events": events.count_events(record),
        **msgspec.to_builtins(record),
    }
    return conclude(
        "soak",
        environment=environment,
        evidence=evidence,
        checks=builder.checks,
        findings=builder.findings,
        gaps=builder.gaps,
        passed=f"Of {counted(outcomes.total(), 'request')}, {outcomes['right']:,} were answered "
        f"right, {outcomes['aborted']:,} were aborted and {outcomes['error']:,} got a clean error. "
        f"Every block came back, and no engine grew by more than {holdings.ALLOWED}.",
    )


def _judge_death(record: SoakRecord, builder: ReportBuilder) -> None:
    ending, rounds = record.ending, record.rounds
    with builder.check("run", f"{counted(len(rounds), 'round')}, {_seconds(rounds):.0f} s"):
        if ending is None:
            calm = outcomes_of(each for each in rounds if each.phase == "calm").total()
            if calm < record.planned_requests:
                message = f"Only {calm:,} of {record.planned_requests:,} requests were sent."
                builder.gap(code="soak-ended-early", message=message)
        elif ending.cause == "died":
            builder.error(
                code="engine-died",
                message=f"In {place(len(rounds), rounds[-1])}: {ending.message}",
                hint=ending.hint,
            )
        elif ending.cause == "interrupted":
            builder.gap(code="interrupted", message=ending.message)
        elif ending.cause == "error":
            builder.gap(code="engine-error", message=ending.message, hint=ending.hint)
        else:
            builder.gap(code="soak-ended-early", message=ending.message)


def _seconds(rounds: list[Round]) -> float:
    return sum(each.seconds for each in rounds)


def _incidents(record: SoakRecord, outcome: Outcome, *, calm: bool = False) -> list[str]:
    """Each round's count, then the first few requests."""
    counts, examples = [], []
    for number, each in enumerate(record.rounds, 1):
        if each.outcomes.get(outcome) and (each.phase == "calm" or not calm):
            counts.append(f"{each.outcomes[outcome]:,} in {place(number, each)}")
            examples += [
                f"Request {it.request} ({it.kind}), round {number}: {it.message}"
                for it in each.incidents
                if it.outcome == outcome
            ]
    return [f"{'; '.join(counts)}.", *examples[:_MOST_DETAILS]]


def _judge_answers(record: SoakRecord, builder: ReportBuilder) -> None:
    outcomes, witness = outcomes_of(record.rounds), record.witness
    summary = f"{outcomes['right']:,} right, {outcomes['wrong']:,} wrong"
    if witness:
        largest = max((each.largest_error for each in record.rounds), default=0)
        summary += (
            f"; right ones are within {largest:.1e} of their logprobs, the tolerance is "
            f"{witness.tolerance:.1e}, and it caught {witness.controls_caught} of "
            f"{witness.controls} controls"
        )
    with builder.check("answers", summary):
        if outcomes["wrong"]:
            builder.error(
                code="wrong-answer",
                message=f"{counted(outcomes['wrong'], 'answer')} differed from that of a run with "
                "no transfer, and the client was told of no failure.",
                details=_incidents(record, "wrong"),
                hint="In a calm round, run verify-transfer with the same options. In a cut or a "
                "kill, see whether D can read blocks that P no longer holds for it.",
            )
        if witness and witness.controls_caught < _CONTROLS_CAUGHT * witness.controls:
            builder.gap(
                code="witness-too-weak",
                message=f"Healthy runs differ by {witness.noise:.2g} in a logprob, so only "
                f"{witness.controls_caught} of {witness.controls} prompts with a changed token "
                "were told from the original.",
                hint="Give the engines --dtype float32, and the same weights and settings.",
            )
        if 2 * outcomes["right"] <= outcomes.total():
            builder.gap(
                code="too-few-answers",
                message=f"Only {outcomes['right']:,} of {counted(outcomes.total(), 'request')} "
                "were answered right.",
            )


def _judge_states(record: SoakRecord, builder: ReportBuilder) -> None:
    compared = sum(each.states_compared for each in record.rounds)
    differing = sum(each.states_differing for each in record.rounds)
    size = sum(each.bytes_compared for each in record.rounds)
    summary = f"{counted(compared, 'transfer')} compared, {size:,} bytes; {differing:,} differ"
    with builder.check("state", summary):
        if differing:
            number, first = next(
                (number, each)
                for number, each in enumerate(record.rounds, 1)
                if each.states_differing
            )
            builder.error(
                code="transfer-mismatch",
                message=f"What arrived on D was not what P computed in {differing:,} of "
                f"{counted(compared, 'sampled transfer')}, first in {place(number, first)}.",
                details=first.first_difference,
                hint="Run verify-transfer with the same options.",
            )
        # During a fault, a connector may well have D compute what it cannot load.
        calm = [each for each in record.rounds if each.phase == "calm"]
        due = sum(each.states_due for each in calm)
        if bypassed := sum(each.states_bypassed for each in calm):
            builder.error(
                code="transfer-bypassed",
                message=f"With no fault under way, D computed {bypassed:,} of {due:,} sampled "
                "prompts itself, and began no load for them.",
                hint="Run verify-transfer with the same options.",
            )
        blind_spot = next((each.blind_spot for each in record.rounds if each.blind_spot), "")
        if (missed := sum(each.states_missed for each in calm)) > _SAMPLES_MISSED * due:
            blind_spot = f"The probe saw no state arrive for {missed:,} of {due:,} sampled answers."
        if blind_spot:
            builder.gap(
                code="state-not-checked", message=f"Some state was not compared. {blind_spot}"
            )
        calm = [each for each in calm if each.rest]
        if not compared or not all(each.states_compared for each in calm):
            builder.gap(
                code="nothing-compared",
                message="The probe saw no state arrive on D in a calm round.",
                hint="Run verify-transfer with the same options.",
            )


def _judge_errors(record: SoakRecord, builder: ReportBuilder) -> None:
    outcomes = outcomes_of(record.rounds)
    calm = [each for each in record.rounds if each.phase == "calm"]
    unprovoked = outcomes_of(calm)["error"]
    summary = (
        f"{outcomes['error']:,} clean, {unprovoked:,} of them with no fault under way; "
        f"{outcomes['hung']:,} hung, {outcomes['broken']:,} broke off"
    )
    with builder.check("errors", summary, done=bool(outcomes)):
        if outcomes["hung"]:
            builder.error(
                code="request-hung",
                message=f"{counted(outcomes['hung'], 'request')} got no answer and no error.",
                details=_incidents(record, "hung"),
                hint="If the engines are only slow, raise --patience.",
            )
        # An engine that dies breaks off all that it had.
        if outcomes["broken"] and not (record.ending and record.ending.cause == "died"):
            builder.error(
                code="unclean-error",
                message=f"{counted(outcomes['broken'], 'request')} to a living engine ended in a "
                "lost connection or a malformed reply.",
                details=_incidents(record, "broken"),
            )
        if unprovoked:
            is_many = any(e.outcomes.get("error", 0) > _CALM_ERRORS * e.requests for e in calm)
            (builder.gap if is_many else builder.warning)(
                code="unprovoked-errors",
                message=f"{counted(unprovoked, 'request')} failed with no fault under way.",
                details=_incidents(record, "error", calm=True),
                hint="The reasons are in decode.log and prefill.log.",
            )
