"""Adds up a run, in memory that does not grow with it. It needs no engine."""

from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import Any

from hybridkv_checks.compare.counters import UNDECIDED_HINT
from hybridkv_checks.compare.coverage import Coverage
from hybridkv_checks.compare.evidence import RequestEvidence
from hybridkv_checks.compare.findings import FindingGroup
from hybridkv_checks.compare.judge import (
    COMPARISONS,
    RequestFault,
    blind_spots,
    comparisons,
    rule_checks,
    statuses,
)
from hybridkv_checks.compare.known_bugs import Explain, Spoiled, explained_fault
from hybridkv_checks.compare.tolerance import CEILING
from hybridkv_checks.report.builder import CheckBuilder, ReportBuilder
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.evidence import Evidence, RequestRow
from hybridkv_checks.report.known_bugs import left_out
from hybridkv_checks.report.records import Check, Finding, Report, Status
from hybridkv_checks.wording import counted, listed

_Cause = tuple[Code, str | None]
"""This is a finding's code, and the name of its known bug."""

OVER_HTTP = ("moved", "outputs")
THROUGH_A_ROUTER = ("moved", "transfer", "restored", "kept", "outputs")
OF_ONE_ENGINE = ("restored", "kept", "computed", "outputs")
MAX_ROWS = 1000
# A request that hits wrong state that an earlier one left in a cache ends with one of these.
_INHERITED: tuple[Code, ...] = (
    *("restored-mismatch", "recompute-mismatch", "continuation-mismatch"),
    *("final-state-mismatch", "output-mismatch"),
)
# One failed load may be an edge that the connector gets wrong, and no refusal of the set-up.
_TRIES_BEFORE_GIVING_UP = 3


