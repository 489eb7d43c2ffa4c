"""Write the support table: `hybridkv verify-transfer` for each feature, connector and TP.

    python benchmarks/support_table.py [--only WORD] [--seconds N] [--lock FILE] [--out FILE.md]

Features of one model share a launch. A pass counts for all of them; after anything else each is
run alone, so that none is blamed for another. A command that has a report under --runs is not run
again, and a cell with no report keeps what the page at --out says. So `--only gemma4 --only nixl`
renews two cells. Exits 1 unless every cell has a verdict and the bundled connector passed its own.
"""

import argparse
import hashlib
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from connector_report import publish, table

from hybridkv_checks import Report, load_report

CONNECTORS = ("bundled", "nixl")
_LIMIT = ("timeout", "240")
_BFLOAT16 = "--dtype bfloat16 --mamba-ssm-cache-dtype"


@dataclass(frozen=True)
class Feature:
    name: str
    flags: str = ""
    # Options in place of the flags at unequal TP, where both together would be too many workers.
    unequal: str = ""
    # The model on which it is run alone, if the launch's is itself a feature.
    toy: str = ""


@dataclass(frozen=True)
class Launch:
    toy: str
    unequal_tp: tuple[int, int]
    features: Sequence[Feature]


LAUNCHES = (
    Launch(
        "nemotron-moe",
        (1, 2),
        [
            Feature("Mamba2, attention and experts (Nemotron-3-Nano)"),
            Feature("float16 SSM state, bf16 K/V", f"{_BFLOAT16} float16", toy="nemotron-h"),
        ],
    ),
    Launch(
        "granite-moe",
        (2, 1),
        [
            Feature("Mamba2, attention and experts (Granite 4)"),
            Feature("float32 SSM state, bf16 K/V", f"{_BFLOAT16} float32", toy="granite"),
            Feature("Data parallelism with experts, in lockstep", "-dp 2", "--decode-args '-dp 2'"),
        ],
    ),
    Launch("falcon-h1", (1, 2), [Feature("Mamba2 with one B/C group, replicated (Falcon-H1)")]),
    Launch("mamba2", (2, 1), [Feature("Mamba2 alone")]),
    Launch(
        "qwen3.5",
        (2, 1),
        [
            Feature("Gated DeltaNet in a multimodal wrapper (Qwen3.5)"),
            Feature("Data parallelism", "-dp 2", "--decode-args '-dp 2'"),
        ],
    ),
    Launch(
        "qwen3.5",
        (1, 2),
        [
            Feature("MTP, 3 drafts", """-sc '{"method":"mtp","num_speculative_tokens":3}'"""),
            Feature(
                "int8 K/V with inline scales",
                "--kv-cache-dtype int8_per_token_head",
                toy="nemotron-h",
            ),
        ],
    ),
    Launch(
        "lfm2",
        (1, 2),
        [
            Feature("Short conv (LFM2)"),
            Feature("fp8 K/V", "--kv-cache-dtype fp8", toy="nemotron-h"),
        ],
    ),
    Launch("deepseek-v3", (1, 2), [Feature("MLA's latent cache")]),
    Launch("gemma4", (1, 2), [Feature("Sliding windows and shared K/V (Gemma 4)")]),
)


def command(launch: Launch, features: Sequence[Feature], connector: str, equal: bool) -> str:
    toy = features[0].toy or launch.toy
    words = ["hybridkv verify-transfer", f"toy:{toy}", f"--connector {connector}"]
    flags = []
    if not equal:
        sides = zip(("prefill", "decode"), launch.unequal_tp, strict=True)
        words += [f"--{role}-tp {tp}" for role, tp in sides if tp > 1]
    for feature in features:
        if "mtp" in feature.flags:
            words.append("--allow padded-one-token-prompt")
        if feature.unequal and not equal:
            words.append(feature.unequal)
        elif feature.flags:
            flags.append(feature.flags)
    return " ".join([*words, "--", *flags] if flags else words)


