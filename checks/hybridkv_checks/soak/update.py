"""Judges the rolling update, in which D and then P restart on other weights."""

from hybridkv_checks.report.builder import CheckBuilder, ReportBuilder
from hybridkv_checks.soak.records import (
    Numbered,
    SoakRecord,
    Update,
    incidents_in,
    outcomes_of,
)
from hybridkv_checks.wording import counted

_LEAST_SHARE_CHANGED = 0.9


def left_out(record: SoakRecord) -> str:
    """Returns a sentence for a run that has no update."""
    reason = record.update_left_out
    return f"The rolling update was left out. {reason}" if reason else ""


def judge_update(record: SoakRecord, builder: ReportBuilder) -> None:
    if sentence := left_out(record):
        note = CheckBuilder("update", f"left out. {record.update_left_out}", "not-applicable")
        note.add("update-left-out", sentence)
        builder.add_check(note)
        return
    update = record.update or Update()
    mixed, repeated = record.numbered("mixed"), record.numbered("updated")
    during = mixed + record.numbered("update-prefill")
    before, after = (outcomes_of(each for _, each in rounds) for rounds in (during, repeated))
    refused = sum(each.errors_while_up for _, each in record.since_update())
    summary = (
        f"{before['right']:,} right and {before['wrong']:,} wrong with only D updated, "
        f"{after['right']:,} and {after['wrong']:,} just after P followed; {refused:,} refused; "
        f"the weights changed {update.references_changed} of {update.references} references, "
        f"and D kept {counted(update.tokens_hit, 'cached token')}"
    )
    with builder.check(
        "update", summary if record.update else "not reached", done=bool(repeated)
    ) as check:
        if before["wrong"]:
            check.add(
                "wrong-during-update",
                f"While D had new weights and P the old ones, {counted(before['wrong'], 'answer')} "
                "differed from D's own, and the client was told of no failure.",
                details=incidents_in(during, "wrong"),
            )
        if after["wrong"]:
            check.add(
                "wrong-after-update",
                f"With new weights on both engines, {counted(after['wrong'], 'answer')} differed "
                "from D's own, when prompts were repeated that D had cached during the update.",
                details=incidents_in(repeated, "wrong"),
            )
        if refused:
            rounds = [(n, each) for n, each in record.since_update() if each.errors_while_up]
            check.add(
                "refused-in-update",
                f"During the update or after it, {counted(refused, 'request')} failed that no "
                "restart had struck.",
                details=incidents_in(rounds, "error"),
            )
        # A run that was cut short has said so, and what it lacks follows from that.
        if record.ending is None and (lack := _lack(update, mixed, repeated)):
            check.add(
                "event-missing", f"The run does not show what an update does: {lack[0]}.", lack[1]
            )


def _lack(update: Update, mixed: Numbered, repeated: Numbered) -> tuple[str, str] | None:
    """Returns why right answers would prove nothing, and a hint."""
    if not (any(each.tokens_due for _, each in mixed) and repeated):
        return "no request went from the old P to the new D", "See decode.log of D's last start."
    if not update.references_changed >= _LEAST_SHARE_CHANGED * update.references > 0:
        return (
            f"the other weights changed only {update.references_changed} of "
            f"{update.references} answers",
            "Give the engines --dtype float32, or leave the update out with --no-update.",
        )
    if not update.tokens_hit:
        return (
            "no repeated prompt hit what D had cached during it",
            "Leave prefix caching on, and raise --pool-blocks.",
        )
    return None