class Ledger:
    def __init__(
        self,
        made: Collection[str] = COMPARISONS,
        explain: Explain = lambda _: None,
        allowed: Collection[str] = (),
    ) -> None:
        """Only the comparisons `made` are counted. The known bugs `allowed` are warnings."""
        self.requests = 0
        self.possible_paths: Sequence[str] = ()
        self._made, self._explain, self._allowed = made, explain, allowed
        self._is_of_a_pair = "moved" in made
        self._coverage_findings: list[Finding] = []
        self._causes: dict[_Cause, FindingGroup] = {}
        self.paths: Counter[str] = Counter()
        self._answer_tokens = self._unsteady = 0
        self._tallies: dict[str, Counter[str]] = {name: Counter() for name in COMPARISONS}
        self._rows: list[RequestRow] = []
        self._moved = self._failed_loads = self._unpinned = self._out_of_step = self._fell_back = 0
        self._blind: dict[str, None] = {}
        self._coarse: dict[str, None] = {}
        self._tainted: dict[int, _Cause] = {}
        self._excused: deque[tuple[Spoiled, _Cause]] = deque(maxlen=MAX_ROWS)
        self._coverage = Coverage.of([])
        self._unreached: set[str] = set()
        self._untried: dict[str, set[int]] = {}

    @property
    def failed(self) -> bool:
        return any(bug not in self._allowed for _, bug in self._causes)

    @property
    def proves_anything(self) -> bool:
        return bool(self.failed or self._moved or self._failed_loads)

    @property
    def has_untried_replicas(self) -> bool:
        return any(self._untried.values())

    @property
    def refused(self) -> bool:
        """Loads fail and none has worked: that is the set-up, and no verdict on the state."""
        return self._is_of_a_pair and bool(self._failed_loads) and not self._moved

    @property
    def hopeless(self) -> bool:
        return self.refused and self._failed_loads >= _TRIES_BEFORE_GIVING_UP

    def note_coverage(self, coverage: Coverage) -> None:
        self._coverage_findings += [*coverage.gaps(), *coverage.warnings()]
        if "recompute" in self._made:
            self._coverage_findings += coverage.recompute_notes()
        self._coverage, self._unreached = coverage, set(coverage.opaque)

    def note_blind(self, reason: str) -> None:
        self._blind[reason] = None

    def expect_replicas(self, prefill: list[int], decode: list[int]) -> None:
        self._untried = {"P": set(prefill), "D": set(decode)}

    def add(self, evidence: RequestEvidence) -> RequestFault | None:
        self.requests += 1
        self._moved += evidence.moved
        self._failed_loads += bool(evidence.load_failure)
        self._unpinned += evidence.holds_final_state is False and bool(evidence.recompute)
        self._out_of_step += evidence.holds_final_state is not None
        self._fell_back += evidence.hit_fell_back
        fault, is_allowed = self._note_fault(evidence)
        self.paths.update(() if is_allowed else set(evidence.paths))
        outcome, made = statuses(evidence), comparisons(evidence)
        if is_allowed:
            # The request proves nothing either way.
            outcome = dict.fromkeys(outcome, "not-applicable")
        elif evidence.outputs:
            self._answer_tokens += evidence.outputs.tokens
            self._unsteady += evidence.outputs.status == "not-checked" and not fault
        if evidence.transfer:
            self._unreached &= self._coverage.unreached(evidence.transfer.diff)
        if evidence.replicas and outcome["transfer"] in ("pass", "fail"):
            for untried, replica in zip(self._untried.values(), evidence.replicas, strict=False):
                untried.discard(replica)
        for name, status in outcome.items():
            self._tallies[name][status] += name in self._made
        for name, comparison in made.items():
            tally, diff = self._tallies[name], comparison.diff
            tally[comparison.rule] += 1
            self._coarse |= dict.fromkeys(comparison.coarse)
            tally["bytes_compared"] += diff.bytes_compared
            tally["differing_bytes"] += sum(difference.bytes for difference in diff.differences)
        for name, check in rule_checks(evidence).items():
            self._tallies[name].update(exact=1, bytes_compared=check.bytes_compared)
        if len(self._blind) < MAX_ROWS and not is_allowed:
            self._blind |= dict.fromkeys(blind_spots(evidence))
        if len(self._rows) < MAX_ROWS * (2 if fault else 1):
            row: RequestRow = {
                "request": evidence.number,
                "label": evidence.label,
                "prompt_tokens": evidence.prompt_tokens,
                "prefilled": evidence.prefilled,
                "local_hit": evidence.local_hit,
                "first_query": evidence.first_query,
                "moved": outcome["moved"],
                "transfer": outcome["transfer"],
                "recompute": outcome["recompute"],
                "continuation": outcome["continuation"],
                "restored": outcome["restored"],
                "kept": outcome["kept"],
                "computed": outcome["computed"],
                "outputs": outcome["outputs"],
                "rules": {name: comparison.rule for name, comparison in made.items()},
                "logprob_error": evidence.logprob_error,
                "same_token": evidence.same_token,
                "finding": fault.code if fault else None,
            }
            if not self._is_of_a_pair:
                del row["prefilled"], row["moved"], row["transfer"]
                del row["recompute"], row["continuation"]
            if evidence.offloaded:
                row["offloaded"] = evidence.offloaded
            if evidence.replicas:
                row["replicas"] = list(evidence.replicas)
            self._rows.append(row)
        return fault

    def _note_fault(self, evidence: RequestEvidence) -> tuple[RequestFault | None, bool]:
        """Returns the request's fault, and whether that is a known bug which is allowed."""
        fault, bug = explained_fault(evidence, self._explain, self._allowed)
        if fault is None:
            return None, False
        cause: _Cause = (fault.code, bug.bug.name if bug else None)
        if bug:
            # One bug shows under several codes, by where it strikes.
            cause = next((known for known in self._causes if known[1] == cause[1]), cause)
        elif fault.code in _INHERITED and (evidence.local_hit or evidence.hit_on_prefill):
            # An engine caches what it is given, so one fault spoils every later hit on it.
            excuses = (known for spoiled, known in self._excused if spoiled.is_hit_by(evidence))
            cause = next(excuses, self._tainted.get(evidence.prefix, cause))
        self._causes.setdefault(cause, FindingGroup(fault, bug)).add(fault)
        is_allowed = cause[1] in self._allowed
        if fault.parts and bug and is_allowed:
            # Prompts that share only their opening, such as a system prompt, are not excused.
            self._excused.append((Spoiled.by(fault), cause))
        if fault.parts and not is_allowed and len(self._tainted) < MAX_ROWS:
            self._tainted.setdefault(evidence.prefix, cause)
        return fault, is_allowed

    def report(
        self,
        environment: dict[str, Any],
        extra_evidence: Evidence,
        remarks: Sequence[Finding] = (),
        more_checks: Sequence[CheckBuilder] = (),
    ) -> Report:
        """`remarks` are the gaps, warnings and notes that the sender of the requests has made."""
        causes, remarks = dict(self._causes), [*self._coverage_findings, *remarks]
        if self.refused and (refusal := causes.pop(("load-failed", None), None)):
            message = f"No load worked in this set-up. {refusal.first.evidence.load_failure}"
            remarks.insert(0, Finding.of("connector-refused", message))
            if cause := refusal.first.evidence.refusal_cause:
                remarks[0].where = {"cause": cause}
        if self._blind:
            first, *others = self._blind
            message = f"Not checked in {first}."
            remarks.append(Finding.of("state-not-checked", message, details=others[:20]))
        elif self._unreached and self._moved:
            message = f"No transfer held a whole block of {listed(sorted(self._unreached), 4)}."
            hint = "Opaque attention is compared in whole blocks: send longer prompts."
            remarks.append(Finding.of("state-not-checked", message, hint))
        compared_all = not self._out_of_step and all(
            remark.code not in ("state-not-checked", "state-opaque") for remark in remarks
        )
        findings = [
            cause.finding(
                all_requests=self.requests,
                failed_loads=self._failed_loads,
                compared_all=compared_all,
                allowed=self._allowed,
            )
            for cause in causes.values()
        ]
        if self._unpinned:
            message = (
                f"In {counted(self._unpinned, 'request')} D resumed before P's last token, so only "
                "the recompute vouches for the recurrent state."
            )
            findings.append(Finding.of("recurrent-state-recomputed-only", message))

        limits = extra_evidence.get("tolerance", {}).items()
        widest = [layer for layer, row in limits if row["limit"] >= CEILING]
        if coarse := list(dict.fromkeys([*self._coarse, *widest])):
            message = (
                f"Healthy runs of {listed(coarse, 4)} differ so much, as with experts or fp8, that "
                f"the tolerance catches only errors above {CEILING:.0%} of a head's largest value. "
                "The transfer comparison is still byte for byte."
            )
            findings.append(Finding.of("tolerance-at-ceiling", message))
        if self._fell_back:
            message = (
                f"In {counted(self._fell_back, 'request')} D had the prompt's attention cached but "
                "not its recurrent state, loaded nothing, and computed the prompt itself."
            )
            findings.append(Finding.of("partial-hit-recomputed", message))

        if undecided := self._tallies["moved"]["not-checked"]:
            message = f"It is not known whether {counted(undecided, 'request')} moved."
            remarks.insert(0, Finding.of("transfer-not-seen", message, UNDECIDED_HINT))
        if self._unsteady:
            message = f"The outputs of {counted(self._unsteady, 'request')} were off in some tries."
            remarks.insert(0, Finding.of("outputs-unsteady", message))

        proof = next(name for name in ("transfer", "moved", "outputs") if name in self._made)
        proven = self._tallies[proof]["pass"]
        if proven and self.has_untried_replicas:
            untried = [f"{r} of {side}" for side, rs in self._untried.items() for r in sorted(rs)]
            message = f"No transfer went through these replicas: {listed(untried)}."
            hint = "Send more prompts: --requests N."
            remarks.append(Finding.of("replica-not-tried", message, hint))
        if not proven and not self.failed and not any(remark.gap for remark in remarks):
            message = "No state was transferred, so nothing was proved."
            hint = "D loads nothing for a prompt of one token, or for a full prefix hit."
            if not self._is_of_a_pair:
                message, hint = "No request was answered, so nothing was proved.", ""
            remarks.insert(0, Finding.of("nothing-compared", message, hint))
        compared, differing = (
            sum(tally[key] for tally in self._tallies.values())
            for key in ("bytes_compared", "differing_bytes")
        )
        evidence: Evidence = {
            "requests": self.requests,
            "requests_moved": self._moved,
            "failed_loads": self._failed_loads,
            "bytes_compared": compared,
            "differing_bytes": differing,
            "rules_out_one_in": None,
            "answer_tokens": self._answer_tokens,
            "paths": dict.fromkeys(self.possible_paths, 0) | self.paths,
            "comparisons": {name: self._counts(name) for name in self._made},
            "layers": self._coverage.kinds,
            **extra_evidence,
            "by_request": self._rows,
        }
        names = COMPARISONS if self._is_of_a_pair else OF_ONE_ENGINE
        builder = ReportBuilder([*findings, *remarks], list(map(self._check, names)), evidence)
        hits: dict[str, dict[str, int]] = {}
        for check in more_checks:
            hits |= check.evidence.get("hits", {})
            builder.add_check(check)
        builder.evidence |= {"hits": hits} if hits else {}
        if self._is_of_a_pair:
            passed = passing_summary(evidence, builder.findings)
            return builder.conclude("verify-transfer", environment, passed=passed)
        passed = _passing_summary_of_one_engine(evidence, builder.findings)
        return builder.conclude("verify-cache", environment, passed=passed)

    def _counts(self, name: str) -> dict[str, int]:
        keys = ["pass", "fail", "not-applicable", "not-checked"]
        if name not in OVER_HTTP:
            keys += ["exact", "tolerance", "bytes_compared", "differing_bytes"]
        return {key.replace("-", "_"): self._tallies[name][key] for key in keys}

    def _check(self, name: str) -> Check:
        if name not in self._made:
            reason = "no reference run" if "transfer" in self._made else "no probe"
            return Check(name=name, status="not-checked", summary=reason)
        check = tallied_check(name, self._tallies[name])
        if name == "moved" and self.refused:
            check.status = "not-checked"
        return check


