"""Refuses to compare engines that would draw different random weights."""

import itertools
from collections.abc import Collection

from hybridkv.connector_table import CONNECTORS, carrier, kind_of
from hybridkv.errors import UsageError
from hybridkv.launch.planning.engine import TP_FLAG, EnginePlan
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import Model
from hybridkv.transfer_config import KV_TRANSFER_FLAG

_NIXL = (CONNECTORS["nixl"], CONNECTORS["nixl-push"])
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def unequal_weights(model: Model, engines: Collection[EnginePlan]) -> UsageError | None:
    """vLLM seeds each rank's shard on its own, so another split gives another model."""
    for one, other in itertools.combinations(engines, 2):
        if _is_dummy(one.flags) != _is_dummy(other.flags):
            return UsageError(
                f"Only one of the {one.name} and {other.name} engines has random weights, so "
                "their state cannot agree.",
                "Put --load-format after the --, where it goes to every engine.",
            )
        if _is_dummy(one.flags) and not _is_refused_by_nixl(one.flags, other.flags):
            ours, theirs = _split(model, one.flags), _split(model, other.flags)
            if flag := next((flag for flag in ours if ours[flag] != theirs[flag]), None):
                return UsageError(
                    f"With --load-format dummy, the {one.name} and {other.name} engines would "
                    f"draw different random weights, since they differ in {flag}.",
                    "Split both alike, or use real weights or a toy:NAME without that flag.",
                )
    return None


def _is_dummy(flags: Flags) -> bool:
    return (flags.value("--load-format") or "").lower() == "dummy"


def _split(model: Model, flags: Flags) -> dict[str, object]:
    split: dict[str, object] = {TP_FLAG: flags.count(TP_FLAG)}
    if any(map(model.text_config(flags).get, _EXPERT_COUNTS)):
        # Experts are split over the data-parallel ranks too.
        split["--data-parallel-size"] = replicas = flags.count("--data-parallel-size") or 1
        is_split = replicas > 1 or split[TP_FLAG] != 1
        split["--enable-expert-parallel"] = is_split and "--enable-expert-parallel" in flags
    return split


def _is_refused_by_nixl(one: Flags, other: Flags) -> bool:
    """No state moves between such sizes, so the weights play no part in the verdict."""
    narrow, wide = sorted(flags.count(TP_FLAG) or 1 for flags in (one, other))
    return wide % narrow != 0 and kind_of(carrier(one.json_object(KV_TRANSFER_FLAG))) in _NIXL
