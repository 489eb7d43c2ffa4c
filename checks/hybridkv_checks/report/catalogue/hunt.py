"""These are the findings of `hunt`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

HUNT: dict[Code, Entry] = {
    "start-crashed": Entry(
        levels=("error",),
        meaning="An engine crashed while it started.",
        causes="A signal such as SIGSEGV ended it, or an error such as KeyError, with which vLLM "
        "refuses no settings.",
    ),
    "in-base-too": Entry(
        levels=("warning",),
        meaning="A case also fails in the environment of `--base`.",
        causes="The patch did not bring it.",
    ),
    "not-hunted": Entry(
        levels=("gap",),
        meaning="No scenario was judged at all, or none of a model or connector that was named.",
        causes="The budget was too short, or vLLM refused each set-up.",
        hint="Raise --budget, or mend what the other findings name.",
    ),
    "hunt-unfinished": Entry(
        levels=("gap",),
        meaning="A merge lacks a shard or has one that was interrupted, or the budget ended while "
        "the engines had long been silent.",
        hint="Run that hunt or shard to its end, with a larger --budget if need be.",
    ),
    "scenarios-not-judged": Entry(
        levels=("warning",),
        meaning="Some set-ups did not start, or some scenarios were inconclusive.",
        causes="They count for nothing. `logs/` has each launch's logs.",
    ),
}
