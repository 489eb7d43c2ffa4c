"""Runs pairs one at a time, and imports vLLM for the next one while this one is checked."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hybridkv.errors import EngineError, UsageError
from hybridkv.launch import Pair, PairConfig, PairPlan, plan_pair
from hybridkv.launch.process.pair import prepare_pair


@dataclass
class _Prepared:
    config: PairConfig
    plan: PairPlan
    start: Callable[[], Pair]
    resources: ExitStack


class PairQueue:
    def __init__(self, folder: Path, device: str, announce: Callable[[PairPlan], None]) -> None:
        self._folder, self._device, self._announce = folder, device, announce
        self._count = 0
        self._next: _Prepared | None = None

    @contextmanager
    def launch(self, config: PairConfig, then: PairConfig | None) -> Iterator[Pair]:
        if self._next and self._next.config == config:
            prepared, self._next = self._next, None
        else:
            prepared = self._prepare(config)
        with prepared.resources:
            self._announce(prepared.plan)
            pair = prepared.start()
            # A plan for GPUs depends on their free memory, so it waits for its turn.
            if then and not self._next and pair.plan.device == "cpu":
                # What is wrong with the next pair is raised again when its turn comes.
                with suppress(EngineError, UsageError):
                    self._next = self._prepare(then)
            yield pair

    def _prepare(self, config: PairConfig) -> _Prepared:
        plan = plan_pair(replace(config, probe=True, router=False, device=self._device))
        self._count += 1
        resources = ExitStack()
        start = resources.enter_context(prepare_pair(plan, self._folder / f"pair-{self._count}"))
        return _Prepared(config, plan, start, resources)

    def close(self) -> None:
        if self._next:
            self._next.resources.close()
