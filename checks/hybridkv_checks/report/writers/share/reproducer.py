"""Writes commands that launch the failing set-up afresh, and send it seeded random tokens."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hybridkv.launch.planning.engine import TP_FLAG
from hybridkv.launch.planning.flags import Flags
from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv.transfer_config import KV_TRANSFER_FLAG
from hybridkv.twins.records import TWIN_PREFIX, Twin
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.report.writers.share import facts, rules
from hybridkv_checks.report.writers.share.setups import EngineSetup, SharedSetup, setup_of, setups

MODEL, CONNECTOR = "MODEL", "MODULE:CLASS"
"""These stand in for what may not be shared."""

_MOST_COMMANDS = 3
_MOST_LENGTHS = 16
# A watch does not know how many requests were in flight.
_LIVE_CONCURRENCY = 8
_WHOLE_TILES = "whole 128-key tiles"
Line = list[str]


def on_the_original(report: Report, twin: Twin) -> str:
    """Returns the command that looks for a twin's first error in the real model, on a GPU.

    It names the model and the connector as the user did, so it is not for sharing.
    """
    given = report.environment
    errors = [finding for finding in report.findings if finding.severity == "error"]
    setup = setup_of(report, errors[0])
    real = setup.facts | {"model": given["model"].removeprefix(TWIN_PREFIX), "device": "cuda"}
    command = _command(
        report, ENGINE_ROLES, replace(setup, facts=real), errors, twin.original_length
    )
    return command.replace(" \\\n ", "").replace(CONNECTOR, shlex.quote(given["connector"]))


def reproducers(report: Report) -> list[str]:
    """Returns a command for each of the first set-ups with an error, or else one for the run."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if report.command == "doctor":
        return ["hybridkv doctor"]
    if report.command == "selftest":
        faults = rules.each(rules.fault)([finding.where.get("fault") for finding in errors]) or []
        return ["hybridkv selftest" + "".join(f" --plant {name}" for name in dict.fromkeys(faults))]
    groups: dict[tuple[int | None, tuple[str, ...]], tuple[SharedSetup, list[Finding]]] = {}
    for finding in errors:
        setup = setup_of(report, finding)
        key = (setup.row, tuple(rules.route(finding.where.get("route")) or ENGINE_ROLES))
        groups.setdefault(key, (setup, []))[1].append(finding)
    groups = groups or {(None, ENGINE_ROLES): (setups(report)[0], [])}
    commands = (_command(report, route, *group) for (_, route), group in groups.items())
    return list(dict.fromkeys(commands))[:_MOST_COMMANDS]


def _command(
    report: Report,
    route: tuple[str, ...],
    setup: SharedSetup,
    errors: list[Finding],
    scale: Callable[[int], int] = int,
) -> str:
    name, workload = _workload(report, errors, scale)
    engines = {role_of(name): setup.engines.get(name, EngineSetup()) for name in route}
    flags = {role: _flags(engine) for role, engine in engines.items()}
    has_no_connector = setup.facts.get("connector") == "none"
    if name == "verify-cache" or (name == "scan-tables" and has_no_connector):
        flags.pop("prefill", None)
    options = [] if has_no_connector and "prefill" not in flags else _connector(setup, flags)
    if name == "scan-tables" and has_no_connector:
        options = ["--one-engine"]
    for role, engine in engines.items():
        if (tp := engine.facts.get("tp", 1)) > 1:
            options += ["--tp" if name == "verify-cache" else f"--{role}-tp", str(tp)]
    if setup.facts.get("device") in ("cpu", "cuda"):
        options += ["--device", setup.facts["device"]]
    if options[-1:] == ["cpu"] and setup.facts.get("kernels") == "vllm" and name != "layout":
        options += ["--kernels", "vllm"]
    fault, _, engine_name = setup.facts.get("planted", "").partition("@")
    if fault and engine_name in ("", *route):
        options += ["--plant", f"{fault}@{role_of(engine_name)}" if engine_name else fault]

    model = setup.facts.get("model", MODEL)
    target = ["--model", model] if name == "sweep" else [model]
    lines = [["hybridkv", name, *target], options, workload]
    common = Flags(f for f in next(iter(flags.values())) if all(f in [*o] for o in flags.values()))
    for role, own in flags.items():
        if words := Flags(flag for flag in own if flag not in [*common]).words():
            lines.append([f"--{role}-args", shlex.join(words)])
    if common.words():
        lines.append(["--", *common.words()])
    return " \\\n  ".join(shlex.join(line) for line in lines if line)


