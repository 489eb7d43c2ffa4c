"""Says what a run looked at. A finding that is absent is fixed only if it would have shown."""

from collections import Counter

from hybridkv_checks.report.against.records import (
    BY_REQUEST,
    COMPARISON_OF,
    SIZED_COMMANDS,
    evidence_of,
    requests_on_route,
    route_name,
    status_of,
    statuses_by_route,
    sweep_rows,
    where_of,
)
from hybridkv_checks.report.evidence import RequestRow
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.wording import listed


def was_rechecked(finding: Finding, earlier: Report, report: Report) -> bool:
    where, before, now = where_of(finding), evidence_of(earlier), evidence_of(report)
    gaps = [where_of(other) for other in report.findings if other.gap]
    if any(gap.get("row") in (None, where.get("row")) for gap in gaps):
        return False
    if earlier.environment.get("kernels") != report.environment.get("kernels"):
        return False
    if report.command in BY_REQUEST and (lengths := where.get("lengths")):
        then, again = requests_on_route(before, where), requests_on_route(now, where)
        return _sent_again(finding.code, lengths, then, again)
    if not set(now.get("scenarios", ())) >= set(before.get("scenarios", ())):
        return False
    setup = where.get("setup")
    looked_at_less = {
        # The number of requests varies a little with timing.
        "scan-tables": (before.get("poison") and not now.get("poison"))
        or now.get("requests", 0) < 0.9 * before.get("requests", 0),
        "diff": now.get("bytes_compared", 0) < before.get("bytes_compared", 0),
        "selftest": setup and setup not in now.get("healthy_requests", {}),
        "sweep": before.get("task") != now.get("task"),
    }
    if looked_at_less.get(report.command) or (
        report.command not in SIZED_COMMANDS and _sent_fewer(earlier, report)
    ):
        return False
    passed = {check.name for check in report.checks if check.status == "pass"}
    if own_check := where.get("check") or where.get("fault") or (setup and "healthy"):
        return own_check in passed
    return all(c.name in passed for c in earlier.checks if c.status in ("pass", "fail"))


def _sent_fewer(earlier: Report, report: Report) -> bool:
    before, now = (each.evidence.get("requests") for each in (earlier, report))
    return isinstance(before, int) and isinstance(now, int) and now < before


def _sent_again(
    code: str, lengths: list[int], before: list[RequestRow], now: list[RequestRow]
) -> bool:
    """Each length that failed has passed as often as it was tried, since faults come and go."""
    comparison = COMPARISON_OF.get(code)

    def passed(row: RequestRow) -> bool:
        # A request has one finding, so any other may hide this one, unless its comparison passed.
        if comparison:
            return status_of(row, comparison) == "pass"
        return (row.get("transfer") or row.get("outputs")) == "pass" and row["finding"] is None

    tried = Counter(row["prompt_tokens"] for row in before if row["finding"] == code or passed(row))
    passes = Counter(row["prompt_tokens"] for row in now if passed(row))
    return all(passes[length] >= max(tried[length], 1) for length in lengths)


def hidden_by_known(report: Report) -> str | None:
    """Says why a run whose errors are all known has not earned a pass.

    A check names no gap for what an error kept it from doing, since the error fails the run anyway.
    """
    evidence = evidence_of(report)
    if evidence.get("until_fail"):
        return "The run stopped at a known fault, so later requests were never sent."
    if report.command in BY_REQUEST and evidence.get("comparisons"):
        unchecked = [
            name
            for name, counts in evidence["comparisons"].items()
            if not counts.get("pass") and not counts.get("fail")
        ]
        # The counts are over all routes, so a healthy one would make up for the rest.
        struck = {route_name(row) for row in evidence.get("by_request", []) if row["finding"]}
        unchecked = unchecked or [
            f"{name} on {route}"
            for (route, name), seen in statuses_by_route(evidence).items()
            if route in struck and seen.isdisjoint({"pass", "fail"})
        ]
    elif report.command == "sweep":
        # Accuracy is often unconfirmed in a pass too, so what counts is whether a row ran out.
        rows = sweep_rows(evidence)
        if cut := [row.name for row in rows if row.ending not in ("finished", "skipped")]:
            return f"Every error is known, but {listed(cut)} ended early. Try --keep-going."
        unchecked = []
    else:
        unchecked = [check.name for check in report.checks if check.status == "not-checked"]
    if unchecked:
        return f"Every error is known, but the run could not check {listed(unchecked)}."
    return None
