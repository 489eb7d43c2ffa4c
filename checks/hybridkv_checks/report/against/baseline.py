"""Reads an earlier report, and refuses one that says nothing about this run."""

import json
import os
import shlex
from dataclasses import dataclass
from typing import Any

import msgspec

from hybridkv.errors import UsageError
from hybridkv.inputs import is_too_deep
from hybridkv.launch.planning.flags import Flags
from hybridkv.roles import ENGINE_ROLES
from hybridkv_checks.report.against.records import Environment, evidence_of, sweep_rows, where_of
from hybridkv_checks.report.records import Report, load_report

_HINT = "Run once without --against, and use that report."


@dataclass(frozen=True)
class Baseline:
    report: Report
    path: str | None = None

    def check_fits(self, command: str, environment: dict[str, Any]) -> None:
        """Raises `UsageError` unless it is sound, and of this command and set-up.

        Versions, the workload and a planted fault may differ. So may what `environment` lacks.
        """
        earlier, name = self.report, self.path or "The earlier report"
        if earlier.command != command:
            raise UsageError(f"{name} is a report of {earlier.command}, not of {command}.", _HINT)
        if is_too_deep([earlier.environment, *(finding.where for finding in earlier.findings)]):
            raise UsageError(f"{name} is damaged: it is nested too deeply.", _HINT)
        try:
            sweep_rows(evidence_of(earlier))
            for finding in earlier.findings:
                where_of(finding)
            before = _setup(command, earlier.environment)
        except (msgspec.ValidationError, UsageError) as error:
            raise UsageError(f"{name} is damaged: {error}.", _HINT) from None
        fails = any(f.severity == "error" and f.standing != "known" for f in earlier.findings)
        if fails != (earlier.verdict == "fail"):
            raise UsageError(f"{name} is damaged: its findings do not give its verdict.", _HINT)

        # It is compared as it will be stored, so that a tuple equals the list that was read.
        now = _setup(command, msgspec.json.decode(_stored(environment))["environment"])
        if rows := environment.get("rows"):
            shared = [row for row in rows if row in earlier.environment.get("rows", {})]
            if not shared:
                raise UsageError(f"{name} has none of this sweep's rows.", _HINT)
            now = {key: value for key, value in now.items() if key[0] in (None, *shared)}
        for (row, setting), value in now.items():
            if (old := before.get((row, setting), "not stated")) != value:
                of_row = f" in row {row}" if row else ""
                raise UsageError(
                    f"{name} is of another set-up. Its {setting}{of_row}: {old}. "
                    f"This run's: {value}.",
                    _HINT,
                )


def load_baseline(
    path: str | os.PathLike[str], command: str, environment: dict[str, Any]
) -> Baseline:
    baseline = Baseline(load_report(path), os.fspath(path))
    baseline.check_fits(command, environment)
    return baseline


def _stored(environment: dict[str, Any]) -> str:
    bare = Report(command="", verdict="pass", summary="", environment=environment, evidence={})
    return bare.to_json()


def _setup(command: str, environment: dict[str, Any]) -> dict[tuple[str | None, str], str]:
    """Returns the settings by sweep row and name. The row is None for those of the whole run."""
    given = msgspec.convert(environment, Environment)
    stand_ins = "yes" if given.stand_ins else "no"
    settings = {
        "model": given.model and os.path.normpath(given.model),
        # A sweep's rows state their own, and --only may leave some out.
        "connector": None if given.rows else given.connector,
        # layout picks its platform only once it has tried the model.
        "device": None if command == "layout" else given.device,
        "source": given.source,
        "kind of engines": given.model and ("attached" if given.attached else "launched"),
        "engines": ", ".join(sorted(given.engines or ENGINE_ROLES)) if given.decode else None,
        "use of toy stand-ins": stand_ins if "stand_ins" in environment else None,
        "model of A": given.a.get("model"),
        "model of B": given.b.get("model"),
    }
    engines = {"prefill": given.prefill, "decode": given.decode, **given.engines}
    for role, engine in engines.items():
        if role in environment or engine:
            settings[f"{role} TP"] = str(engine.tp) if engine else "no such engine"
        if engine:
            settings[f"{role} flags"] = _in_order(engine.flags or []) or "none"
    setup: dict[tuple[str | None, str], str] = {(None, k): v for k, v in settings.items() if v}
    for row, values in given.rows.items():
        setup |= {(row, key): json.dumps(value, sort_keys=True) for key, value in values.items()}
    return setup


def _in_order(words: list[str]) -> str:
    flags: list[list[str]] = []
    for word in Flags.of_words(words).words():
        if word.startswith("-") or not flags:
            flags.append([])
        flags[-1].append(word)
    return " ".join(map(shlex.join, sorted(flags)))
