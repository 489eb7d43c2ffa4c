"""Lists set-ups in which nothing is planted, and the checks must raise no error."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hybridkv.launch import Pair, PairConfig
from hybridkv_checks import Workload, scan_tables, verify_transfer
from hybridkv_checks.report.records import Report
from hybridkv_checks.selftest.cases import drafting

_LOADS = (1, 12, 4)
# The toys' longest lap of the default scenario has so many requests.
_LAP = 44
# The scenario's first request moves nothing, so a shorter run could prove nothing.
_FEWEST_REQUESTS = 4


@dataclass(frozen=True)
class HealthySetup:
    config: PairConfig
    allow: Sequence[str] = ()
    """The checks meet these known bugs of vLLM on it."""

    def reports(self, pair: Pair, requests: int) -> Iterator[Report]:
        """About half of the requests go to each check. Only the last lap is cut short."""
        scanned = requests // 2
        left, laps = requests - scanned, enumerate(itertools.cycle(_LOADS))
        while left > 0:
            seed, concurrency = next(laps)
            most = None if left >= _LAP else max(left, _FEWEST_REQUESTS)
            workload = Workload(concurrency=concurrency, requests=most, seed=seed, allow=self.allow)
            yield (report := verify_transfer(pair, workload))
            # A pair that has answered no request will answer no later one.
            left -= report.evidence.get("requests") or left
        if scanned:
            yield scan_tables(pair, requests=scanned, allow=self.allow)


def _setup(toy: str, connector: str, *flags: str, allow: Sequence[str] = ()) -> HealthySetup:
    config = PairConfig(model=f"toy:{toy}", connector=connector, vllm_args=flags)
    return HealthySetup(config, allow)


HEALTHY_SETUPS = (
    _setup("nemotron-h", "bundled"),
    _setup("granite", "bundled", "--dtype", "bfloat16", "--no-enable-prefix-caching"),
    _setup("gemma3", "bundled"),
    _setup("qwen3.5", "bundled", *drafting(2), allow=["padded-one-token-prompt"]),
    _setup("deepseek-v3", "bundled"),
    _setup("nemotron-h", "nixl"),
    _setup("falcon-h1", "nixl", "--no-async-scheduling"),
    _setup("gemma3", "nixl", allow=["nixl-window-edge"]),
)
