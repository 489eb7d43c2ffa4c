"""Compares two saved captures, with no engine."""

from pathlib import Path

from hybridkv.state import Snapshot, open_capture
from hybridkv.state.address import Span, overlap
from hybridkv.state.diff import Differ
from hybridkv_checks.compare.difference_map import difference_map
from hybridkv_checks.compare.differences import (
    affected,
    difference_lines,
    difference_where,
    null_entries,
    part_where,
    parts_by_rank,
)
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.records import (
    Check,
    Finding,
    Report,
    Status,
    base_environment,
)
from hybridkv_checks.report.sizes import sizes_of
from hybridkv_checks.wording import counted, listed, spanned


def compare_captures(path_a: Path, path_b: Path) -> Report:
    a, b = open_capture(path_a), open_capture(path_b)
    diff = Differ(a.snapshot, b.snapshot).diff()
    findings: list[Finding] = []
    if diff.differences:
        first, parts = diff.differences[0], [difference.part for difference in diff.differences]
        findings.append(
            Finding.of(
                "state-differs",
                f"B differs from A: {parts_by_rank(parts)}.",
                _likely_reason(a.snapshot, b.snapshot, a.labels, b.labels),
                where=difference_where(first)
                | {"affected": affected(parts), "map": difference_map(diff)}
                | {"rule": "exact", "sizes": sizes_of(diff)},
                details=difference_lines(first, "A", "B"),
            )
        )
    if nulls := [*null_entries("A", a.snapshot), *null_entries("B", b.snapshot)]:
        message = f"{nulls[0].side} has the null block in place of live state: {nulls[0].text()}."
        findings.append(Finding.of("live-entry-null", message, "", where=nulls[0].where()))
    if diff.rescaled:
        findings.append(
            Finding.of(
                "kv-scales-differ",
                f"B has other scales than A: {parts_by_rank(diff.rescaled)}.",
                "",
                where=part_where(diff.rescaled[0]),
            )
        )
    if diff.non_finite:
        findings.append(
            Finding.of(
                "state-not-finite",
                f"A holds NaN or infinity: {parts_by_rank(diff.non_finite)}.",
                "",
                where=part_where(diff.non_finite[0]),
            )
        )
    findings += _coverage(a.snapshot, b.snapshot)
    passed_over = [shard.part for shard in b.snapshot.shards if shard.part not in diff.compared]
    if passed_over and not any(finding.gap for finding in findings):
        message = f"B's {parts_by_rank(passed_over)} could not be paired with A's."
        findings.append(Finding.of("state-not-checked", message))
    if not diff.bytes_compared:
        message = "No part of B has its counterpart in A, so nothing was compared."
        findings.insert(0, Finding.of("nothing-compared", message))

    differing = sum(difference.bytes for difference in diff.differences)
    tally = f"{differing:,} of {counted(diff.bytes_compared, 'byte')} differ"
    status: Status = "fail" if differing else "pass" if diff.bytes_compared else "not-checked"
    builder = ReportBuilder(
        findings,
        checks=[Check(name="bytes", status=status, summary=tally)],
        evidence={"bytes_compared": diff.bytes_compared, "differing_bytes": differing},
    )
    captures = {"a": a.labels | {"path": str(path_a)}, "b": b.labels | {"path": str(path_b)}}
    passed = f"The captures agree at every address that both hold: {tally}."
    return builder.conclude("diff", base_environment() | captures, passed=passed)


def _likely_reason(
    a: Snapshot, b: Snapshot, labels_a: dict[str, str], labels_b: dict[str, str]
) -> str:
    for label in ("model", "prompt"):
        if labels_a.get(label) != labels_b.get(label):
            return f"They are not of the same {label}."
    if a.tokens != b.tokens:
        return f"A is the state after {counted(a.tokens, 'token')}, and B after {b.tokens:,}."
    return ""


def _coverage(a: Snapshot, b: Snapshot) -> list[Finding]:
    """Heads that only one side has are a gap. Other tokens are not: P holds more than D needs."""
    ours, theirs = _held(a), _held(b)
    findings = []
    if unmatched := sorted({f"{key[0]} {key[1]}" for key in ours.keys() ^ theirs.keys()}):
        message = (
            f"One capture lacks some of {listed(unmatched, 4)}, or stores them in another way."
        )
        findings.append(Finding.of("state-not-checked", message))
    if opaque := sorted({shard.part.layer for shard in b.shards if shard.part.packing}):
        message = (
            f"The state of {listed(opaque, 4)} has no named parts, and counts as opaque bytes."
        )
        findings.append(Finding.of("state-opaque", message, level="warning"))
    uneven = {(ours[key], theirs[key]) for key in ours if theirs.get(key, ours[key]) != ours[key]}
    for span_a, span_b in sorted(uneven):
        start, stop = overlap(span_a, span_b)
        message = f"Some layers have {spanned('token', span_a)} in A and {spanned('token', span_b)}"
        if start == stop:
            message += " in B, so those layers were not compared."
            findings.append(Finding.of("state-not-checked", message))
        else:
            message += " in B. The tokens that both have were compared."
            findings.append(Finding.of("token-ranges-differ", message))
    return findings


def _held(snapshot: Snapshot) -> dict[tuple[object, ...], Span]:
    held: dict[tuple[object, ...], Span] = {}
    for shard in snapshot.shards:
        part, span = shard.part, (shard.start, shard.stop)
        shape = (part.dtype, part.lanes, part.packing, span if part.is_recurrent else None)
        held |= {(part.layer, part.name, head, shape): span for head in part.head_range}
    return held
