"""Checks that the packages are installed, and that they fit together."""

import importlib.metadata
import importlib.util
import os
import platform
import sys

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from hybridkv.compat.releases import SUPPORTED_TEXT, is_tested, refuse_if_too_old
from hybridkv.errors import HybridKVError
from hybridkv.launch.planning.connector_limits import check_mooncake_installed
from hybridkv.launch.planning.engine import program
from hybridkv_checks.report.builder import CheckBuilder

TESTED = {"nixl": "1.5.1", "vllm-router": "0.1.17", "lm-eval": "0.4.13"}
_ESSENTIAL = ("vllm", "torch", "transformers", "nixl")
_NEEDED_BY = {"vllm-router": "serve and sweep", "lm-eval": "sweep"}


def check_versions() -> CheckBuilder:
    outcome = CheckBuilder("versions")
    found = {name: installed(name) for name in (*_ESSENTIAL, *_NEEDED_BY)}
    outcome.evidence = {"versions": found}
    present = {name: version for name, version in found.items() if version}
    outcome.summary = ", ".join(f"{name} {version}" for name, version in present.items())
    for name in found:
        if name not in present:
            users = f", so {_NEEDED_BY[name]} cannot run" if name in _NEEDED_BY else ""
            outcome.add(
                "package-missing",
                f"{name} is not installed for {sys.executable}{users}.",
                f"Run `pip install {name}`, or install hybridkv in vLLM's environment.",
                level="warning" if users else "error",
                where={"package": name},
            )
        elif name in TESTED and _release(present[name]) < _release(TESTED[name]):
            outcome.add(
                "version-untested",
                f"{name} is {present[name]}, older than the tested {TESTED[name]}.",
                f"If it gives trouble, run `pip install '{name}>={TESTED[name]}'`.",
                where={"package": name},
            )
    if "vllm" in present:
        _judge_vllm(outcome, present)
    for name in sorted({"vllm", "vllm-router"} & present.keys()):
        try:
            program(name)
        except HybridKVError as error:
            hint = f"Run `pip install --force-reinstall --no-deps {name}=={present[name]}`."
            outcome.add(
                "package-missing", error.message, hint, level="error", where={"package": name}
            )
    if importlib.util.find_spec("mooncake"):
        try:
            check_mooncake_installed(os.environ)
        except HybridKVError as error:
            outcome.add("mooncake-broken", error.message, error.hint)
    if platform.machine() != "x86_64":
        outcome.add(
            "version-untested",
            f"This machine is {platform.machine()}, and hybridkv is tested on x86_64.",
            "`hybridkv selftest` shows whether the checks work here.",
        )
    return outcome


def installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release
    except InvalidVersion:
        return ()


def _judge_vllm(outcome: CheckBuilder, present: dict[str, str]) -> None:
    version = present["vllm"]
    try:
        refuse_if_too_old(version)
    except HybridKVError as refusal:
        outcome.add("vllm-too-old", refusal.message, refusal.hint)
    else:
        if not is_tested(version):
            outcome.add(
                "version-untested",
                f"vLLM is {version}, and hybridkv is tested with {SUPPORTED_TEXT}.",
                "`hybridkv selftest` shows whether the checks work with it.",
                where={"package": "vllm"},
            )
    for need in map(Requirement, importlib.metadata.requires("vllm") or ()):
        have = present.get(need.name)
        applies = have and _release(have) and (not need.marker or need.marker.evaluate())
        if applies and not need.specifier.contains(str(have), prereleases=True):
            # This is only a warning: vendors' images pair vLLM with their own torch on purpose.
            outcome.add(
                "version-conflict",
                f"vLLM asks for {need.name}{need.specifier}, and {have} is installed.",
                f"If engines do not start, run `pip install '{need.name}{need.specifier}'`.",
                where={"package": need.name},
            )
