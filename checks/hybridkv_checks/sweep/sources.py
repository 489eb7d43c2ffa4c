"""A row's engines come from a launch for each arm, or from a deployment that runs already."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hybridkv.client.attach import EngineInfo
from hybridkv.launch import Attached, PairPlan, launch_pair, plan_pair
from hybridkv_checks.sweep.fingerprint import digest, fingerprint
from hybridkv_checks.sweep.journal import Key
from hybridkv_checks.sweep.sender import Sender

if TYPE_CHECKING:
    from hybridkv_checks.sweep.arm import Arm

Settings = Callable[[], dict[str, Any]]
"""Gives the arguments of an `Arm`. It is called once the engines are up."""
_KEYED_FACTS = (
    "model",
    "served_model_names",
    "vllm",
    "device",
    "kernels",
    "tp",
    "flags",
    "transfer",
)


class EngineSource(Protocol):
    gpus_wanted: int
    shares_baselines: bool

    def place(self, gpus: Sequence[str]) -> None: ...

    def key(self, arm: str, settings: dict[str, Any]) -> Key:
        """Digests all that can change the arm's answers."""

    def open(
        self, arm: str, logs: Path, sampled: Collection[int], settings: Settings
    ) -> AbstractContextManager["Arm"]: ...


class LaunchedEngines:
    shares_baselines = True

    def __init__(
        self,
        pair: PairPlan,
        baseline: PairPlan,
        stop: threading.Event,
        progress: Callable[[str], None],
    ) -> None:
        self._plans = {"pair": pair, "baseline": baseline}
        self._stop, self._progress = stop, progress
        self.gpus_wanted = len(pair.config.gpus)

    def place(self, gpus: Sequence[str]) -> None:
        for arm, plan in self._plans.items():
            self._plans[arm] = plan_pair(replace(plan.config, gpus=gpus))

    def key(self, arm: str, settings: dict[str, Any]) -> Key:
        return fingerprint(self._plans[arm].config, settings)

    @contextmanager
    def open(
        self, arm: str, logs: Path, sampled: Collection[int], settings: Settings
    ) -> Iterator["Arm"]:
        from hybridkv_checks.sweep.arm import Arm, PairArm  # This imports torch.

        def slow_news(line: str) -> None:
            if line.startswith(("still waiting", "building")):
                self._progress(f"{arm}: {line}")

        self._progress(f"{arm}: starting")
        with (
            launch_pair(self._plans[arm], logs, slow_news, self._stop) as engines,
            closing(Sender(engines, engines.plan.device, moves=arm == "pair")) as sender,
        ):
            asker = PairArm(sender, sampled, **settings()) if arm == "pair" else None
            with closing(asker or Arm(sender, **settings())) as opened:
                yield opened


def _spelled(engine_info: EngineInfo) -> str:
    """Writes the text whose digest is in the key of each journal of attached engines.

    No character may change, not even the name Sighting, or stored answers could not be resumed.
    """
    facts = "None"
    if it := engine_info.facts:
        names = (*_KEYED_FACTS, "draft_model") if it.draft_model else _KEYED_FACTS
        facts = f"EngineFacts({', '.join(f'{name}={getattr(it, name)!r}' for name in names)})"
    return f"Sighting(models={engine_info.models!r}, vllm={engine_info.vllm!r}, facts={facts})"


class Running:
    """The plain arm is D itself, asked with no transfer.

    Each arm has a cache salt of its own. Else one would be answered from the other's state, and
    the two would agree whatever the transfer did.
    """

    gpus_wanted = 0
    # Nothing tells whether another sweep met the same weights behind these URLs.
    shares_baselines = False

    def __init__(self, engines: Attached, device: str) -> None:
        self._engines, self._device = engines, device

    def place(self, gpus: Sequence[str]) -> None:
        """Running engines have their GPUs already."""

    def key(self, arm: str, settings: dict[str, Any]) -> Key:
        # An engine makes up a new engine_id at each start.
        engines = [(e.url, e.transfer) for e in self._engines.endpoints.values()]
        facts = [_spelled(engine_info) for engine_info in self._engines.info.values()]
        parts = {"the engines": [engines, facts], **settings}
        return {name: digest(value) for name, value in parts.items()}

    @contextmanager
    def open(
        self, arm: str, logs: Path, sampled: Collection[int], settings: Settings
    ) -> Iterator["Arm"]:
        from hybridkv_checks.sweep.arm import Arm, PairArm
        from hybridkv_checks.sweep.unprobed import UnprobedArm

        engines, salt = self._engines, secrets.token_hex(8)
        with closing(Sender(engines, self._device, moves=arm == "pair", salt=salt)) as sender:
            if arm != "pair":
                opened = Arm(sender, **settings())
            elif engines.without_probe:
                opened = UnprobedArm(sender, engines, **settings())
            else:
                opened = PairArm(sender, sampled, **settings())
            with closing(opened):
                yield opened
