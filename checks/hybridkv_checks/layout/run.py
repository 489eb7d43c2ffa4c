"""From plans or running engines to the report."""

import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hybridkv.compat.known_bugs import Match
from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv_checks.layout.hazards import engine_hazards
from hybridkv_checks.layout.pairing import Pairing, known_bugs, pair_hazards, pair_up
from hybridkv_checks.layout.planner import NotPlanned, plan_engines
from hybridkv_checks.layout.prompts import default_lengths, moved_by
from hybridkv_checks.layout.running import read_plans
from hybridkv_checks.layout.setup import Setup
from hybridkv_checks.report.records import (
    Check,
    Finding,
    Report,
    Status,
    base_environment,
    conclude,
    environment_of,
    pair_environment,
)
from hybridkv_checks.scenario.workload import check_length
from hybridkv_checks.wording import counted, listed

COMMAND = "layout"
# What a reproducer needs. It has a key of its own, where --against does not compare it.
_SET_UP = ("model", "toy", "connector", "prefill", "decode", "engines", "draft_models")


def planned_report(
    setup: Setup,
    lengths: Sequence[int],
    log_dir: Path | None,
    progress: Callable[[str], None],
) -> Report:
    check_lengths(lengths, setup.pair.max_model_len)
    plans: dict[str, CachePlan] = {}
    with nullcontext(log_dir) if log_dir else tempfile.TemporaryDirectory() as folder:
        logs = Path(folder)
        logs.mkdir(parents=True, exist_ok=True)
        try:
            try:
                plans = plan_engines(setup, logs, progress)
            except NotPlanned as failure:
                if setup.capability or setup.config.model.startswith(TOY_PREFIX):
                    raise
                setup = setup.as_cuda(failure.cause)
                plans = plan_engines(setup, logs, progress)
        except UsageError:
            raise
        except HybridKVError as error:
            return _no_layout("not-planned", error, _planned_environment(setup))
    notes = [_planned_as_cuda(setup)] if setup.capability else []
    return layout_report(plans, lengths, _planned_environment(setup), notes)


def running_report(engines: Deployment, lengths: Sequence[int]) -> Report:
    check_lengths(lengths, None)
    if isinstance(engines, Attached):
        engines.require(COMMAND, probe=True)
    urls = {name: engines.endpoints[name].url for name in engines.names()}
    environment = base_environment() | {"source": "running", "urls": urls}
    environment["set_up"] = {k: v for k, v in environment_of(engines).items() if k in _SET_UP}
    try:
        plans = read_plans(engines)
    except EngineError as error:
        return _no_layout("engine-error", error, environment)
    first = next(iter(plans.values()))
    environment |= {
        "model": first.model,
        "connectors": {r: plan.connector and plan.connector.name for r, plan in plans.items()},
        "device": first.platform,
        "vllm": first.vllm,
    }
    return fleet_report(plans, lengths, environment)


def fleet_report(
    plans: Mapping[str, CachePlan], lengths: Sequence[int], environment: dict[str, Any]
) -> Report:
    """Shows the first engine of each role, and judges the transfer on every other route too."""
    sides = [[name for name in plans if role_of(name) == role] for role in ENGINE_ROLES]
    if not all(sides):
        if len(plans) > 1:
            raise UsageError("Give one engine, or both --prefill and --decode.")
        return layout_report({"engine": next(iter(plans.values()))}, lengths, environment, [])
    first, *others = (
        (f"{p} to {d}", {"prefill": plans[p], "decode": plans[d]})
        for p, d in itertools.product(*sides)
    )
    report = layout_report(first[1], lengths, environment, [])
    if not others:
        return report
    checks, findings = [*report.checks], [*report.findings]
    told = {(finding.code, finding.message) for finding in findings}
    for route, pair in others:
        other = layout_report(pair, lengths, environment, [])
        checks.append(msgspec.structs.replace(other.checks[-1], name=f"transfer, {route}"))
        findings += [
            msgspec.structs.replace(finding, message=f"On {route}: {finding.message}")
            for finding in other.findings
            if finding.gap or (finding.code, finding.message) not in told
        ]
        told.update((finding.code, finding.message) for finding in other.findings)
    return conclude(
        COMMAND,
        environment=environment,
        evidence=report.evidence,
        checks=checks,
        findings=[finding for finding in findings if not finding.gap],
        gaps=[finding for finding in findings if finding.gap],
        passed=f"{report.summary} That is {first[0]}, of {len(others) + 1:,} routes.",
    )


def check_lengths(lengths: Sequence[int], context: int | None) -> None:
    for length in lengths:
        if type(length) is not int or length < 1:
            raise UsageError(f"--lengths must be whole numbers from 1 up, not {length!r}.")
        check_length("--lengths", length, context)


