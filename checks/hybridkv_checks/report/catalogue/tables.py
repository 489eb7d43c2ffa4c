"""These are the findings of `scan-tables`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry, Wording

SCAN_TABLES: dict[Code, Entry] = {
    "stale-window-entry": Entry(
        levels=("warning", "error"),
        meaning="A kernel's table names a block below the sliding window.",
        causes="Entries below the window are not nulled. It is an error if a 128-key tile reaches "
        "the block, and that has a new owner, holds NaN or lies outside the pool.",
        hint="Entries below the cutoff must be nulled in the forward-pass table: a tile that "
        "straddles the window's start loads them, and 0 x NaN is NaN.",
    ),
    "live-entry-null": Entry(
        levels=("error",),
        meaning="A block table has the null block where the model reads live state.",
        causes="The window's cutoff is off by one, or the connector did not send the window's "
        "first block.",
        hint="A block was freed, or never allocated, too early. With a sliding window, look at "
        "where the connector cuts the prompt: rerunning the last token moves the window back.",
        variants={
            "watch": Wording(
                message="A block table has the null block for live state in {parts}",
                hint="A block was freed too early, or never sent. Try these --lengths without "
                "--watch.",
            ),
            "scan-tables": Wording(
                hint="Look at the window's cutoff, and at which blocks the connector sends."
            ),
        },
    ),
    "live-entry-freed": Entry(
        levels=("error",),
        meaning="A step needs a block that its request no longer holds.",
        causes="A cache manager frees too early, or twice.",
        hint="Look at when the cache manager releases blocks.",
    ),
    "live-entry-foreign": Entry(
        levels=("error",),
        meaning="A step needs a block of another request or column.",
        causes="Rows are out of order, or an update was lost. Try `-- --no-async-scheduling`.",
        hint="Look at how the worker's tables are updated and put into batch order.",
    ),
    "live-entry-out-of-range": Entry(
        levels=("error",),
        meaning="An entry lies outside the pool.",
        causes="The ids are another engine's, or kernel ids are used as logical ones.",
        hint="Look for ids of another engine's pool, or in other units. The probe pointed the "
        "entry to the null block, so that the engine lived.",
    ),
    "block-two-owners": Entry(
        levels=("error",),
        meaning="A block has two owners.",
        causes="A reference count is wrong, or a part-filled block is shared without a copy.",
        hint="Look for a block that was freed too early or twice, or for a part-filled block that "
        "is shared without a copy.",
    ),
    "block-leak": Entry(
        levels=("error",),
        meaning="Blocks stayed held, and by no request.",
        causes="An abort skips the release. `--one-engine` tells the scheduler from the connector.",
        hint="Look at how aborted and preempted requests give up their blocks.",
    ),
    "lease-never-released": Entry(
        levels=("error",),
        meaning="A finished request's blocks still wait for the connector.",
        causes="A transfer was not reported finished within one and a half leases.",
        hint="The connector must report each transfer as finished, also one that was aborted or "
        "whose lease ran out.",
    ),
    "load-never-released": Entry(
        levels=("error",),
        meaning="An aborted load still holds its blocks.",
        causes="The connector forgets a load when its request ends.",
        hint="The connector must report a load as finished even if its request was aborted "
        "meanwhile: vLLM holds the blocks until then.",
    ),
    "kernel-table-mismatch": Entry(
        levels=("error",),
        meaning="The kernel's block ids do not follow from the logical table.",
        causes="Attention metadata was built with the logical block size.",
        hint="Build attention metadata with the kernel's block size, from the table of kernel "
        "blocks.",
    ),
    "slot-mapping-mismatch": Entry(
        levels=("error",),
        meaning="A token is written to a slot outside its block.",
        causes="Slots come from the kernel's block size, or an old table.",
        hint="A token's slot is block * block_size + offset, in logical blocks.",
    ),
    "state-column-wrong": Entry(
        levels=("error",),
        meaning="Recurrent state is read from or carried to the wrong column.",
        causes="The attention block size was used for the state's.",
        hint="After n tokens, state lives in column (n - 1) // state_block_size. Look for a "
        "division by the attention block size.",
    ),
    "state-position-wrong": Entry(
        levels=("error",),
        meaning="A request resumed from the state of another number of tokens.",
        causes="A chunk that ended mid-block, or an unwritten checkpoint, was cached as a "
        "boundary's state.",
        hint="Only a state that ends on a block's boundary may be cached for it. Look at where "
        "prefill chunks end.",
    ),
    "drafts-in-state": Entry(
        levels=("error",),
        meaning="Recurrent state absorbed rejected drafts or placeholders.",
        causes="A padded step ran on the prefill kernels, or the accepted count is too high.",
        hint="A row with draft or placeholder tokens must run on the kernels that keep the state "
        "after each token. The prefill kernels cannot roll one back.",
    ),
    "accepted-drafts-lost": Entry(
        levels=("error",),
        meaning="Recurrent state lacks tokens that its request accepted.",
        causes="The accepted count does not reach the kernels, or the copy to the next column.",
        hint="The count of accepted tokens must reach the next step's kernels, or the copy to the "
        "next column.",
    ),
    "draft-slot-wrong": Entry(
        levels=("error",),
        meaning="A draft model writes to a slot that is not the request's.",
        causes="No lookahead slots were allocated after a load or a preemption.",
        hint="The scheduler must allocate lookahead slots for the draft model, whose passes write "
        "beyond the step's tokens.",
    ),
    "resumed-state-differs": Entry(
        levels=("error",),
        meaning="State after a prefix hit is not what its tokens give.",
        causes="Something wrote to a cached block, or it was computed wrongly.",
        hint="The tables are right, so look for a write to a cached block.",
    ),
    "stale-table-row": Entry(
        levels=("error",),
        meaning="A row of no request writes to a block.",
        causes="Idle or padding rows keep old ids. Try `-- --enforce-eager`.",
        hint="Rows that belong to no request must name the null block.",
    ),
    "null-block-not-finite": Entry(
        levels=("error",),
        meaning="The null block holds NaN or infinity.",
        causes="Warm-up, padding or a connector wrote to block 0.",
        hint="Find what writes to block 0: warm-up, padding or a connector.",
    ),
    "leftover-not-finite": Entry(
        levels=("error",),
        meaning="The unwritten part of a loaded page holds NaN or infinity.",
        causes="Old float32 state is read as narrower K/V, in a block that was not zeroed.",
        hint="A block must be zeroed before attention uses it, and a connector must zero what its "
        "load leaves unwritten.",
    ),
    "output-not-finite": Entry(
        levels=("error",),
        meaning="A step put out NaN or infinity, and no table explains it.",
        causes="The model overflowed, or read poisoned memory that is not the request's.",
        hint="No block table explains it. Try a wider --dtype, or verify-transfer.",
    ),
    "tables-not-checked": Entry(
        levels=("gap",),
        meaning="A table follows rules that the probe does not know.",
        causes="Try another attention backend, or no speculation.",
        hint="Try another attention backend, or turn speculation off.",
    ),
    "not-exercised": Entry(
        levels=("gap",),
        meaning="The run never did what some check needs.",
        causes="Try more `--requests` and fewer `--pool-blocks`.",
    ),
    "workload-stalled": Entry(
        levels=("gap",),
        meaning="Requests waited, and no engine took a step for 45 s.",
        causes="The pool is full of leaked or leased blocks.",
    ),
    "trace-incomplete": Entry(
        levels=("gap",),
        meaning="The trace lacks some steps.",
        causes="A saved trace reached 4 GiB, or the disk filled.",
        hint="Save the scan again, with fewer --requests or more room on the disk.",
    ),
    "scanned-as-guest": Entry(
        levels=("warning",),
        meaning="No preemption was forced, and no idle batch ran.",
        causes="The engines serve others.",
        hint="To check those too, let scan-tables launch its own engines with the same flags.",
    ),
    "trace-not-saved": Entry(
        levels=("note",),
        meaning="The run was judged whole, but its saved trace lacks steps.",
        causes="The causes are those of `trace-incomplete`.",
        hint="For a whole trace, use fewer --requests or make room on the disk.",
    ),
}
