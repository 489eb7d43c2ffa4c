"""Holds the report that every check ends in."""

import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from hybridkv.compat.inspection import MissingInternals
from hybridkv.compat.releases import is_tested
from hybridkv.connector_table import connector_name
from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment, Pair, PairConfig, PairPlan
from hybridkv.launch.planning.engine import SECRET_FLAGS
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import SEEDED_PREFIXES
from hybridkv.launch.planning.planting import planted_in
from hybridkv.roles import role_of
from hybridkv.secrecy import masked_words
from hybridkv_checks.report.catalogue import CATALOGUE, Code, Level
from hybridkv_checks.report.evidence import Evidence, Status, Verdict
from hybridkv_checks.report.where import Where
from hybridkv_checks.text_files import read_text
from hybridkv_checks.wording import listed

SCHEMA = 1

Severity = Literal["error", "warning", "note"]
Standing = Literal["new", "known"]


# msgspec drops the keys that a TypedDict does not declare, and a stored report may have any. So
# mypy sees the declared keys, and msgspec sees a plain dict.
if TYPE_CHECKING:
    StoredWhere = Where
    StoredEvidence = Evidence
else:
    StoredWhere = StoredEvidence = dict[str, Any]


class Finding(msgspec.Struct, kw_only=True):
    """Only an error fails a run. A finding that is read from a file may have any code."""

    code: str
    severity: Severity
    message: str
    hint: str = ""
    where: StoredWhere = {}
    details: list[str] = []
    gap: bool = False
    """A gap is a warning that withholds the pass, and so leaves the run inconclusive."""
    standing: Standing | None = None
    """Only `--against` sets this. A known error does not fail the run."""

    @classmethod
    def of(
        cls,
        code: Code,
        message: str,
        hint: str | None = None,
        *,
        level: Level | None = None,
        where: Where | None = None,
        details: Sequence[str] = (),
    ) -> "Finding":
        """Makes one of hybridkv's own findings. The catalogue has the default hint and level."""
        entry = CATALOGUE[code]
        level = level or entry.levels[0]
        return cls(
            code=code,
            severity="warning" if level == "gap" else level,
            message=message,
            hint=entry.hint if hint is None else hint,
            where=where or {},
            details=list(details),
            gap=level == "gap",
        )

    def text(self) -> str:
        return "\n".join([f"{self.code}: {self.message}", *self.details, self.hint]).rstrip()


def warning(code: Code, message: str, hint: str | None = None) -> Finding:
    """Makes a warning that does not withhold the pass."""
    return Finding.of(code, message, hint, level="warning")


def gap_for(error: HybridKVError | KeyboardInterrupt) -> Finding:
    """Makes the gap that says why a run ended early."""
    if isinstance(error, KeyboardInterrupt):
        return Finding.of("interrupted", "The run was interrupted.")
    if isinstance(error, MissingInternals):
        return Finding.of("vllm-internals-missing", error.message, error.hint, level="gap")
    code: Code = "engine-error" if isinstance(error, EngineError) else "run-error"
    return Finding.of(code, error.message, error.hint, level="gap")


class Check(msgspec.Struct, kw_only=True):
    """Describes one of the things that a command looks at. Each is a test case in junit.xml."""

    name: str
    status: Status
    summary: str


class Against(msgspec.Struct, kw_only=True):
    """Holds an earlier report, and those of its findings that this run did not make."""

    path: str | None
    verdict: Verdict
    vllm: str | None = None
    fixed: list[Finding] = []
    not_rechecked: list[Finding] = []


