"""The sampler as seen from outside the engine."""

from typing import Any

import msgspec

from hybridkv.client.engine import EngineClient
from hybridkv.client.rpc import call_probe
from hybridkv.probe.protocol import MAX_CALL_BYTES, SAMPLES_ROUTE
from hybridkv.probe.samples.calls import DigestJob, Poll, SampleCall, SampleUpdate, Stop

_RELEASES_PER_CALL = 8192


class SampleProbe:
    """Calls one engine's sampler. Entries of `jobs` and `release` go out with the next `poll`."""

    def __init__(self, engine: EngineClient, token: str, order: Poll) -> None:
        self.engine, self.order, self._token = engine, order, token
        self.jobs: list[DigestJob] = []
        self.release: list[str] = []

    def poll(self) -> list[SampleUpdate]:
        """Returns an update per replica. Work that does not fit one call waits for the next."""
        jobs: list[DigestJob] = []
        size = 0
        while self.jobs and size < MAX_CALL_BYTES // 2:
            jobs.append(self.jobs.pop(0))
            size += len(msgspec.json.encode(jobs[-1]))
        release, self.release = self.release[:_RELEASES_PER_CALL], self.release[_RELEASES_PER_CALL:]
        return self._call(
            msgspec.structs.replace(self.order, jobs=jobs, release=release), SampleUpdate
        )

    def stop(self) -> None:
        """Ends the sampling, and frees all that the engine holds for it."""
        self._call(Stop(self.order.key), None)

    def _call(self, call: SampleCall, answer_type: Any) -> list[Any]:
        return call_probe(self.engine, self._token, SAMPLES_ROUTE, call, answer_type)
