"""Writes the files that go beside a case: a draft of an issue, and a script without hybridkv."""

import pprint
import re
import shlex
from importlib.resources import files

import msgspec

from hybridkv_checks.hunt.case import Case, needs_trust
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.writers.text import visible

# The script hands state over as a proxy does for a connector that pulls.
_SCRIPTED = ("nixl", "bundled")


def files_of(case: Case, finding: Finding) -> dict[str, str]:
    """The case itself comes last, so that where it is, all are."""
    script = {f"{case.name}.py": _script(case)} if _shows_over_http(case, finding) else {}
    issue = _issue(case, finding, has_script=bool(script))
    return {**script, f"{case.name}.md": issue, f"{case.name}.json": case.to_json()}


def _shows_over_http(case: Case, finding: Finding) -> bool:
    if not case.script or "answer_token" not in finding.where:
        return False
    turns = case.script.turns
    needs_the_probe = case.script.needs_one_engine or any(t.preempt_at or t.hangs_up for t in turns)
    return not needs_the_probe and (case.setup.one_engine or case.setup.connector in _SCRIPTED)


def _script(case: Case) -> str:
    text = files(__package__).joinpath("standalone.py").read_text("utf-8")
    assert case.script
    rounds = pprint.pformat(msgspec.json.decode(msgspec.json.encode(case.script.rounds)), width=90)
    return text.replace("ROUNDS: list[Any] = []", f"ROUNDS: list[Any] = {rounds}")


def _issue(case: Case, finding: Finding, *, has_script: bool) -> str:
    trusted = [f"--trust={name}" for name in needs_trust(case.setup)]
    check = "verify-cache" if case.setup.one_engine else "verify-transfer"
    model, *options = case.setup.options()
    blocks = [
        "# [Bug]: A request's cached state goes wrong"
        if case.code not in ("engine-died", "request-hung", "start-crashed")
        else "# [Bug]: An engine dies or hangs",
        "This is a draft. Read it, and look for the same report, before you file it.",
        "## What happens",
        _fenced("\n".join([f"vLLM {case.vllm}", finding.message, *finding.details]), "text"),
        "It failed again on fresh engines."
        if case.is_confirmed
        else "It has not been confirmed on fresh engines.",
        "## To see it",
        _fenced(shlex.join(["hybridkv", "replay", f"{case.name}.json", *trusted]), "sh"),
        "This prints the engines' `vllm serve` commands:",
        _fenced(shlex.join(["hybridkv", check, model, "--dry-run", *options]), "sh"),
    ]
    if has_script:
        urls = "URL" if case.setup.one_engine else "DECODE_URL --prefill PREFILL_URL"
        blocks += [
            "With those engines running, this shows it in the answers, and needs only Python:",
            _fenced(f"python {case.name}.py {urls} --vocab-size VOCAB_SIZE", "sh"),
        ]
    return "\n\n".join([*blocks, "## The case", _fenced(case.to_json().strip(), "json")]) + "\n"


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{visible(text)}\n{fence}"
