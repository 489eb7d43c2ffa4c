"""These are the findings of `selftest`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

SELFTEST: dict[Code, Entry] = {
    "fault-missed": Entry(
        levels=("error",),
        meaning="A check did not report a planted fault under its code.",
        causes="See `faults/NAME/report.json`. On an untested vLLM, the fault's patch may have "
        "lost its target.",
    ),
    "refusal-missed": Entry(
        levels=("error",),
        meaning="The bundled connector let through state that it promises to refuse.",
        causes="See that pair's `decode.log`.",
    ),
    "false-alarm": Entry(
        levels=("error",),
        meaning="A check failed with nothing planted.",
        causes="It is a defect of the check, or a true bug in this vLLM.",
    ),
    "fault-not-tried": Entry(
        levels=("gap",),
        meaning="A fault was never planted.",
        causes="The finding before it says why.",
        hint="Mend what the earlier findings name, and try again with `--plant FAULT`.",
    ),
}
