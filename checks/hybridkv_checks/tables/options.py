"""Holds what the user may choose about a scan. It imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass

from hybridkv.connector_table import kind_of, members
from hybridkv.errors import UsageError
from hybridkv.launch import PairPlan
from hybridkv_checks.scenario.workload import check_allowed

_MOST = 1 << 24


@dataclass(frozen=True)
class ScanOptions:
    requests: int
    seed: int = 0
    poison: bool = False
    pool_blocks: int | None = None
    allow: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_allowed(self.allow)
        for option, value in (("--requests", self.requests), ("--pool-blocks", self.pool_blocks)):
            if value is not None and (type(value) is not int or not 0 < value <= _MOST):
                raise UsageError(f"{option} must be between 1 and {_MOST:,}, not {value!r}.")


def can_be_poisoned(plan: PairPlan) -> bool:
    """An offloader may rightly go on reading a freed block, until vLLM hands that out again."""
    kinds = (kind_of(member) for name in plan.tp for member in members(plan.transfer_of(name)))
    return all(kind.protocol and not kind.class_name.startswith("LMCache") for kind in kinds)
