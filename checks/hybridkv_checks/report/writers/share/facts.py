"""The keys of a report that may be shared, each with its rule."""

from typing import Any

from hybridkv_checks.report.writers.share import rules
from hybridkv_checks.report.writers.share.rules import (
    Rule,
    each,
    fields,
    keys,
    one_of,
    shaped,
    whole,
)

_part = shaped(
    r"[kv](\.scale)?|ssm|conv(\.[xBCqkv])?|latent|rope|bytes|hidden|state\d{1,2}",
)
_location = fields(keys("rank block byte_offset", whole))
_status = one_of("pass fail not-applicable not-checked")

code = shaped(r"[a-z][a-z0-9]{0,19}(-[a-z0-9]{1,20}){0,7}")
"""A finding's code and a command's name are constants of hybridkv, which no input reaches."""

VERSIONS = keys("hybridkv vllm python torch nixl lm_eval vllm_router", rules.version)
SETUP: dict[str, Rule] = {
    "model": rules.model,
    "connector": rules.connector,
    "device": one_of("cpu cuda rocm xpu"),
    "kernels": one_of("torch vllm"),
    "planted": rules.planted,
    **keys("toy attached", rules.truth),
}
ENGINE: dict[str, Rule] = {
    **keys("tp replicas draft_tokens", whole),
    **keys("prefix_caching async_scheduling", rules.truth),
    "block_sizes": each(whole),
    "vllm": rules.version,
}
COUNTS: dict[str, Rule] = keys(
    "requests requests_moved failed_loads bytes_compared differing_bytes rules_out_one_in "
    "concurrency seed steps entries reuses preemptions prefix_hits aborts loads leaked_blocks "
    "distinct_prompts faults_caught false_alarms shots",
    whole,
)
# Not largest_error: beside a zero, it is a value of the user's state.
WHERE: dict[str, Rule] = {
    "route": rules.route,
    "via_router": rules.truth,
    "engine": rules.engine_name,
    "layer": rules.layer,
    "part": _part,
    **keys("rank group", whole),
    **keys("heads channels tokens taps rows lanes queries", rules.span),
    "pattern": one_of("unwritten zeros nan bit-flip shifted swapped other-address"),
    "rule": one_of("exact tolerance"),
    "cause": one_of(
        "bad-params incompatible unreachable peer-restarted lease-expired not-leased transport "
        "timeout digest internal lease-spent other-prompt aborted"
    ),
    "side": one_of("P D A B"),
    "fault": rules.fault,
    **keys("count values step column block prefill_replica decode_replica prompt_tokens", whole),
    **keys("expected actual", _location),
    "lengths": each(whole),
    "affected": each(fields({"rank": whole, "part": _part, "layers": each(rules.layer)})),
    "measure": each(rules.number),
}
REQUEST: dict[str, Rule] = {
    **keys("prompt_tokens local_hit", whole),
    "finding": code,
    "transfer": _status,
    "route": rules.route,
}
_CHECKS = (
    *("moved", "transfer", "recompute", "continuation", "outputs", "bytes", "layout", "healthy"),
    *("state", "accuracy", "drafts", "entries", "owners", "window", "values", "kernel tables"),
    *("state columns", "resumed state", "idle rows", "drain", "workload", "versions", "devices"),
    *("ports", "environment", "internals", "nixl", "agreement", "side-channel", "run", "answers"),
    *("errors", "recovery", "blocks", "memory", "threads", "file descriptors", "aborts"),
    *("preemptions", "prefix hits", "transfers", "cuts", "kills"),
)
MEANINGS = {
    "transfer-mismatch": "D's state is not what P computed.",
    "overwritten-after-arrival": "The state arrived right, and changed before D's first step.",
    "reported-before-arrival": "A load was reported done before all its bytes were written.",
    "state-step-count": "D resumed at one token from the recurrent state of another.",
    "recompute-mismatch": "The bytes moved faithfully, but P computes other state afresh.",
    "continuation-mismatch": "D's first step differs from a run with no transfer.",
    "engines-disagree": "P and D compute different state from the same tokens.",
    "kv-scales-differ": "The two sides have other scales for the same quantized bytes.",
    "transfer-bypassed": "D prefilled a prompt whose state P had.",
    "load-failed": "A load failed, while others worked.",
    "connector-refused": "No load worked in this set-up.",
    "state-not-finite": "The state holds NaN or infinity.",
    "state-differs": "Two captures of state differ.",
    "live-entry-null": "A block table has the null block where the model reads live state.",
    "live-entry-freed": "A step needs a block that its request no longer holds.",
    "live-entry-foreign": "A step needs a block of another request or column.",
    "stale-window-entry": "A kernel's table names a block below the sliding window.",
    "block-two-owners": "A block has two owners.",
    "block-leak": "Blocks stayed held, and by no request.",
    "lease-never-released": "A finished request's blocks still wait for the connector.",
    "state-column-wrong": "Recurrent state is read from or carried to the wrong column.",
    "state-position-wrong": "A request resumed from the state of another number of tokens.",
    "drafts-in-state": "Recurrent state absorbed rejected drafts or placeholders.",
    "accuracy-drop": "The pair answers worse than one plain engine.",
    "output-mismatch": "D's logprobs differ from those of a run with no transfer.",
    "wrong-answer": "Under load or after a failure, an answer was wrong and no error was given.",
    "blocks-lost": "Blocks did not come back to the pool.",
    "request-hung": "A request got neither an answer nor an error.",
    "resource-grows": "An engine's memory, threads or file descriptors kept growing.",
    "engine-died": "An engine died.",
    "engine-error": "An engine did not start, died or refused a request.",
}


def check_name(name: Any) -> str | None:
    """A sweep puts the user's name for a row before the check's own."""
    last = name.rpartition(": ")[2]
    return last if last in _CHECKS else rules.fault(name) or " to ".join(rules.route(name) or ())
