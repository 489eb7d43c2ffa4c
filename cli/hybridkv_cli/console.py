"""Terminal output. Results go to stdout; progress and errors go to stderr."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from hybridkv.launch import Attached, PairPlan
from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv_checks.report.writers.text import visible
from hybridkv_checks.wording import listed

# A command in backquotes counts as one word, so that it stays on one line and can be pasted.
# So does "vLLM 0.36".
_WORD = re.compile(r"(?:`[^`]*`|vLLM (?=\d)|\S)+")


class _PlainConsole(Console):
    """Prints strings as they are, since they hold users' text. For styles, pass a `Text`."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def paragraph(self, *pieces: str | Text, hang: int = 0) -> None:
        """Prints prose. A pipe gets it as it is, in whole lines, for grep.

        A terminal gets it wrapped between words, with later lines indented by `hang` columns.
        """
        text = Text.assemble(*(visible(p) if isinstance(p, str) else p for p in pieces))
        if not self.is_terminal:
            self.print(text)
            return
        first, *others = text.split("\n", allow_blank=True)
        indent = Text(" " * hang)
        for line in (first, *(indent + other for other in others)):
            for number, part in enumerate(line.divide(_line_breaks(line.plain, self.width, hang))):
                part.rstrip()
                self.print(indent + part if number else part)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        # Rich lets escape sequences through, also from a `Text` or a table's cell.
        for segment in super().render(*arguments, **options):
            yield segment if segment.control else segment._replace(text=visible(segment.text))

    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which means "fail". A reader that left changes no verdict.
        self.quiet = True


def _line_breaks(line: str, width: int, hang: int) -> list[int]:
    """Returns the offsets at which new lines begin. A word that is too long is never cut."""
    breaks: list[int] = []
    start, room = 0, width
    for word in list(_WORD.finditer(line))[1:]:
        if cell_len(line[start : word.end()]) > room:
            start, room = word.start(), width - hang
            breaks.append(start)
    return breaks


stdout = _PlainConsole(stderr=False)
stderr = _PlainConsole(stderr=True)


def progress_printer() -> Callable[[str], None]:
    """Returns a function that prints a line of progress, with the seconds since this call."""
    start = time.monotonic()

    def progress(message: str) -> None:
        elapsed = Text(f"{time.monotonic() - start:6.1f} s  ", "dim")
        stderr.paragraph(elapsed, message, hang=len(elapsed))

    return progress


class ProgressHandler(logging.Handler):
    """Prints what the library logs while it plans, before any run has begun."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr.paragraph(record.getMessage(), hang=2)


def print_error(message: str, hint: str = "") -> None:
    stderr.paragraph(Text("error: ", "bold red"), message, hang=2)
    if hint:
        stderr.paragraph(Text("hint: ", "bold"), hint, hang=2)


def describe_plan(plan: PairPlan) -> str:
    config = plan.config
    device = "cuda, both engines on the same GPUs" if plan.shares_gpus else plan.device
    tested = "" if plan.vllm_is_tested else " (untested)"
    sides = (
        "+".join(str(tp) for name, tp in plan.tp.items() if role_of(name) == role)
        for role in ENGINE_ROLES
    )
    alone = ""
    if config.one_engine:
        alone = "one engine at "
    elif config.role:
        alone = f"{config.role} at "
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
