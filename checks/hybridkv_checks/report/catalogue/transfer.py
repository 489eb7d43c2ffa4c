"""These are the findings of `verify-transfer` and `diff`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry, Wording

VERIFY_TRANSFER: dict[Code, Entry] = {
    "transfer-mismatch": Entry(
        levels=("error",),
        meaning="D's state is not what P computed.",
        causes="See the patterns below. `--save` keeps the bytes.",
        hint="Look at how the connector maps heads, blocks and conv segments. Try equal TP and "
        "block sizes to narrow it down, and --save to keep the bytes.",
        variants={
            "watch": Wording(
                message="D's state differs from P's in {parts}",
                hint="Digests cannot say which values differ. Run verify-transfer on this route "
                "without --watch, with these --lengths, --concurrency and --until-fail.",
            ),
        },
    ),
    "overwritten-after-arrival": Entry(
        levels=("error",),
        meaning="The state arrived right, and changed before D's first step.",
        causes="Zeroing, a block copy or a former owner's step landed after the load.",
        hint="Look for zeroing, a block copy or a former owner's step that lands after the load. "
        "Try `-- --no-async-scheduling`.",
    ),
    "state-step-count": Entry(
        levels=("error",),
        meaning="D resumed at one token from the recurrent state of another.",
        causes="P computed the whole prompt, and D computes its last token again.",
        hint="P must stop at the token where D resumes, so that the recurrent state absorbs each "
        "token once.",
        variants={
            "watch": Wording(
                message="D resumed from P's last recurrent state, but at another token",
                hint="P must stop at the token where D resumes.",
            ),
        },
    ),
    "recompute-mismatch": Entry(
        levels=("error",),
        meaning="The bytes moved faithfully, but P computes other state afresh.",
        causes="P's prefix cache holds wrong state. Try `-- --no-enable-prefix-caching`.",
        hint="The bytes moved faithfully, so P's state was already wrong. Look at P's prefix "
        "cache and block reuse.",
    ),
    "continuation-mismatch": Entry(
        levels=("error",),
        meaning="D's first step differs from a run with no transfer.",
        causes="The step reads other blocks, or a one-token prompt was padded with drafts.",
        hint="Look at which blocks and state column D's first step reads.",
    ),
    "restored-mismatch": Entry(
        levels=("error",),
        meaning="A request began or resumed from state that no engine computed for its tokens.",
        causes="A cache or a load served another prompt's state, another position's, or damaged "
        "state.",
        hint="Look at how that source finds state for a prompt, and at what writes to its blocks "
        "meanwhile.",
    ),
    "state-changed": Entry(
        levels=("error",),
        meaning="A step did not find the state as the request's own earlier steps had left it.",
        causes="A late write or a neighbour damaged it, or the kernels took the wrong state after "
        "drafts.",
        hint="Look at what ran between those steps: loads, block copies, zeroing and other "
        "requests. `hybridkv scan-tables` shows who else has the block.",
    ),
    "final-state-mismatch": Entry(
        levels=("error",),
        meaning="A request ended with other state than a run of the same tokens.",
        causes="Nothing damaged its state, so a step computed wrongly.",
        hint="Look at the decode kernels' inputs at that step. Try without drafts, or with "
        "`-- --enforce-eager`.",
    ),
    "known-bug-allowed": Entry(
        levels=("warning",),
        meaning="A known bug of vLLM struck, and `--allow` names it.",
        causes="Those requests got wrong answers, and count for nothing.",
    ),
    "reported-before-arrival": Entry(
        levels=("error",),
        meaning="A load was reported done before all its bytes were written.",
        causes="The connector does not wait for every read. Treat it as a race.",
        hint="The bytes won the race this time. Look at how the connector waits for every read, "
        "on every rank, before it reports.",
    ),
    "engines-disagree": Entry(
        levels=("error", "gap"),
        meaning="P and D compute different state from the same tokens.",
        causes="Weights or flags differ, or the model is wrong at one TP. With no probe it is "
        "inconclusive: their logprobs lie over 4 times as far apart as D's own.",
        hint="Compare the two engines' weights, flags and overrides. If only their TP differs, "
        "the model is wrong at one of the two sizes.",
    ),
    "kv-scales-differ": Entry(
        levels=("error",),
        meaning="The two sides have other scales for the same quantized bytes.",
        causes="The checkpoints differ, or each engine computed its own scales.",
        hint="A cache's constant scales come from the checkpoint, and no connector moves them. "
        "Give both engines the same weights and quantization flags.",
        variants={
            "watch": Wording(
                message="P and D have other scales for {parts}",
                hint="Give both engines the same weights and quantization flags.",
            ),
        },
    ),
    "transfer-bypassed": Entry(
        levels=("error",),
        meaning="D prefilled a prompt whose state P had.",
        causes="`kv_transfer_params` was lost or ignored. Under two blocks left to D do not count.",
        hint="Check that P returns kv_transfer_params, and that D's connector acts on them.",
        variants={
            "watch": Wording(
                message="D computed a prompt itself, though P had prefilled it",
                hint="Check that the router passes kv_transfer_params on, and that D's connector "
                "acts on them.",
            ),
            "no-probe": Wording(
                message="D computed the prompt itself, although P had the state that it lacked.",
                hint="Check that P returns kv_transfer_params, and that D's connector acts on "
                "them. With kv_load_failure_policy=recompute, a failed load looks the same.",
            ),
        },
    ),
    "load-failed": Entry(
        levels=("error",),
        meaning="A load failed, while others worked.",
        causes="A lease expired, a connection was lost, or a digest was refused.",
        hint="The engines' logs have the connector's own account.",
        variants={
            "watch": Wording(
                message="D's load failed",
                hint="D's log has the connector's own account.",
            ),
            "no-probe": Wording(
                message="A request failed on D only when it came with P's state.",
                hint="D's log has more.",
            ),
        },
    ),
    "state-not-finite": Entry(
        levels=("error",),
        meaning="The state holds NaN or infinity.",
        causes="A 16-bit type overflowed. Try a wider `--dtype`.",
        hint="The fault is not in the transfer. Try a wider --dtype or --mamba-ssm-cache-dtype, "
        "and a plain engine.",
        variants={
            "watch": Wording(
                message="P's state holds NaN or infinity in {parts}",
                hint="The fault is not in the transfer. Try a wider --dtype or "
                "--mamba-ssm-cache-dtype.",
            ),
        },
    ),
    "output-mismatch": Entry(
        levels=("error",),
        meaning="D's logprobs differ from those of a run with no transfer.",
        causes="If the probe found the state right, the fault is in the logits or the sampler.",
        hint="The state was right, so look at how that step makes and samples its logits.",
        variants={
            "no-probe": Wording(
                message="An answer's logprobs differ from a run with no transfer and no cache.",
                hint="Install the probe, which names the layer and the part.",
            ),
        },
    ),
    "connector-refused": Entry(
        levels=("gap",),
        meaning="No load worked in this set-up.",
        causes="The connector does not support these block sizes, TP or layout. Run `layout`.",
    ),
    "nothing-compared": Entry(
        levels=("gap",),
        meaning="No state was compared.",
        causes="Prompts had one token, or were wholly cached.",
    ),
    "state-not-checked": Entry(
        levels=("gap",),
        meaning="Some state could not be read or judged.",
        causes="The message names the layer and the reason.",
    ),
    "replica-not-tried": Entry(
        levels=("gap",),
        meaning="No transfer went through some replica or engine.",
        causes="Send more requests.",
    ),
    "route-not-tried": Entry(
        levels=("gap",),
        meaning="No state was compared on some route.",
        causes="The router favours some engines.",
    ),
    "transfer-not-seen": Entry(
        levels=("gap",),
        meaning="It is not known whether some requests moved.",
        causes="A router drops `vllm_xargs`, an engine was not given, or other traffic moved D's "
        "counters.",
    ),
    "outputs-unsteady": Entry(
        levels=("gap",),
        meaning="With no probe, logprobs were off in only some tries.",
        causes="It is a rare fault, or noise from other traffic.",
        hint="The probe can tell a fault from noise.",
    ),
    "outputs-too-noisy": Entry(
        levels=("gap",),
        meaning="With no transfer, logprobs already lie too far apart.",
        causes="Weights differ, a decode kernel is wrong, or experts got random tokens. Try "
        "`--prompts`.",
    ),
    "probe-absent": Entry(
        levels=("gap", "warning"),
        meaning="An engine has no probe, so its state is unseen.",
        causes="It is a warning with `--http-only`, and in `doctor`.",
    ),
    "samples-not-compared": Entry(
        levels=("warning", "gap"),
        meaning="A watch could not compare some sampled requests.",
        causes="An engine was not given, or memory ran short. It is inconclusive if they are the "
        "majority, or the sampling lapsed.",
    ),
    "state-opaque": Entry(
        levels=("warning", "note"),
        meaning="No family describes a layer, so its state counts as bytes.",
        causes="Keep TP equal, or [add its family](families.md). It is a note in `layout`.",
    ),
    "tolerance-at-ceiling": Entry(
        levels=("warning",),
        meaning="Reference runs catch only errors above 0.5 in some layers.",
        causes="Experts or fp8 make them noisy. The transfer is still compared exactly.",
    ),
    "recurrent-state-recomputed-only": Entry(
        levels=("warning",),
        meaning="Only the recompute vouches for recurrent state.",
        causes="The connector sends a checkpoint before P's last token.",
    ),
    "partial-hit-recomputed": Entry(
        levels=("warning",),
        meaning="D had only a prompt's attention cached, and prefilled it again.",
        causes="NixlConnector finds nothing to load then. The answer is right, and proves nothing.",
    ),
    "references-not-run": Entry(
        levels=("warning", "gap"),
        meaning="Through a router, state is held to no reference run.",
        causes="Give the engines' own API ports. It is inconclusive if the router does not pass "
        "on `logprobs`, `prompt_logprobs` and token ids.",
    ),
    "draft-slot-not-recomputed": Entry(
        levels=("note",),
        meaning="A draft layer's last slot was compared only with P's.",
        causes="It depends on the token that P sampled.",
    ),
    "input-not-tried": Entry(
        levels=("warning",),
        meaning="An engine serves adapters or takes images that the scenario left out.",
        causes="P and D differ in their adapters or their settings for images, or an image is "
        "too long for the context.",
    ),
    "edge-not-tried": Entry(
        levels=("note",),
        meaning="The context is too short for a default prompt.",
        causes="Raise `--max-model-len`.",
    ),
}

DIFF: dict[Code, Entry] = {
    "state-differs": Entry(
        levels=("error",),
        meaning="Two captures of state differ.",
        causes="The hint says if their models, prompts or lengths differ.",
    ),
    "token-ranges-differ": Entry(
        levels=("note",),
        meaning="One capture holds tokens that the other lacks.",
        causes="P usually holds more than D needs.",
    ),
}
