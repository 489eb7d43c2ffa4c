"""Puts a finding under the name of the known bug of vLLM that explains it."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from hybridkv.compat.known_bugs import Match
from hybridkv_checks.report.records import Finding
from hybridkv_checks.wording import listed


def under_known_bug(finding: Finding, bug: Match | None, allowed: Collection[str]) -> Finding:
    """Returns an error that names the bug, or a warning if the bug is `allowed`."""
    if bug is None:
        return finding
    name = bug.bug.name
    where, details = finding.where | {"known_bugs": [name]}, [bug.message, *finding.details]
    if name in allowed:
        message = f"vLLM's known bug {bug.label} struck, and is allowed: {finding.message}"
        where["found"] = [finding.code]
        return Finding.of("known-bug-allowed", message, where=where, details=details)
    message = f"This is vLLM's known bug {bug.label}: {finding.message}"
    hint = f"{bug.bug.advice} `--allow {name}` makes it a warning."
    return replace(finding, message=message, hint=hint, where=where, details=details)


def left_out(findings: Iterable[Finding]) -> str:
    """Returns the sentence that ends the summary of a pass in which an allowed bug struck."""
    allowed = [f.where["known_bugs"][0] for f in findings if f.code == "known-bug-allowed"]
    bugs = listed(dict.fromkeys(allowed))
    return f" That leaves out the requests struck by {bugs} (allowed)." if allowed else ""
