"""Puts what may be shared into Markdown."""

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hybridkv_checks.report.catalogue import meaning_of
from hybridkv_checks.report.records import Finding, Report
from hybridkv_checks.report.writers import text
from hybridkv_checks.report.writers.share import facts, rules
from hybridkv_checks.report.writers.share.reproducer import CONNECTOR, MODEL, reproducers
from hybridkv_checks.report.writers.share.setups import SharedSetup, setup_of, setups
from hybridkv_checks.wording import counted, listed, spanned

# GitHub takes 65,536 characters in an issue.
_MOST_CHARACTERS = 60_000
_MOST_FINDINGS = 20
_MOST_ROWS = 16
_SPANS = {"queries": "query token"} | {
    f"{noun}s": noun for noun in ("head", "channel", "token", "tap", "row", "lane")
}
_CLOSING = (
    "Written by `hybridkv --share`, from a fixed list of fields. It has no prompts, token ids, "
    "tensor values, error messages, keys, addresses or paths."
)


def share(report: Report) -> str:
    blocks, size = [], 0
    for block in filter(None, _blocks(report)):
        size += len(block) + 2
        if size > _MOST_CHARACTERS:
            blocks.append("The rest is too long for an issue.")
            break
        blocks.append(block)
    return "\n\n".join([*blocks, _CLOSING])


def _blocks(report: Report) -> Iterator[str]:
    codes = [_code(f) for f in report.findings if f.severity == "error" or f.gap]
    title = f"## hybridkv {facts.code(report.command) or 'check'}: {report.verdict}"
    yield f"{title} ({listed(dict.fromkeys(codes), 4)})" if codes else title
    yield "P is the prefill engine and D the decode engine. Heads are numbered over all ranks."
    yield "### Reproducer"
    yield from _reproducers(report)
    yield "### Environment"
    versions = rules.picked(report.environment, facts.VERSIONS)
    yield ", ".join(f"{name} `{version}`" for name, version in versions.items())
    failing = {setup_of(report, f).row for f in report.findings if f.severity == "error"}
    for setup in setups(report):
        if not failing or setup.row in failing:
            yield from _setup(setup)
    yield "### Findings"
    yield "" if report.findings else "None."
    for finding in report.findings[:_MOST_FINDINGS]:
        yield from _finding(report, finding)
    if more := len(report.findings[_MOST_FINDINGS:]):
        yield f"And {counted(more, 'more finding')}."
    yield "### Evidence"
    yield _listing(rules.picked(report.evidence, facts.COUNTS))
    yield _checks(report)


def _reproducers(report: Report) -> Iterator[str]:
    commands = reproducers(report)
    yield from (f"```sh\n{command}\n```" for command in commands)
    words = {word for command in commands for word in command.split()}
    notes = ["This was written from the report, and has not been run."]
    if "--seed" in words:
        notes.append("It starts its own engines, and sends seeded random tokens.")
    if "sweep" in words:
        is_same = report.evidence.get("task") == "gsm8k"
        notes.append(f"It asks gsm8k's questions{'' if is_same else ', and the run had others'}.")
    if MODEL in words:
        notes.append(f"`{MODEL}` stands for a model that has no name on the hub.")
    if CONNECTOR in words:
        notes.append(f"`{CONNECTOR}` stands for a connector that is not vLLM's, or is not known.")
    if report.environment.get("attached"):
        notes.append("The fault was seen on engines that others started, perhaps with more flags.")
    yield " ".join(notes)


def _setup(setup: SharedSetup) -> Iterator[str]:
    yield f"**Row {setup.row}**" if setup.row else ""
    yield _listing(setup.facts)
    alike: dict[tuple[str, str], list[str]] = {}
    for name, engine in setup.engines.items():
        flags = f"`{shlex.join(engine.flags.words())}`" if engine.flags.words() else "none"
        if engine.withheld:
            flags += f". Left out, wholly or in part: {listed(engine.withheld, 20)}"
        alike.setdefault((_inline(engine.facts), flags), []).append(name)
    rows = [f"| {listed(names)} | {seen} | {flags} |" for (seen, flags), names in alike.items()]
    header = ["| Engine | Settings | Flags |", "|---|---|---|"]
    yield "\n".join([*header, *rows[:_MOST_ROWS]]) if rows else ""


def _finding(report: Report, finding: Finding) -> Iterator[str]:
    row = setup_of(report, finding).row if "row" in finding.where else None
    title = f"**{text.label(finding).capitalize()} `{_code(finding)}`**"
    if row:
        title += f", in row {row}"
    yield f"{title}. {meaning_of(finding.code)}".rstrip()
    where = rules.picked(finding.where, facts.WHERE)
    lines = []
    if route := where.pop("route", None):
        lines.append(f"route: {' to '.join(route)}")
    place = [f"`{where.pop(key)}`" for key in ("layer", "part") if key in where]
    place += [f"rank {where.pop('rank')}"] if "rank" in where else []
    place += [spanned(noun, where.pop(key)) for key, noun in _SPANS.items() if key in where]
    if place:
        lines.append(f"first in: {', '.join(place)}")
    affected = where.pop("affected", [])
    names = {"values": "values that differ there", "lengths": "failing prompt lengths"}
    names |= {"expected": "expected bytes at", "actual": "wrong bytes at"}
    names |= {"measure": "estimate and interval"}
    lines += [f"{names.get(key, _spaced(key))}: {_shown(value)}" for key, value in where.items()]
    lines += [
        f"affected: `{at['part']}` on rank {at['rank']}, in `{text.short_names(at['layers'])}`"
        for at in affected[:_MOST_ROWS]
        if len(at) == 3
    ]
    yield "\n".join(f"- {line}" for line in lines)


def _checks(report: Report) -> str:
    outcomes: dict[str, Counter[str]] = {}
    for check in report.checks:
        name = facts.check_name(check.name) or "others"
        outcomes.setdefault(name, Counter())[check.status] += 1
    rows = [
        f"| {name} | {listed(f'{n} {s}' if tally.total() > 1 else s for s, n in tally.items())} |"
        for name, tally in outcomes.items()
    ]
    return "\n".join(["| Check | Outcome |", "|---|---|", *rows]) if rows else ""


def _code(finding: Finding) -> str:
    return facts.code(finding.code) or "unknown"


def _listing(values: dict[str, Any]) -> str:
    return "\n".join(f"- {_spaced(key)}: {_shown(value)}" for key, value in values.items())


def _inline(values: dict[str, Any]) -> str:
    return ", ".join(f"{_spaced(key)} {_shown(value)}" for key, value in values.items())


def _spaced(key: str) -> str:
    return key.replace("_", " ")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return _inline(value)
    if isinstance(value, list):
        return listed(map(_shown, value), 16)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"`{value}`" if isinstance(value, str) else str(value)
