"""Says how a fault is shown: the pair that it needs, and the check to run."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from hybridkv.launch import Pair, PairConfig
from hybridkv.launch.planning.engine import DRAFTS_FLAG
from hybridkv_checks.report.records import Report


@dataclass(frozen=True)
class FaultCase:
    fault: str
    check: Callable[[Pair], Report]
    """The check is not told the fault. It must pass on the same pair while nothing is planted."""
    outputs: Callable[[Pair], object]
    """This gets greedy answers to a like workload, which repeat while nothing is planted."""
    may_linger: bool = True
    """If its damage can outlast the run, a healthy check must pass before the next fault."""


@dataclass(frozen=True)
class FaultSetup:
    """Describes one launch.

    Its cases run in order, so one that leaves lasting damage comes last.
    """

    config: PairConfig
    cases: tuple[FaultCase, ...]


def drafting(tokens: int) -> tuple[str, str]:
    """Returns vLLM's flag for MTP."""
    return DRAFTS_FLAG, json.dumps({"method": "mtp", "num_speculative_tokens": tokens})
