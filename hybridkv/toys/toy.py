"""A toy model and its folder in the cache."""

import hashlib
import json
import zlib
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from hybridkv.files import cache_folder
from hybridkv.toys.folder import build_once, is_whole
from hybridkv.toys.recipe import Marked, Recipe, Weights
from hybridkv.toys.tokenizer import tokenizer_files

# Raise this when the same recipe would give other files.
_FORMAT = 1
_WEIGHTS = "model.safetensors"


class Toy:
    """A tiny model of a real architecture, which `build` writes as a Hugging Face folder."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.name = name
        self._recipe = recipe

    def __repr__(self) -> str:
        return f"<toy:{self.name}>"

    @property
    def config(self) -> dict[str, Any]:
        """A copy of what config.json holds."""
        return json.loads(self._text_files["config.json"])

    @property
    def serve_args(self) -> tuple[str, ...]:
        """The `vllm serve` flags that suit this toy."""
        return self._recipe.serve_args

    @property
    def gpu_args(self) -> tuple[str, ...]:
        """The flags that override `serve_args` on a GPU."""
        return self._recipe.gpu_args

    @property
    def path(self) -> Path:
        """The folder that `build` fills. A changed recipe gets another folder."""
        return cache_folder() / "toys" / f"{self.name}-{self._recipe_hash}"

    @property
    def is_built(self) -> bool:
        return is_whole(self.path)

    def build(self) -> Path:
        """Write the model unless it is there and whole."""
        return build_once(f"toy:{self.name}", self.path, self._write)

    @cached_property
    def _text_files(self) -> dict[str, str]:
        config = json.dumps(self._recipe.config, indent=2)
        return {"config.json": config, **tokenizer_files(), **self._recipe.files}

    @cached_property
    def _recipe_hash(self) -> str:
        weights = {name: asdict(weight) for name, weight in self._recipe.weights.items()}
        recipe = json.dumps([_FORMAT, self._text_files, weights])
        return hashlib.sha256(recipe.encode()).hexdigest()[:12]

    def _write(self, folder: Path) -> None:
        for name, text in self._text_files.items():
            (folder / name).write_text(text, encoding="utf-8")
        (folder / _WEIGHTS).write_bytes(_draw(self._recipe.weights))


def _draw(weights: Weights) -> bytes:
    """The weights as a safetensors file, each seeded by its name."""
    import numpy as np
    import safetensors.numpy

    tensors = {}
    for name, weight in weights.items():
        if weight.pattern == "ramp":
            unit = np.linspace(-1.0, 1.0, weight.shape[0])
        else:
            # RandomState's stream is frozen across numpy versions; Generator's is not.
            seed = zlib.crc32((weight.seed or name).encode())
            unit = np.random.RandomState(seed).standard_normal(weight.shape)
        tensors[name] = (weight.center + weight.spread * unit).astype(np.float32)
        tensors[name][list(weight.zero_rows)] = 0
        tensors[name][list(weight.faint_rows)] *= 0.1
        if weight.diagonal:
            np.fill_diagonal(tensors[name], weight.diagonal)
        for index, value in weight.marks if isinstance(weight, Marked) else ():
            tensors[name].flat[index] += value
    return safetensors.numpy.save(tensors, metadata={"format": "pt"})
