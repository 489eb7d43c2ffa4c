"""These are the findings of `soak`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

SOAK: dict[Code, Entry] = {
    "wrong-answer": Entry(
        levels=("error",),
        meaning="Under load or after a failure, an answer was wrong and no error was given.",
        causes="After a cut or a kill, D may have read blocks that P no longer held for it.",
        hint="In a calm round, run verify-transfer with the same options. In a cut or a kill, see "
        "whether D can read blocks that P no longer holds for it.",
    ),
    "wrong-during-update": Entry(
        levels=("error",),
        meaning="An answer was wrong while D had new weights and P the old ones.",
        causes="The connector does not compare weights, so D decoded from the old model's state.",
        hint="The connector does not compare weights. In an update, pair only engines that have "
        "the same ones, or serve the new ones under another name.",
    ),
    "wrong-after-update": Entry(
        levels=("error",),
        meaning="An answer was wrong after both engines had the new weights.",
        causes="D's prefix cache still holds state that it took from the old P.",
        hint="D's prefix cache holds state of the old weights. Reset it once every P is updated.",
    ),
    "refused-in-update": Entry(
        levels=("error",),
        meaning="A request failed during a rolling update or after it, while both engines were up.",
        causes="D should compute a prompt itself if P's weights are not its own.",
        hint="The reasons are in decode.log of D's last start.",
    ),
    "request-hung": Entry(
        levels=("error",),
        meaning="A request got neither an answer nor an error.",
        causes="If the engines are only slow, raise `--patience`.",
        hint="If the engines are only slow, raise --patience.",
    ),
    "unclean-error": Entry(
        levels=("error",),
        meaning="A living engine dropped a connection, or sent a malformed reply.",
    ),
    "engine-died": Entry(
        levels=("error",),
        meaning="An engine died.",
        causes="hybridkv had not killed it.",
    ),
    "no-recovery": Entry(
        levels=("error",),
        meaning="No transfer worked after the link was healed, or after a restart or an update.",
        causes="See `decode.log`.",
        hint="See decode.log. If the engines are only slow, raise --patience.",
    ),
    "blocks-lost": Entry(
        levels=("error",),
        meaning="Blocks did not come back to the pool.",
        causes="An engine at rest holds blocks, or freed some twice.",
        hint="If the connector's leases are longer than --patience, raise that.",
    ),
    "resource-grows": Entry(
        levels=("error",),
        meaning="An engine's memory, threads or file descriptors kept growing.",
        causes="The message gives the allowance.",
    ),
    "event-missing": Entry(
        levels=("gap",),
        meaning="Some kind of event did not happen.",
        causes="The hint says how to provoke it.",
    ),
    "too-few-answers": Entry(
        levels=("gap",),
        meaning="Half of the requests or fewer were answered right.",
    ),
    "witness-too-weak": Entry(
        levels=("gap",),
        meaning="Healthy runs differ so much that changed prompts pass for right.",
        causes="Use float32.",
        hint="Give the engines --dtype float32, and the same weights and settings.",
    ),
    "holdings-not-checked": Entry(
        levels=("gap",),
        meaning="The metrics or the processes could not be read.",
        causes="Leave out `--disable-log-stats`.",
    ),
    "soak-ended-early": Entry(
        levels=("gap",),
        meaning="The run stopped before its last round.",
        causes="It stops at no recovery, at a hang with no fault under way, or in a calm round at "
        "20 wrong results or 100 errors in a row.",
    ),
    "unprovoked-errors": Entry(
        levels=("warning", "gap"),
        meaning="Requests failed in a calm round.",
        causes="It is inconclusive above 1% of a round.",
        hint="The reasons are in decode.log and prefill.log.",
    ),
    "growth-after-fault": Entry(
        levels=("warning",),
        meaning="An engine kept more threads or descriptors after a fault.",
        causes="If every fault does that, it is a leak.",
        hint="If every fault does that it is a leak, and a run with more --requests, which has "
        "more faults, will fail.",
    ),
    "update-left-out": Entry(
        levels=("note",),
        meaning="The run had no rolling update.",
        causes="It takes a toy, or a folder of safetensors. The message says what was lacking.",
    ),
}
