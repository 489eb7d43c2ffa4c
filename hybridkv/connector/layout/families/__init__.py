"""How to split recurrent state whose layer declares nothing, as on 0.35. A module is a family.

A module names vLLM's layer class in `MIXER`, and its `describe(mixer)` gives the whole model's
counts, whatever the TP. Other undeclared state moves as opaque bytes.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hybridkv.connector.layout.addresses import Segment


class Family(NamedTuple):
    """A conv state of `segments` in the order that a rank stores them, then any SSM state."""

    segments: Sequence[Segment]
    taps: int
    # The SSM state's first axis. 0: there is none.
    heads: int = 0


@functools.cache
def _describers() -> dict[str, Callable[[Any], Family]]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return {module.MIXER: module.describe for module in map(importlib.import_module, names)}


def family_of(mixer: Any) -> Family | None:
    """Finds the family by class, since layers with quite different state share a `mamba_type`."""
    for cls in type(mixer).__mro__:
        if describe := _describers().get(cls.__name__):
            return describe(mixer)
    return None
