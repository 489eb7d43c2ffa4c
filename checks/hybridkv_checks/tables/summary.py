"""Turns a trace's events into a report, saying what was and was not checked."""

from collections import Counter
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from hybridkv.compat.known_bugs import Match, PairFacts, Side
from hybridkv.errors import UsageError
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.probe.tables.records import Aspect, Table
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import Code
from hybridkv_checks.report.evidence import Evidence, ScanCounts
from hybridkv_checks.report.known_bugs import left_out
from hybridkv_checks.report.records import Check, Finding, Report, Status
from hybridkv_checks.report.where import Where
from hybridkv_checks.tables.judge import EngineJudge
from hybridkv_checks.tables.known_bugs import KnownBugFinder
from hybridkv_checks.tables.trace import Begin, End, Event, Resumed, Steps, TracedEngine, read_trace
from hybridkv_checks.tables.violations import ViolationLog
from hybridkv_checks.wording import counted, listed

_COUNTS = tuple(ScanCounts.__annotations__)
_CODES: dict[str, tuple[Code, ...]] = {
    "entries": (
        "live-entry-null",
        "live-entry-freed",
        "live-entry-foreign",
        "live-entry-out-of-range",
    ),
    "owners": ("block-two-owners",),
    "window": ("stale-window-entry",),
    "values": ("null-block-not-finite", "leftover-not-finite", "output-not-finite"),
    "kernel tables": ("kernel-table-mismatch", "slot-mapping-mismatch"),
    "state columns": ("state-column-wrong", "state-position-wrong"),
    "drafts": ("drafts-in-state", "accepted-drafts-lost", "draft-slot-wrong"),
    "resumed state": ("resumed-state-differs",),
    "idle rows": ("stale-table-row",),
    "drain": ("block-leak", "lease-never-released", "load-never-released"),
    "workload": (),
}
_HINT = (
    "Try more --requests, fewer --pool-blocks, or a longer --max-model-len. "
    "If nothing was loaded, run verify-transfer."
)
_GUEST_HINT = "A large pool takes long to be reused. Try more --requests, or a busier time."
_GUEST_LIMITS = (
    "These engines serve others, so the scan forced no preemption and ran no idle batch."
)

_Outcome = tuple[Status, str]


class Inconsistent(Exception):
    """An event does not fit those before it."""


