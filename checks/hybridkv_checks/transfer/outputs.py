"""Adds up and judges what HTTP alone shows of one route. It needs no engine."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from hybridkv_checks.compare.counters import UNDECIDED_HINT
from hybridkv_checks.compare.ledger import MAX_ROWS, tallied_check
from hybridkv_checks.compare.tolerance import MARGIN
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import CATALOGUE, Code
from hybridkv_checks.report.records import Check, Finding, Report, Status
from hybridkv_checks.wording import counted, listed

Logprobs = Mapping[str, float]

_SMALLEST_LIMIT = 1e-3
# Unrelated prompts give about this much, so a wider limit could catch nothing.
_WIDEST_LIMIT = 2.0
# A logit from 16 to 32 has this step. Another TP can cost that much, however well D repeats itself.
_BFLOAT16_STEP = 0.125
_NEED_THE_PROBE = ("transfer", "recompute", "continuation")


def distance(ours: Logprobs, theirs: Logprobs) -> float:
    """Returns the largest gap in a token's logprob.

    One that a list lacks is below all that it has.
    """

    def gap(token: str, one: Logprobs, other: Logprobs) -> float:
        if token in other:
            return abs(one[token] - other[token])
        return one[token] - min(other.values(), default=-math.inf)

    gaps = [gap(token, a, b) for a, b in ((ours, theirs), (theirs, ours)) for token in a]
    return max(gaps, default=math.inf)


class Answered(msgspec.Struct, kw_only=True):
    """Describes one row of `by_request`."""

    request: int
    label: str
    prompt_tokens: int
    moved: Status = "not-checked"
    outputs: Status = "not-checked"
    transfer: Status = "not-checked"
    recompute: Status = "not-checked"
    continuation: Status = "not-checked"
    logprob_error: float | None = None
    finding: Code | None = None


class OutputLedger:
    def __init__(self) -> None:
        self.noise = 0.0
        """This says how far runs with no transfer have lain apart."""
        self.own_noise = 0.0
        """This is the noise within one engine, which is rounding and nothing else."""
        self._tallies: dict[str, Counter[str]] = {"moved": Counter(), "outputs": Counter()}
        self._rows: list[Answered] = []
        self._errors: dict[str, Finding] = {}
        self._failed_loads = self._unsteady = 0

    @property
    def limit(self) -> float:
        return max(MARGIN * self.noise, _SMALLEST_LIMIT)

    @property
    def engines_disagree(self) -> bool:
        """The limit would then excuse whatever sets the engines apart, and four times as much."""
        return self.noise > max(MARGIN * self.own_noise, _BFLOAT16_STEP)

    @property
    def failed(self) -> bool:
        return bool(self._errors)

    @property
    def refused(self) -> bool:
        return self._failed_loads > 0 and not self._tallies["moved"]["pass"]

    @property
    def hopeless(self) -> bool:
        return self.refused and self._failed_loads >= 3

    def judge_errors(self, errors: Sequence[float]) -> Status:
        """Judges the errors of all tries.

        One that does not repeat may be noise, or a rare fault.
        """
        beyond = [error > self.limit for error in errors]
        return "fail" if all(beyond) else "not-checked" if any(beyond) else "pass"

    def add(self, row: Answered, load_failure: str | None = None) -> None:
        detail = load_failure
        if load_failure:
            row.moved, row.finding = "fail", "load-failed"
            self._failed_loads += 1
        elif row.moved == "fail":
            row.finding = "transfer-bypassed"
        elif row.outputs == "not-checked":
            self._unsteady += 1
        elif row.outputs == "fail":
            row.finding = "output-mismatch"
            detail = (
                f"In every try they are off by {row.logprob_error:.2g} or more, where runs with "
                f"no transfer lie within {self.noise:.2g}."
            )
        if row.finding:
            self._note_error(row.finding, row, detail)
        for name, tally in self._tallies.items():
            tally[getattr(row, name)] += 1
        if len(self._rows) < MAX_ROWS * (2 if row.finding else 1):
            self._rows.append(row)

    def report(self, environment: dict[str, Any], remarks: Sequence[Finding]) -> Report:
        """`remarks` are the gaps, warnings and notes that the sender of the requests has made."""
        moved, errors = self._tallies["moved"], dict(self._errors)
        findings: list[Finding] = []
        outputs = tallied_check("outputs", self._tallies["outputs"])
        if self.refused and (refusal := errors.pop("load-failed")):
            message = f"No load worked in this set-up. {refusal.details[-2]}"
            findings.append(Finding.of("connector-refused", message))
        if undecided := moved["not-checked"]:
            message = f"It is not known whether {counted(undecided, 'request')} moved."
            findings.append(Finding.of("transfer-not-seen", message, UNDECIDED_HINT))
        if self._unsteady:
            message = f"The outputs of {counted(self._unsteady, 'request')} were off in some tries."
            findings.append(Finding.of("outputs-unsteady", message))
        if self.limit > _WIDEST_LIMIT and outputs.status == "pass":
            outputs.status = "not-checked"
            message = (
                f"With no transfer, logprobs already lie {self.noise:.2g} apart, so outputs can "
                "show nothing."
            )
            hint = "Compare the engines' weights and flags, or send real text with --prompts."
            findings.append(Finding.of("outputs-too-noisy", message, hint))
        elif self.engines_disagree and outputs.status == "pass":
            outputs.status = "not-checked"
            message = (
                f"With no transfer, the engines' logprobs lie {self.noise:.2g} apart, where D's "
                f"own lie within {self.own_noise:.2g}. That could hide a fault."
            )
            hint = "Compare the engines' weights and flags. If they are meant so, use the probe."
            findings.append(Finding.of("engines-disagree", message, hint, level="gap"))
        findings += remarks
        if not moved["pass"] and not errors and not any(finding.gap for finding in findings):
            findings.append(
                Finding.of("nothing-compared", "No state moved, so nothing was proved.")
            )
        outputs.summary += f"; logprobs may differ by {self.limit:.2g}"
        builder = ReportBuilder(
            findings=[*errors.values(), *findings],
            evidence={
                "requests": moved.total(),
                "requests_moved": moved["pass"],
                "failed_loads": self._failed_loads,
                "bytes_compared": 0,
                "differing_bytes": 0,
                "rules_out_one_in": None,
                "comparisons": {
                    name: {status.replace("-", "_"): count for status, count in tally.items()}
                    for name, tally in self._tallies.items()
                },
                "logprob_limit": self.limit,
                "by_request": msgspec.to_builtins(self._rows),
            },
            checks=[
                tallied_check("moved", moved),
                outputs,
                *(Check(name=n, status="not-checked", summary="no probe") for n in _NEED_THE_PROBE),
            ],
        )
        return builder.conclude(
            "verify-transfer",
            environment,
            passed=f"State moved in {counted(moved['pass'], 'request')}, and outputs agree with "
            "runs that have no transfer. The state itself was not checked.",
        )

    def _note_error(self, code: Code, row: Answered, detail: str | None) -> None:
        if code not in self._errors:
            first = (
                f"Request {row.request} ({row.label}) had {counted(row.prompt_tokens, 'token')}."
            )
            wording = CATALOGUE[code].variants["no-probe"]
            self._errors[code] = Finding.of(
                code,
                wording.message,
                wording.hint,
                level="error",
                where={"request": row.request, "prompt_tokens": row.prompt_tokens, "lengths": []},
                details=[first, *filter(None, [detail]), ""],
            )
        finding = self._errors[code]
        lengths = finding.where["lengths"] = sorted({*finding.where["lengths"], row.prompt_tokens})
        finding.details[-1] = f"It struck prompts of {listed(lengths)} tokens."
