"""Holds what the user may choose about a scan. It imports nothing heavy."""

from dataclasses import dataclass

from hybridkv.errors import UsageError

_MOST = 1 << 24


@dataclass(frozen=True)
class ScanOptions:
    requests: int
    seed: int = 0
    poison: bool = False
    pool_blocks: int | None = None

    def __post_init__(self) -> None:
        for option, value in (("--requests", self.requests), ("--pool-blocks", self.pool_blocks)):
            if value is not None and (type(value) is not int or not 0 < value <= _MOST):
                raise UsageError(f"{option} must be between 1 and {_MOST:,}, not {value!r}.")
