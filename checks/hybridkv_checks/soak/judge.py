"""Turns a soak's record into its report. It needs no engine."""

from typing import Any

import msgspec

from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.records import Report
from hybridkv_checks.soak import events, holdings, update
from hybridkv_checks.soak.records import Round, SoakRecord, incidents_in, outcomes_of, round_name
from hybridkv_checks.wording import counted

_CONTROLS_CAUGHT = 0.9
_CALM_ERRORS = 0.01
_SAMPLES_MISSED = 0.05


def judge_soak(record: SoakRecord, environment: dict[str, Any]) -> Report:
    builder = ReportBuilder()
    _judge_death(record, builder)
    _judge_answers(record, builder)
    _judge_states(record, builder)
    _judge_errors(record, builder)
    update.judge_update(record, builder)
    events.judge_recovery(record, builder)
    holdings.judge_blocks(record, builder)
    holdings.judge_resources(record, builder)
    events.judge_events(record, builder)
    outcomes = outcomes_of(record.rounds)
    builder.evidence = {
        "requests": outcomes.total(),
        "bytes_compared": sum(each.bytes_compared for each in record.rounds),
        "outcomes": {str(outcome): count for outcome, count in outcomes.items()},
        "events": events.count_events(record),
        "planned_requests": record.planned_requests,
        "witness": msgspec.to_builtins(record.witness),
        "rounds": msgspec.to_builtins(record.rounds),
        "ending": msgspec.to_builtins(record.ending),
        "update": msgspec.to_builtins(record.update),
    }
    return builder.conclude(
        "soak",
        environment,
        passed=f"Of {counted(outcomes.total(), 'request')}, {outcomes['right']:,} were answered "
        f"right, {outcomes['aborted']:,} were aborted and {outcomes['error']:,} got a clean error. "
        f"Every block came back, and no engine grew by more than {holdings.ALLOWED}. "
        f"{update.left_out(record) or 'The run included a rolling update.'}",
    )


def _judge_death(record: SoakRecord, builder: ReportBuilder) -> None:
    ending, rounds = record.ending, record.rounds
    with builder.check(
        "run", f"{counted(len(rounds), 'round')}, {_seconds(rounds):.0f} s"
    ) as check:
        if ending is None:
            calm = outcomes_of(each for each in rounds if each.phase == "calm").total()
            if calm < record.planned_requests:
                message = f"Only {calm:,} of {record.planned_requests:,} requests were sent."
                check.add("soak-ended-early", message)
        elif ending.cause == "died":
            check.add(
                "engine-died",
                f"In {round_name(len(rounds), rounds[-1])}: {ending.message}",
                ending.hint,
            )
        elif ending.cause == "interrupted":
            check.add("interrupted", ending.message)
        elif ending.cause == "error":
            check.add("engine-error", ending.message, ending.hint)
        else:
            check.add("soak-ended-early", ending.message)


def _seconds(rounds: list[Round]) -> float:
    return sum(each.seconds for each in rounds)


def _judge_answers(record: SoakRecord, builder: ReportBuilder) -> None:
    # The answers of the update's other rounds have a check of their own.
    rounds = record.numbered("calm", "cut", "kill", "update-decode")
    outcomes, witness = outcomes_of(each for _, each in rounds), record.witness
    summary = f"{outcomes['right']:,} right, {outcomes['wrong']:,} wrong"
    if record.update:
        summary += ", besides the update's"
    if witness:
        largest = max((each.largest_error for each in record.rounds), default=0)
        summary += (
            f"; right ones are within {largest:.1e} of their logprobs, the tolerance is "
            f"{witness.tolerance:.1e}, and it caught {witness.controls_caught} of "
            f"{witness.controls} controls"
        )
    with builder.check("answers", summary) as check:
        if outcomes["wrong"]:
            check.add(
                "wrong-answer",
                f"{counted(outcomes['wrong'], 'answer')} differed from that of a run with "
                "no transfer, and the client was told of no failure.",
                details=incidents_in(rounds, "wrong"),
            )
        if witness and witness.controls_caught < _CONTROLS_CAUGHT * witness.controls:
            check.add(
                "witness-too-weak",
                f"Healthy runs differ by {witness.noise:.2g} in a logprob, so only "
                f"{witness.controls_caught} of {witness.controls} prompts with a changed token "
                "were told from the original.",
            )
        if 2 * outcomes["right"] <= outcomes.total():
            check.add(
                "too-few-answers",
                f"Only {outcomes['right']:,} of {counted(outcomes.total(), 'request')} "
                "were answered right.",
            )


