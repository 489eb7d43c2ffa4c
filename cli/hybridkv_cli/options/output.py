"""The options that say where a result goes, and what it is compared with."""

import itertools
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from hybridkv.errors import UsageError
from hybridkv_checks.report.against import Baseline, load_baseline
from hybridkv_checks.report.files import set_report_aside
from hybridkv_cli.console import stderr
from hybridkv_cli.options.groups import OptionGroup, option, switch

_RUNS = Path("reports/runs")

output_option = partial(option, panel="Output")
output_switch = partial(switch, panel="Output")


@dataclass(frozen=True, kw_only=True)
class OutputOptions(OptionGroup):
    out: Annotated[
        Path | None,
        output_option("--out", "DIR", f"Where files go. Default: a new folder in {_RUNS}."),
    ] = None
    against: Annotated[
        Path | None,
        output_option("--against", "FILE", "An earlier report.json. Only new errors then fail."),
    ] = None
    share: Annotated[
        bool, output_switch("--share", "Also write share.md, a bug report with no users' data.")
    ] = False
    as_json: Annotated[
        bool, output_switch("--json", "Print JSON, and nothing else, on stdout.")
    ] = False

    def baseline(self, command: str, environment: dict[str, Any]) -> Baseline | None:
        """Reads the report of --against, and refuses one that does not fit `environment`."""
        if self.against is None:
            return None
        if self.out and os.path.realpath(self.against) == os.path.realpath(
            self.out / "report.json"
        ):
            raise UsageError(
                f"This run would replace {self.against}, and a second try would take its new "
                "errors as known.",
                "Give --against the report that was set aside, report.json.earlier-N.",
            )
        return load_baseline(self.against, command, environment)


def set_earlier_report_aside(words: Sequence[str]) -> None:
    """Finds --out among the raw words, since the parser may go on to refuse them."""
    out = None
    for word, following in itertools.zip_longest(words, words[1:]):
        if word == "--out":
            out = following or out
        elif word.startswith("--out="):
            out = word.removeprefix("--out=")
    if out is not None and (kept := set_report_aside(Path(out))):
        stderr.print(f"The earlier report is now {kept}")


def run_folder(out: Path | None, command: str) -> Path:
    """Creates and returns `out`, or a folder that no other run has."""
    folder = out or _RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{secrets.token_hex(3)}"
    try:
        folder.mkdir(parents=True, exist_ok=out is not None)
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise UsageError(
            f"Cannot make the folder {folder}: {reason}.", "Choose another with --out."
        ) from None
    return folder
