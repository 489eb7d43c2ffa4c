"""Says how much of the traffic to sample, and when to stop."""

import math
from dataclasses import dataclass

from hybridkv.errors import UsageError

# So many clean requests rule out a fault in 1 of 200.
DEFAULT_REQUESTS = 600


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The first limit that is reached ends the run. With none, 600 requests do."""

    share: float = 0.1
    """This share of all prompts is sampled."""
    requests: int | None = None
    """The run ends once this many requests have been judged."""
    duration: float | None = None
    """The run ends after this many seconds."""
    until_fail: bool = False
    memory_budget: int = 1 << 30
    """This is the most bytes of host memory that each engine may hold in captures."""

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise UsageError(
                f"The share to sample must be above 0 and at most 1, not {self.share}."
            )
        if self.requests is not None and self.requests < 1:
            raise UsageError(f"--requests must be 1 or more, not {self.requests}.")
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise UsageError(f"--duration must be more than 0 seconds, not {self.duration:g}.")
        if self.memory_budget < 1:
            raise UsageError("The memory budget must be more than 0.")

    @property
    def enough(self) -> float:
        """Returns the number of requests at which the run ends."""
        return self.requests or (math.inf if self.duration or self.until_fail else DEFAULT_REQUESTS)
