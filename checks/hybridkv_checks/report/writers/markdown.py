"""Writes summary.md, for a CI job's page or a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.report.writers import text

# GitHub drops the whole summary of a step if it is larger than 1 MiB.
_MOST_BYTES = 900_000
_MOST_CHARACTERS = 2000
_MOST_DETAILS = 12
_MARKS = {"pass": "✅", "fail": "❌", "inconclusive": "⚠️"}
# Inline markup, the starts of bare links and emoji codes, and what would begin a list or a rule.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#@]|:(?=\S)|(?<=www)\.|^[-+=]", re.I)


def markdown(report: Report) -> str:
    blocks, size = [], 0
    for block in filter(None, _blocks(report)):
        size += len(block.encode()) + 2
        if size > _MOST_BYTES:
            blocks.append("The rest is in report.html.")
            break
        blocks.append(block)
    return "\n\n".join(blocks)


def _blocks(report: Report) -> Iterator[str]:
    verdict = f"{_MARKS[report.verdict]} {report.verdict.upper()}"
    yield f"## {verdict}: hybridkv {_plain(report.command)}"
    yield _plain(report.summary)
    yield from (f"> {_plain(line)}" for line in text.caveats(report))
    yield _plain(text.setting(report))
    yield _plain(text.comparison(report))
    if report.command == "sweep":
        yield _scores(report)
    rows = [(c.name, text.outcome(report, c), c.summary) for c in report.checks]
    yield _table(("Check", "Outcome", "Evidence"), rows)
    for finding in report.findings:
        yield from _finding(finding)
    rows = [(fate, finding.code, finding.message) for fate, finding in text.gone(report)]
    yield _table(("Now", "Earlier finding", "Message"), rows)


def _finding(finding: Finding) -> Iterator[str]:
    yield f"### {text.label(finding).capitalize()}: {_plain(finding.code)}"
    yield _plain(finding.message)
    details = finding.details[:_MOST_DETAILS]
    if more := len(finding.details) - len(details):
        details.append(f"{more:,} more in report.html.")
    yield "\n".join(f"- {_plain(line)}" for line in details)
    yield _plain(finding.hint)


def _scores(report: Report) -> str:
    rows = []
    for row in report.evidence.get("rows", []):
        model = row["model"]
        if row["stands_in_for"]:
            model += f" for {row['stands_in_for']}"
        scores = ["", "", "", "", row["reason"] or "not measured"]
        if accuracy := row.get("accuracy"):
            low, high = map(text.points, accuracy["difference_interval"])
            scores = [
                f"{accuracy['questions']:,}",
                *(text.percent(accuracy[arm]) for arm in ("baseline", "pair")),
                f"{text.points(accuracy['difference'])} ({low} to {high})",
                accuracy["status"],
            ]
        rows.append((row["name"], model, row["verdict"], *scores))
    header = ("Questions", "Baseline", "Pair", "Difference, in points", "Accuracy")
    return _table(("Row", "Model", "Verdict", *header), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[_plain(cell) for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _plain(words: str) -> str:
    """Returns one line that renders as `words`, in a paragraph, a list or a table."""
    if len(words) > _MOST_CHARACTERS:
        words = words[:_MOST_CHARACTERS] + "…"
    escaped = _MARKUP.sub(r"\\\g<0>", text.visible(words).strip())
    return re.sub(r"^(\d+)([.)])(?!\d)", r"\1\\\2", escaped).replace("\n", "<br>")