def _judge_states(record: SoakRecord, builder: ReportBuilder) -> None:
    compared = sum(each.states_compared for each in record.rounds)
    differing = sum(each.states_differing for each in record.rounds)
    size = sum(each.bytes_compared for each in record.rounds)
    changed = sum(each.states_changed for each in record.rounds)
    summary = (
        f"{counted(compared, 'transfer')} compared, {size:,} bytes; {differing:,} differ, "
        f"and {changed:,} changed between steps"
    )
    with builder.check("state", summary) as check:
        if differing:
            number, first = next(
                (number, each)
                for number, each in enumerate(record.rounds, 1)
                if each.states_differing
            )
            check.add(
                "transfer-mismatch",
                f"What arrived on D was not what P computed in {differing:,} of "
                f"{counted(compared, 'sampled transfer')}, first in {round_name(number, first)}.",
                "Run verify-transfer with the same options.",
                details=first.first_difference,
            )
        if changed:
            number, first = next(
                (number, each)
                for number, each in enumerate(record.rounds, 1)
                if each.states_changed
            )
            check.add(
                "state-changed",
                f"In {counted(changed, 'sampled request')} a step did not find the state as the "
                f"request had left it, first in {round_name(number, first)}.",
                details=first.first_change,
            )
        if weights := next(filter(None, (each.other_weights for each in record.rounds)), ""):
            check.add("engines-disagree", weights)
        # During a fault, a connector may well have D compute what it cannot load.
        calm = [each for each in record.rounds if each.phase == "calm"]
        due = sum(each.states_due for each in calm)
        if bypassed := sum(each.states_bypassed for each in calm):
            check.add(
                "transfer-bypassed",
                f"With no fault under way, D computed {bypassed:,} of {due:,} sampled "
                "prompts itself, and began no load for them.",
                "Run verify-transfer with the same options.",
            )
        blind_spot = next((each.blind_spot for each in record.rounds if each.blind_spot), "")
        if (missed := sum(each.states_missed for each in calm)) > _SAMPLES_MISSED * due:
            blind_spot = f"The probe saw no state arrive for {missed:,} of {due:,} sampled answers."
        if blind_spot:
            check.add("state-not-checked", f"Some state was not compared. {blind_spot}")
        calm = [each for each in calm if each.rest]
        if not compared or not all(each.states_compared for each in calm):
            check.add(
                "nothing-compared",
                "The probe saw no state arrive on D in a calm round.",
                "Run verify-transfer with the same options.",
            )


def _judge_errors(record: SoakRecord, builder: ReportBuilder) -> None:
    outcomes = outcomes_of(record.rounds)
    rounds = list(enumerate(record.rounds, 1))
    # From the update on, its own check allows no such error at all.
    before_update = rounds[: len(rounds) - len(record.since_update())]
    calm = [(number, each) for number, each in before_update if each.phase == "calm"]
    unprovoked = outcomes_of(each for _, each in calm)["error"]
    summary = (
        f"{outcomes['error']:,} clean, {unprovoked:,} of them with no fault under way; "
        f"{outcomes['hung']:,} hung, {outcomes['broken']:,} broke off"
    )
    with builder.check("errors", summary, done=bool(outcomes)) as check:
        if outcomes["hung"]:
            check.add(
                "request-hung",
                f"{counted(outcomes['hung'], 'request')} got no answer and no error.",
                details=incidents_in(rounds, "hung"),
            )
        # An engine that dies breaks off all that it had.
        if outcomes["broken"] and not (record.ending and record.ending.cause == "died"):
            check.add(
                "unclean-error",
                f"{counted(outcomes['broken'], 'request')} to a living engine ended in a "
                "lost connection or a malformed reply.",
                details=incidents_in(rounds, "broken"),
            )
        if unprovoked:
            is_many = any(e.outcomes.get("error", 0) > _CALM_ERRORS * e.requests for _, e in calm)
            check.add(
                "unprovoked-errors",
                f"{counted(unprovoked, 'request')} failed with no fault under way.",
                level="gap" if is_many else "warning",
                details=incidents_in(calm, "error"),
            )
