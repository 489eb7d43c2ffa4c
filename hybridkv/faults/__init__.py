"""Faults that can be planted in real engines, to prove that the checks can fail.

Only an engine that was launched with `planting` or a `FaultSwitch` carries any of them.
Importing this package imports neither torch nor vLLM.
"""

from typing import TYPE_CHECKING, Any

from hybridkv.faults.catalogue import FAULTS, Fault

if TYPE_CHECKING:
    from hybridkv.launch.planning.planting import FaultSwitch, planting

__all__ = ["FAULTS", "Fault", "FaultSwitch", "planting"]


def __getattr__(name: str) -> Any:
    """Loads `FaultSwitch` and `planting` lazily, since an engine must not import the launcher."""
    if name in ("FaultSwitch", "planting"):
        from hybridkv.launch.planning import planting

        return getattr(planting, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
