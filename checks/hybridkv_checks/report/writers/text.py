"""Words the parts that every form of a report has in common."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from hybridkv.roles import ENGINE_ROLES, role_of
from hybridkv.twins.records import TWIN_PREFIX, Twin
from hybridkv_checks.report.records import Check, Finding, Report
from hybridkv_checks.wording import counted, listed

# Controls act on a terminal, the direction marks reorder what follows them, and XML 1.0 has no
# way to write the rest.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_TCP = re.compile(r"\btcp/")


def visible(text: str) -> str:
    """Replaces control characters with Python's escapes. Newlines and tabs stay."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def setting(report: Report) -> str:
    """Names the model, connector, device and vLLM version, as far as the command has them."""
    given: dict[str, Any] = report.environment
    words = []
    if isinstance(given.get("a"), dict) and isinstance(given.get("b"), dict):
        return f"A is {given['a'].get('path')}, and B is {given['b'].get('path')}"
    if "matrix" in given:
        words.append(f"matrix {given['matrix']}")
    elif report.command == "selftest":
        words.append("toy models")
    elif report.command == "hunt":
        words.append(f"models {listed(given.get('models') or ['none'])}")
    elif "model" in given:
        weights = " (random weights)" if given.get("toy") else ""
        words.append(f"{given['model']}{weights}")
    words += filter(None, [_engines(given)])
    if isinstance(connectors := given.get("connectors"), dict | list):
        names = connectors.values() if isinstance(connectors, dict) else connectors
        words.append(f"connectors {listed(name or 'none' for name in names) or 'none'}")
    keys = ("connector", "device", "transport")
    words += [f"{key} {given[key]}" for key in keys if given.get(key)]
    if given.get("vllm"):
        untested = " (untested)" if given.get("vllm_tested") is False else ""
        words.append(f"vLLM {given['vllm']}{untested}")
    if given.get("planted"):
        firings = report.evidence.get("fault_firings")
        fired = f" (fired {counted(firings, 'time')})" if isinstance(firings, int) else ""
        words.append(f"planted: {given['planted']}{fired}")
    return ", ".join(words)


def _engines(given: dict[str, Any]) -> str:
    """Returns words such as "TP 1 to 2" or "3 prefill and 2 decode engines, TP 1/2 to 2"."""
    named = given["engines"] if isinstance(given.get("engines"), dict) else given
    prefill, decode = (
        [e.get("tp") for n, e in named.items() if role_of(n) == role and isinstance(e, dict)]
        for role in ENGINE_ROLES
    )
    words = []
    if len(prefill) > 1 or len(decode) > 1:
        attached = "attached " if given.get("attached") else ""
        words.append(f"{len(prefill)} prefill and {len(decode)} decode {attached}engines")
    elif given.get("attached"):
        words.append("attached engines")
    if any(decode):
        sizes = (
            "/".join(dict.fromkeys(str(tp or "?") for tp in s)) for s in (prefill, decode) if s
        )
        words.append(f"{'' if prefill else 'one engine at '}TP {' to '.join(sizes)}")
    return ", ".join(words)


def tolerance(report: Report) -> str:
    """States the widest limit that a comparison by tolerance had, if there is any."""
    limits = [row["limit"] for row in (report.evidence.get("tolerance") or {}).values()]
    if not limits:
        return ""
    return (
        f"Tolerance: at most {max(limits):.1e} of a head's largest value (by layer in report.json)."
    )


def paths_taken(report: Report) -> str:
    """Counts the requests that took each path."""
    taken = [f"{path} ({n:,})" for path, n in (report.evidence.get("paths") or {}).items() if n]
    return f"Paths taken: {', '.join(taken)}." if taken else ""


def caveats(report: Report) -> list[str]:
    """Returns what must stand beside the verdict, since it says how far that reaches."""
    lines = _of_twins(report)
    if allowed := report.environment.get("allowed"):
        lines.append(f"Allowed, so that they fail nothing: vLLM's known bugs {listed(allowed)}.")
    paths = report.evidence.get("paths") or {}
    if report.verdict == "pass" and (untaken := [path for path, n in paths.items() if not n]):
        lines.append(f"No request took these paths: {listed(untaken, len(untaken))}.")
    if report.environment.get("device") == "cuda" and _TCP.search(
        str(report.environment.get("transport"))
    ):
        lines.append("State went over TCP, so this run does not vouch for RDMA or NVLink.")
    if report.command != "sweep":
        return lines
    if stand_ins := report.environment.get("stand_ins"):
        pairs = listed((f"{toy} for {real}" for real, toy in stand_ins.items()), len(stand_ins))
        lines.append(f"Toys with random weights stood in: {pairs}. The real ones did not run.")
    elif report.environment.get("toy") and not _of_twins(report):
        lines.append("This sweep ran toys with random weights.")
    rows = report.evidence.get("rows", [])
    for part, name in (("accuracy", "Accuracy"), ("drafts", "Draft acceptance")):
        if count := sum(_is_unconfirmed(row, part) for row in rows):
            lines.append(
                f"{name} is unconfirmed in {count} of {counted(len(rows), 'row')}: "
                "a drop there has not been ruled out."
            )
    return lines


