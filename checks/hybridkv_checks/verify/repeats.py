"""Decides whether an engine gives the same bytes for the same steps."""

from collections.abc import Callable

from hybridkv.probe.facts import EngineFacts

# One agreeing rerun says little of an engine that differs only now and then.
_RERUNS = 8


class Repeatability:
    def __init__(self, engine: EngineFacts) -> None:
        # On GPUs vLLM fuses the all-reduce by default, and that sums in an order which varies.
        self._is_ruled_out = engine.device == "cuda" and engine.tp > 1
        self._reruns = 0

    def holds(self, repeats: Callable[[], bool]) -> bool:
        """`repeats` runs the steps in question again, and says whether the bytes were the same."""
        for _ in range(max(_RERUNS - self._reruns, 1)):
            self._is_ruled_out = self._is_ruled_out or not repeats()
            self._reruns += 1
        return not self._is_ruled_out
