"""Faults that leave every load right. Their mechanisms are in `scheduler` and `worker`."""

from functools import partial

from hybridkv.faults.fault import Fault

_fault = partial(Fault, command="verify-transfer")

LIFETIME_FAULTS: tuple[Fault, ...] = (
    _fault(
        name="state-delivered-twice",
        mechanism="A load's recurrent state is written once more, after D's first step.",
        code="state-changed",
        step=2,
        needs="a model with recurrent state",
        connectors=("bundled",),
    ),
    _fault(
        name="neighbour-cleared",
        mechanism="A new load clears the end of an earlier load's last block again, though that "
        "request has since written K/V there.",
        code="state-changed",
        needs="a request that arrives while another one decodes",
        connectors=("bundled",),
    ),
    _fault(
        name="draftless-step",
        mechanism="The drafter proposes nothing for every other step, and such a step starts from "
        "the state before the drafts that were last accepted.",
        code="state-changed",
        needs="Gated DeltaNet and speculative decoding",
    ),
    _fault(
        name="hit-of-other-tokens",
        mechanism="A block's cache key leaves out its last tokens, so a prompt that was edited "
        "there gets the state of the old one.",
        code="restored-mismatch",
        step=1,
        needs="prefix caching, and two prompts that part just before a block's end",
    ),
    _fault(
        name="preempted-state-wiped",
        mechanism="A preempted request resumes from a cached block that has been wiped.",
        code="restored-mismatch",
        needs="prefix caching, and a preemption beyond the first block",
    ),
    _fault(
        name="weights-drifted",
        mechanism="A third of the weights in D's layers are one bfloat16 step away from P's.",
        code="engines-disagree",
    ),
    _fault(
        name="decode-position-off",
        mechanism="A step of one token rotates its query and key as those of the next position.",
        code="final-state-mismatch",
        needs="rotary position embeddings",
    ),
    _fault(
        name="late-logits-scaled",
        mechanism="From an answer's third token on, D's logits are 2% too large.",
        code="output-mismatch",
        step=3,
        needs="an answer of three tokens or more",
    ),
)
