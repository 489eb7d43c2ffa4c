"""Prints docs/findings.md."""

from hybridkv_checks.report.catalogue import SECTIONS, Code, Entry

_OPENING = """\
<!-- Written by `python -m hybridkv_checks.report.catalogue > docs/findings.md`. Do not edit. -->

# Finding codes

A code with no mark is an error, and fails the run. One marked *inconclusive* withholds the pass,
and is stored as a warning with `gap` set. Other warnings and notes change no verdict.

One cause gives one finding: whatever else differs later in the same request is taken for its
consequence. Many findings print a hint with the next step. P is the prefill engine, and D the
decode engine."""

_AFTER_THE_TABLE = {
    "verify-transfer": """\
It also reports `live-entry-null`. With several routes, each has its own errors.

### Patterns

| Pattern | The wrong values | Usual causes |
|---|---|---|
| `unwritten` | Still hold the probe's poison | A read or a first step left them out |
| `zeros` | Are all zero | Zeroing ran after the load, or the null block was read |
| `nan` | Are all NaN or infinite | Another type's bytes were read as this one |
| `bit-flip` | Are one value, wrong in one bit | The transport or the memory is faulty |
| `shifted` | Belong to other tokens or taps of the head | Block lists were paired at the \
wrong end, or indexed with the wrong block size |
| `swapped` | Have changed places | Ranks or heads are in the wrong order |
| `other-address` | Belong to another head, part or layer | A split across TP ignores conv's \
segments or replicas |""",
    "verify-cache": """\
For the three rules it reports the codes of `verify-transfer`. `verify-transfer` and `scan-tables`
report these too, of an engine with an offloader.""",
    "diff": """\
It also reports `live-entry-null`, `kv-scales-differ`, `state-not-finite`, `state-not-checked`,
`state-opaque` and `nothing-compared`.""",
    "layout": "It also reports `state-opaque`.",
    "sweep": "For the transfer and the sampled state, it reports the codes of `verify-transfer`.",
    "soak": """\
It also reports `transfer-mismatch` for any damage to a sampled transfer, `state-changed` if a later
step did not find that state as it was left, `engines-disagree` if P and D have different weights
outside the update, `transfer-bypassed` and `nothing-compared` in a calm round, and
`state-not-checked` if the probe could not compare some state or missed over 5% of its samples.""",
    "hunt": """\
`hunt` and `replay` also report the codes of `verify-transfer`, `verify-cache` and `scan-tables`,
and `engine-died` and `request-hung`.""",
    "doctor": """\
It also reports `probe-absent`. A difference in versions or settings is an error where the connector
is [known to refuse it](known-bugs.md), inconclusive where it was last seen to, and otherwise a
warning.""",
}


def manual_page() -> str:
    blocks = [_OPENING]
    for heading, entries in SECTIONS.items():
        rows = [_row(code, entry) for code, entry in entries.items()]
        table = ["| Code | Meaning, usual causes and what to try |", "|---|---|", *rows]
        blocks += [f"## {heading}", "\n".join(table)]
        if heading in _AFTER_THE_TABLE:
            blocks.append(_AFTER_THE_TABLE[heading])
    return "\n\n".join(blocks) + "\n"


def _row(code: Code, entry: Entry) -> str:
    name = f"`{code}`"
    if entry.levels != ("error",):
        marks = ("inconclusive" if level == "gap" else level for level in entry.levels)
        name += f" ({' or '.join(marks)})"
    text = f"{entry.meaning} {entry.causes}".rstrip()
    return f"| {name} | {text} |"


if __name__ == "__main__":
    print(manual_page(), end="")
