"""Prints what a plan would start, for --dry-run."""

import json
import shlex
import sys
from dataclasses import replace
from typing import Any

from hybridkv.launch import PairPlan
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.toys import get_toy
from hybridkv_checks.wording import listed
from hybridkv_cli.console import describe_plan, stdout


def commands_of(plan: PairPlan) -> list[dict[str, Any]]:
    return [{"role": c.role, "env": dict(c.env), "argv": c.argv} for c in plan.commands]


def print_dry_run(plan: PairPlan, as_json: bool = False) -> None:
    """Prints the plan as a shell script that starts the same processes, or as JSON."""
    added = {c.role: {"env": dict(c.env), "flags": c.argv} for c in plan.additions}
    if as_json:
        planned = {"schema": 1, "commands": commands_of(plan), "additions": added}
        stdout.print(json.dumps(planned | {"cautions": plan.cautions}))
        return
    notes = [describe_plan(plan), *plan.cautions]
    if plan.config.probe:
        notes.append(f"The probe needs a secret of your choice: export {TOKEN_VARIABLE} first.")
    if secrets := sorted({name for engine in plan._engines.values() for name in engine.secrets}):
        notes.append(f"Export {listed(secrets)} first: no command shows a secret.")
    if plan.shares_gpus:
        notes.append("Start decode only once prefill is ready.")
    for addition in plan.additions:
        notes += ["", f"To make a `vllm serve` of your own the {addition.role} engine, add:"]
        notes += (
            replace(addition, argv=("vllm", "serve", "...", *addition.argv)).shell().split("\n")
        )
    if plan.additions:
        notes += ["", "Or start it afresh:"]
    lines = [f"# {line}".rstrip() for note in notes for line in note.splitlines() or [""]]
    # The script is a subshell, so that its traps do not outlive it when it is pasted.
    lines += ["(", "pids=", "trap 'kill $pids 2>/dev/null; wait' EXIT", "trap exit INT TERM"]
    if plan.config.model.startswith(TOY_PREFIX):
        name = plan.config.model.removeprefix(TOY_PREFIX)
        if not get_toy(name).is_built:
            build = f"from hybridkv.toys import get_toy; get_toy({json.dumps(name)}).build()"
            lines += ["", shlex.join([sys.executable, "-c", build])]
    for command in plan.commands:
        lines += ["", f"# {command.role}", f"{command.shell()} &", 'pids="$pids $!"']
    # Rich is bypassed here, since it would expand tabs and drop control characters.
    print("\n".join([*lines, "", "wait", ")"]), flush=True)