class TraceJudge:
    """Takes events in order. Its report can be had at any time."""

    def __init__(self) -> None:
        self._begin, self._end = Begin({}), End()
        self._violations = ViolationLog(self._explain)
        self._prefill_plan: CachePlan | None = None
        self._judges: dict[str, EngineJudge] = {}
        self._pools: dict[str, int] = {}
        self._unjudged_hits: list[str] = []

    def add(self, event: Event) -> None:
        try:
            if isinstance(event, Steps):
                judge = self._judges[event.role]
                for record in event.records:
                    judge.add(record)
            elif isinstance(event, TracedEngine):
                self._add_engine(event)
            elif isinstance(event, Resumed):
                self._add_resumed(event)
            elif isinstance(event, Begin):
                self._begin, self._violations.allowed = event, event.allowed
            else:
                self._end = event
        except (LookupError, ValueError, ZeroDivisionError) as error:
            reason = error if isinstance(error, ValueError) else repr(error)
            raise Inconsistent(f"its records do not fit together ({reason})") from error

    @property
    def _is_guest(self) -> bool:
        return bool(self._begin.environment.get("attached"))

    def counts(self) -> Counter[str]:
        return sum((judge.counts for judge in self._judges.values()), Counter())

    def report(self) -> Report:
        counts, outcomes = self.counts(), self._outcomes()
        checks = [self._check(name, *outcome) for name, outcome in outcomes.items()]
        # A trace keeps its gaps in a list of their own, and need not have set `gap` on them.
        findings = [replace(finding, gap=True) for finding in self._end.gaps]
        findings += self._missing_steps()
        if unreadable := self._unreadable():
            findings.append(unreadable)
        untried = [check for check in checks if check.status == "not-checked"]
        findings += [*self._violations.findings(), *self._end.errors]
        hint = _HINT
        if self._is_guest:
            untried = [check for check in untried if check.name != "idle rows"]
            findings.append(Finding.of("scanned-as-guest", _GUEST_LIMITS))
            hint = _GUEST_HINT
        has_gap = any(finding.gap for finding in findings)
        if untried and not has_gap and all(check.status != "fail" for check in checks):
            findings.append(
                Finding.of(
                    "not-exercised",
                    f"The run could not check {listed(c.name for c in untried)}.",
                    hint,
                    details=[f"{check.name}: {check.summary}" for check in untried],
                )
            )
        warned = self._violations.severity("stale-window-entry") == "warning"
        environment = self._begin.environment
        if self._begin.allowed:
            environment = environment | {"allowed": self._begin.allowed}
        return ReportBuilder(findings, checks, self._evidence(counts)).conclude(
            "scan-tables",
            environment,
            passed=f"All {counts['entries']:,} live entries of the block tables were right, over "
            f"{counted(counts['steps'], 'step')} and {counted(counts['reuses'], 'block reuse')}."
            + (" Some entries below the window were stale, and did no harm." if warned else "")
            + left_out(findings),
        )

    def _add_engine(self, event: TracedEngine) -> None:
        """Prefill engines come first, and the first one stands for them all."""
        if event.role.startswith("prefill"):
            self._prefill_plan = self._prefill_plan or event.plan
        pair = PairFacts(prefill=Side(), decode=Side())
        if event.plan:
            pair = PairFacts.of_plans(self._prefill_plan or event.plan, event.plan)
        bugs = KnownBugFinder(pair)
        self._judges[event.role] = EngineJudge(event.role, event.layout, self._violations, bugs)
        self._pools[event.role] = event.pool_blocks

    def _explain(self, code: Code, where: Where) -> Match | None:
        return self._judges[where["engine"]].bugs.explain(code, where)

    def _add_resumed(self, event: Resumed) -> None:
        counts = self._judges[event.role].counts
        if event.unjudged:
            self._unjudged_hits.append(event.unjudged)
            return
        counts["resumed_states"] += event.bytes_compared > 0
        counts["bytes_compared"] += event.bytes_compared
        if event.where is not None:
            self._violations.add(
                "resumed-state-differs",
                f"A request that resumed after {event.tokens:,} cached tokens has other state than "
                "its tokens give.",
                cast(Where, event.where) | {"engine": event.role, "request": event.request},
                *event.account,
            )

    def _evidence(self, counts: Counter[str]) -> Evidence:
        engines = {
            role: {
                "pool_blocks": self._pools[role],
                "step_seconds": round(judge.step_seconds, 6),
                "probe_seconds": round(judge.probe_seconds, 6),
                **{name: judge.counts[name] for name in _COUNTS},
            }
            for role, judge in self._judges.items()
        }
        return {
            **cast(Evidence, self._begin.settings),
            "requests": self._end.requests,
            "outputs_digest": self._end.outputs_digest,
            **cast(Evidence, {name: counts[name] for name in _COUNTS}),
            "engines": engines,
        }

    def _tables(self) -> list[Table]:
        return [table for judge in self._judges.values() for table in judge.context.layout.tables]

    def _check(self, name: str, status: Status, summary: str) -> Check:
        severities = {code: self._violations.severity(code) for code in _CODES[name]}
        if errors := [code for code, severity in severities.items() if severity == "error"]:
            return Check(name=name, status="fail", summary=listed(errors))
        if any(severities.values()) and status == "pass":
            summary += ", with stale entries that did no harm here"
        return Check(name=name, status=status, summary=summary)

    def _outcomes(self) -> dict[str, _Outcome]:
        counts, tables, judges = self.counts(), self._tables(), self._judges.values()
        if not all(judge.counts["steps"] for judge in judges) or not judges:
            return dict.fromkeys(_CODES, ("not-checked", "an engine has no traced step"))
        kinds = {table.kind for table in tables}
        has_cache = any(judge.context.layout.prefix_caching for judge in judges)

        def outcome(
            aspect: Aspect, absent: str | None, shown: object, summary: str, lack: str
        ) -> _Outcome:
            for table in tables:
                if reason := table.unchecked.get("entries") or table.unchecked.get(aspect):
                    return "not-checked", f"{table.layers[0]}: {reason}"
            if absent:
                return "not-applicable", absent
            return ("pass", summary) if shown else ("not-checked", lack)

        def count(name: str, noun: str) -> str:
            return counted(counts[name], noun)

        no_attention = None if kinds & {"full", "window"} else "the model has no attention"
        no_reuse = "no block was used twice"
        speculates = any(judge.context.layout.draft_tokens for judge in judges)
        has_later_passes = any(
            layout.draft_tokens > 1 and any(table.drafts for table in layout.tables)
            for layout in (judge.context.layout for judge in judges)
        )
        verdicts = counts["steps_that_accept"] and counts["steps_that_reject"]
        forced = {"reuses": "reuse", "aborts": "abort"}
        if any(judge.context.layout.requests_grow for judge in judges) and not self._is_guest:
            forced["preemptions"] = "preemption"
        forced |= {"prefix_hits": "prefix hit"} if has_cache else {}
        forced |= {"loads": "load"} if any(r.startswith("prefill") for r in self._judges) else {}
        forced |= {"aborted_loads": "aborted load"} if counts["loads_waited_for"] else {}
        missed = [noun for name, noun in forced.items() if not counts[name]]
        # A guest cannot shrink the pools, so one engine's reuse says nothing of another's.
        for engine, judge in self._judges.items() if self._is_guest else ():
            due = ["reuses"]
            if "loads" in forced and engine.startswith("decode"):
                due.append("loads")
            missed += [f"{forced[n]} on {engine}" for n in due if counts[n] and not judge.counts[n]]
        return {
            "entries": outcome(
                "entries", None, counts["entries"], f"{counts['entries']:,} live", "none was live"
            ),
            "owners": outcome(
                "entries", None, counts["reuses"], count("reuses", "reuse"), no_reuse
            ),
            "window": outcome(
                "entries",
                None if "window" in kinds else "no cache group frees blocks below a window",
                counts["window_crossings"],
                count("window_crossings", "crossing"),
                "no block ever fell below the window",
            ),
            "values": outcome(
                "values",
                no_attention,
                counts["reused_part_filled_pages"],
                f"the null block, each output and {count('part_filled_pages', 'unwritten span')}",
                "no part-filled page lay in a reused block",
            ),
            "kernel tables": outcome(
                "kernel",
                no_attention,
                counts["slots"],
                f"{count('slots', 'slot')}, and "
                + (count("kernel_entries", "kernel block") if counts["kernel_entries"] else "")
                + ("" if counts["kernel_entries"] else "blocks are not split"),
                "no slot mapping was seen",
            ),
            "state columns": outcome(
                "state",
                None if "state" in kinds else "the model has no recurrent state",
                counts["state_seeds" if has_cache else "state_rows"],
                f"{count('state_rows', 'state')}, {counts['state_seeds']:,} of them resumed",
                "no request resumed from earlier state",
            ),
            "drafts": outcome(
                "state",
                None if speculates else "no engine speculates",
                (verdicts or "state" not in kinds)
                and (counts["draft_slots"] or not has_later_passes),
                f"{count('scratch_states', 'scratch state')} and "
                f"{count('draft_slots', 'slot')} of later draft passes",
                "it takes both accepted and rejected drafts",
            ),
            "resumed state": outcome(
                "entries",
                None if has_cache else "prefix caching is off",
                counts["resumed_states"] and not self._unjudged_hits,
                f"{count('resumed_states', 'prefix hit')} equal to fresh runs",
                f"{counted(len(self._unjudged_hits), 'prefix hit')} went unjudged: "
                f"{self._unjudged_hits[0]}"
                if self._unjudged_hits
                else "no prefix hit could be compared with a fresh run",
            ),
            "idle rows": outcome(
                "entries",
                None,
                counts["idle_batches"],
                count("idle_batches", "idle step"),
                "no idle batch ran",
            ),
            "drain": ("pass", "every block came back")
            if all(judge.drained for judge in judges)
            else ("not-checked", "the workload did not drain"),
            "workload": ("not-checked", f"it forced no {listed(missed)}")
            if missed
            else ("pass", listed(count(name, noun) for name, noun in forced.items())),
        }

    def _unreadable(self) -> Finding | None:
        reasons = {t.layers[0]: why for t in self._tables() for why in t.unchecked.values()}
        if not reasons:
            return None
        (layer, reason), *_ = reasons.items()
        return Finding.of(
            "tables-not-checked",
            f"The probe cannot wholly check the table of {layer}: {reason}.",
            where={"layer": layer, "layers": list(reasons)},
        )

    def _missing_steps(self) -> list[Finding]:
        return [
            Finding.of(
                "trace-incomplete",
                f"The trace of {role} is off by {counted(judge.missing_forwards, 'step')} from "
                "what its scheduler planned.",
                "Scan again. If it recurs, look for an error of the probe in that engine's log.",
            )
            for role, judge in self._judges.items()
            if judge.missing_forwards
        ]


def judge_file(path: Path) -> Report:
    judge = TraceJudge()
    try:
        for event in read_trace(path):
            judge.add(event)
    except Inconsistent as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
    return judge.report()