def layout_report(
    plans: Mapping[str, CachePlan],
    lengths: Sequence[int],
    environment: dict[str, Any],
    notes: list[Finding],
) -> Report:
    """`plans` has prefill and then decode, or one engine alone. Pure: it needs no vLLM."""
    engines = list(plans.values())
    prefill, decode = engines[0], engines[-1]
    context = min(plan.max_model_len for plan in engines)
    check_lengths(lengths, context)
    findings = engine_hazards(plans)
    gaps: list[Finding] = []
    checks = [Check(name="layout", status="pass", summary=_describe(prefill))]
    summary, pairing = f"{'P has ' * (prefill != decode)}{_describe(prefill)}.", None
    if len(engines) == 2:
        bugs = known_bugs(prefill, decode)
        pairing = pair_up(prefill, decode, bugs)
        wrong = [match for match in bugs if match.bug.effect == "wrong-state"]
        findings = [*pair_hazards(prefill, decode, bugs), *findings]
        checks.append(_transfer_check(pairing, wrong))
        if pairing.outcome == "unsafe":
            finding = _transfer_finding(pairing, checks[-1], wrong[0].hint)
            (findings if finding.severity == "error" else gaps).insert(0, finding)
        elif pairing.outcome == "impossible":
            # Between equal engines no transfer was asked about, and the layout stands by itself.
            finding = _transfer_finding(pairing, checks[-1])
            (findings if prefill == decode else gaps).insert(0, finding)
        if pairing.outcome != "possible" or prefill != decode:
            summary += f" {checks[-1].summary}"
    if warnings := sum(finding.severity == "warning" for finding in findings):
        summary += f" {counted(warnings, 'warning')}."

    lengths = lengths or default_lengths(decode, context - 1)
    evidence = {
        "groups": prefill.groups,
        "attention_backend": ", ".join(prefill.attention_backends) or None,
        "engines": dict(plans),
        "prompts": [moved_by(length, prefill, decode) for length in lengths],
        "transfer": pairing,
    }
    return conclude(
        COMMAND,
        environment=environment,
        evidence=msgspec.json.decode(msgspec.json.encode(evidence)),
        checks=checks,
        findings=[*findings, *notes],
        gaps=gaps,
        passed=summary,
    )


def _describe(plan: CachePlan) -> str:
    if not plan.groups:
        return "The model keeps no cache"
    layers = sum(len(group.layers) for group in plan.groups)
    sizes = sorted({page.page_bytes for _, page in plan.pages})
    return (
        f"{counted(layers, 'layer')} in {counted(len(plan.groups), 'group')}, "
        f"in pages of {listed(f'{size:,}' for size in sizes)} bytes"
    )


def _transfer_check(pairing: Pairing, wrong: list[Match]) -> Check:
    """`wrong` has the known bugs that give this pair wrong state."""
    status: Status = "pass" if pairing.outcome == "possible" else "not-checked"
    summary = {
        "possible": "The {} connector can transfer between P and D.",
        "unsafe": "The {} connector may deliver wrong state on this vLLM.",
        "impossible": "The {} connector cannot transfer between P and D.",
        "unknown": "Whether {} can transfer between P and D is not known.",
    }[pairing.outcome]
    if pairing.outcome == "unsafe" and any(match.is_certain for match in wrong):
        status = "fail"
        summary = "The {} connector accepts the pair, and is known to deliver wrong state."
    return Check(name="transfer", status=status, summary=summary.format(pairing.connector))


def _transfer_finding(pairing: Pairing, check: Check, hint: str = "") -> Finding:
    first, *others = pairing.reasons
    return Finding(
        code=f"transfer-{pairing.outcome}",
        severity="error" if check.status == "fail" else "warning",
        message=f"{check.summary} {first}",
        details=others,
        hint=hint,
    )


def _planned_environment(setup: Setup) -> dict[str, Any]:
    tp = {"prefill_tp": setup.pair.config.prefill_tp, "decode_tp": setup.pair.config.decode_tp}
    as_given = replace(setup.config, **tp)  # type: ignore[arg-type]
    pair = replace(setup.pair, config=as_given, device="cuda" if setup.capability else "cpu")
    return pair_environment(pair) | {"source": "planned"}


def _planned_as_cuda(setup: Setup) -> Finding:
    reason = setup.why_not_host and setup.why_not_host.removesuffix(".")
    return Finding(
        code="planned-as-cuda",
        severity="note",
        message=f"The figures are vLLM's plan for {setup.platform}, made without using a GPU. "
        "Such plans have never been compared with an engine on a GPU.",
        details=[f"The host platform was passed over: {reason}."] if reason else [],
        hint="Choose with --compute-capability and `-- --attention-backend NAME`, "
        "or read a running engine with --decode URL.",
    )


def _no_layout(code: str, error: HybridKVError, environment: dict[str, Any]) -> Report:
    return conclude(
        COMMAND,
        environment=environment,
        evidence={"groups": []},
        checks=[Check(name="layout", status="not-checked", summary="There is no layout to show.")],
        findings=[],
        gaps=[Finding(code=code, severity="warning", message=error.message, hint=error.hint)],
        passed="",
    )
