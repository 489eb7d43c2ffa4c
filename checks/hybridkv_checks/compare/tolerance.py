"""Measures how far healthy runs of the same tokens lie apart, layer by layer."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from hybridkv.state.address import Part
from hybridkv.state.values import DTYPES, RAW, rounding_step
from hybridkv.twins.layers import layer_index

# Healthy runs are few, so the next one may lie further out than those seen.
MARGIN = 4
# Unrelated state has a relative error of about 1, and must never pass.
CEILING = 0.5
# Sums are taken in float32 in an order that varies, and rounded once to the stored type.
_SUMMING_FLOOR = 64 * torch.finfo(torch.float32).eps
_ROUNDING_STEPS = 2
# Kernels for float32 multiply in TF32 at worst, so more noise than this is no rounding.
_MOST_FLOAT32_NOISE = 2**-7
# A long answer in float32 may drift so far from a prefill of the same tokens.
_SMALLEST_FAULT = 1e-4


class Tolerance:
    """Errors are relative to the largest value in the same head."""

    def __init__(
        self,
        dtypes: Iterable[str] = (),
        has_experts: bool = False,
        *,
        first_layer: str = "",
        indexes: Sequence[str] = (),
        before_quantized: Iterable[str] = (),
        model_dtype: str = "float32",
        layers: Sequence[str] = (),
        rounds_otherwise: bool = False,
    ) -> None:
        """`dtypes` are those of the cache. No expert comes before the state of `first_layer`.

        `layers` are in the model's order. With `rounds_otherwise`, P and D differ in TP, device or
        kernels. `indexes` are the layers from which sparse attention chooses tokens, and the first
        of them is as safe as `first_layer` if it comes first in `layers`.
        """
        dtypes = {*dtypes, model_dtype}
        self._most_noise = _MOST_FLOAT32_NOISE if dtypes <= {"float32", RAW} else CEILING / 2
        plain = [dtype for dtype in dtypes if DTYPES[dtype].itemsize > 1]
        self._rounding = max(_ROUNDING_STEPS * max(map(rounding_step, plain)), _SUMMING_FLOOR)
        deep = (layer for layer in layers if layer not in indexes)
        self._depths = {layer: depth for depth, layer in enumerate(deep)}
        self.layers = max(len(self._depths) - 1, 0)
        """This counts those that keep state. The last of `layers` is the output."""
        self.model_rounding = rounding_step(model_dtype) if model_dtype != "float32" else 0.0
        self._rounds_otherwise = rounds_otherwise
        # Any rounding can tip a quantized value over, and every later layer then feels the step.
        self.quantum = max(map(rounding_step, filter(is_quantized, dtypes)), default=0.0)
        self._before_quantized = set(before_quantized)
        self._first_layers = {first_layer, *set(indexes).intersection(layers[:1])}
        if not indexes and (number := layer_index(first_layer)) is not None:
            # One decoder layer can keep state under several names, all before its experts.
            beside = itertools.takewhile(lambda layer: layer_index(layer) == number, layers)
            self._first_layers.update(beside)
        self._prefill_noise: dict[str, float] = {}
        self._unexplained: dict[str, None] = {}
        # An indexer rounds its queries and keys to fp8 whatever the model's type.
        self.reroutes = (has_experts and model_dtype != "float32") or bool(indexes)
        """Rounding can then send a token to another expert, or have it attend to other tokens."""
        self.healthy_runs = 0
        self._noise: dict[str, float] = {}
        self._applied: dict[str, float] = {}
        self._own_noise: dict[str, float] = {}
        self.disagreement: dict[str, float] = {}
        """P and D lie this far apart in these layers, which is more than rounding explains."""

    def observe(self, errors: dict[str, float]) -> None:
        """Takes in the distance between two prefills on one engine, in different chunks."""
        _raise_to(self._prefill_noise, errors)
        self._learn(errors)

    def observe_decoding(self, errors: dict[str, float], steps: int = 1) -> bool:
        """Takes in the distance of a run with one-token steps. Says whether rounding explains it.

        Those steps take the decode kernels, and a fault in these must not be learnt as noise. Each
        of the `steps` rounds recurrent state to its stored type, which a prefill does only once.
        """
        most = {
            layer: max(
                MARGIN * self._largest_alike(self._prefill_noise, layer),
                self._other_kernels(layer),
                self._rounding / _ROUNDING_STEPS * math.sqrt(steps),
                self._jump(layer),
                _SMALLEST_FAULT,
            )
            for layer in errors
        }
        beyond = [layer for layer, error in errors.items() if not error <= most[layer]]
        self._unexplained |= dict.fromkeys(beyond)
        if not beyond:
            self._learn(errors)
        return not beyond

    def observe_between_engines(self, errors: dict[str, float]) -> None:
        """Other weights or settings on one side must not be learnt as noise."""
        own = {layer: self._largest_alike(self._own_noise, layer) for layer in errors}

        def most(layer: str) -> float:
            explained = self._rounding
            if self._rounds_otherwise and self._depths.get(layer):
                # The walk gives a typical error, and this is the largest of all heads and prompts.
                explained = MARGIN * self._other_kernels(layer)
            return max(MARGIN * own[layer], explained, self._jump(layer))

        if beyond := {layer: error for layer, error in errors.items() if error > most(layer)}:
            _raise_to(self.disagreement, beyond)
        elif self._rounds_otherwise:
            _raise_to(self._noise, errors)
        else:
            # Engines with the same settings have no more noise between them than within one.
            _raise_to(self._noise, {name: min(error, own[name]) for name, error in errors.items()})

    def _learn(self, errors: dict[str, float]) -> None:
        self.healthy_runs += 1
        _raise_to(self._own_noise, errors)
        _raise_to(self._noise, errors)

    def _other_kernels(self, layer: str) -> float:
        """Each layer rounds two more sums otherwise, and such errors add up as a random walk."""
        return self._rounding * math.sqrt(1 + 2 * self._depths.get(layer, 0))

    def _largest_alike(self, noise: dict[str, float], layer: str) -> float:
        """A layer that can jump says nothing about the noise of one that cannot."""
        alike = (error for name, error in noise.items() if self._jump(name) <= self._jump(layer))
        return max(alike, default=0)

    def _step(self, layer: str) -> float:
        return 0 if layer in self._before_quantized else self.quantum

    def _jump(self, layer: str) -> float:
        """Says how far a tipped value can move a layer. Another expert can move it anywhere."""
        if self.reroutes and layer not in self._first_layers:
            return math.inf
        return _ROUNDING_STEPS * self._step(layer)

    def limit(self, part: Part) -> float:
        floor = max(
            _ROUNDING_STEPS * rounding_step(part.dtype), _SUMMING_FLOOR, self._step(part.layer)
        )
        limit = min(max(MARGIN * self._noise.get(part.layer, 0), floor), CEILING)
        self._applied[part.layer] = max(self._applied.get(part.layer, 0), limit)
        return limit

    def rerouted(self, wrong: list[str]) -> list[str]:
        """Returns the `wrong` layers, if another choice of experts could explain them all.

        No expert comes before the first layer's state, so nothing excuses that.
        """
        is_explained = self.reroutes and self._first_layers.isdisjoint(wrong)
        return list(dict.fromkeys(wrong)) if is_explained else []

    def too_noisy(self) -> list[str]:
        noisy = [layer for layer, noise in self._noise.items() if not noise <= self._most_noise]
        return list(dict.fromkeys([*self._unexplained, *noisy]))

    def table(self) -> dict[str, dict[str, float]]:
        """Returns for each layer that it judged, the noise measured and the widest limit used."""
        return {
            layer: {"noise": self._noise.get(layer, 0), "limit": limit}
            for layer, limit in self._applied.items()
        }


def is_quantized(dtype: str) -> bool:
    return DTYPES[dtype].itemsize == 1 and dtype != RAW


def _raise_to(largest: dict[str, float], errors: dict[str, float]) -> None:
    for layer, error in errors.items():
        largest[layer] = max(largest.get(layer, 0), error)