def tallied_check(name: str, tally: Counter[str]) -> Check:
    order: tuple[Status, ...] = ("fail", "not-checked", "pass", "not-applicable")
    status = next((status for status in order if tally[status]), order[1])
    words = {"pass": "passed", "fail": "failed"}
    counts = [f"{tally[s]:,} {words.get(s, s.replace('-', ' '))}" for s in order if tally[s]]
    rules = {"exact": "byte for byte", "tolerance": "by tolerance"}
    judged = [f"{tally[rule]:,} {text}" for rule, text in rules.items() if tally[rule]]
    summary = ", ".join(counts) or "no request"
    if judged:
        summary += f" ({', '.join(judged)})"
    return Check(name=name, status=status, summary=summary)


def passing_summary(evidence: Evidence, findings: Sequence[Finding], where: str = "") -> str:
    """Says what was covered. Chosen prompts are no sample of traffic, so it claims no rate."""
    moved, tokens = evidence["requests_moved"], evidence["answer_tokens"]
    requests = f"{counted(evidence['requests'], 'request')}{where}"
    if evidence["bytes_compared"]:
        summary = f"State was right at every step of {requests}, and moved in {moved:,}."
    else:
        summary = f"State moved in {moved:,} of {requests}. The state itself was not checked."
    if tokens:
        summary += f" The logprobs of {counted(tokens, 'generated token')} are right."
    return summary + left_out(findings)


def _passing_summary_of_one_engine(evidence: Evidence, findings: Sequence[Finding]) -> str:
    requests, paths = counted(evidence["requests"], "request"), evidence["paths"]
    summary = f"The state of {requests} was not checked."
    if evidence["bytes_compared"]:
        summary = f"State was right at every step of {requests}."
        summary += f" {paths.get('prefix hit', 0):,} hit the prefix cache"
        if (loads := paths.get("offloader's load")) is not None:
            summary += f", and {loads:,} the offloader"
        summary += "."
    tokens = counted(evidence["answer_tokens"], "generated token")
    return f"{summary} The logprobs of {tokens} are right.{left_out(findings)}"
