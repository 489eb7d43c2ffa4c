"""Validates the parts of a report that a comparison reads.

An earlier report is a user's file, so it is read through these before any engine starts.
"""

from collections.abc import Mapping
from typing import Any, cast

import msgspec

from hybridkv_checks.report.evidence import ComparedEvidence, RequestRow
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.report.sweep_results import RowResult
from hybridkv_checks.report.where import ComparedWhere

BY_REQUEST = ("verify-transfer", "verify-cache")
"""The reports of these commands have a row for each request."""
SIZED_COMMANDS = (*BY_REQUEST, "scan-tables", "layout", "sweep", "diff", "selftest")
"""The findings of these commands say in `where` how far they reach."""
COMPARISON_OF = {
    "transfer-mismatch": "transfer",
    "overwritten-after-arrival": "transfer",
    "recompute-mismatch": "recompute",
    "continuation-mismatch": "continuation",
    "restored-mismatch": "restored",
    "state-changed": "kept",
    "final-state-mismatch": "computed",
}


class EngineSettings(msgspec.Struct):
    """An attached engine may state neither of these."""

    tp: int | None = None
    flags: list[str] | None = None


class Environment(msgspec.Struct):
    model: str | None = None
    connector: str | None = None
    device: str | None = None
    source: str | None = None
    vllm: str | None = None
    stand_ins: dict[str, str] = {}
    prefill: EngineSettings | None = None
    decode: EngineSettings | None = None
    engines: dict[str, EngineSettings] = {}
    attached: bool = False
    a: dict[str, str] = {}
    b: dict[str, str] = {}
    rows: dict[str, dict[str, Any]] = {}


def where_of(finding: Finding) -> ComparedWhere:
    return msgspec.convert(finding.where, ComparedWhere)


def evidence_of(report: Report) -> ComparedEvidence:
    is_sized = report.command in SIZED_COMMANDS
    return msgspec.convert(report.evidence if is_sized else {}, ComparedEvidence)


def sweep_rows(evidence: ComparedEvidence) -> list[RowResult]:
    return msgspec.convert(evidence.get("rows", []), list[RowResult])


def requests_on_route(evidence: ComparedEvidence, where: ComparedWhere) -> list[RequestRow]:
    """Returns the requests that took a finding's route, or all of them if it names none."""
    route = where.get("route")
    return [row for row in evidence.get("by_request", []) if not route or row.get("route") == route]


def route_name(row: RequestRow) -> str:
    return " to ".join(filter(None, row.get("route", [])))


def status_of(row: RequestRow, comparison: str) -> str | None:
    status = cast(Mapping[str, object], row).get(comparison)
    return str(status) if status else None


def statuses_by_route(evidence: ComparedEvidence) -> dict[tuple[str, str], set[str]]:
    """Returns the statuses by route and comparison. It is empty for a run with one route."""
    seen: dict[tuple[str, str], set[str]] = {}
    for row in evidence.get("by_request", []):
        for name in evidence.get("comparisons", {}):
            if row.get("route") and (status := status_of(row, name)):
                seen.setdefault((route_name(row), name), set()).add(status)
    return seen
