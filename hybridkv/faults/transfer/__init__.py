"""Faults of the transfer. Their mechanisms are in `scheduler` and `worker`."""

from functools import partial

from hybridkv.faults.fault import Fault
from hybridkv.faults.plugin import switch_words

_fault = partial(
    Fault, command="verify-transfer", code="transfer-mismatch", connectors=("bundled",)
)

TRANSFER_FAULTS: tuple[Fault, ...] = (
    _fault(
        name="success-wrong-bytes",
        pattern="bit-flip",
        mechanism="A read reports success, yet one bit of its destination is wrong.",
        refusal="digest",
    ),
    _fault(
        name="block-list-mispair",
        pattern="shifted",
        mechanism="P's block list is cut at the wrong end, so K/V lands one block early.",
        needs="a prompt longer than a block",
        refusal="digest",
    ),
    _fault(
        name="wrong-end-after-hit",
        pattern="shifted",
        step=1,
        mechanism="Where D has a prefix cached, the rest is filled from the start of P's blocks.",
        needs="a partial prefix hit on D",
        refusal="digest",
    ),
    _fault(
        name="late-block-lost",
        pattern="unwritten",
        step=1,
        mechanism="A long load is read in two batches, and the second begins one block late.",
        needs="a prompt of more than 26 blocks",
        refusal="digest",
    ),
    _fault(
        name="block-size-units",
        pattern="shifted",
        mechanism="P's block table is indexed with D's block size.",
        needs="unequal block sizes",
        refusal="digest",
    ),
    _fault(
        name="layout-mismatch",
        mechanism="P's head-major pages are read as token-major, or the other way round.",
        needs="two or more K/V heads on a rank of P",
        refusal="digest",
    ),
    _fault(
        name="tp-reshard",
        pattern="other-address",
        mechanism="Conv state is split evenly over D's ranks, with no regard to its segments.",
        needs="a Mamba2 model, --prefill-tp 1 and a larger --decode-tp",
        refusal="digest",
    ),
    _fault(
        name="region-alias",
        pattern="unwritten",
        mechanism="Reads take their length from another, shorter cache at the same address.",
        refusal="digest",
    ),
    _fault(
        name="failed-load-mishandled",
        pattern="unwritten",
        mechanism="A read fails and the failure is lost, so D decodes blocks that nobody filled.",
        refusal="transport",
    ),
    _fault(
        name="reused-block-race",
        pattern="zeros",
        mechanism="A zero-fill that was queued for a block lands after the block's load.",
        code="overwritten-after-arrival",
    ),
    _fault(
        name="state-step-count",
        mechanism="P folds the last prompt token into the recurrent state, and D does so again.",
        code="state-step-count",
        needs="a model with recurrent state",
        connectors=("bundled", "nixl"),
        refusal="incompatible",
    ),
    _fault(
        name="draft-layer-skipped",
        pattern="unwritten",
        mechanism="The draft layer's K/V is not read, so the text is right and fewer drafts are.",
        needs="speculative decoding with a draft layer, such as MTP",
        refusal="digest",
    ),
    _fault(
        name="lease-expired-early",
        mechanism="P judges leases by a clock that runs ahead, and reuses blocks that D has yet "
        "to read.",
        needs="--concurrency, and a pool on P that the requests in flight overfill",
        refusal="lease-expired",
    ),
    _fault(
        name="transfer-bypassed",
        mechanism="kv_transfer_params never reaches D's connector, so D prefills again.",
        code="transfer-bypassed",
        connectors=(),
    ),
    _fault(
        name="stale-peer",
        mechanism="The connection to P is torn down, as by a restart, and D goes on using it.",
        code="load-failed",
        needs="two or more requests that load",
        refusal="transport",
    ),
    _fault(
        name="push-before-final",
        mechanism="P writes a step's state when the step begins, not when it has been computed.",
        needs="a request whose two legs are sent at once",
        connectors=("bundled-push",),
        refusal="digest",
    ),
    _fault(
        name="push-write-lost",
        pattern="unwritten",
        mechanism="P counts a batch of writes as landed, though the last one was never posted.",
        connectors=("bundled-push",),
        refusal="digest",
    ),
)
_NAMES = frozenset(fault.name for fault in TRANSFER_FAULTS)


def is_unguarded() -> bool:
    """Whether the connector's own checks are off, as in a connector that never had them."""
    words = switch_words()
    return bool(_NAMES.intersection(words)) and "guarded" not in words