def _flags(engine: EngineSetup) -> Flags:
    flags = engine.flags
    # An attached engine's flags do not tell of its replicas.
    if (replicas := engine.facts.get("replicas", 1)) > 1:
        flags = Flags.of_words(["--data-parallel-size", str(replicas)]) | flags
    return flags.without(TP_FLAG) if engine.facts.get("tp", 1) > 1 else flags


def _connector(setup: SharedSetup, flags: dict[str, Flags]) -> Line:
    """A connector that --connector has no name for is added to `flags` instead."""
    name = setup.facts.get("connector")
    if all("kv_connector" in own.json_object(KV_TRANSFER_FLAG) for own in flags.values()):
        return []
    if not rules.connector_class(name):
        return ["--connector", rules.connector_option(name) or CONNECTOR]
    for role, own in flags.items():
        config = {"kv_connector": name} | own.json_object(KV_TRANSFER_FLAG)
        flags[role] = own | Flags.of_words([KV_TRANSFER_FLAG, json.dumps(config)])
    return []


def _workload(
    report: Report, errors: list[Finding], scale: Callable[[int], int]
) -> tuple[str, Line]:
    counts = rules.picked(report.evidence, facts.COUNTS)
    seed = ["--seed", str(counts.get("seed", 0))]
    places = [rules.picked(finding.where, facts.WHERE) for finding in errors]
    lengths = [n for at in places for n in (at.get("prompt_tokens"), *at.get("lengths", ())) if n]
    if report.command == "layout":
        return "layout", []
    if report.command == "verify-cache":
        return "verify-cache", seed
    if report.command == "scan-tables":
        return "scan-tables", [*seed, *_scan_options(report, counts)]
    if report.command == "soak":
        size = _option("--requests", rules.whole(report.evidence.get("planned_requests")))
        return "soak", [*seed, *size, *_option("--concurrency", counts.get("concurrency"))]
    if report.command == "sweep" and not any("layer" in at for at in places):
        return "sweep", []

    rows = rules.each(rules.fields(facts.REQUEST))(report.evidence.get("by_request")) or []
    route = next((at["route"] for at in places if "route" in at), None)
    rows = [r for r in rows if r.get("prompt_tokens") in lengths and r.get("route", route) == route]
    struck = [row for row in rows if "finding" in row]
    # Random prompts of given lengths share no prefix, and the default ones do.
    if struck and all(row.get("local_hit") for row in struck):
        lengths = []
    # Only the default scenario sends images and adapters.
    paths = report.evidence.get("paths")
    if isinstance(paths, dict) and (paths.get("image") or paths.get("another adapter")):
        lengths = []
    chosen = sorted(list(dict.fromkeys(map(scale, lengths)))[:_MOST_LENGTHS])
    words = [*_option("--lengths", ",".join(map(str, chosen))), *seed]
    usual = _LIVE_CONCURRENCY if report.evidence.get("watch") else 1
    if (concurrency := counts.get("concurrency", usual)) > 1:
        words += ["--concurrency", str(concurrency)]
    if lengths and (len(struck) < len(rows) or not rows):
        # It came and went, so one try of each length would most likely miss it.
        tries = 3 * max(counts.get("requests", 0), len(chosen))
        words += ["--until-fail", "--requests", str(tries)]
    return "verify-transfer", words


def _scan_options(report: Report, counts: dict[str, Any]) -> Line:
    given = rules.picked(report.evidence, rules.keys("requests_asked pool_blocks", rules.whole))
    words = _option("--requests", given.get("requests_asked") or counts.get("requests"))
    words += _option("--pool-blocks", given.get("pool_blocks"))
    words.append("--poison" if report.evidence.get("poison") is True else "--no-poison")
    if _WHOLE_TILES in str(report.environment.get("kernels")):
        words.append("--whole-tiles")
    return words


def _option(name: str, value: object) -> Line:
    return [name, str(value)] if value else []