class Runner:
    def __init__(self, runs: Path, lock: Path | None, only: Sequence[str], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._runs, self._only = runs, only
        self._prefix = ["flock", str(lock)] if lock else []

    def report(self, line: str) -> Report | None:
        """None if the command was left out, or ended with no report."""
        folder = self._runs / hashlib.sha256(line.encode()).hexdigest()[:12]
        path = folder / "report.json"
        wanted = all(word in line for word in self._only) and time.monotonic() < self._deadline
        if wanted and not path.exists():
            self._run(line, folder)
        return load_report(path) if path.exists() else None

    def _run(self, line: str, folder: Path) -> None:
        _, name, *options = shlex.split(line)
        argv = [sys.executable, "-m", "hybridkv_cli", name, "--out", str(folder), *options]
        done = subprocess.run([*self._prefix, *_LIMIT, *argv], capture_output=True, text=True)
        if done.returncode not in (0, 1, 3):
            # An interrupted run leaves a report, which says nothing of the connector.
            (folder / "report.json").unlink(missing_ok=True)
            print(done.stderr[-1000:], file=sys.stderr)
        print(f"exit {done.returncode}, {folder.name}: {line}", file=sys.stderr)


class Result(NamedTuple):
    cell: str
    reason: str = ""
    """As Markdown."""


def result_of(report: Report) -> Result:
    """The verdict's sentence is the reason, with the first place that is wrong."""
    if report.verdict == "pass":
        return Result("pass")
    details = (line for finding in report.findings for line in finding.details)
    place = next((line for line in details if line.startswith("First in")), "")
    cell = "**fail**" if report.verdict == "fail" else "**no result**"
    return Result(cell, plain(f"{report.summary} {place}"))


def commands_page(page: Path) -> Path:
    return page.resolve().parents[1] / "reports/support-commands.md"


def published(page: Path | None) -> dict[str, Result]:
    """By command, what an earlier page and its report say."""
    pages = [page, commands_page(page)] if page else []
    text = "".join(one.read_text() for one in pages if one.exists())
    results = dict.fromkeys(re.findall(r"^hybridkv .*", text, re.MULTILINE), Result("pass"))
    for line, reason in re.findall(r"^- `(hybridkv .*?)`: (.*)", text, re.MULTILINE):
        # A shared launch fills no cell unless it passes.
        results[line] = Result("", reason)
    for row in re.findall(r"^\| (.*<br>.*) \|$", text, re.MULTILINE):
        *cells, failures = row.split(" | ")
        verdicts = [cell for cell in cells if cell.startswith("**")]
        pieces = failures.split("<br>")
        for cell, line, reason in zip(verdicts, pieces[::2], pieces[1::2], strict=True):
            results[line.strip("`")] = Result(cell, reason)
    return results


def plain(text: str) -> str:
    """A report's sentence, safe in a table's cell."""
    return "".join(f"\\{c}" if c in "\\|*_`<[" else c for c in " ".join(text.split()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", default=[], help="run commands with this word")
    parser.add_argument("--lock", type=Path, help="hold this file's lock during each launch")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no launch after so long")
    parser.add_argument("--runs", type=Path, default=Path("reports/runs/support"))
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    runner = Runner(options.runs, options.lock, options.only, options.seconds)

    earlier = published(options.out)

    def result_for(line: str) -> Result | None:
        report = runner.report(line)
        return result_of(report) if report else earlier.get(line)

    rows, passed, split, complete = [], {}, {}, True
    for launch in LAUNCHES:
        for feature in launch.features:
            cells, failures = [], []
            for connector in CONNECTORS:
                for equal in (True, False):
                    line = command(launch, launch.features, connector, equal)
                    result = result_for(line)
                    if result and result.cell != "pass" and len(launch.features) > 1:
                        split[line] = f"- `{line}`: {result.reason}"
                        line = command(launch, [feature], connector, equal)
                        result = result_for(line)
                    cells.append(result.cell if result else "not run")
                    if result and result.cell == "pass":
                        passed[line] = None
                        continue
                    complete &= result is not None and connector != "bundled"
                    if result:
                        failures.append(f"`{line}`<br>{result.reason}")
            tp = "{} → {}".format(*launch.unequal_tp)
            rows.append([feature.name, tp, *cells, "<br>".join(failures)])

    columns = [f"{name}, {tp}" for name in CONNECTORS for tp in ("TP 1 → 1", "unequal")]
    # The heading shows the command that makes the page, without this run's pacing.
    sys.argv[1:] = ["--out", str(options.out)] if options.out else []
    publish(
        options.out,
        "What each connector supports",
        "Each cell is the verdict of `hybridkv verify-transfer` on a toy model with random "
        "weights. **No cell has run on a GPU.** `bundled` is [HybridKVConnector](connector.md) and "
        "`nixl` is vLLM's NixlConnector. *Fail* means that the check found an error, and *no "
        "result* that no state could be checked, for the reason beside it.",
        table(["Family or feature", "Unequal TP", *columns, "To reproduce"], rows),
        "[A report](../reports/support-commands.md) has the commands that passed.",
    )
    publish(
        commands_page(options.out) if options.out else None,
        "The commands behind the support table",
        "Features of one model share a launch. Where it does not pass, each is run alone.",
        "\n".join(["```sh", *passed, "```"]),
        *(["These shared launches did not pass:", "\n".join(split.values())] if split else []),
    )
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
