"""Finds what may be shared of a report's engines, and the pair that a finding was made on."""

from dataclasses import dataclass, field
from typing import Any

from hybridkv.launch.planning.flags import Flags
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.report.writers.share import facts, rules
from hybridkv_checks.report.writers.share.flags import shared_flags


@dataclass(frozen=True)
class EngineSetup:
    facts: dict[str, Any] = field(default_factory=dict)
    flags: Flags = field(default_factory=Flags)
    withheld: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SharedSetup:
    facts: dict[str, Any]
    engines: dict[str, EngineSetup]
    row: int | None = None
    """A sweep's rows are counted from 1, since a row's name is the user's."""


def setups(report: Report) -> list[SharedSetup]:
    """Returns a set-up for each row of a sweep, and a single one for any other command."""
    given = report.environment
    if rows := _mapping(given.get("rows")):
        # The row of running engines has their served name, which is the user's own.
        real = {"model": given.get("model")} if given.get("attached") else {}
        return [_setup(given | _mapping(row) | real, n) for n, row in enumerate(rows.values(), 1)]
    if given.get("source") == "running":
        # A cache plan names its model in a way that does not tell a folder from a hub name.
        given = given | {"model": None} | _mapping(given.get("set_up"))
    # The labels of a capture say what it was taken from.
    return [_setup(_mapping(given.get("b")) | given)]


def setup_of(report: Report, finding: Finding) -> SharedSetup:
    names = list(_mapping(report.environment.get("rows")))
    row = finding.where.get("row")
    return setups(report)[names.index(row) if row in names else 0]


def _setup(given: dict[str, Any], row: int | None = None) -> SharedSetup:
    named = _mapping(given.get("engines")) or {role: given.get(role) for role in ENGINE_ROLES}
    drafters = _mapping(given.get("draft_models"))
    engines = {
        name: EngineSetup(
            rules.picked(engine, facts.ENGINE),
            *shared_flags(engine.get("flags"), drafters.get(name)),
        )
        for name, engine in named.items()
        if rules.engine_name(name) and isinstance(engine, dict)
    }
    if given.get("attached") and given.get("device") == "unknown" and not given.get("toy"):
        # With no probe there is only the served name, which may be a folder's on another host.
        given = {key: value for key, value in given.items() if key != "model"}
    return SharedSetup(rules.picked(given, facts.SETUP), engines, row)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
