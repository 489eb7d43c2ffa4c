"""The keys of a report's `evidence`. Each is optional, and the value is a plain dict at run time.

Where a value is `AsDict`, the comment beside it names the struct that declares its keys.
"""

from typing import Any, Literal, Required, TypedDict

Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["pass", "fail", "not-applicable", "not-checked"]
AsDict = dict[str, Any]


class RequestRow(TypedDict, total=False):
    """Says what `verify-transfer` found of one request."""

    request: int
    label: Required[str]
    prompt_tokens: Required[int]
    prefilled: int
    local_hit: int
    offloaded: int
    first_query: int | None
    replicas: list[int]
    route: list[str]
    moved: Status
    transfer: Status
    recompute: Status
    continuation: Status
    restored: Status
    kept: Status
    computed: Status
    outputs: Status
    rules: dict[str, str]
    logprob_error: float | None
    same_token: bool | None
    finding: Required[str | None]


class TransferTotals(TypedDict, total=False):
    """These counts add up over routes."""

    requests: int
    requests_moved: int
    failed_loads: int
    bytes_compared: int
    differing_bytes: int


class RouteRow(TransferTotals, total=False):
    prefill: str
    decode: str
    via_router: bool
    verdict: Verdict
    rules_out_one_in: int | None


class ComparedEvidence(TypedDict, total=False):
    """`--against` compares these keys, and so validates them in an earlier report."""

    requests: int
    bytes_compared: int
    seed: int
    # `verify-transfer` gives these.
    by_request: list[RequestRow]
    comparisons: dict[str, dict[str, int]]
    until_fail: bool
    watch: bool
    by_route: dict[str, dict[str, int]]
    # `verify-cache` gives this.
    scenarios: list[str]
    # `scan-tables` gives these.
    poison: bool
    steps: int
    leaked_blocks: int
    # `selftest` gives this.
    healthy_requests: dict[str, int]
    # `sweep` gives these.
    task: str
    metric: str
    filter: str
    rows: list[AsDict]  # report.sweep_results.RowResult


class ScanCounts(TypedDict, total=False):
    """`scan-tables` gives these for the whole run, and under `engines` for each engine."""

    steps: int
    entries: int
    kernel_entries: int
    slots: int
    window_crossings: int
    reuses: int
    preemptions: int
    prefix_hits: int
    loads: int
    aborts: int
    idle_batches: int
    state_rows: int
    state_seeds: int
    null_block_reads: int
    part_filled_pages: int
    reused_part_filled_pages: int
    resumed_states: int
    bytes_compared: int
    poisoned_blocks: int
    leaked_blocks: int
    aborted_loads: int
    scratch_states: int
    draft_slots: int
    steps_that_accept: int
    steps_that_reject: int


class Evidence(ComparedEvidence, TransferTotals, ScanCounts, total=False):
    """Holds the keys of every command."""

    concurrency: int | None
    fault_firings: int
    """This says how often the planted fault changed something."""
    engines: dict[str, AsDict]
    """Each engine has its `CachePlan` in `layout`, counts in a scan, and versions in `doctor`."""
    # `verify-transfer` gives these.
    rules_out_one_in: int | None
    answer_tokens: int
    paths: dict[str, int]
    layers: dict[str, str]
    tolerance: dict[str, dict[str, float]]
    logprob_limit: float
    routes: list[RouteRow]
    suspects: list[str]
    memory_budget: int
    # `verify-cache` gives these too.
    hits: dict[str, dict[str, int]]
    scenarios_not_sent: dict[str, str]
    # `verify-transfer --watch` gives these.
    share: float
    requests_seen: dict[str, int]
    distinct_prompts: int
    longest_prompt: int
    not_applicable: dict[str, int]
    not_compared: dict[str, int]
    not_taken: int
    passed_over: int
    # `scan-tables` gives these.
    requests_asked: int
    pool_blocks: int | None
    outputs_digest: str | None
    # `layout` gives these.
    groups: list[AsDict]  # hybridkv.probe.cache_plan.records.Group
    attention_backend: str | None
    prompts: list[AsDict]  # layout.prompts.Moved
    transfer: AsDict | None  # layout.pairing.TransferOutlook
    # `sweep` gives these.
    shots: int
    fixed_shots: bool
    max_tokens: int
    seconds: float
    # `soak` gives these.
    planned_requests: int
    patience: float
    outcomes: dict[str, int]
    events: dict[str, int]
    witness: AsDict | None  # soak.records.Calibration
    rounds: list[AsDict]  # soak.records.Round
    ending: AsDict | None  # soak.records.Ending
    update: AsDict | None  # soak.records.Update
    # `hunt` gives these.
    launches: int
    scenarios_judged: int
    path_combinations: int
    cases: list[str]
    # `selftest` gives these.
    allowed_bugs: dict[str, int]
    false_alarms: int
    faults_caught: int
    faults_caught_by_output: int
    faults: list[AsDict]  # selftest.outcomes.FaultResult
    # `doctor` gives these.
    versions: dict[str, str | None]
    device: str
    gpus: list[AsDict]
