"""What is known of a fault without an engine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    mechanism: str
    """One sentence on what the engine or the connector does wrong."""
    command: Literal["verify-transfer", "verify-cache", "scan-tables"]
    """The command that should catch it."""
    code: str
    """The finding that it should be caught under. No check reads this."""
    pattern: str | None = None
    """The pattern that the finding should name, if the wrong values have one."""
    cause: str | None = None
    """The cause that the finding should name, of state that was restored wrongly."""
    step: int | None = None
    """The step of a request that the finding should name, if the fault always strikes the same."""
    needs: str = ""
    """What a set-up must have for the fault to do anything."""
    connectors: tuple[str, ...] = ()
    """The connectors that it can be planted in, if not all."""
    refusal: str | None = None
    """The cause that the bundled connector gives with its own checks on, if they see it."""
