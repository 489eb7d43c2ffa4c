"""Lists set-ups in which nothing is wrong, and the checks must say so."""

from collections.abc import Iterator
from dataclasses import dataclass

from hybridkv.compat.known_bugs import KNOWN_BUGS, KnownBug
from hybridkv.launch import Pair, PairConfig
from hybridkv_checks import Workload, scan_tables, verify_transfer
from hybridkv_checks.report.records import Report
from hybridkv_checks.selftest.cases import drafting

_LOADS = (1, 4, 12)


@dataclass(frozen=True)
class Avoidance:
    """Says how to keep clear of a known bug, on the releases that have it."""

    bug: KnownBug
    lengths: tuple[int, ...]
    scans: bool = True
    """This is true if a scan's workload keeps clear of the bug."""


@dataclass(frozen=True)
class HealthySetup:
    config: PairConfig
    avoidance: Avoidance | None = None

    def avoidance_on(self, vllm: str) -> Avoidance | None:
        return self.avoidance if self.avoidance and self.avoidance.bug.may_be_in(vllm) else None

    def reports(self, pair: Pair, requests: int) -> Iterator[Report]:
        """About half of the requests go to each check."""
        avoidance = self.avoidance_on(pair.plan.vllm_version)
        lengths = avoidance.lengths if avoidance else ()
        scanned = 0 if avoidance and not avoidance.scans else requests // 2
        each = max(-(-(requests - scanned) // len(_LOADS)), 4)
        for seed, concurrency in enumerate(_LOADS):
            workload = Workload(lengths=lengths, concurrency=concurrency, requests=each, seed=seed)
            yield verify_transfer(pair, workload)
        if scanned:
            yield scan_tables(pair, requests=scanned)


def _setup(toy: str, connector: str, *flags: str, avoid: Avoidance | None = None) -> HealthySetup:
    config = PairConfig(model=f"toy:{toy}", connector=connector, vllm_args=flags)
    return HealthySetup(config, avoid)


_ONE_TOKEN = Avoidance(KNOWN_BUGS["padded-one-token-prompt"], (2, 3, 4, 63, 64, 65, 129, 200))
_WINDOW_EDGE = Avoidance(
    KNOWN_BUGS["nixl-window-edge"], (2, 16, 17, 64, 78, 80, 126, 128, 200), scans=False
)

HEALTHY_SETUPS = (
    _setup("nemotron-h", "bundled"),
    _setup("granite", "bundled", "--dtype", "bfloat16", "--no-enable-prefix-caching"),
    _setup("gemma3", "bundled"),
    _setup("qwen3.5", "bundled", *drafting(2), avoid=_ONE_TOKEN),
    _setup("deepseek-v3", "bundled"),
    _setup("nemotron-h", "nixl"),
    _setup("falcon-h1", "nixl", "--no-async-scheduling"),
    _setup("gemma3", "nixl", avoid=_WINDOW_EDGE),
)
