"""Joins the reports of several routes into one that names the bad ones. It needs no engine."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hybridkv_checks.compare.ledger import MAX_ROWS, passing_summary
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.evidence import Evidence, RouteRow, TransferTotals
from hybridkv_checks.report.records import Check, Finding, Report, Status
from hybridkv_checks.verify.driver import Route
from hybridkv_checks.wording import counted, listed

_STATUS_OF: dict[str, Status] = {"pass": "pass", "fail": "fail", "inconclusive": "not-checked"}


def join_routes(reports: Mapping[Route, Report]) -> Report:
    """No route's evidence makes up for another's: each must pass by itself."""
    first, *others = reports.values()
    routes = [_route_row(route, report) for route, report in reports.items()]
    if not others:
        return replace(first, evidence=first.evidence | {"routes": routes})

    evidence = _joined_evidence(reports)
    evidence |= {"routes": routes, "suspects": _suspects(reports)}
    findings = _joined_findings(reports)
    passed = passing_summary(evidence, findings, f" on {len(reports):,} routes")
    if evidence["bytes_compared"] and not all(row["bytes_compared"] for row in routes):
        passed += " Where there is no probe, the state itself was not checked."
    checks = [
        Check(name=str(route), status=_STATUS_OF[report.verdict], summary=_brief(report))
        for route, report in reports.items()
    ]
    builder = ReportBuilder(findings, checks, evidence)
    joined = builder.conclude(first.command, first.environment, passed=passed)
    if failing := sum(report.verdict == "fail" for report in reports.values()):
        blame = f": all those of {listed(evidence['suspects'])}" if evidence["suspects"] else ""
        verb = "fails" if failing == 1 else "fail"
        joined.summary = f"{failing:,} of {len(reports):,} routes {verb}{blame}. {joined.summary}"
    return joined


def _route_row(route: Route, report: Report) -> RouteRow:
    return {
        "prefill": route.prefill,
        "decode": route.decode,
        "via_router": route.via_router,
        "verdict": report.verdict,
        "rules_out_one_in": None,
        **_totals([report.evidence]),
    }


def _totals(each: Sequence[Evidence]) -> TransferTotals:
    return {
        "requests": sum(evidence["requests"] for evidence in each),
        "requests_moved": sum(evidence["requests_moved"] for evidence in each),
        "failed_loads": sum(evidence["failed_loads"] for evidence in each),
        "bytes_compared": sum(evidence["bytes_compared"] for evidence in each),
        "differing_bytes": sum(evidence["differing_bytes"] for evidence in each),
    }


def _suspects(reports: Mapping[Route, Report]) -> list[str]:
    """Returns the engines whose routes all fail, if that explains every failure and spares the
    rest.
    """
    verdicts: dict[str, set[str]] = defaultdict(set)
    for route, report in reports.items():
        for engine in filter(None, (route.prefill, route.decode)):
            verdicts[engine].add(report.verdict)
    suspects = [engine for engine, seen in verdicts.items() if seen == {"fail"}]
    failing = [route for route, report in reports.items() if report.verdict == "fail"]
    is_clear = all((r.prefill in suspects) != (r.decode in suspects) for r in failing)
    return suspects if is_clear else []


def _brief(report: Report) -> str:
    if causes := [f.code for f in report.findings if f.severity == "error" or f.gap]:
        return listed(dict.fromkeys(causes))
    moved, compared = report.evidence["requests_moved"], report.evidence["bytes_compared"]
    return f"{counted(moved, 'request')} moved, {counted(compared, 'byte')} compared"


def _joined_findings(reports: Mapping[Route, Report]) -> list[Finding]:
    """Each route keeps its own errors. A warning that several share stands once."""
    errors = []
    shared: dict[tuple[str, str], tuple[Finding, list[Route]]] = {}
    for route, report in reports.items():
        for finding in report.findings:
            if finding.severity == "error":
                errors.append(_on(finding, [route]))
            else:
                shared.setdefault((finding.code, finding.message), (finding, []))[1].append(route)
    return errors + [
        finding if len(routes) == len(reports) else _on(finding, routes)
        for finding, routes in shared.values()
    ]


def _on(finding: Finding, routes: Sequence[Route]) -> Finding:
    first = routes[0]
    where = finding.where | {"route": [first.prefill, first.decode], "via_router": first.via_router}
    return replace(finding, message=f"On {listed(routes, 4)}: {finding.message}", where=where)


def _joined_evidence(reports: Mapping[Route, Report]) -> Evidence:
    each = [report.evidence for report in reports.values()]
    comparisons: dict[str, Counter[str]] = defaultdict(Counter)
    tolerance: dict[str, dict[str, float]] = {}
    for evidence in each:
        for name, counts in evidence["comparisons"].items():
            comparisons[name].update(counts)
        for layer, row in evidence.get("tolerance", {}).items():
            tolerance[layer] = max(tolerance.get(layer, row), row, key=lambda r: r["limit"])
    rows = [
        row | {"route": [route.prefill, route.decode]}
        for route, report in reports.items()
        for row in report.evidence["by_request"]
    ]
    rows.sort(key=lambda row: row["request"])
    paths: Counter[str] = Counter()
    for evidence in each:
        paths.update(evidence["paths"])
    return {
        **_totals(each),
        "rules_out_one_in": None,
        "answer_tokens": sum(evidence["answer_tokens"] for evidence in each),
        "paths": dict(paths),
        "comparisons": {name: dict(counts) for name, counts in comparisons.items()},
        "layers": {k: v for evidence in each for k, v in evidence.get("layers", {}).items()},
        "tolerance": tolerance,
        "by_request": rows[:MAX_ROWS] + [r for r in rows[MAX_ROWS:] if r["finding"]][:MAX_ROWS],
    }
