"""What a run looked at. A finding that is absent is fixed only if it would have shown."""

from collections import Counter

from hybridkv_checks.report.against.records import SIZED_COMMANDS, Request, evidence_of, where_of
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.wording import listed

_COMPARISON_OF = {
    "transfer-mismatch": "transfer",
    "overwritten-after-arrival": "transfer",
    "recompute-mismatch": "recompute",
    "continuation-mismatch": "continuation",
}


def was_rechecked(finding: Finding, earlier: Report, report: Report) -> bool:
    where, before, now = where_of(finding), evidence_of(earlier), evidence_of(report)
    gaps = [where_of(other) for other in report.findings if other.gap]
    if any(gap.row in (None, where.row) for gap in gaps):
        return False
    if earlier.environment.get("kernels") != report.environment.get("kernels"):
        return False
    if report.command == "verify-transfer" and where.lengths:
        then, again = before.on_route(where).by_request, now.on_route(where).by_request
        return _sent_again(finding.code, where.lengths, then, again)
    looked_at_less = {
        # The number of requests varies a little with timing.
        "scan-tables": before.poison > now.poison or now.requests < 0.9 * before.requests,
        "diff": now.bytes_compared < before.bytes_compared,
        "selftest": where.setup and where.setup not in now.healthy_requests,
        "sweep": before.task != now.task,
    }
    if looked_at_less.get(report.command) or (
        report.command not in SIZED_COMMANDS and _sent_fewer(earlier, report)
    ):
        return False
    passed = {check.name for check in report.checks if check.status == "pass"}
    if own_check := where.check or where.fault or (where.setup and "healthy"):
        return own_check in passed
    return all(c.name in passed for c in earlier.checks if c.status in ("pass", "fail"))


def _sent_fewer(earlier: Report, report: Report) -> bool:
    before, now = (each.evidence.get("requests") for each in (earlier, report))
    return isinstance(before, int) and isinstance(now, int) and now < before


def _sent_again(code: str, lengths: list[int], before: list[Request], now: list[Request]) -> bool:
    """Each length that failed has passed as often as it was tried, since faults come and go."""
    comparison = _COMPARISON_OF.get(code)

    def passed(row: Request) -> bool:
        # A request has one finding, so any other may hide this one, unless its comparison passed.
        if comparison:
            return getattr(row, comparison) == "pass"
        return (row.transfer or row.outputs) == "pass" and row.finding is None

    tried = Counter(row.prompt_tokens for row in before if row.finding == code or passed(row))
    passes = Counter(row.prompt_tokens for row in now if passed(row))
    return all(passes[length] >= max(tried[length], 1) for length in lengths)


def hidden_by_known(report: Report) -> str | None:
    """Why a run whose errors are all known has not earned a pass.

    A check names no gap for what an error kept it from doing, since the error fails the run anyway.
    """
    evidence = evidence_of(report)
    if evidence.until_fail:
        return "The run stopped at a known fault, so later requests were never sent."
    if report.command == "verify-transfer" and evidence.comparisons:
        unchecked = [
            name
            for name, counts in evidence.comparisons.items()
            if not counts.get("pass") and not counts.get("fail")
        ]
        # The counts are over all routes, so a healthy one would make up for the rest.
        struck = {" to ".join(filter(None, r.route)) for r in evidence.by_request if r.finding}
        unchecked = unchecked or [
            f"{name} on {route}"
            for (route, name), seen in evidence.statuses().items()
            if route in struck and seen.isdisjoint({"pass", "fail"})
        ]
    elif report.command == "sweep":
        # Accuracy is often unconfirmed in a pass too, so what counts is whether a row ran out.
        if cut := [row.name for row in evidence.rows if row.ending not in ("finished", "skipped")]:
            return f"Every error is known, but {listed(cut)} ended early. Try --keep-going."
        unchecked = []
    else:
        unchecked = [check.name for check in report.checks if check.status == "not-checked"]
    if unchecked:
        return f"Every error is known, but the run could not check {listed(unchecked)}."
    return None
