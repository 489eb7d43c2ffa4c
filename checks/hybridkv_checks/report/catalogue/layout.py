"""These are the findings of `layout`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

LAYOUT: dict[Code, Entry] = {
    "transfer-unsafe": Entry(
        levels=("error", "gap"),
        meaning="The connector accepts the pair, and is known to deliver wrong state.",
        causes="The message names [the bug](known-bugs.md). It is inconclusive on an unsupported "
        "vLLM.",
    ),
    "transfer-impossible": Entry(
        levels=("gap", "warning"),
        meaning="The connector refuses the pair, or P's state is not the same thing as D's.",
        causes="The message names the setting. It is a warning if P and D are equal.",
    ),
    "not-planned": Entry(
        levels=("gap",),
        meaning="vLLM could not build the model or plan its cache.",
        causes="See `prefill.log` or `decode.log`.",
    ),
    "fp32-state-over-narrow-kv": Entry(
        levels=("warning",),
        meaning="float32 recurrent state shares its bytes with 8- or 16-bit K/V.",
        causes="What it leaves in a reused block can read as NaN. Run `scan-tables`.",
        hint="vLLM zeroes such blocks, but not those that a connector loads. Check with `hybridkv "
        "scan-tables`.",
    ),
    "block-sizes-differ": Entry(
        levels=("warning",),
        meaning="State blocks and attention blocks cover different numbers of tokens.",
        causes="Prefix caching is off, or a drafter has its own size. Run `scan-tables`.",
        hint="Check resumed requests with `hybridkv scan-tables`.",
    ),
    "replicated-groups": Entry(
        levels=("warning",),
        meaning="Ranks hold copies of the B and C conv state, and P and D differ in TP.",
        causes="A Mamba2 model has one group, as Falcon-H1 does. Use equal TP or the bundled "
        "connector.",
        hint="Use equal TP, or prove the pair with `hybridkv verify-transfer`.",
    ),
    "window-edge-not-sent": Entry(
        levels=("warning",),
        meaning="At some lengths the connector leaves out the window's first block.",
        causes="vLLM's NIXL and Mooncake connectors do so. Use the bundled one.",
    ),
    "one-token-prompt-unsafe": Entry(
        levels=("warning", "error"),
        meaning="With drafts, vLLM can spoil the recurrent state of a one-token prompt.",
        causes="It is an error if `--lengths` has 1.",
        hint="Keep one-token prompts from this engine, or turn speculation off.",
    ),
    "planned-as-cuda": Entry(
        levels=("note",),
        meaning="The figures are vLLM's plan for a GPU, never compared with one.",
        causes="Give `--compute-capability`, or read a running engine.",
        hint="Choose with --compute-capability and `-- --attention-backend NAME`, or read a "
        "running engine with --decode URL.",
    ),
}
