"""Each family and cache type on a real pair at unequal TP, alone, under load, and against
`transformers`. It takes minutes: run it with `pytest -m matrix`.
"""

import pytest

from hybridkv_checks import Workload, verify_transfer
from tests.transfer.support import assert_clean, probed_pair

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

MAMBA2, ATTENTION = "conv.x conv.B conv.C ssm", "k v"
BOTH = f"{MAMBA2} {ATTENTION}"
# A model, its flags, the parts that it must have, and how far rounding takes it from float32.
CELLS = {
    "short-conv": ("lfm2", "", f"conv {ATTENTION}", 1e-4),
    "pure-mamba2": ("mamba2", "", MAMBA2, 1e-4),
    "experts": ("nemotron-moe", "", BOTH, 1e-4),
    "mla": ("deepseek-v3", "", "latent rope", 1e-4),
    "shared-kv": ("gemma4", "", ATTENTION, 1e-4),
    "fp8": ("qwen3", "--kv-cache-dtype fp8", ATTENTION, 0.2),
    "int8": ("granite", "--kv-cache-dtype int8_per_token_head", f"{BOTH} k.scale v.scale", 0.05),
    "float16-ssm": ("nemotron-h", "--dtype bfloat16 --mamba-ssm-cache-dtype float16", BOTH, 0.1),
    "float32-ssm": ("granite", "--dtype bfloat16 --mamba-ssm-cache-dtype float32", BOTH, 0.1),
}


@pytest.mark.parametrize(("toy", "flags", "parts", "error"), CELLS.values(), ids=CELLS)
def test_a_family_passes_and_is_read_as_transformers_has_it(toy, flags, parts, error, tmp_path):
    from tests.transfer.witness import check_against_transformers

    with probed_pair(f"toy:{toy}", "bundled", decode_tp=2, vllm_args=flags.split()) as pair:
        report = verify_transfer(pair, Workload(concurrency=3))
        coarse = [f.code for f in report.findings if f.code == "tolerance-at-ceiling"]
        assert_clean(report, *coarse if "fp8" in flags else ())
        checked = check_against_transformers(pair, tmp_path, error=error)
    assert checked["decode"] == {(name, rank) for name in parts.split() for rank in (0, 1)}
    sharing = [kind for kind in report.evidence["layers"].values() if kind.startswith("reads")]
    assert bool(sharing) == (toy == "gemma4")


def test_every_route_between_replicas_with_experts_passes():
    flags = ("--data-parallel-size", "2", "--api-server-count", "1")
    with probed_pair("toy:granite-moe", "bundled", vllm_args=flags) as pair:
        report = verify_transfer(pair, Workload(lengths=[40, 65, 100, 150]))
    assert_clean(report)
    routes = sorted(row["replicas"] for row in report.evidence["by_request"])
    assert routes == [[0, 0], [0, 1], [1, 0], [1, 1]]
