"""Tiny seeded models of real architectures, built offline. Importing this is cheap."""

import importlib

from hybridkv.errors import UsageError
from hybridkv.toys.toy import Toy

__all__ = ["TOY_NAMES", "Toy", "get_toy"]

# Each toy has a module here, with underscores for its punctuation, that defines `recipe()`.
TOY_NAMES = (
    "nemotron-h",
    "granite",
    "falcon-h1",
    "gemma3",
    "qwen3",
    "qwen3.5",
    "lfm2",
    "mamba2",
    "nemotron-moe",
    "granite-moe",
    "deepseek-v3",
    "gemma4",
    "qwen3.5-vision",
)


def get_toy(name: str) -> Toy:
    """The toy called `name`, without the `toy:` prefix. Nothing is built until `Toy.build`."""
    if name not in TOY_NAMES:
        known = ", ".join(f"toy:{toy}" for toy in TOY_NAMES)
        raise UsageError(f"There is no toy model {name!r}. The toys are {known}.")
    module = name.replace("-", "_").replace(".", "_")
    return Toy(name, importlib.import_module(f"{__name__}.{module}").recipe())
