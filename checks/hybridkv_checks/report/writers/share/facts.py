"""Lists the keys of a report that may be shared, each with the rule that its value must pass.

`report.where` and `report.evidence` declare the keys and their types. A type would let any string
through, so a key is shared only once it is listed here as well.
"""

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
    r"[kv](\.scale)?|ssm|conv(\.[xBCq]|\.[kv]\d?)?|ring|delayed|latent|rope|"
    r"index(\.scale)?|bytes|hidden|state\d{1,2}",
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
    "distinct_prompts faults_caught false_alarms shots fault_firings",
    whole,
)
# largest_error is left out: beside a zero, it is a value of the user's state.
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
        "timeout digest checksum internal lease-spent other-prompt other-weights aborted "
        "stored-wrongly loaded-wrongly other-tokens"
    ),
    "side": one_of("P D A B engine"),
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
    *("restored", "kept", "computed", "hits"),
)


def check_name(name: Any) -> str | None:
    """A sweep puts the user's name for a row before the check's own."""
    last = name.rpartition(": ")[2]
    return last if last in _CHECKS else rules.fault(name) or " to ".join(rules.route(name) or ())
