"""Follows one request through one rank's steps. Needs torch, and never vLLM."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import torch
from torch import Tensor

from hybridkv.probe.caches.calls import Admission
from hybridkv.probe.history.fingerprinter import DeviceRead, Fingerprinter, Position
from hybridkv.probe.history.log import Read, StepReading, StintLog
from hybridkv.probe.history.records import Forward, History


@dataclass
class _Step:
    at: Position
    drafts: int
    beside_decoding: bool
    whole: bool
    held: list[DeviceRead] = field(default_factory=list)
    written: list[DeviceRead] = field(default_factory=list)


class Follower:
    def __init__(self, fingerprinter: Fingerprinter, *, private: bool) -> None:
        """The history of a `private` request gives away nothing of its text."""
        self._fingerprinter, self._private = fingerprinter, private
        self._logs: list[StintLog] = []
        self._steps = 0
        self._step: _Step | None = None
        self._on_their_way: deque[tuple[torch.cuda.Event, Callable[[], None]]] = deque()

    @property
    def nbytes(self) -> int:
        return sum(log.nbytes for log in self._logs)

    def begin_stint(self, tokens: list[int], admission: Admission | None = None) -> None:
        bundles = self._fingerprinter.bundles
        self._logs.append(StintLog(bundles, tokens, self._steps + 1, keeps_rows=not self._private))
        self._logs[-1].stint.admission = admission or Admission()

    def before_forward(
        self, at: Position, *, drafts: int, beside_decoding: bool, may_be_last: bool
    ) -> None:
        """The first step of a stint and the last read all that is live."""
        self._steps += 1
        is_first = self._steps == self._logs[-1].stint.first_step
        self._step = _Step(at, drafts, beside_decoding, whole=is_first or may_be_last)
        self._step.held += self._fingerprinter.entering_states(at)

    def after_forward(self) -> None:
        """Call before sampling, which is also when a connector starts its loads and saves."""
        assert self._step is not None
        self._step.written += self._fingerprinter.left_states(self._step.at)
        self._read_attention(self._step, of_drafter=False)

    def after_step(self, stop: Tensor, token_ids: Tensor) -> None:
        """`stop` is the request's count of computed tokens now, and `token_ids` its whole row."""
        step, self._step, log = self._step, None, self._logs[-1]
        assert step is not None
        self._read_attention(step, of_drafter=True)
        own = torch.arange(self._fingerprinter.most_tokens(step.at), device=stop.device)
        ids = token_ids[(step.at.start + own).clamp(max=len(token_ids) - 1)]
        counts = _to_host(torch.cat([step.at.start, stop, step.at.length, ids]))
        held, written = (
            [DeviceRead(bundle, *map(_to_host, tensors)) for bundle, *tensors in reads]
            for reads in (step.held, step.written)
        )
        drafts, beside_decoding = step.drafts, step.beside_decoding

        def add_to_log() -> None:
            start, end, length, *next_tokens = counts.tolist()
            forward = Forward(start, end, length - start, drafts, beside_decoding)
            log.add(StepReading(forward, next_tokens[: end - start], _read(held), _read(written)))

        if stop.is_cuda:
            copied = torch.cuda.current_stream(stop.device).record_event()
            self._on_their_way.append((copied, add_to_log))
            self._settle(wait=False)
        else:
            add_to_log()

    def history(self) -> History:
        self._settle(wait=True)
        stints = [log.stint for log in self._logs if log.stint.steps]
        if self._private:
            stints = [msgspec.structs.replace(stint, tokens=[]) for stint in stints]
        bundles = [bundle.indices for bundle in self._fingerprinter.bundles]
        return History(bundles=bundles, stints=stints)

    def _read_attention(self, step: _Step, *, of_drafter: bool) -> None:
        held, written = self._fingerprinter.attention(
            step.at, self._steps, whole=step.whole, of_drafter=of_drafter
        )
        step.held += held
        step.written += written

    def _settle(self, *, wait: bool) -> None:
        while self._on_their_way and (wait or self._on_their_way[0][0].query()):
            copied, add_to_log = self._on_their_way.popleft()
            copied.synchronize()
            add_to_log()


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True)


def _read(reads: list[DeviceRead]) -> list[Read]:
    return [Read(bundle, tokens.numpy(), values.numpy()) for bundle, tokens, values in reads]
