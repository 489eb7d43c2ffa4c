"""Holds what has been measured of the engines' own noise, which is true for as long as they run."""

import itertools
from dataclasses import dataclass

from hybridkv.probe.capture.messages import OUTPUT_LAYER
from hybridkv.state.address import INDEX_KEYS
from hybridkv.state.values import rounding_step
from hybridkv_checks.compare.logprobs import LogprobNoise
from hybridkv_checks.compare.tolerance import Tolerance, is_quantized
from hybridkv_checks.scenario.engines import Engines
from hybridkv_checks.verify.repeats import Repeatability


@dataclass(frozen=True)
class Calibration:
    tolerance: Tolerance
    noise: LogprobNoise
    repeatability: dict[str, Repeatability]


Calibrations = dict[tuple[str, ...], Calibration]
"""Each is under the names of its prefill and its decode engine."""


def calibration_of(engines: Engines, known: Calibrations) -> Calibration:
    names = tuple(probe.engine.name for probe in engines.probes.values())
    if names not in known:
        tolerance = _tolerance_of(engines)
        parts = (part for probe in engines.probes.values() for part in probe.model.parts)
        quantum = tolerance.quantum if any(part.name == "latent" for part in parts) else 0
        known[names] = Calibration(
            tolerance,
            LogprobNoise(tolerance.layers, tolerance.model_rounding, quantum),
            {role: Repeatability(probe.facts) for role, probe in engines.probes.items()},
        )
    return known[names]


def _tolerance_of(engines: Engines) -> Tolerance:
    facts = [probe.facts for probe in engines.probes.values()]
    ranks = [probe.model for probe in engines.probes.values()]
    layers = [*dict.fromkeys(part.layer for part in ranks[0].parts), OUTPUT_LAYER]
    indexes = [part.layer for part in ranks[0].parts if part.name == INDEX_KEYS]
    # The first index comes before its own layer's latent, which does not depend on it.
    parts = [part for part in ranks[0].parts if part.layer not in indexes[:1]]
    plain = itertools.takewhile(lambda part: not is_quantized(part.dtype), parts)
    return Tolerance(
        {part.dtype for rank in ranks for part in rank.parts},
        any(engine.has_experts for engine in facts),
        first_layer=next(layer for layer in layers if layer not in indexes),
        indexes=indexes,
        before_quantized={part.layer for part in plain},
        model_dtype=max((engine.dtype for engine in facts), key=rounding_step),
        layers=layers,
        rounds_otherwise=engines.rounds_otherwise,
    )
