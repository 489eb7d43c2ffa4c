"""The keys of a report that a comparison reads, with their types.

An earlier report is a user's file, so it is read through these before any engine starts.
"""

from typing import Any

import msgspec

from hybridkv_checks.report.records import Finding, Report

SIZED_COMMANDS = ("verify-transfer", "scan-tables", "layout", "sweep", "diff", "selftest")
"""Those whose findings say, in these keys, how far they reach."""


class Parts(msgspec.Struct):
    rank: int
    part: str
    layers: list[str]


class Shard(msgspec.Struct):
    layer: str
    part: str
    rank: int
    heads: tuple[int, int]
    positions: tuple[int, int]
    by_head: list[int] = []
    by_position: list[int] = []


class WrongHeads(msgspec.Struct):
    comparison: str
    layer: str
    part: str
    rank: int
    heads: list[int]


class Place(msgspec.Struct):
    engine: str
    group: int | None = None


class Where(msgspec.Struct):
    """Request numbers, steps and block ids are left out: they change from run to run."""

    row: str | None = None
    route: tuple[str, ...] = ()
    via_router: bool = False
    fault: str | None = None
    setup: str | None = None
    check: str | None = None
    pattern: str | None = None
    cause: str | None = None
    side: str | None = None
    layer: str | None = None
    part: str | None = None
    rank: int | None = None
    layers: list[str] = []
    affected: list[Parts] = []
    wrong_heads: list[WrongHeads] = []
    map: list[Shard] = []
    engine: str | None = None
    group: int | None = None
    places: list[Place] = []
    effects: list[str] = []
    found: list[str] = []
    roles: list[str] = []
    prompt_tokens: int | None = None
    lengths: list[int] = []
    measure: tuple[float, float, float] | None = None
    count: int | None = None
    """Read only for a watch, which has no row for each request."""


class Request(msgspec.Struct):
    prompt_tokens: int
    label: str
    finding: str | None
    moved: str | None = None
    transfer: str | None = None
    recompute: str | None = None
    continuation: str | None = None
    outputs: str | None = None
    route: tuple[str, ...] = ()
    replicas: tuple[int, ...] = ()


class SweepRow(msgspec.Struct):
    name: str
    ending: str


class Evidence(msgspec.Struct):
    requests: int = 0
    bytes_compared: int = 0
    by_request: list[Request] = []
    comparisons: dict[str, dict[str, int]] = {}
    healthy_requests: dict[str, int] = {}
    by_route: dict[str, dict[str, int]] = {}
    watch: bool = False
    poison: bool = False
    until_fail: bool = False
    rows: list[SweepRow] = []
    task: str | None = None
    metric: str | None = None
    filter: str | None = None

    def on_route(self, where: Where) -> "Evidence":
        """Without the requests of other routes than a finding's."""
        rows = [row for row in self.by_request if not where.route or row.route == where.route]
        return msgspec.structs.replace(self, by_request=rows)

    def statuses(self) -> dict[tuple[str, str], set[str]]:
        """By route and comparison, where there are several routes."""
        seen: dict[tuple[str, str], set[str]] = {}
        for row in filter(lambda row: row.route, self.by_request):
            route = " to ".join(filter(None, row.route))
            for name in self.comparisons:
                if status := getattr(row, name, None):
                    seen.setdefault((route, name), set()).add(str(status))
        return seen


class EngineSettings(msgspec.Struct):
    """Of an attached engine, neither may be known."""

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


def where_of(finding: Finding) -> Where:
    return msgspec.convert(finding.where, Where)


def evidence_of(report: Report) -> Evidence:
    return msgspec.convert(report.evidence if report.command in SIZED_COMMANDS else {}, Evidence)