def _of_twins(report: Report) -> list[str]:
    given = report.environment
    models = [str(setup.get("model")) for setup in (given, *(given.get("rows") or {}).values())]
    models += given.get("models") or ()
    names = dict.fromkeys(m.removeprefix(TWIN_PREFIX) for m in models if m.startswith(TWIN_PREFIX))
    if not names:
        return []
    line = f"This was a twin of {listed(names)}, with random weights. The real model did not run."
    if "twin" not in given:
        return [line]
    twin = msgspec.convert(given["twin"], Twin)
    for words, kept in (("Kept", True), ("Not kept", False)):
        line += f" {words}: {'; '.join(t.name for t in twin.traits if t.kept == kept)}."
    has_error = report.verdict == "fail" and any(f.severity == "error" for f in report.findings)
    if not has_error or report.command == "replay":
        return [line]
    # The shared report is worded with this module.
    from hybridkv_checks.report.writers.share.reproducer import on_the_original

    return [line, f"To check the real model on a GPU: `{on_the_original(report, twin)}`"]


def _is_unconfirmed(row: dict[str, Any], part: str) -> bool:
    return (row.get(part) or {}).get("status") == "unconfirmed"


def outcome(report: Report, check: Check) -> str:
    """Returns the check's status, `known` if `--against` excuses it, or `unconfirmed`."""
    if check.status == "fail":
        return "known" if _is_excused(report, check) else "fail"
    row_name, _, part = check.name.rpartition(": ")
    rows = report.evidence.get("rows", []) if report.command == "sweep" else []
    if any(row.get("name") == row_name and _is_unconfirmed(row, part) for row in rows):
        return "unconfirmed"
    return check.status


def _is_excused(report: Report, check: Check) -> bool:
    new = [f for f in report.findings if f.severity == "error" and f.standing != "known"]
    # An error that names no check of its own may be the cause of any.
    names = {f.where.get("check") or f.where.get("fault") for f in new}
    return report.against is not None and names.isdisjoint({None, check.name})


def label(finding: Finding) -> str:
    """Returns words such as "error" or "known error"."""
    return f"{finding.standing or ''} {finding.severity}".lstrip()


def comparison(report: Report) -> str:
    """Says how the run stands beside the earlier report, if there is one."""
    if (against := report.against) is None:
        return ""
    standings = [f.standing for f in report.findings if f.severity != "note"]
    counts = [f"{standings.count(standing)} {standing}" for standing in ("new", "known")]
    counts.append(f"{len(against.fixed)} fixed")
    if against.not_rechecked:
        counts.append(f"{len(against.not_rechecked)} not rechecked")
    version = f" (vLLM {against.vllm})" if against.vllm else ""
    return f"Against {against.path or 'the earlier report'}{version}: {', '.join(counts)}."


def gone(report: Report) -> list[tuple[str, Finding]]:
    """Returns the earlier report's findings that this run lacks, each with what became of it."""
    if (against := report.against) is None:
        return []
    return [("fixed", f) for f in against.fixed] + [
        ("not rechecked", f) for f in against.not_rechecked
    ]


def short_names(layers: Sequence[str]) -> str:
    """Folds model.layers.0.attn and model.layers.2.attn into model.layers.{0, 2}.attn."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        match = re.fullmatch(r"(.*?\.)(\d+)(\..*|)", layer)
        head, number, tail = match.groups() if match else (layer, "", "")
        numbers.setdefault((head, tail), []).append(number)
    return ", ".join(
        f"{head}{{{', '.join(found)}}}{tail}" if len(found) > 1 else f"{head}{found[0]}{tail}"
        for (head, tail), found in numbers.items()
    )


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(share: float) -> str:
    return f"{round(share * 100, 1) + 0:+.1f}"
