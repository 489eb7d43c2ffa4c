"""Terminal output. Results go to stdout; progress and errors go to stderr."""

import json
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from hybridkv.launch import Attached, PairPlan
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.probe.settings import TOKEN_VARIABLE
from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv.toys import get_toy
from hybridkv_checks.report.writers.text import visible
from hybridkv_checks.wording import listed


class _PlainConsole(Console):
    """Prints strings as they are, since they hold users' text. For styles, pass a `Text`."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        # Rich lets escape sequences through, also from a `Text` or a table's cell.
        for segment in super().render(*arguments, **options):
            yield segment if segment.control else segment._replace(text=visible(segment.text))

    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which means "fail". A reader that left changes no verdict.
        self.quiet = True


stdout = _PlainConsole(stderr=False)
stderr = _PlainConsole(stderr=True)


def progress_printer() -> Callable[[str], None]:
    """A function that prints a line of progress, with the seconds since this call."""
    start = time.monotonic()

    def progress(message: str) -> None:
        stderr.print(
            Text.assemble((f"{time.monotonic() - start:6.1f} s  ", "dim"), visible(message))
        )

    return progress


def print_error(message: str, hint: str = "") -> None:
    stderr.print(Text.assemble(("error: ", "bold red"), visible(message)))
    if hint:
        stderr.print(hint)


def describe_plan(plan: PairPlan) -> str:
    config = plan.config
    device = "cuda, both engines on the same GPUs" if plan.shares_gpus else plan.device
    tested = "" if plan.vllm_is_tested else " (untested)"
    sides = (
        "+".join(str(tp) for name, tp in plan.tp.items() if role_of(name) == role)
        for role in ENGINE_ROLES
    )
    alone = "one engine at " if config.one_engine else f"{config.role} at " if config.role else ""
    return (
        f"{config.model}, {alone}TP {' to '.join(filter(None, sides))}, "
        f"connector {plan.connector}, device {device}, vLLM {plan.vllm_version}{tested}"
    )


def describe_attached(engines: Attached) -> str:
    found = []
    for name in engines.names():
        facts = engines.info[name].facts
        found.append(f"{name} at TP {facts.tp}" if facts else f"{name} with no probe")
    return f"attached to {engines.served_model_name}: {listed(found)}"


def commands_of(plan: PairPlan) -> list[dict[str, Any]]:
    return [{"role": c.role, "env": dict(c.env), "argv": c.argv} for c in plan.commands]


def print_dry_run(plan: PairPlan, as_json: bool = False) -> None:
    """Print the plan as a shell script that starts the same processes, or as JSON."""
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
    # A subshell, so that the traps do not stay behind in a terminal that this is pasted into.
    lines += ["(", "pids=", "trap 'kill $pids 2>/dev/null; wait' EXIT", "trap exit INT TERM"]
    if plan.config.model.startswith(TOY_PREFIX):
        name = plan.config.model.removeprefix(TOY_PREFIX)
        if not get_toy(name).is_built:
            build = f"from hybridkv.toys import get_toy; get_toy({json.dumps(name)}).build()"
            lines += ["", shlex.join([sys.executable, "-c", build])]
    for command in plan.commands:
        lines += ["", f"# {command.role}", f"{command.shell()} &", 'pids="$pids $!"']
    # Not through Rich, which would expand tabs and drop control characters.
    print("\n".join([*lines, "", "wait", ")"]), flush=True)
