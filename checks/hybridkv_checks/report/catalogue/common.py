"""These are the findings of `--against`, and those that any command may report."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

AGAINST: dict[Code, Entry] = {
    "check-newly-fails": Entry(
        levels=("error",),
        meaning="Every error is known, but a check fails that did not before.",
        causes="A second fault hides behind the known one.",
    ),
    "hidden-by-known": Entry(
        levels=("gap",),
        meaning="Known errors kept something from being checked.",
        causes="Drop `--until-fail`, or give a sweep `--keep-going`.",
    ),
}

ANY_COMMAND: dict[Code, Entry] = {
    "engine-error": Entry(
        levels=("gap",),
        meaning="An engine did not start, died or refused a request.",
        causes="The message has the root cause, and the hint names the log.",
    ),
    "request-failed": Entry(
        levels=("gap", "error"),
        meaning="A request was answered with an error.",
        causes="It is an error in `sweep`, which retries nothing.",
    ),
    "vllm-internals-missing": Entry(
        levels=("gap", "error", "warning"),
        meaning="This vLLM lacks something that a feature needs.",
        causes="In `doctor` it is an error if the CPU platform, the connector or the probe needs "
        "it, and else a warning.",
    ),
    "fault-never-fired": Entry(
        levels=("gap",),
        meaning="The fault of `--plant` changed nothing.",
        causes="The set-up or the workload lacks what it needs.",
        hint="`hybridkv selftest --plant FAULT` runs it in a set-up where it does.",
    ),
    "run-error": Entry(
        levels=("gap",),
        meaning="hybridkv could not go on.",
        causes="The disk may be full.",
    ),
    "interrupted": Entry(
        levels=("gap",),
        meaning="Ctrl-C or SIGTERM ended the run.",
    ),
}
