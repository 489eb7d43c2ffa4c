"""Holds what one row has to show, as plain data for the gate."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hybridkv.errors import UsageError
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.sweep_results import Ending
from hybridkv_checks.sweep.eval_task import Question
from hybridkv_checks.sweep.journal import SHARED_PREFIX, Answer, Entry, Remark, ScenarioRun

# So many settle the verdict, and each one more may take a whole time-out.
_MOST_ERRORS = 50
# These errors say that state did not arrive, and the questions go on to show how often.
_NOT_DELIVERED = ("load-failed", "transfer-bypassed")


@dataclass(kw_only=True)
class RowRecord:
    ending: Ending = "unfinished"
    reason: str = ""
    hint: str = ""
    seconds: float = 0.0
    resumed: int = 0
    fault_firings: int = 0
    usage_error: UsageError | None = None
    """This is the mistake in the settings that ended the row."""
    scenario: ScenarioRun | None = None
    pair: list[Answer] = field(default_factory=list)
    """This has every request, also those that failed and were asked again."""
    baseline: list[Answer] = field(default_factory=list)
    remarks: list[Finding] = field(default_factory=list)


def answers_in(entries: Sequence[Entry], questions: Sequence[Question]) -> list[Answer]:
    """Leaves out the answers to other questions than today's, as after a change to the data."""
    asked = {(question.number, question.digest) for question in questions}
    return [
        entry
        for entry in entries
        if isinstance(entry, Answer)
        and (entry.question == SHARED_PREFIX or (entry.question, entry.request) in asked)
    ]


def remarks_in(entries: Sequence[Entry]) -> list[Finding]:
    findings = [entry.finding for entry in entries if isinstance(entry, Remark)]
    return list({finding.message: finding for finding in findings}.values())


def scenario_in(entries: Sequence[Entry]) -> ScenarioRun | None:
    """Returns the last run, with any error that only an earlier one found."""
    runs = [entry for entry in entries if isinstance(entry, ScenarioRun)]
    if not runs:
        return None
    findings = list(runs[-1].findings)
    for earlier in (finding for run in runs[:-1] for finding in run.findings):
        if earlier.severity == "error" and all(f.message != earlier.message for f in findings):
            findings.append(earlier)
    return replace(runs[-1], findings=findings)


def answered(answers: Sequence[Answer]) -> dict[int, Answer]:
    return {a.question: a for a in answers if a.text is not None and a.question != SHARED_PREFIX}


def reason_to_stop(entries: Sequence[Entry]) -> str | None:
    answers = [entry for entry in entries if isinstance(entry, Answer)]
    found = scenario.findings if (scenario := scenario_in(entries)) else []
    if any(f.severity == "error" and f.code not in _NOT_DELIVERED for f in found):
        return "It stopped at wrong state in the default scenario."
    if any(answer.state == "fail" for answer in answers):
        return "It stopped at its first wrong state."
    if sum(answer.error is not None for answer in answers) >= _MOST_ERRORS:
        return f"It stopped after {_MOST_ERRORS} failed requests."
    return None


def sample(questions: int, samples: int) -> set[int]:
    """Spreads the samples over the run, since some faults need a pool that has been reused."""
    samples = min(samples, questions)
    return {index * questions // samples for index in range(samples)}
