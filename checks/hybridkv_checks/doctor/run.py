"""Runs doctor's checks, and makes one report of them."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from hybridkv.client.attach import attach, endpoints_of, token_of
from hybridkv.client.deployment import Endpoint
from hybridkv.errors import HybridKVError, UsageError
from hybridkv.launch.planning.config import LOOPBACK
from hybridkv_checks.doctor import PARTS, machine
from hybridkv_checks.doctor.agreement import check_agreement
from hybridkv_checks.doctor.reach import check_reach
from hybridkv_checks.doctor.side_channel import check_side_channels
from hybridkv_checks.doctor.trials import Trial, judge_internals, judge_nixl
from hybridkv_checks.doctor.versions import check_versions, installed
from hybridkv_checks.report.builder import CheckBuilder, ReportBuilder
from hybridkv_checks.report.records import Report, base_environment, vllm_environment
from hybridkv_checks.wording import counted, listed

_TRIALS = {"nixl": judge_nixl, "internals": judge_internals}
_TOGETHER = {"agreement": check_agreement, "side-channel": check_side_channels}


def run_doctor(
    prefill: str | Sequence[str] = (),
    decode: str | Sequence[str] = (),
    *,
    router: str | None = None,
    api_key: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    probe_token: str | None = None,
    device: str = "auto",
    host: str = LOOPBACK,
    ports: Sequence[int] = (),
    only: Sequence[str] = (),
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Checks this machine, and the engines at any URLs. Raises `UsageError` for bad input alone."""
    say = progress or (lambda _: None)
    endpoints = endpoints_of(prefill, decode, router, api_key, ca_file)
    token = token_of(probe_token)
    _check_usage(endpoints, device, ports, only)
    parts = only or PARTS

    devices = machine.check_devices(device)
    found = devices.evidence.get("device")
    outcomes = [check_versions()] if "versions" in parts else []
    # Without a device nothing that depends on it can be tried, so its error is always shown.
    if "devices" in parts or (not found and {"environment", *_TRIALS} & set(parts)):
        outcomes.append(devices)
    if "environment" in parts:
        outcomes.append(machine.check_environment(found))
    if "ports" in parts:
        outcomes.append(machine.check_ports(host, ports))
    with ExitStack() as stack:
        wanted = [name for name in _TRIALS if name in parts]
        trials = {name: Trial(f"{name}_trial", found, stack) for name in wanted if found}
        remote = []
        if endpoints and "engines" in parts:
            say(f"Asking {counted(len(endpoints), 'URL')}")
            remote = _check_engines(endpoints, token)
        for name in wanted:
            if name in trials:
                say("Trying a NIXL transfer" if name == "nixl" else "Importing vLLM")
                outcomes.append(_TRIALS[name](trials[name]))
            else:
                outcomes.append(CheckBuilder(name, "there is no usable device", "not-checked"))
    return _report([*outcomes, *remote], found if set(parts) != {"engines"} else None)


def _check_usage(
    endpoints: Mapping[str, Endpoint], device: str, ports: Sequence[int], only: Sequence[str]
) -> None:
    if device not in ("auto", "cuda", "cpu"):
        raise UsageError(f"--device is auto, cuda or cpu, not {device!r}.")
    if bad := [port for port in ports if not 0 < port <= 65535]:
        raise UsageError(f"--port must be between 1 and 65535, not {bad[0]}.")
    if bad_parts := [part for part in only if part not in PARTS]:
        raise UsageError(f"--only takes one of {', '.join(PARTS)}, not {bad_parts[0]!r}.")
    if "engines" in only and not endpoints:
        raise UsageError("--only engines needs --prefill URL, --decode URL or --router URL.")
    for part, given in (("engines", endpoints), ("ports", ports)):
        if only and given and part not in only:
            raise UsageError(f"--only leaves out the {part} that are named.", f"Add --only {part}.")


def _check_engines(endpoints: Mapping[str, Endpoint], token: str | None) -> list[CheckBuilder]:
    outcomes, sound = check_reach(endpoints, token)
    urls = {
        role: [endpoint.url for endpoint in sound if endpoint.role == role]
        for role in ("prefill", "decode", "router")
    }
    later = [CheckBuilder(name, "it needs every engine", "not-checked") for name in _TOGETHER]
    if len(sound) < len(endpoints) or not (urls["prefill"] or urls["decode"]):
        return outcomes + later
    try:
        engines = attach(
            urls["prefill"],
            urls["decode"],
            router=next(iter(urls["router"]), None),
            api_key=sound[0].api_key,
            ca_file=sound[0].ca_file,
            probe_token=token,
        )
    except HybridKVError as error:
        hint = error.hint or "Start them on one model, with one --served-model-name."
        later[0].add("engines-unmatched", error.message, hint)
        return outcomes + later
    return outcomes + [check(engines) for check in _TOGETHER.values()]


def _report(outcomes: list[CheckBuilder], device: str | None) -> Report:
    builder = ReportBuilder()
    for outcome in outcomes:
        if errors := [finding for finding in outcome.findings if finding.severity == "error"]:
            outcome.summary = counted(len(errors), "error")
        elif gaps := [finding for finding in outcome.findings if finding.gap]:
            outcome.summary = gaps[0].message
        builder.add_check(outcome)
    findings, checks = builder.findings, builder.checks
    environment = base_environment()
    if device and (vllm := installed("vllm")):
        environment |= {"device": device, **vllm_environment(vllm)}
    passed = f"{counted(sum(check.status == 'pass' for check in checks), 'check')} passed"
    if findings:
        passed += f", with {counted(len(findings), 'warning')}"
    if skipped := [check.name for check in checks if check.status == "not-checked"]:
        passed += f". Not checked: {listed(skipped)}"
    return builder.conclude("doctor", environment, passed=f"{passed}.")
