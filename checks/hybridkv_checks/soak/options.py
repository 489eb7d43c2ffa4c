"""Says what a soak is asked to do, and the pair that it needs."""

import json
import math
import os
from dataclasses import dataclass, replace

from hybridkv.connector_table import EXTRA, carrier, extra_of, kind_of
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig, PairPlan, plan_pair
from hybridkv.launch.across import check_fits_two_hosts
from hybridkv.launch.planning.flags import Flags
from hybridkv.roles import ENGINE_ROLES
from hybridkv.transfer_config import KV_TRANSFER_FLAG
from hybridkv_checks.soak.records import Phase

DEFAULT_REQUESTS = 10_000
DEFAULT_CONCURRENCY = 32
DEFAULT_POOL_BLOCKS = 40
DEFAULT_PATIENCE = 60.0

_IPC_CACHE = "UCX_CUDA_IPC_CACHE"
_LONG_RUN = 2000
_REQUESTS_PER_CYCLE = 5000
_UNKNOWN_TIMER_SECONDS = 30.0
# D goes first, since only then does its cache outlive the old P.
_UPDATE: tuple[Phase, ...] = ("update-decode", "mixed", "update-prefill", "updated", "calm")


@dataclass(frozen=True, kw_only=True)
class SoakOptions:
    """`requests` are those between the faults. `pool_blocks` is D's, and P has thrice as many."""

    requests: int = DEFAULT_REQUESTS
    concurrency: int = DEFAULT_CONCURRENCY
    pool_blocks: int = DEFAULT_POOL_BLOCKS
    patience: float = DEFAULT_PATIENCE
    """An answer, a recovery and the return of blocks may each take this many seconds."""
    seed: int = 0
    update: bool = True
    """The run ends with a rolling update, if other weights can be made for the model."""

    def __post_init__(self) -> None:
        for name, least, most in (
            ("requests", 300, 10**9),
            ("concurrency", 2, 1024),
            ("pool_blocks", 8, 10**6),
        ):
            if not least <= (value := getattr(self, name)) <= most:
                option = f"--{name.replace('_', '-')}"
                raise UsageError(f"{option} must be from {least:,} to {most:,}, not {value}.")
        if not 0 < self.patience < math.inf:
            raise UsageError(f"--patience must be more than 0 seconds, not {self.patience:g}.")

    @property
    def phases(self) -> list[Phase]:
        return [*self._fault_phases, *(_UPDATE if self.update else ())]

    @property
    def _fault_phases(self) -> list[Phase]:
        """Each fault has a calm round after it. In a long run each P but the last has several."""
        if self.requests < _LONG_RUN:
            return ["calm", "cut", "calm", "kill", "calm"]
        cycle: list[Phase] = ["calm", "calm", "cut", "calm", "kill"]
        return [*cycle * max(self.requests // _REQUESTS_PER_CYCLE, 2), "calm"]

    @property
    def calm_round(self) -> int:
        return math.ceil(self.requests / self._fault_phases.count("calm"))


def plan_soak(config: PairConfig, options: SoakOptions) -> PairPlan:
    """Returns the pair with the probe, small pools and short timers.

    The user's own settings win.
    """
    shared = Flags.parse(config.vllm_args)
    for role, pool in zip(ENGINE_ROLES, (3, 1), strict=True):
        defaults = Flags.parse(
            [
                *("--num-gpu-blocks-override", str(pool * options.pool_blocks)),
                *("--max-model-len", "auto"),
                "--enable-prefix-caching",
                "--disable-uvicorn-access-log",
            ]
        )
        config = _with_flags(config, role, defaults | shared | _own_flags(config, role))
    config = replace(config, vllm_args=(), probe=True, router=False)
    first = plan_pair(config)
    check_fits_two_hosts(first)
    if first.device == "cuda" and _IPC_CACHE not in os.environ:
        # UCX would keep a killed P's memory mapped in D, and the next P would find no room.
        config = replace(config, decode_env={_IPC_CACHE: "n", **config.decode_env})
    for role in ENGINE_ROLES:
        transfer = first.transfer_of(role)
        member = carrier(transfer)
        assert isinstance(member, dict)
        # A cut must outlast the timers, and a rest waits for them, so the defaults take minutes.
        member[EXTRA] = {**kind_of(member).short_timers, **extra_of(member)}
        flags = _own_flags(config, role).without(KV_TRANSFER_FLAG)
        flags |= Flags.parse([KV_TRANSFER_FLAG, json.dumps(transfer)])
        config = _with_flags(config, role, flags)
    return plan_pair(config)


def longest_timer(plan: PairPlan) -> float:
    """Returns the seconds after which every lease and time-out of the connector has run out."""
    timers = []
    for member in (carrier(plan.transfer_of(role)) for role in ENGINE_ROLES):
        names = kind_of(member).short_timers
        timers += [extra_of(member).get(name) for name in names] or [None]
    return max(t if isinstance(t, int | float) else _UNKNOWN_TIMER_SECONDS for t in timers)


def _own_flags(config: PairConfig, role: str) -> Flags:
    return Flags.parse(getattr(config, f"{role}_args"), f"--{role}-args")


def _with_flags(config: PairConfig, role: str, flags: Flags) -> PairConfig:
    if role == "prefill":
        return replace(config, prefill_args=flags.words())
    return replace(config, decode_args=flags.words())
