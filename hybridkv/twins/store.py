"""Twins in the cache folder. The builder runs apart, so that the caller never imports vLLM."""

import hashlib
import json
import logging
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from hybridkv.client import logs
from hybridkv.compat.architectures import absence, dropped
from hybridkv.compat.inspection import require
from hybridkv.errors import HybridKVError, UsageError
from hybridkv.files import cache_folder
from hybridkv.host import host_environment
from hybridkv.host.limits import refuse_what_needs_a_gpu
from hybridkv.jobs import run_job
from hybridkv.toys.folder import build_once
from hybridkv.twins.records import CannotTwin, Job, Twin
from hybridkv.twins.shrinking import check_twinnable, language_section

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 600


def folder_of(config: Mapping[str, Any], flags: Sequence[str] = ()) -> Path:
    """Another config, other flags, other rules or another vLLM get another folder."""
    rules = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))]
    key = json.dumps([config, flags, rules, version("vllm"), version("transformers")])
    label = re.sub(r"[^\w.-]", "", str(config.get("model_type")), flags=re.ASCII)[:40]
    return cache_folder() / "twins" / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def build_twin(name: str, config: Mapping[str, Any], flags: Sequence[str] = ()) -> Path:
    """Returns the folder of the twin of `config`, for engines whose blocks `flags` decide."""
    folder = folder_of(config, flags)

    def write(draft: Path) -> None:
        require("twins", "planner", "layout", "host")
        logger.info(f"building {name}, once")
        _run_builder(config, flags, draft, folder.with_suffix(".log"))
        twin = Twin.read(draft)
        for trait in twin.traits:
            change = trait.twin
            if trait.original != trait.twin:
                change += f" (original: {trait.original})"
            logger.info(f"{'kept' if trait.kept else 'not kept'}: {trait.name}: {change}")
        effects = ", ".join(f"{kind} {effect:.2f}" for kind, effect in twin.effects.items())
        logger.info(f"erasing its state moves the logprobs: {effects}")

    try:
        check_twinnable(config)
        if reason := dropped(config["architectures"]):
            raise CannotTwin(reason)
        refuse_what_needs_a_gpu(config["architectures"], language_section(config))
        return build_once(name, folder, write)
    except CannotTwin as refusal:
        log = folder.with_suffix(".log")
        hint = f"vLLM's output is in {log}." if log.exists() else ""
        reason = absence(config["architectures"]) if log.exists() else None
        raise UsageError(f"Cannot build {name}: {reason or refusal}", hint) from None


def _run_builder(config: Mapping[str, Any], flags: Sequence[str], draft: Path, log: Path) -> None:
    env = host_environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    # A config can name other models, and nothing is to be fetched on its word.
    env["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        refusal = Path(scratch, "refusal")
        job = Job(config=dict(config), flags=tuple(flags), folder=str(draft), refusal=str(refusal))
        # JSON has no infinity, which Mamba's configs hold.
        encoded = msgspec.msgpack.encode(job)
        try:
            status = run_job("hybridkv.twins.engine.builder", encoded, env, log, _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise CannotTwin(f"vLLM took more than {_TIMEOUT_SECONDS} s over it.") from None
        if refusal.exists():
            raise CannotTwin(refusal.read_text("utf-8"))
    if status:
        cause = logs.root_cause(log) or "it gave no message"
        raise HybridKVError(f"The twin's builder failed: {cause}", f"Its output is in {log}.")
    log.unlink()
