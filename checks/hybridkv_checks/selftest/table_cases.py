"""Lists the set-ups in which `scan-tables` is shown each table fault."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from hybridkv.host.traits import trait_environment
from hybridkv.launch import Pair, PairConfig
from hybridkv.launch.planning.engine import DRAFTS_FLAG
from hybridkv_checks import scan_tables
from hybridkv_checks.report.records import Report
from hybridkv_checks.selftest.cases import FaultCase, FaultSetup, drafting

_REQUESTS = 32
# A scan waits out the lease before it calls held blocks a leak.
_SHORT_LEASE = ("--kv-transfer-config", '{"kv_connector_extra_config": {"lease_seconds": 5}}')
# A scan ends by evicting and zeroing its blocks, which undoes all but a leak and the null block.
_LINGERING = (
    "null-block-nan",
    "block-leak",
    "lease-leak",
    "aborted-load-leak",
    "double-allocation",
)

_unclaimed_digests: WeakKeyDictionary[Pair, str | None] = WeakKeyDictionary()


def _scan(pair: Pair) -> Report:
    # A scan's one-token prompts meet this bug of vLLM wherever there are drafts.
    allow = ["padded-one-token-prompt"] if DRAFTS_FLAG in pair.plan.config.vllm_args else []
    report = scan_tables(pair, requests=_REQUESTS, allow=allow)
    _unclaimed_digests[pair] = report.evidence["outputs_digest"]
    return report


def _greedy_answers(pair: Pair) -> str | None:
    """Returns the answers of the last scan. It is not poisoned, so they are what a user sees."""
    if pair not in _unclaimed_digests:
        _scan(pair)
    return _unclaimed_digests.pop(pair)


def _fault_setup(
    model: str, flags: Sequence[str], faults: str, kernel_block: int | None = None
) -> FaultSetup:
    env = trait_environment(whole_tiles=True, kernel_block=kernel_block)
    config = PairConfig(
        model=model,
        connector="bundled",
        vllm_args=flags,
        prefill_args=_SHORT_LEASE if "lease-leak" in faults else (),
        prefill_env=env,
        decode_env=env,
    )
    cases = (FaultCase(name, _scan, _greedy_answers, name in _LINGERING) for name in faults.split())
    return FaultSetup(config, tuple(cases))


TABLE_SETUPS = (
    _fault_setup(
        "toy:gemma3",
        (),
        "stale-window window-cutoff window-early-free foreign-pool-ids null-block-nan block-leak "
        "lease-leak aborted-load-leak rows-out-of-order double-allocation",
    ),
    _fault_setup(
        "toy:nemotron-h",
        ("--max-num-batched-tokens", "100"),
        "kernel-block-size resume-column state-wrong-position stale-table-row hit-block-zeroed "
        "slot-block-size",
        kernel_block=16,
    ),
    # This one runs apart, since in bfloat16 greedy answers also change with the batch.
    _fault_setup(
        "toy:nemotron-h",
        ("--dtype", "bfloat16", "--mamba-ssm-cache-dtype", "float32"),
        "leftover-nan",
    ),
    _fault_setup(
        "toy:qwen3.5", drafting(3), "placeholder-in-state accepted-count-lost no-lookahead"
    ),
)


def setup_for(fault: str) -> PairConfig | None:
    """Returns the set-up in which a table fault is known to do something."""
    fault_setups = (b for b in TABLE_SETUPS if any(case.fault == fault for case in b.cases))
    return next((fault_setup.config for fault_setup in fault_setups), None)
