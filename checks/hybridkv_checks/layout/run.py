"""Makes the report from plans, or from running engines."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hybridkv.errors import EngineError, HybridKVError, UsageError
from hybridkv.launch import Attached, Deployment
from hybridkv.launch.planning.models import SEEDED_PREFIXES
from hybridkv.probe.cache_plan.records import CachePlan
from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv_checks.layout.hazards import allowed_bug, engine_hazards, padded_prompts
from hybridkv_checks.layout.pairing import (
    TransferOutlook,
    known_bugs,
    misplaced_offloader,
    pair_hazards,
    pair_up,
)
from hybridkv_checks.layout.planner import NotPlanned, plan_engines
from hybridkv_checks.layout.prompts import default_lengths, moved_by
from hybridkv_checks.layout.setup import Setup
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.report.catalogue import Code, Level
from hybridkv_checks.report.evidence import Evidence
from hybridkv_checks.report.records import (
    Check,
    Finding,
    Report,
    Status,
    base_environment,
    environment_of,
    pair_environment,
)
from hybridkv_checks.scenario.plans import read_plans
from hybridkv_checks.scenario.workload import check_allowed, check_length
from hybridkv_checks.wording import counted, listed

COMMAND = "layout"
# A reproducer needs these. They go under a key of their own, where --against does not compare them.
_SET_UP = ("model", "toy", "connector", "prefill", "decode", "engines", "draft_models")


def planned_report(
    setup: Setup,
    lengths: Sequence[int],
    log_dir: Path | None,
    progress: Callable[[str], None],
    allowed: Sequence[str] = (),
) -> Report:
    check_allowed(allowed)
    check_lengths(lengths, setup.pair.max_model_len)
    plans: dict[str, CachePlan] = {}
    with nullcontext(log_dir) if log_dir else tempfile.TemporaryDirectory() as folder:
        logs = Path(folder)
        logs.mkdir(parents=True, exist_ok=True)
        try:
            try:
                plans = plan_engines(setup, logs, progress)
            except NotPlanned as failure:
                if setup.capability or setup.config.model.startswith(SEEDED_PREFIXES):
                    raise
                setup = setup.as_cuda(failure.cause)
                plans = plan_engines(setup, logs, progress)
        except UsageError:
            raise
        except HybridKVError as error:
            return _no_layout("not-planned", error, _planned_environment(setup))
    notes = [_planned_as_cuda(setup)] if setup.capability else []
    return layout_report(plans, lengths, _planned_environment(setup), notes, allowed)


def running_report(
    engines: Deployment, lengths: Sequence[int], allowed: Sequence[str] = ()
) -> Report:
    check_allowed(allowed)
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
    return fleet_report(plans, lengths, environment, allowed)


def fleet_report(
    plans: Mapping[str, CachePlan],
    lengths: Sequence[int],
    environment: dict[str, Any],
    allowed: Collection[str] = (),
) -> Report:
    """Shows the first engine of each role, and judges the transfer on every other route too."""
    sides = [[name for name in plans if role_of(name) == role] for role in ENGINE_ROLES]
    if not all(sides):
        if len(plans) > 1:
            raise UsageError("Give one engine, or both --prefill and --decode.")
        alone = {"engine": next(iter(plans.values()))}
        return layout_report(alone, lengths, environment, [], allowed)
    first, *others = (
        (f"{p} to {d}", {"prefill": plans[p], "decode": plans[d]})
        for p, d in itertools.product(*sides)
    )
    report = layout_report(first[1], lengths, environment, [], allowed)
    if not others:
        return report
    checks, findings = [*report.checks], [*report.findings]
    told = {(finding.code, finding.message) for finding in findings}
    for route, pair in others:
        other = layout_report(pair, lengths, environment, [], allowed)
        checks.append(msgspec.structs.replace(other.checks[-1], name=f"transfer, {route}"))
        findings += [
            msgspec.structs.replace(finding, message=f"On {route}: {finding.message}")
            for finding in other.findings
            if finding.gap or (finding.code, finding.message) not in told
        ]
        told.update((finding.code, finding.message) for finding in other.findings)
    passed = f"{report.summary} That is {first[0]}, of {len(others) + 1:,} routes."
    builder = ReportBuilder(findings, checks, report.evidence)
    return builder.conclude(COMMAND, report.environment, passed=passed)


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
    allowed: Collection[str] = (),
) -> Report:
    """`plans` has prefill and then decode, or one engine alone. It needs no vLLM."""
    engines = list(plans.values())
    prefill, decode = engines[0], engines[-1]
    context = min(plan.max_model_len for plan in engines)
    check_lengths(lengths, context)
    findings = [*padded_prompts(decode, lengths, allowed), *engine_hazards(plans)]
    checks = [Check(name="layout", status="pass", summary=_describe(prefill))]
    summary, outlook = f"{_describe(prefill)}.", None
    if prefill != decode:
        summary = f"P has {summary}"
    if len(engines) == 2:
        bugs = known_bugs(prefill, decode)
        outlook = pair_up(prefill, decode, bugs)
        findings = [*pair_hazards(prefill, decode, bugs), *findings]
        excused = [match for match in bugs if match.bug.name in allowed]
        if outlook.outcome == "unsafe" and excused:
            findings = [*(allowed_bug(match, "transfer-unsafe") for match in excused), *findings]
            bugs = [match for match in bugs if match not in excused]
        # The evidence keeps the pair's whole outlook, and the verdict rests on what is not allowed.
        pairing = pair_up(prefill, decode, bugs)
        wrong = [match for match in bugs if match.bug.effect == "wrong-state"]
        is_certain = any(match.is_certain for match in wrong) or bool(misplaced_offloader(decode))
        checks.append(_transfer_check(pairing, is_certain))
        if pairing.outcome == "unsafe":
            level: Level = "error" if checks[-1].status == "fail" else "gap"
            hint = wrong[0].hint if wrong else "List the bundled connector first."
            finding = _transfer_finding("transfer-unsafe", level, pairing, checks[-1], hint)
            finding.where = {"known_bugs": [match.bug.name for match in wrong]}
            findings.insert(0, finding)
        elif pairing.outcome == "impossible":
            # Between equal engines no transfer was asked about, and the layout stands by itself.
            level = "warning" if prefill == decode else "gap"
            findings.insert(0, _transfer_finding("transfer-impossible", level, pairing, checks[-1]))
        if outlook != pairing:
            names = listed(match.bug.name for match in excused)
            checks[-1].summary += f" That leaves out the requests that {names} strikes (allowed)."
        if outlook.outcome != "possible" or prefill != decode:
            summary += f" {checks[-1].summary}"
    if warnings := sum(finding.severity == "warning" and not finding.gap for finding in findings):
        summary += f" {counted(warnings, 'warning')}."

    lengths = lengths or default_lengths(decode, context - 1)
    evidence: Evidence = {
        "groups": _as_json(prefill.groups),
        "attention_backend": ", ".join(prefill.attention_backends) or None,
        "engines": _as_json(dict(plans)),
        "prompts": _as_json([moved_by(length, prefill, decode) for length in lengths]),
        "transfer": _as_json(outlook),
    }
    builder = ReportBuilder([*findings, *notes], checks, evidence)
    if allowed:
        environment = environment | {"allowed": list(allowed)}
    return builder.conclude(COMMAND, environment, passed=summary)


def _as_json(records: object) -> Any:
    """Returns the records as a stored report has them, with lists in place of tuples."""
    return msgspec.json.decode(msgspec.json.encode(records))


def _describe(plan: CachePlan) -> str:
    if not plan.groups:
        return "The model keeps no cache"
    layers = sum(len(group.layers) for group in plan.groups)
    sizes = sorted({page.page_bytes for _, page in plan.pages})
    stages = f" over {plan.pp} stages" if plan.pp > 1 else ""
    return (
        f"{counted(layers, 'layer')} in {counted(len(plan.groups), 'group')}{stages}, "
        f"in pages of {listed(f'{size:,}' for size in sizes)} bytes"
    )


def _transfer_check(pairing: TransferOutlook, is_certain: bool) -> Check:
    """`is_certain` is false where this vLLM may have mended what makes the pair unsafe."""
    status: Status = "pass" if pairing.outcome == "possible" else "not-checked"
    summary = {
        "possible": "The {} connector can transfer between P and D.",
        "unsafe": "The {} connector may deliver wrong state on this vLLM.",
        "impossible": "The {} connector cannot transfer between P and D.",
        "unknown": "Whether {} can transfer between P and D is not known.",
    }[pairing.outcome]
    if pairing.outcome == "unsafe" and is_certain:
        status = "fail"
        summary = "The {} connector accepts the pair, and is known to deliver wrong state."
    return Check(name="transfer", status=status, summary=summary.format(pairing.connector))


def _transfer_finding(
    code: Code, level: Level, pairing: TransferOutlook, check: Check, hint: str = ""
) -> Finding:
    first, *others = pairing.reasons
    return Finding.of(code, f"{check.summary} {first}", hint, level=level, details=others)


def _planned_environment(setup: Setup) -> dict[str, Any]:
    tp = {"prefill_tp": setup.pair.config.prefill_tp, "decode_tp": setup.pair.config.decode_tp}
    as_given = replace(setup.config, **tp)  # type: ignore[arg-type]
    pair = replace(setup.pair, config=as_given, device="cuda" if setup.capability else "cpu")
    return pair_environment(pair) | {"source": "planned"}


def _planned_as_cuda(setup: Setup) -> Finding:
    reason = setup.why_not_host and setup.why_not_host.removesuffix(".")
    return Finding.of(
        "planned-as-cuda",
        f"The figures are vLLM's plan for {setup.platform}, made without using a GPU. "
        "Such plans have never been compared with an engine on a GPU.",
        details=[f"The plan is not for the CPU: {reason}."] if reason else [],
    )


def _no_layout(code: Code, error: HybridKVError, environment: dict[str, Any]) -> Report:
    builder = ReportBuilder(
        findings=[Finding.of(code, error.message, error.hint, level="gap")],
        checks=[Check(name="layout", status="not-checked", summary="There is no layout to show.")],
        evidence={"groups": []},
    )
    return builder.conclude(COMMAND, environment, passed="")
