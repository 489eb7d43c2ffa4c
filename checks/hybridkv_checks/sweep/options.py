"""Says how a sweep is run, whatever its rows."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from hybridkv.errors import UsageError
from hybridkv_checks.scenario.workload import check_allowed

DEFAULT_MARGIN = 0.03
DEFAULT_STATE_SAMPLES = 32
DEFAULT_CONCURRENCY = {"cuda": 100, "cpu": 8}
TOY_QUESTIONS = 16
TOY_MAX_TOKENS = 64
_MAX_CONCURRENCY = 2048


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """Holds the options of `hybridkv sweep` under the same names. `budget` is in seconds."""

    task: str | None = None
    data: str | os.PathLike[str] | None = None
    limit: int | None = None
    shots: int | None = None
    fixed_shots: bool = False
    max_tokens: int | None = None
    concurrency: int | None = None
    state_samples: int = DEFAULT_STATE_SAMPLES
    margin: float = DEFAULT_MARGIN
    require_accuracy: bool = False
    allow_skips: bool = False
    keep_going: bool = False
    budget: float | None = None
    resume: bool = False
    fresh_baselines: bool = False
    device: str = "auto"
    plant: str | None = None
    allow: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_allowed(self.allow)
        least = {"limit": 1, "shots": 0, "max_tokens": 1, "concurrency": 1, "state_samples": 1}
        for name, lowest in least.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < lowest):
                option = "--" + name.replace("_", "-")
                raise UsageError(f"{option} must be a whole number from {lowest} up, not {value}.")
        if (self.concurrency or 1) > _MAX_CONCURRENCY:
            raise UsageError(f"--concurrency can be {_MAX_CONCURRENCY} at most.")
        if not 0 < self.margin < 1:
            raise UsageError(f"--margin is a share of 1, such as 0.03, not {self.margin:g}.")
        if self.budget is not None and not (math.isfinite(self.budget) and self.budget > 0):
            raise UsageError("--budget must be more than 0.")
        if self.device not in ("auto", "cuda", "cpu"):
            raise UsageError(f"--device must be auto, cuda or cpu, not {self.device!r}.")
