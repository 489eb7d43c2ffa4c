"""Faults of block tables and of the pool. Their mechanisms are in `scheduler` and `worker`."""

from hybridkv.faults.fault import Fault

_WINDOW = "a sliding window"
SPLIT_BLOCKS = "kernel blocks that are smaller than logical ones"
_CACHED_STATE = "recurrent state and prefix caching"
_DRAFTED_STATE = "recurrent state and speculative decoding"


def _fault(name: str, code: str, mechanism: str, needs: str = "") -> Fault:
    return Fault(name=name, mechanism=mechanism, command="scan-tables", code=code, needs=needs)


TABLE_FAULTS: tuple[Fault, ...] = (
    _fault(
        "stale-window",
        "stale-window-entry",
        "The forward-pass table keeps the entries below the sliding window.",
        _WINDOW,
    ),
    _fault(
        "window-cutoff",
        "live-entry-null",
        "The window's cutoff is one token late, so a block that is still needed is nulled.",
        _WINDOW,
    ),
    _fault(
        "window-early-free",
        "live-entry-freed",
        "The scheduler frees a window's oldest block one block too soon.",
        _WINDOW,
    ),
    _fault(
        "foreign-pool-ids",
        "live-entry-out-of-range",
        "A new request's first step runs with the block ids of a larger pool.",
        "scan-tables, which keeps the engine alive",
    ),
    _fault(
        "rows-out-of-order",
        "live-entry-foreign",
        "The forward-pass table is gathered in the order of request slots, and not the batch's.",
    ),
    _fault(
        "double-allocation",
        "block-two-owners",
        "Now and then the pool hands out a block that is still in use.",
    ),
    _fault(
        "null-block-nan",
        "null-block-not-finite",
        "A token of uninitialised K and V is written to the null block.",
    ),
    _fault(
        "block-leak",
        "block-leak",
        "An aborted request's last block is never released.",
    ),
    _fault(
        "lease-leak",
        "lease-never-released",
        "Word that a transfer has ended never reaches P's scheduler, so its blocks stay held.",
        "a pair",
    ),
    _fault(
        "aborted-load-leak",
        "load-never-released",
        "The load of a request that was aborted meanwhile is never reported as finished.",
        "a pair",
    ),
    _fault(
        "hit-block-zeroed",
        "resumed-state-differs",
        "The cached block that a request resumes from is zeroed along with its new blocks.",
        _CACHED_STATE,
    ),
    _fault(
        "kernel-block-size",
        "kernel-table-mismatch",
        "Attention metadata is built with the logical block size, where the kernel's is needed.",
        SPLIT_BLOCKS,
    ),
    _fault(
        "slot-block-size",
        "slot-mapping-mismatch",
        "Slots are computed from logical block ids with the kernel's block size.",
        SPLIT_BLOCKS,
    ),
    _fault(
        "resume-column",
        "state-column-wrong",
        "A resumed request's state column is computed with an attention block size of 16.",
        _CACHED_STATE,
    ),
    _fault(
        "state-wrong-position",
        "state-position-wrong",
        "Prefill chunks end mid-block, and that state is cached as the state at the block's end.",
        f"{_CACHED_STATE}, and a token budget that is no multiple of the block size",
    ),
    _fault(
        "stale-table-row",
        "stale-table-row",
        "An idle batch runs with the last step's table rows, and writes state through them.",
        "recurrent state",
    ),
    _fault(
        "leftover-nan",
        "leftover-not-finite",
        "Blocks that held recurrent state are not zeroed before attention uses them.",
        "float32 state beside narrower K and V, or --poison",
    ),
    _fault(
        "placeholder-in-state",
        "drafts-in-state",
        "A last prompt token that is padded with placeholder drafts runs on the prefill kernels.",
        f"{_DRAFTED_STATE}, on a pair",
    ),
    _fault(
        "accepted-count-lost",
        "accepted-drafts-lost",
        "The state kernels are never told how many drafts the last step accepted.",
        _DRAFTED_STATE,
    ),
    _fault(
        "no-lookahead",
        "draft-slot-wrong",
        "The scheduler allocates no slots for the tokens that the draft model writes.",
        "MTP or EAGLE with two or more draft tokens",
    ),
)
