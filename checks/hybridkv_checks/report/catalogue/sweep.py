"""These are the findings of `sweep`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

SWEEP: dict[Code, Entry] = {
    "accuracy-drop": Entry(
        levels=("error",),
        meaning="The pair answers worse than one plain engine.",
        causes="It lost significantly more answers than it gained.",
        hint="report.html has the flipped answers. Give such questions to verify-transfer as "
        "--prompts, on this row's settings.",
    ),
    "below-expected": Entry(
        levels=("error",),
        meaning="The score's 95% interval lies wholly below the expected band.",
        causes="If the plain engine's does too, look at the model and the data.",
    ),
    "draft-acceptance-drop": Entry(
        levels=("error",),
        meaning="The pair accepts fewer draft tokens than one plain engine.",
        causes="The draft layer's state is damaged.",
        hint="A damaged draft cache spares the text. Look at how the draft layer's state moves, "
        "and give P the same --speculative-config as D.",
    ),
    "row-skipped": Entry(
        levels=("gap", "warning"),
        meaning="The machine cannot hold a row.",
        causes="It has too few GPUs or too little memory. `--allow-skips` makes this a warning.",
    ),
    "nothing-ran": Entry(
        levels=("gap",),
        meaning="Every row was skipped.",
        hint="Use a machine with more GPUs or memory, or --device cpu to run toys instead.",
    ),
    "row-error": Entry(
        levels=("gap",),
        meaning="A row could not run, and the others went on.",
        causes="Its model or flags are wrong, a prompt is too long, or an engine died. If every "
        "row has a mistake in its settings, the exit code is 2.",
    ),
    "row-unfinished": Entry(
        levels=("gap",),
        meaning="The budget or an interruption ended a row.",
        causes="Use `--resume`.",
    ),
    "row-stopped": Entry(
        levels=("gap",),
        meaning="A wrong state or 50 failed requests ended a row.",
        causes="Use `--keep-going`.",
        hint="--keep-going asks every question.",
    ),
    "baseline-failed": Entry(
        levels=("gap",),
        meaning="The plain engine failed requests.",
        causes="Use `--resume`.",
    ),
    "nothing-moved": Entry(
        levels=("gap",),
        meaning="No request had state that D lacked.",
        hint="Use longer prompts or more --shots, and empty the prefix cache of attached engines.",
    ),
    "state-not-compared": Entry(
        levels=("gap",),
        meaning="A sample could not be compared.",
        causes="Raise `--state-samples`.",
        hint="Run verify-transfer on this row's settings, which says what it cannot compare.",
    ),
    "drafts-not-counted": Entry(
        levels=("gap",),
        meaning="The plain engine reported no draft tokens.",
        causes="The hint names the flag that it needs.",
    ),
    "accuracy-unconfirmed": Entry(
        levels=("gap",),
        meaning="A drop in accuracy was not ruled out.",
        causes="The row has too few questions for `--margin`, or `--require-accuracy` is given.",
        hint="Ask more questions (--limit), or allow a larger drop with --margin.",
    ),
    "earlier-error": Entry(
        levels=("warning",),
        meaning="An engine failed in an earlier try of a resumed row.",
        hint="If it recurs, look in the row's logs before you resume.",
    ),
    "expected-not-applied": Entry(
        levels=("note",),
        meaning="No row is held to its expected score.",
        causes="An option changed the task.",
    ),
    "answers-resumed": Entry(
        levels=("note",),
        meaning="Some answers come from an earlier run.",
    ),
}
