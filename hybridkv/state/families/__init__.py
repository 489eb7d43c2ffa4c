"""How each family of layers is cut into parts. Every module here is one family.

A module has `NAME`, the `LAYER_CLASS` of vLLM that it reads or a tuple of them, and `split(layer)`.
Classes are named and not imported, so that one which a later vLLM moves or drops breaks no other.
"""

import importlib
import pkgutil
from functools import cache
from types import ModuleType

from hybridkv.state.layer import Layer
from hybridkv.state.paged import PagedPart


def split(layer: Layer) -> tuple[str, list[PagedPart]]:
    """The family's name and the parts. A `ValueError` says why the layer has none."""
    if family := family_of(layer.module):
        return family.NAME, family.split(layer)
    raise ValueError(f"no family describes a {type(layer.module).__name__}")


def family_of(module: object) -> ModuleType | None:
    """Goes by class, since layers with quite different state share a `mamba_type`."""
    known = (_families().get(kind.__name__) for kind in type(module).__mro__)
    return next(filter(None, known), None)


@cache
def _families() -> dict[str, ModuleType]:
    names = (f"{__name__}.{found.name}" for found in pkgutil.iter_modules(__path__))
    found: dict[str, ModuleType] = {}
    for family in map(importlib.import_module, names):
        classes = family.LAYER_CLASS
        found |= dict.fromkeys([classes] if isinstance(classes, str) else classes, family)
    return found