class Report(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    command: str
    verdict: Verdict
    summary: str
    environment: dict[str, Any]
    evidence: StoredEvidence
    checks: list[Check] = []
    findings: list[Finding] = []
    against: Against | None = None

    def to_json(self) -> str:
        """Returns JSON in ASCII, which survives any terminal and any shell's redirection."""
        content = msgspec.json.encode(_without_surrogates(msgspec.to_builtins(self)))
        text = msgspec.json.format(content).decode()
        return re.sub("[^\n -~]+", lambda match: json.dumps(match[0])[1:-1], text)


def _without_surrogates(value: Any) -> Any:
    """A file name that is not UTF-8 has lone surrogates, which many JSON readers refuse."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(k): _without_surrogates(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return value


class _ReportSchema(msgspec.Struct):
    schema: int


def load_report(path: str | os.PathLike[str]) -> Report:
    content = read_text(Path(path))
    if not content.strip():
        raise UsageError(f"{path} is empty.", "A shell's `>` empties a file before a command runs.")
    try:
        schema = msgspec.json.decode(content, type=_ReportSchema).schema
        if schema != SCHEMA:
            raise UsageError(f"{path} has schema {schema}, and this release reads {SCHEMA}.")
        return msgspec.json.decode(content, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        place = str(path)
        if offset := re.search(r"\(byte (\d+)\)$", str(error)):
            line = content.encode().count(b"\n", 0, int(offset[1])) + 1
            place += f", at line {line},"
        raise UsageError(f"{place} is cut off, or is not a report: {error}.") from None


def base_environment() -> dict[str, Any]:
    return {"hybridkv": importlib.metadata.version("hybridkv"), "python": platform.python_version()}


def vllm_environment(*versions: str | None) -> dict[str, Any]:
    """Takes the installed version, or each engine's. An engine that does not tell gives None."""
    return {
        "vllm": listed(sorted(set(filter(None, versions)))) or "unknown",
        "vllm_tested": all(map(is_tested, versions)),
    }


def engine_settings(config: PairConfig, name: str) -> dict[str, Any]:
    role = role_of(name)
    flags = Flags.parse(config.vllm_args) | Flags.parse(getattr(config, f"{role}_args"))
    flags |= Flags.parse(config.engine_args.get(name, ()))
    words = masked_words(flags.without(*SECRET_FLAGS).words())
    return {"tp": getattr(config, f"{role}_tp"), "flags": words}


def pair_environment(plan: PairPlan) -> dict[str, Any]:
    config = plan.config
    engines = {name: engine_settings(config, name) | {"tp": tp} for name, tp in plan.tp.items()}
    return base_environment() | {
        "model": config.model,
        "toy": config.model.startswith(SEEDED_PREFIXES),
        **({"twin": msgspec.to_builtins(plan.twin)} if plan.twin else {}),
        "connector": plan.connector,
        "device": plan.device,
        "kernels": config.kernels if plan.device == "cpu" else "vllm",
        "planted": planted_in(config),
        **vllm_environment(plan.vllm_version),
        **_by_role(engines),
    }


def attached_environment(attached: Attached) -> dict[str, Any]:
    """Returns what the engines say of themselves. Without the probe, that is little."""
    names, served = attached.names(), attached.served_model_name
    facts = {name: found for name in names if (found := attached.info[name].facts)}
    transfers = filter(None, (attached.endpoints[name].transfer for name in names))
    is_toy = served.startswith(SEEDED_PREFIXES)
    drafters = {name: found.draft_model for name, found in facts.items() if found.draft_model}

    def named(values: Iterable[str | None]) -> str:
        return listed(dict.fromkeys(filter(None, values))) or "unknown"

    return base_environment() | {
        "attached": True,
        "urls": {name: endpoint.url for name, endpoint in attached.endpoints.items()},
        "model": served if is_toy or not facts else named(f.model for f in facts.values()),
        "toy": is_toy,
        "connector": named(map(connector_name, transfers)),
        "device": named(found.device for found in facts.values()),
        "kernels": named(found.kernels for found in facts.values()),
        **vllm_environment(*(attached.info[name].vllm for name in names)),
        **_by_role({name: {"tp": f.tp, "flags": f.flags} for name, f in facts.items()}),
        **({"draft_models": drafters} if drafters else {}),
    }


def environment_of(deployment: Deployment) -> dict[str, Any]:
    if isinstance(deployment, Pair):
        return pair_environment(deployment.plan)
    assert isinstance(deployment, Attached)
    return attached_environment(deployment)


def _by_role(engines: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the first engine of each role, and all of them where there are more."""
    first = {role: engines.get(role) for role in ("prefill", "decode")}
    return first | {"engines": engines} if engines.keys() - first.keys() else first
