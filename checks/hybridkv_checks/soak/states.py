"""Has a sample of the requests audited: their transfer, and their state at every later step."""

import secrets

import msgspec

from hybridkv.client.engine import EngineClient
from hybridkv.errors import EngineError
from hybridkv.launch import Deployment
from hybridkv.probe.capture.watch import Watch
from hybridkv.probe.protocol import ProbeOff
from hybridkv_checks.compare.audit import Audited, AuditOutcome, TransferAudit
from hybridkv_checks.scenario.engines import Probes

_MEMORY_BUDGET = 2 << 30


class _ImpatientProbes(Probes):
    """An engine that hangs must not hold a sender for longer than a request would."""

    def __init__(self, pair: Deployment, timeout: float) -> None:
        super().__init__(pair)
        self._timeout = timeout

    def client(self, name: str, replica: int | None = None) -> EngineClient:
        if (name, replica) not in self._clients:
            client = EngineClient(self.deployment, name, self._timeout, replica=replica)
            self._clients[name, replica] = client
        return self._clients[name, replica]


class StateSampler:
    """Threads may share one. A restarted engine needs a new one, to install its hooks."""

    def __init__(self, pair: Deployment, timeout: float) -> None:
        self._probes = _ImpatientProbes(pair, timeout)
        self.audit = TransferAudit(self._probes, _MEMORY_BUDGET)

    def close(self) -> None:
        self.audit.close()

    def warm_up(self, role: str, tokens: list[int]) -> None:
        """Fetches a prompt's whole state. Call once for each start of an engine, before its rests.

        An engine's first large reply starts threads in ZeroMQ, which would later look like a leak.
        """
        probe, tag = self._probes[role], secrets.token_hex(8)
        watch = Watch(tag=tag, stages=("prefilled",), history=True, memory_budget=_MEMORY_BUDGET)
        probe.engine.complete(tokens, cache_salt=tag, **probe.arguments(watch))
        for snapshot in probe.trace(tag, partial=True).snapshots.values():
            for _ in snapshot.values(range(len(snapshot.shards))):
                pass
        probe.release([tag])

    def judge(self, audited: Audited, number: int, kind: str) -> AuditOutcome:
        """Nothing is checked if no state arrived, or P has died since."""
        try:
            outcome = self.audit.judge(audited, number, kind)
        except ProbeOff:
            raise
        except EngineError:
            return AuditOutcome()
        unreadable = [gap.message for gap in self.audit.coverage.gaps()]
        return msgspec.structs.replace(outcome, blind=[*unreadable, *outcome.blind])
